"""Segmentation, ranking and split assignment."""

import operator
import os
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curation.measure.columns import TIME_COLUMN, DetectionColumn, ShotColumn
from curation.measure.measurements import SourceMeasurements
from curation.select import balance, parallel
from curation.select.cache import SegmentRequest, update_segment_cache
from curation.select.duplicates.match import DuplicateMatch
from curation.select.duplicates.search import find_duplicate_matches
from curation.select.frame_labels import label_frames
from curation.select.ranking import DuplicateIndex, mark_duplicates, mark_over_limits, resolve_long_segments
from curation.select.rules import SelectionRules
from curation.select.segments import SegmentationInput, segment_sources, split_segments
from curation.select.splits import assign_splits
from tests.support import FPS, read_source_rows
from tiktok3k.dataset.embeddings import SEGMENT_CACHE_FILE
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.vision.trajectory import POSE_HZ, compute_box_tracks, compute_torso_length

DURATION_S = 5
SOURCE_ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "source_id": st.sampled_from("abcdefghij"),
            "creator": st.sampled_from([None, None, "ann", "@Ann", "bo", "cy"]),
            "asked_split": st.sampled_from([None, None, None, "train", "test"]),
        }
    ),
    max_size=14,
)
DUPLICATE_PAIRS = st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from("fghij")), max_size=4)


def assign_splits_twice(old_rows, new_rows, duplicate_pairs):
    """Return the splits of `old_rows` by index and by source id, and those after `new_rows` are added."""
    rules = SelectionRules(val_share=0.3, test_share=0.3)
    old_splits = assign_splits(dict(enumerate(old_rows)), duplicate_pairs, {}, rules)
    stored_splits = {old_rows[index]["source_id"]: split for index, split in old_splits.items() if split}
    rows, rules = dict(enumerate(old_rows + new_rows)), SelectionRules(val_share=0, test_share=0.9)
    return old_splits, stored_splits, assign_splits(rows, duplicate_pairs, stored_splits, rules)


@given(SOURCE_ROWS, SOURCE_ROWS, DUPLICATE_PAIRS)
def test_splits_are_stable_when_each_source_has_one_creator(old_rows, new_rows, duplicate_pairs):
    creators = {}
    for row in old_rows + new_rows:
        row["creator"] = creators.setdefault(row["source_id"], row["creator"])
    old_splits, _, new_splits = assign_splits_twice(old_rows, new_rows, duplicate_pairs)
    assert all(new_splits[index] == split for index, split in old_splits.items() if split)


@given(SOURCE_ROWS, SOURCE_ROWS, DUPLICATE_PAIRS)
def test_splits_follow_requests_and_never_leak(old_rows, new_rows, duplicate_pairs):
    _, stored_splits, new_splits = assign_splits_twice(old_rows, new_rows, duplicate_pairs)
    splits_by_key = defaultdict(set)
    for index, row in enumerate(old_rows + new_rows):
        if split := new_splits[index]:
            assert split == (stored_splits.get(row["source_id"]) or row["asked_split"] or split)
            splits_by_key[row["source_id"]].add(split)
            splits_by_key[(row["creator"] or str(index)).lstrip("@").lower()].add(split)
    assert all(len(splits) == 1 for splits in splits_by_key.values())
    assert all(len(splits_by_key[first] | splits_by_key[second]) <= 1 for first, second in duplicate_pairs)


def test_splits_are_stable_when_rows_of_one_source_name_different_creators():
    values = [("a", "bo", "train"), ("b", None, "test"), ("b", "bo", None)]
    rows = dict(enumerate(dict(zip(("source_id", "creator", "asked_split"), x, strict=True)) for x in values))
    splits = assign_splits(rows, [], {}, SelectionRules())
    assert assign_splits(rows, [], {"a": splits[0], "b": splits[1]}, SelectionRules()) == splits


def build_clip(name, **overrides):
    return {
        "clip_id": name,
        "source_id": name,
        "source_row": 0,
        "start_s": 0,
        "end_s": 12,
        "width": 720,
        "height": 1280,
        "sharpness": 0.3,
        "text_in_picture": 0,
        "scene_hash": None,
        "reasons": [],
        **overrides,
    }


def test_mark_duplicates_keeps_the_best_clip():
    clips = [
        build_clip("small", width=360),
        build_clip("best"),
        build_clip("watermarked", text_in_picture=0.01),
        build_clip("short overlap"),
    ]
    matches = [DuplicateMatch("best", other, 0, 12, 0) for other in ("small", "watermarked")]
    mark_duplicates(clips, DuplicateIndex([*matches, DuplicateMatch("best", "short overlap", 9, 12, -9)]))
    assert [clip.get("duplicate_of") for clip in clips] == ["best", None, "best", None]


def test_mark_duplicates_keeps_one_of_many_duplicates():
    random = np.random.default_rng(0)
    original = 128 + 3 * random.normal(size=(144, 8, 8)).cumsum(0)
    fingerprints = original + random.normal(0, 0.2, (40, 144, 8, 8))
    clips = [build_clip(f"{index:02d}", sharpness=random.random()) for index in range(40)]
    matches = find_duplicate_matches([clip["source_id"] for clip in clips], fingerprints)
    mark_duplicates(clips, DuplicateIndex(matches))
    assert [clip for clip in clips if not clip["reasons"]] == [max(clips, key=lambda clip: clip["sharpness"])]


def test_target_balances_creators():
    qualities = [0.9, 0.88, 0.8, 0.3]
    clips = [build_clip(str(index), quality=value, source_row=index) for index, value in enumerate(qualities)]
    mark_over_limits(
        clips, [{"creator": name} for name in ("ann", "ann", "bo", "cy")], SelectionRules(target=2)
    )
    assert [clip["reasons"] for clip in clips] == [[], ["over_target"], [], ["over_target"]]


CANDIDATES = st.lists(
    st.fixed_dictionaries(
        {
            "genre": st.sampled_from(["ballet", "Ballet", "tap", None]),
            "setting": st.sampled_from(["indoor", "outdoor"]),
            "creator": st.sampled_from(["ann", "@Ann", "bo", None]),
            "quality": st.floats(0.05, 1),
            "approved": st.sampled_from([False, False, False, True]),
        }
    ),
    max_size=25,
)


def apply_limits(candidates, **rules):
    clips = [build_clip(str(index), source_row=index, **values) for index, values in enumerate(candidates)]
    mark_over_limits(clips, [{"creator": clip["creator"]} for clip in clips], SelectionRules(**rules))
    return [clip for clip in clips if not clip["reasons"]], [clip for clip in clips if clip["reasons"]]


@given(CANDIDATES, st.integers(0, 25))
def test_balance_fills_the_target_with_equal_cells(candidates, target):
    def get_cell(clip):
        return (clip["genre"] or "").lower(), clip["setting"]

    candidates = [values | {"approved": False} for values in candidates]
    kept, rejected = apply_limits(candidates, target=target, balance=("genre", "setting"))
    assert len(kept) == min(target, len(candidates))
    counts = Counter(map(get_cell, kept))
    for clip in rejected:
        assert counts[get_cell(clip)] >= max(counts.values(), default=0) - 1


@given(CANDIDATES, st.none() | st.integers(0, 25), st.integers(1, 4))
def test_creator_limit_holds_except_for_approved_clips(candidates, target, limit):
    kept, rejected = apply_limits(candidates, target=target, balance=("genre",), max_per_creator=limit)
    for names in (("ann", "@Ann"), ("bo",)):
        approvals = [clip["approved"] for clip in kept if clip["creator"] in names]
        assert len(approvals) <= limit or all(approvals)
    for clip in rejected:
        if clip["reasons"] == ["over_creator_limit"]:
            names = ("bo",) if clip["creator"] == "bo" else ("ann", "@Ann")
            assert clip["creator"]
            assert not clip["approved"]
            assert sum(other["creator"] in names for other in kept) >= limit
        else:
            assert (clip["reasons"], len(kept)) == (["over_target"], target)
            assert not clip["approved"] or all(other["approved"] for other in kept)


@pytest.fixture(scope="module")
def measurements(ingested_dataset):
    """Of one dancer, for `DURATION_S`."""
    source_id = read_source_rows(ingested_dataset)[0]["source_id"]
    return SourceMeasurements.from_file(DatasetDirectory.from_path(ingested_dataset), source_id)


def repeat_measurements(measurements, repeat_count):
    """Return `measurements` repeated `repeat_count` times, as one shot."""

    def repeat_array(array):
        return np.concatenate([array] * repeat_count)

    frame_count = DURATION_S * FPS * repeat_count
    detections, shots = repeat_array(measurements.detections), measurements.shots[:1].copy()
    detections[:, TIME_COLUMN] += DURATION_S * np.arange(repeat_count).repeat(len(measurements.detections))
    shots[:, ShotColumn.SPAN] = 0, frame_count
    return replace(
        measurements,
        times=np.arange(frame_count + 1) / FPS,
        blank=repeat_array(measurements.blank),
        repeated=repeat_array(measurements.repeated),
        damaged=repeat_array(measurements.damaged),
        camera=repeat_array(measurements.camera),
        shots=shots,
        detections=detections,
        pose_times=np.arange(DURATION_S * POSE_HZ * repeat_count) / POSE_HZ,
        keypoints=repeat_array(measurements.keypoints),
        torso_colors=repeat_array(measurements.torso_colors),
    )


def list_segments(measurements, start_s=None, end_s=None):
    return segment_sources(
        [SegmentationInput("source", measurements, [(start_s, end_s, None)])], max_seconds=20
    )


@pytest.mark.parametrize("repeat_count", [5, 9, 13, 30])
def test_long_shot_becomes_clips_of_10_to_20_seconds(measurements, repeat_count):
    repeated = repeat_measurements(measurements, repeat_count)
    parents = [row | {"parent_clip_id": row["clip_id"]} for row in list_segments(repeated)]
    parts = split_segments([(parent, repeated) for parent in parents], max_seconds=20)
    segments = [row | {"reasons": []} for row in parents + parts]
    for long_share, min_duration_s, max_duration_s in ((0, 10, 20), (1, 20, 60)):
        durations_s = [
            clip["end_s"] - clip["start_s"] for clip in resolve_long_segments(segments, long_share)
        ]
        assert sum(durations_s) == pytest.approx(DURATION_S * repeat_count)
        assert min_duration_s - 0.05 <= min(durations_s) <= max(durations_s) <= max_duration_s + 0.05


@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from([3, 7.5, 20, 70]), st.sets(st.sampled_from("abc"))), max_size=4))
def test_updated_segment_cache_equals_a_new_one(measurements, tmp_path_factory, steps):
    dataset = DatasetDirectory.ensure_dataset(tmp_path_factory.mktemp("dataset"))
    for source_id, repeat_count in zip("abc", (1, 2, 13), strict=True):
        source = repeat_measurements(measurements, repeat_count)
        replace(source, fingerprint=source.fingerprint[:0]).write_file(dataset, source_id)

    def update_cache(max_seconds, source_ids):
        requests = dict.fromkeys(source_ids, SegmentRequest([(None, None, None)], [], [], None))
        return update_segment_cache(dataset, requests, [], max_seconds).segments.sort_by("clip_id")

    update_cache(20, "ac")
    tables = [update_cache(*step) for step in steps]
    for step, table in zip(steps, tables, strict=True):
        (dataset.catalog_directory / SEGMENT_CACHE_FILE).unlink()
        assert table.equals(update_cache(*step))


def test_scores_do_not_depend_on_the_batch(measurements):
    repeated = repeat_measurements(measurements, 2)
    repeated.keypoints[10] = 0
    sources = [
        SegmentationInput(str(index), source, [(start_s, end_s, None)])
        for index, source in enumerate((measurements, repeated))
        for start_s, end_s in ((0, 3), (1, 4), (2, 2.1), (None, None))
    ]
    assert segment_sources(sources, 20) == [x for source in sources for x in segment_sources([source], 20)]


@given(st.integers(1, 20), st.integers(0, 100))
def test_each_box_encloses_its_pose_inside_the_image(pose_count, seed):
    random = np.random.default_rng(seed)
    keypoints = random.normal(300, 60, (3, pose_count, 33, 3))
    times_s, sizes = random.random((3, pose_count)), random.integers(300, 600, (3, 2))
    tracks = compute_box_tracks(times_s, keypoints, compute_torso_length(keypoints), sizes)
    for track, clip_times_s, clip_keypoints, size in zip(tracks, times_s, keypoints, sizes, strict=True):
        rows, xy = np.reshape(track, (-1, 5)), clip_keypoints[:: POSE_HZ // 2, :, :2].clip(0, size).round()
        np.testing.assert_array_equal(rows[:, 0], clip_times_s[:: POSE_HZ // 2])
        assert (rows[:, 1:3] <= xy.min(1)).all()
        assert (xy.max(1) <= rows[:, 3:]).all()
        assert (rows[:, 3:] <= size).all()


def test_child_processes_keep_the_order_and_the_errors_of_batches(monkeypatch):
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)
    batches = [str(number) for number in range(2 * parallel.MIN_BATCHES_PER_PROCESS + 1)]
    assert parallel.map_batches(int, batches) == list(range(len(batches)))
    assert os.getpid() not in parallel.map_batches(operator.call, [os.getpid] * len(batches))
    with pytest.raises(ValueError, match="'text'"):
        parallel.map_batches(int, [*batches, "text"])


def test_segment_ends_at_a_change_of_person_but_not_at_a_false_detection(measurements):
    repeated = repeat_measurements(measurements, 3)
    repeated.detections[3, DetectionColumn.SECONDARY_SCORE] = 0.95
    repeated.detections[12, DetectionColumn.SCORE] = 0
    assert [segment["frame_reason"] for segment in list_segments(repeated)] == [""]
    repeated.keypoints[44], repeated.torso_colors[45:] = 0, (250, 30, 30)
    assert [segment["frame_reason"] for segment in list_segments(repeated)] == ["", "no_person", ""]


def test_motion_score_is_scaled_down_for_a_segment_shorter_than_the_window(measurements):
    [segment, _] = list_segments(measurements, 0, 2.25)
    motion = label_frames(measurements).motion[measurements.pose_times < 2.25]
    assert segment["motion"] == pytest.approx(0.75 * motion.mean(), abs=1e-3)


def test_requested_span_bounds_the_clip(measurements):
    segments = [(row["start_s"], row["frame_reason"]) for row in list_segments(measurements, 0.5, 4.5)]
    assert segments == [(0, "outside_span"), (0.5, ""), (4.5, "outside_span")]


def test_cells_match_manifest_spellings_to_predicted_labels():
    row = {"genre": "Hip-Hop", "outfit": "tshirt", "license": "CC-BY"}
    assert balance.get_cell({}, row, list(row), {"outfit": ["T-shirt"]}) == ("hip hop", "t-shirt", "cc-by")
    assert balance.get_cell({}, {"genre": "KPop"}, ["genre"], {}) == ("k-pop",)
