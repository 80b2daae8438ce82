"""The names of the summary files in the output directory of `evaluate`."""

JSON_FILE, MARKDOWN_FILE, CLIPS_FILE = "scores.json", "scores.md", "clips.csv"
