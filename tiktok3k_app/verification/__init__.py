"""The checks and repairs of `tiktok3k verify`."""
