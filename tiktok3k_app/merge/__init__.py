"""`tiktok3k merge`: combines datasets from their stored results."""
