"""Limits above which an input is rejected. `VideoReader` has its own limit on the pixel count."""

# For a manifest, the user's table of videos to ingest.
MAX_MANIFEST_BYTES = 200 * 10**6
MAX_ROW_COUNT = 200_000
# For one video.
MAX_FILE_BYTES = 20 * 10**9
MAX_SECONDS = 3 * 3600

FILE_TOO_LARGE = f"the file is over the limit of {MAX_FILE_BYTES // 10**9} GB"
