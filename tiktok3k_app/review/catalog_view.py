"""One version of the catalog, in memory and indexed for the review page.

The catalog is the dataset's table of segments: time ranges of its input videos (sources). Filter rules give
each segment its rejection `reasons`, and one without any is a kept clip. An approved clip is one that a
reviewer kept. A tag is a categorical label, such as the genre. The reason `trimmed` marks the part that a
reviewer cut from a clip.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from curation.identity import normalize_creator
from curation.select.rules import SelectionRules
from tiktok3k.dataset import catalog
from tiktok3k.dataset.embeddings import read_clip_embeddings
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow, SourceRow
from tiktok3k.dataset.tables import read_row
from tiktok3k.search import read_catalog_version
from tiktok3k.video.timing import EPSILON_S
from tiktok3k_app.review.thresholds import LEARNABLE_REASONS, SLIDERS, compute_rule_logits

_ARRAY_COLUMNS = (
    *catalog.SCORE_COLUMNS,
    *("clip_id", "source_id", "source_row", "start_s", "end_s", "width", "height", "kept", "split"),
)
_CONFIDENCE_SUFFIX = "_confidence"


class SourceSpan(NamedTuple):
    """A time range of a source. `end_s` is exclusive."""

    source_id: str
    start_s: float
    end_s: float

    @classmethod
    def from_clip(cls, clip: ClipRow) -> Self:
        """Return the time range that `clip` covers."""
        return cls(clip["source_id"], clip["start_s"], clip["end_s"])

    def overlaps_clip(self, clip: ClipRow) -> bool:
        """Return whether `clip` has the same source and overlaps by more than `EPSILON_S`."""
        overlap_s = min(self.end_s, clip["end_s"]) - max(self.start_s, clip["start_s"])
        return self.source_id == clip["source_id"] and overlap_s > EPSILON_S


class CatalogView:
    """An immutable copy of the catalog. `columns` holds NumPy arrays for filtering and sorting.

    `previous` is the view that this one replaces, whose clip ids the page may still hold.
    """

    def __init__(self, dataset: DatasetDirectory, previous: CatalogView | None = None) -> None:
        self.version = read_catalog_version(dataset)
        self.rules = SelectionRules.from_stored(catalog.read_stored_rules(dataset))
        self._dataset = dataset
        self._clips = catalog.read_clips(dataset).drop_columns("track")  # the dancer's boxes, which are large
        self._sources = catalog.read_sources(dataset)
        confidence_names = [name for name in self._clips.column_names if name.endswith(_CONFIDENCE_SUFFIX)]
        self.tag_names = [name.removesuffix(_CONFIDENCE_SUFFIX) for name in confidence_names]
        self.columns = columns = {
            name: self._clips[name].to_numpy()
            for name in (*_ARRAY_COLUMNS, *self.tag_names, *confidence_names)
        }
        columns["approved"] = self._clips["approved"].fill_null(False).to_numpy()  # null in release 0.1.0
        self.has_scores = np.isfinite(columns["motion"])
        """bool [clip_count]. A segment that was rejected early, such as one without a dancer, has none."""
        columns["duration"] = columns["end_s"] - columns["start_s"]
        columns["short_side"] = np.minimum(columns["width"], columns["height"])
        # 1 at the threshold of a rule that has a slider on the page, and toward 0 far from it.
        columns["uncertainty"] = np.exp(-np.abs(compute_rule_logits(columns, self.rules, SLIDERS)))
        reasons = self._clips["reasons"].combine_chunks()
        self._reasons = reasons.flatten().to_numpy(zero_copy_only=False)
        self._reason_row_indices = reasons.value_parent_indices().to_numpy()
        self._row_indices = {clip_id: index for index, clip_id in enumerate(columns["clip_id"])}
        self._replaced_spans: dict[str, SourceSpan] = {}
        if previous:
            replaced_clips = previous.get_clips(previous._row_indices.keys() - self._row_indices.keys())
            self._replaced_spans = previous._replaced_spans | {
                clip["clip_id"]: SourceSpan.from_clip(clip) for clip in replaced_clips
            }

    @cached_property
    def creator_keys(self) -> np.ndarray:
        """[clip_count]: each clip's normalized creator, or "" if it has none."""
        keys = np.array(
            [normalize_creator(name) or "" for name in self._sources["creator"].to_pylist()], object
        )
        return keys[self.columns["source_row"]]

    @cached_property
    def kept_ids(self) -> frozenset[str]:
        """The ids of the kept clips."""
        return frozenset(self.columns["clip_id"][self.columns["kept"]])

    @cached_property
    def embeddings(self) -> np.ndarray:
        """float32 [clip_count, 768]: unit image embeddings, or zeros for a segment without an embedding."""
        return read_clip_embeddings(self._dataset, self.columns["clip_id"].tolist())

    @cached_property
    def passes_learnable_rules(self) -> np.ndarray:
        """[clip_count] of bool: whether each clip passes the learnable rules.

        Those are the rules that `PreferenceModel`, which is fitted to the reviewer's decisions, may reverse.
        """
        mask = ~np.any([self.build_reason_mask(reason) for reason in LEARNABLE_REASONS], 0)
        indices = np.flatnonzero(self.columns["approved"] & self.has_scores)
        for index, clip in zip(indices, self._clips.take(indices).to_pylist(), strict=True):
            # An approval clears the stored reasons.
            mask[index] = set(LEARNABLE_REASONS).isdisjoint(self.rules.get_rejection_reasons(clip))
        return mask

    def count_tag_values(self, tag_name: str) -> list[tuple[str, int]]:
        """Return each value of a tag with its segment count, most frequent first."""
        return Counter(filter(None, self.columns[tag_name].tolist())).most_common()

    def count_reasons(self) -> list[tuple[str, int]]:
        """Return each rejection reason with its segment count, most frequent first."""
        return Counter(self._reasons).most_common()

    def build_reason_mask(self, reason: str) -> np.ndarray:
        """Return bool [clip_count]: whether `reason` is among each segment's rejection reasons."""
        mask = np.zeros(len(self._clips), bool)
        mask[self._reason_row_indices[self._reasons == reason]] = True
        return mask

    def build_other_reason_mask(self, reasons: Collection[str]) -> np.ndarray:
        """Return bool [clip_count]: whether each segment has a rejection reason that is not in `reasons`."""
        mask = np.zeros(len(self._clips), bool)
        mask[self._reason_row_indices[~np.isin(self._reasons, list(reasons))]] = True
        return mask

    def get_row_index(self, clip_id: str) -> int | None:
        """Return the index of a clip in `columns`, or None if it is not in the catalog."""
        return self._row_indices.get(clip_id)

    def get_clips(self, clip_ids: Iterable[str]) -> list[ClipRow]:
        """Return the rows of those `clip_ids` that are in the catalog, without the dancer's boxes."""
        indices = [self._row_indices[clip_id] for clip_id in clip_ids if clip_id in self._row_indices]
        return self._clips.take(np.array(indices, int)).to_pylist()

    def get_span(self, clip_id: str) -> SourceSpan | None:
        """Return the span of a clip in this view or in an earlier one."""
        clips = self.get_clips([clip_id])
        return SourceSpan.from_clip(clips[0]) if clips else self._replaced_spans.get(clip_id)

    def resolve_clips(self, clip_ids: Iterable[str]) -> list[ClipRow]:
        """Like `get_clips`, but a clip that was trimmed or split yields the clips that replaced it."""
        resolved_ids = []
        for clip_id in clip_ids:
            if clip_id in self._row_indices:
                resolved_ids.append(clip_id)
            elif span := self._replaced_spans.get(clip_id):
                successors = list(filter(span.overlaps_clip, self.get_source_segments(span.source_id)))
                untrimmed = [clip for clip in successors if "trimmed" not in clip["reasons"]]
                resolved_ids += [clip["clip_id"] for clip in untrimmed or successors]
        return self.get_clips(dict.fromkeys(resolved_ids))

    def get_source(self, clip: ClipRow) -> SourceRow:
        """Return the metadata of the video that `clip` was cut from."""
        return read_row(self._sources, clip["source_row"])

    def get_source_segments(self, source_id: str) -> list[ClipRow]:
        """Return all rows of a source, kept or not, ordered by time."""
        return self.get_clips(self.columns["clip_id"][self.columns["source_id"] == source_id])
