"""Assigns sources (input videos) to train, val and test, so that no creator or footage is in two splits.

A source has a row for each time that the manifest (the user's list of inputs) names it, and `asked_split`
is the split that the row requests. A candidate is a clip (a `Segment` record) that no filter rule has
rejected so far. A row links two splits if, for example, its creator is in one and a duplicate
of its video in another.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from curation.identity import normalize_creator
from curation.select.ranking import DuplicateIndex
from curation.select.records import Segment
from curation.select.rules import SelectionRules
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import SPLITS, DatasetDirectory, is_unfiltered
from tiktok3k.dataset.records import SourceRow
from tiktok3k.storage.atomic import read_json, write_json
from tiktok3k.storage.hashing import compute_short_hash

_SPLITS_FILE = "splits.json"


def read_splits(dataset: DatasetDirectory) -> dict[str, str]:
    """Return the split of every source that ever had one, also of those that have left the manifests."""
    if (path := dataset.root / _SPLITS_FILE).exists():
        return read_json(path)
    if not (dataset.catalog_directory / catalog.SOURCES_FILE).exists():
        return {}
    rows = catalog.read_sources(dataset, ["source_id", "split"]).to_pylist()  # version 0.1.0 had no JSON
    return {row["source_id"]: row["split"] for row in rows if row["split"]}


def write_splits(dataset: DatasetDirectory, splits: Mapping[str, str]) -> None:
    """Store `splits`, by source id."""
    write_json(dataset.root / _SPLITS_FILE, splits)


def assign_clip_splits(
    candidates: Sequence[Segment],
    sources: Sequence[SourceRow],
    duplicates: DuplicateIndex,
    stored_splits: Mapping[str, str],
    rules: SelectionRules,
) -> dict[int, str | None]:
    """Return the split of each source row, and reject the candidates whose row would link two splits."""
    pairs = {(match.first, match.second) for clip in candidates for match in duplicates.find_matches(clip)}
    rows = {clip["source_row"]: sources[clip["source_row"]] for clip in candidates}
    splits = assign_splits(rows, pairs, stored_splits, rules)
    # A row that was ingested with `--no-filter`, which skips the filter rules, keeps its split in a conflict.
    # Its duplicates in other splits are rejected.
    fixed_splits = {}
    for index, row in rows.items():
        if is_unfiltered(row):
            splits[index] = splits[index] or row["split"] or row["asked_split"] or "train"
            fixed_splits[row["source_id"]] = splits[index]
    for clip in candidates if fixed_splits else ():
        split, matches = splits[clip["source_row"]], duplicates.find_matches(clip)
        if clip["source_id"] not in fixed_splits and any(
            fixed_splits.get(x.second, split) != split for x in matches
        ):
            clip["reasons"] = ["links_splits"]
    for index, split in splits.items():
        sources[index]["split"] = split or sources[index]["split"]
    for clip in candidates:
        if not splits[clip["source_row"]]:
            clip["reasons"] = ["links_splits"]
    return splits


def assign_splits(
    rows: Mapping[int, SourceRow],
    duplicate_pairs: Iterable[tuple[str, str]],
    stored_splits: Mapping[str, str],
    rules: SelectionRules,
) -> dict[int, str | None]:
    """Return each row's split, or None if it would link two. A source in `stored_splits` keeps its split."""
    duplicates = defaultdict(set)
    for first, second in duplicate_pairs:
        duplicates[first].add(second)
        duplicates[second].add(first)
    requested_splits = {(row["source_id"], row["asked_split"]) for row in rows.values()}
    groups, get_creator_key = _DisjointSet(), cache(normalize_creator)
    group_keys: dict[int, str] = {}

    def add_rows(indices: Iterable[int]) -> None:
        for index in indices:
            row, source_id = rows[index], rows[index]["source_id"]
            split = stored_splits.get(source_id) or row["asked_split"]
            if row["asked_split"] not in (None, split) and (source_id, split) in requested_splits:
                continue  # two rows of one source disagree
            keys = [source_id, creator] if (creator := get_creator_key(row["creator"])) else [source_id]
            if groups.union_keys(keys, duplicates.get(source_id, ()), split):
                group_keys[index] = source_id

    first_indices: dict[str, int] = {}
    for index in sorted(rows, key=lambda index: (not rows[index]["asked_split"], index)):
        first_indices.setdefault(rows[index]["source_id"], index)

    def get_priority(index: int) -> tuple[int, bool, str, int]:
        """Where stored splits conflict, test takes precedence over val, and val over train.

        A source's further rows come last, so that a second creator does not displace another source.
        """
        row = rows[index]
        is_first_row = first_indices[row["source_id"]] == index
        rank = -SPLITS.index(stored_splits.get(row["source_id"], "train")) if is_first_row else 1
        return rank, not row["asked_split"], row["source_id"], index

    indices = sorted(rows, key=get_priority)
    add_rows(index for index in indices if rows[index]["source_id"] in stored_splits)
    # A source that has left the manifests still determines the split of its duplicates.
    for source_id in sorted((duplicates.keys() & stored_splits.keys()) - first_indices.keys()):
        groups.union_keys([source_id], set(), stored_splits[source_id])
    add_rows(index for index in indices if rows[index]["source_id"] not in stored_splits)
    roots = {index: groups.find_root(key) for index, key in group_keys.items()}
    _draw_splits(sorted(set(roots.values()) - set(groups.splits)), groups.splits, rules)
    return {index: groups.splits[roots[index]] if index in roots else None for index in rows}


def _draw_splits(roots: Sequence[str], splits: dict[str, str], rules: SelectionRules) -> None:
    """Add a split for each of `roots` to `splits`, by its hash. Train is not left empty by chance."""
    held_out_fraction = rules.val_share + rules.test_share
    for root in roots:
        uniform = int(compute_short_hash("split", root), 16) / 2**64
        held_out_split = "val" if uniform < rules.val_share else "test"
        splits[root] = held_out_split if uniform < held_out_fraction else "train"
    if roots and "train" not in splits.values() and held_out_fraction < 1:
        splits[roots[0]] = "train"


class _DisjointSet:
    """Groups of creators and sources. The root is the smallest key, so the order of unions is irrelevant."""

    def __init__(self) -> None:
        self.splits: dict[str, str] = {}
        """By root."""
        self._parents: dict[str, str] = {}

    def find_root(self, key: str) -> str:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents[parent]
            key = parent
        return key

    def union_keys(self, keys: list[str], duplicate_ids: Iterable[str], split: str | None) -> bool:
        """Merge `keys` with the known `duplicate_ids`. If their splits conflict, only return False."""
        parents = self._parents
        if duplicate_ids:
            keys = [*keys, *(x for x in duplicate_ids if x in parents)]
        roots = [self.find_root(key) if key in parents else key for key in keys]
        for root in roots:
            if (root_split := self.splits.get(root)) and split and root_split != split:
                return False
            split = split or root_split
        new_root = min(roots)
        for root in roots:
            parents[root] = new_root
            self.splits.pop(root, None)
        if split:
            self.splits[new_root] = split
        return True
