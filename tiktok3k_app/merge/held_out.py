"""Keeps the test clips of the merged datasets, even if the result's rules or deduplication would drop them.

The catalog is the dataset's table of segments: time ranges of its input videos (sources). Selection keeps
some of them as clips, by filter rules, deduplication and review decisions. To approve a clip is to store a
`keep` decision, which overrides the rules. A withdrawn source was removed, lacks consent or shows a minor,
and a withheld one has ambiguous consent.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from curation.catalog_builder import reselect_clips
from curation.select.cache import read_duplicate_matches
from curation.select.decisions import ReviewDecision, ReviewDecisionIndex, is_approved
from curation.select.ranking import DuplicateIndex
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.dataset.tombstones import list_tombstones
from tiktok3k.shards.exclusions import Exclusions, read_kept_clips
from tiktok3k.storage.atomic import write_json

_CLIP_COLUMNS = ("clip_id", "source_id", "start_s", "end_s", "fps", "split")
_OLDEST_TIMESTAMP = "0" * 20
"""A `keep` decision overrides only earlier rejections, so one with this timestamp overrides none."""


@dataclass
class HeldOutReport:
    """The test clips of the merged datasets that are not test clips of the result, by cause."""

    excluded: list[ClipRow] = field(default_factory=list)
    """In one of the datasets, their source is withdrawn or withheld, or a review decision rejects them."""
    resegmented: list[ClipRow] = field(default_factory=list)
    """Their footage is in test clips with other boundaries."""
    dropped: list[ClipRow] = field(default_factory=list)
    """The selection omits them for any other reason."""


def list_test_clips(datasets: Sequence[DatasetDirectory]) -> list[ClipRow]:
    """List the test clips of `datasets` that are not excluded, each once."""
    clips = (clip for dataset in datasets for clip in read_kept_clips(dataset, _CLIP_COLUMNS).to_pylist())
    return list({clip["clip_id"]: clip for clip in clips if clip["split"] == "test"}.values())


def restore_test_clips(output: DatasetDirectory, test_clips: Sequence[ClipRow]) -> HeldOutReport:
    """Approve the `test_clips` that the selection of `output` dropped, and select again."""
    approved_ids: set[str] = set()
    while True:  # an approval can displace another test clip, as its duplicate or beyond `--target` clips
        report = _compare_test_clips(output, test_clips)
        if not (clips := [clip for clip in report.dropped if clip["clip_id"] not in approved_ids]):
            return report
        for clip in clips:
            decision = ReviewDecision(
                source_id=clip["source_id"], start_s=clip["start_s"], end_s=clip["end_s"], verdict="keep"
            )
            name = f"{clip['source_id']}.{_OLDEST_TIMESTAMP}.{clip['clip_id']}.json"
            write_json(output.decisions_directory / name, asdict(decision))
            approved_ids.add(clip["clip_id"])
        reselect_clips(output)


def _compare_test_clips(output: DatasetDirectory, test_clips: Sequence[ClipRow]) -> HeldOutReport:
    kept_clips = list_test_clips([output])
    kept_ids, kept_spans = {clip["clip_id"] for clip in kept_clips}, defaultdict(list)
    for clip in kept_clips:
        kept_spans[clip["source_id"]].append((clip["start_s"], clip["end_s"]))
    # Exclusions are the ids that readers skip, and tombstones are those of removed sources.
    exclusions, decisions = Exclusions.from_dataset(output), ReviewDecisionIndex(output)
    excluded_sources = exclusions.withdrawn_sources | exclusions.withheld_sources | list_tombstones(output)
    segments = catalog.read_clips(output, ["clip_id", "reasons"]).to_pylist()
    excluded_ids = {segment["clip_id"] for segment in segments if "excluded" in segment["reasons"]}
    duplicates, report = DuplicateIndex(read_duplicate_matches(output)), HeldOutReport()
    for clip in test_clips:
        if clip["clip_id"] in kept_ids:
            continue
        if (
            clip["source_id"] in excluded_sources
            or clip["clip_id"] in excluded_ids
            or decisions.find_rejections(clip, duplicates.find_matches(clip))
        ):
            report.excluded.append(clip)
        elif is_approved(clip["start_s"], clip["end_s"], sorted(kept_spans[clip["source_id"]])):
            report.resegmented.append(clip)  # the kept test clips cover most of its time range
        else:
            report.dropped.append(clip)
    return report
