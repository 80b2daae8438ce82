"""Parses the input of `tiktok3k ingest`: a manifest (a table of videos), a directory, a video or a URL."""
