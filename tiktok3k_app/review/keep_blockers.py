"""The rejection reasons that a reviewer cannot override, because they are not a model's verdict.

A decision to keep overrides every other reason, including those of plugins. A segment is a time range of a
source (an input video), and a shot is the footage between two cuts. The manifest is the user's CSV file of
sources. A source is withdrawn if it was removed, lacks the filmed person's consent or shows a minor, withheld
if that consent is ambiguous, and excluded if it was given to `--exclude-like`, a blocklist of videos.
"""

from tiktok3k.dataset.records import ClipRow
from tiktok3k.shards.exclusions import Exclusions

KEEP_BLOCKERS = {
    "damaged": "its frames are corrupt or missing in the source file. Ingest an intact copy of the video.",
    "outside_span": "it is outside the manifest's start and end. Change that row, and ingest it again.",
    "excluded": (
        "it duplicates a video that was excluded, removed or withdrawn. It is restored only with that video."
    ),
    "withheld": (
        "it duplicates a video whose consent is ambiguous. Correct that manifest row, and ingest it again."
    ),
    "links_splits": (
        "its creator or footage is also in another split, so it would leak between splits. Correct the "
        "manifest's split column, ingest it again, and run `tiktok3k select --resplit`."
    ),
}


def get_keep_blocker(clip: ClipRow) -> str | None:
    """Return the error message if `clip` would stay rejected after a decision to keep it, or None."""
    for reason in clip["reasons"]:
        if reason in KEEP_BLOCKERS:
            return _format_blocker(KEEP_BLOCKERS[reason])
    return None if clip["width"] else _format_blocker("its source has no shot that gives it an image size.")


def get_exclusion_blocker(clip: ClipRow, exclusions: Exclusions) -> str | None:
    """Like `get_keep_blocker`, for the withdrawn and withheld ids, which may be newer than `clip`."""
    if clip["source_id"] in exclusions.withdrawn_sources:
        return _format_blocker(KEEP_BLOCKERS["excluded"])
    if clip["source_id"] in exclusions.withheld_sources:
        return _format_blocker(KEEP_BLOCKERS["withheld"])
    return None


def _format_blocker(explanation: str) -> str:
    return f"This segment cannot be kept: {explanation}"
