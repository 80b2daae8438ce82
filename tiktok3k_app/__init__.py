"""The `tiktok3k` command, the review page, reports, exports and the plugin interface."""
