"""Video downloads with yt-dlp, with per-site rate limits and persistent results."""
