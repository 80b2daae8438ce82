"""`python -m annotate`: predicts keypoints, body parts, depth and normals for a dataset's video clips."""

from annotate.command import run_annotate
from tiktok3k.cli import run_command

run_command("python -m annotate", run_annotate)
