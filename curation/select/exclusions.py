"""Derives the exclusion list, which names the videos and clips that shard readers must skip.

A source is an input video. It is withdrawn if it was removed, lacks the filmed person's consent or was
marked as showing a minor. A tombstone is the record of a removal. Decisions are a reviewer's choices to keep
or reject. The catalog has the dataset's table of clips, a snapshot is a frozen copy of it, and an annotation
set is one model's annotated clips (samples).
"""

import json
import math
from collections.abc import Collection, Iterator

from curation.consent import ConsentMarks, read_consent_marks
from curation.measure.measurements import EXCLUDED_VIDEO_ID_PREFIX, list_measured_sources
from curation.select.cache import read_duplicate_matches
from curation.select.decisions import ReviewDecisionIndex
from curation.select.ranking import DuplicateIndex
from curation.select.withdrawals import find_duplicate_sources, list_withdrawn_sources
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.dataset.tombstones import list_tombstones
from tiktok3k.errors import CorruptDataError
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.status import list_all_sample_keys, list_recorded_sample_keys
from tiktok3k.shards.unpacked import get_clip_id, get_source_id

_FALLBACK_FPS = 30
_SPAN_COLUMNS = ("clip_id", "source_id", "start_s", "end_s", "fps")


def update_exclusions(dataset: DatasetDirectory, also_withdrawn: Collection[str] = ()) -> Exclusions:
    """Recompute and store the exclusion list. It has its own lock, to avoid waiting for the dataset's."""
    with dataset.acquire_exclusions_lock():
        exclusions = compute_exclusions(dataset, read_consent_marks(dataset), also_withdrawn)
        exclusions.write_files(dataset)
    return exclusions


def compute_exclusions(
    dataset: DatasetDirectory, consent: ConsentMarks, also_withdrawn: Collection[str] = ()
) -> Exclusions:
    """Return the excluded sources and clips, including the duplicates that `tiktok3k select` last found.

    The source ids in `also_withdrawn` are treated as withdrawn in addition to the stored withdrawals.
    """
    decisions = ReviewDecisionIndex(dataset)
    withdrawn = {*list_withdrawn_sources(dataset, decisions, consent), *also_withdrawn}
    if not (withdrawn or consent.ambiguous or decisions.rejected_sources):
        return Exclusions()
    duplicates, sample_keys = (
        DuplicateIndex(read_duplicate_matches(dataset)),
        list_all_sample_keys(dataset),
    )
    withdrawn |= find_duplicate_sources(withdrawn, duplicates)
    # Tombstones also hash creators and URLs, which a shared copy of the shards must not disclose.
    # A measured source has stored analysis results. `EXCLUDED_VIDEO_ID_PREFIX` marks one kept only to find
    # duplicates.
    stored_ids = {
        name.removeprefix(EXCLUDED_VIDEO_ID_PREFIX) for name in list_measured_sources(dataset)
    } | set(map(get_source_id, sample_keys))
    withdrawn -= list_tombstones(dataset) - stored_ids
    ambiguous_ids = consent.ambiguous | find_duplicate_sources(consent.ambiguous, duplicates)
    affected_ids = (
        decisions.rejected_sources | find_duplicate_sources(decisions.rejected_sources, duplicates)
    ) - withdrawn
    rejected_clip_ids = {
        clip["clip_id"]
        for clip in _iter_clips(dataset, affected_ids)
        if decisions.find_rejections(clip, duplicates.find_matches(clip))
    }
    return Exclusions(
        frozenset(withdrawn), frozenset(ambiguous_ids - withdrawn), frozenset(rejected_clip_ids)
    )


def _iter_clips(dataset: DatasetDirectory, source_ids: set[str]) -> Iterator[ClipRow]:
    """Yield the clips of `source_ids` in the catalog and the snapshots, then those only in the shards."""
    if not source_ids or not catalog.has_catalog(dataset):
        return
    clips: dict[str, ClipRow] = {}
    for name in (*dataset.list_snapshot_names(), None):
        table = catalog.read_clips(dataset.select_snapshot(name), _SPAN_COLUMNS)
        if indices := [index for index, x in enumerate(table["source_id"].to_pylist()) if x in source_ids]:
            clips |= {clip["clip_id"]: clip for clip in table.take(indices).to_pylist()}
    yield from clips.values()
    for view in dataset.list_annotation_sets():
        keys = list_recorded_sample_keys(view)
        yield from _iter_stored_clips(
            view, [key for key in keys if get_source_id(key) in source_ids and get_clip_id(key) not in clips]
        )


def _iter_stored_clips(dataset: DatasetDirectory, sample_keys: Collection[str]) -> Iterator[ClipRow]:
    if not sample_keys:
        return
    from tiktok3k.shards.sample_reader import SampleStore  # its imports are slow

    store = SampleStore(dataset)
    for key in sample_keys:
        try:
            yield json.loads(store.read_members(key, ["json"])["json"])
        except OSError, KeyError, CorruptDataError:
            # Without its time span, assume that the clip covers the whole source.
            yield ClipRow(
                clip_id=get_clip_id(key),
                source_id=get_source_id(key),
                start_s=0,
                end_s=math.inf,
                fps=_FALLBACK_FPS,
            )
