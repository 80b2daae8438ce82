"""Duplicate search on reposts that are cropped, zoomed or played at another speed."""

import functools
import shutil
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from curation.ingest import run_ingest
from curation.measure.measurements import (
    EXCLUDED_VIDEO_ID_PREFIX,
    FINGERPRINT_HZ,
    DancerTrack,
    get_measurements_path,
    list_measured_sources,
    read_arrays,
    read_dancer_track,
    write_arrays,
    write_tombstone_fingerprint,
)
from curation.measure.worker import measure_video
from curation.select.cache import read_duplicate_matches, update_segment_cache
from curation.select.duplicates import candidates, incremental
from curation.select.duplicates.match import DuplicateMatch
from curation.select.duplicates.neighbors import PreviousSearch, compute_lsh_signatures, find_similar_pairs
from curation.select.duplicates.search import find_duplicate_matches
from curation.select.ranking import DuplicateIndex, mark_duplicates
from curation.select.rules import SelectionRules
from tests.support import (
    create_solo_scene,
    read_clip_rows,
    read_source_rows,
    run_ffmpeg,
    skip_without_programs,
    write_video,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.geometry import Size
from tiktok3k.vision.landmarks import LANDMARKS
from tiktok3k.vision.trajectory import POSE_HZ

RELEASE_ARCHIVE = Path(__file__).parent.parent / "fixtures/release-0.1.0.tar.xz"
SIZE = Size(72, 128)
RENDER_FPS = 15
DURATION_S = 8


@functools.cache
def render_dance(motion=1, room=1, appearance=1, start_s=0):
    """Return the gray frames of a synthetic dance."""
    scene = SyntheticScene(room, [SyntheticDancer(motion, height=0.7, appearance_seed=appearance)], SIZE)
    frames = scene.iter_frames(DURATION_S, RENDER_FPS, start_s)
    return np.array([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames], np.float32)


def compute_fingerprint(frames, speed=1.0, zoom=1.0, position=(0.5, 0.5), is_mirrored=False, trim_s=0.0):
    """Return the fingerprint of a repost of `frames`. `position` is that of the crop, from 0 to 1."""
    width, height = (round(side / zoom) for side in SIZE)
    x, y = round((SIZE.width - width) * position[0]), round((SIZE.height - height) * position[1])
    crops = frames[:, y : y + height, x : x + width]
    cells = np.array([cv2.resize(crop, (8, 8), interpolation=cv2.INTER_AREA).ravel() for crop in crops])
    frame_count = int((len(frames) / RENDER_FPS - trim_s) / speed * FINGERPRINT_HZ)
    indices = (trim_s + (np.arange(frame_count) + 0.5) / FINGERPRINT_HZ * speed) * RENDER_FPS
    columns = [np.interp(indices, np.arange(len(frames)), column) for column in cells.T]
    fingerprint = np.stack(columns, -1).reshape(-1, 8, 8).astype(np.float16)
    return fingerprint[..., ::-1] if is_mirrored else fingerprint


def build_track(motion=1, appearance=1, speed=1.0):
    dancer = SyntheticDancer(motion, height=0.7, appearance_seed=appearance)
    times_s = np.arange(0, DURATION_S / speed, 1 / POSE_HZ)
    keypoints = np.zeros((len(times_s), len(LANDMARKS), 3))
    for index, time_s in enumerate(times_s):
        for name, (x, y, _) in dancer.compute_joint_positions(time_s * speed, SIZE).items():
            if name in LANDMARKS:
                keypoints[index, LANDMARKS.index(name)] = x / SIZE.width, y / SIZE.height, 1
    return DancerTrack(times_s, keypoints, np.tile(dancer.get_part_color("torso"), (len(times_s), 1)))


def find_pair_matches(first, second, tracks=(DancerTrack(), DancerTrack())):
    return find_duplicate_matches(
        ["a", "b"], [first, second], dict(zip("ab", tracks, strict=True)).__getitem__
    )


def build_clip(source_id, start_s, end_s, width):
    return {
        "clip_id": source_id,
        "source_id": source_id,
        "source_row": 0,
        "start_s": start_s,
        "end_s": end_s,
        "width": width,
        "height": 1280,
        "sharpness": 0.3,
        "text_in_picture": 0,
        "reasons": [],
    }


@settings(max_examples=40)
@given(
    speed=st.floats(0.75, 1.5),
    zoom=st.floats(1, 1.3),
    position=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    is_mirrored=st.booleans(),
    trim_s=st.floats(0, 1.5),
)
def test_repost_is_matched_with_its_time_mapping(speed, zoom, position, is_mirrored, trim_s):
    repost = compute_fingerprint(render_dance(), speed, zoom, position, is_mirrored, trim_s)
    matches = find_pair_matches(compute_fingerprint(render_dance()), repost)
    assert sum(match.end_s - match.start_s for match in matches) >= 0.8 * (DURATION_S - trim_s)
    for match in matches:
        for time_s in (match.start_s, match.end_s):
            assert match.map_time(time_s) == pytest.approx((time_s - trim_s) / speed, abs=0.2)


@given(st.floats(0, 100), st.floats(-100, 100), st.floats(0.5, 2), st.floats(0, 100))
def test_swap_videos_inverts_the_time_mapping(start_s, shift_s, speed, time_s):
    match = DuplicateMatch("a", "b", start_s, start_s + 5, shift_s, speed)
    assert match.swap_videos().map_time(match.map_time(time_s)) == pytest.approx(time_s, abs=1e-9)
    assert match.swap_videos().swap_videos()[2:] == pytest.approx(match[2:], abs=1e-9)


@given(st.lists(st.integers(0, 29), max_size=4), st.sampled_from([0, 3]))
def test_short_videos_have_no_matches(frame_counts, amplitude):
    frames = 128 + amplitude * np.random.default_rng(0).normal(size=(29, 8, 8)).cumsum(0)
    assert (
        find_duplicate_matches(
            list(map(str, range(len(frame_counts)))), [frames[:count] for count in frame_counts]
        )
        == []
    )


def test_static_videos_of_one_room_have_no_matches():
    noise = np.random.default_rng(0).normal(0, 0.3, (2, 120, 8, 8))
    assert find_pair_matches(*(compute_fingerprint(render_dance())[0] + noise)) == []


@pytest.mark.parametrize(("speed", "zoom"), [(1, 1), (1.2, 1.2)])
@pytest.mark.parametrize(
    "dance",
    [{"motion": 2}, {"start_s": DURATION_S}, {"room": 2}, {"room": 2, "appearance": 2}],
    ids=["other dance", "later range", "other room", "other room and dancer"],
)
def test_other_footage_is_not_matched_even_without_tracks(dance, speed, zoom):
    other = compute_fingerprint(render_dance(**dance), speed, zoom)
    assert find_pair_matches(compute_fingerprint(render_dance()), other) == []


@pytest.mark.parametrize(("speed", "zoom"), [(1, 1), (1.2, 1.2)])
@pytest.mark.parametrize(("appearance", "other_appearance"), [(1, 2), (1, 4), (0, 5)])
def test_torso_color_separates_dancers_of_one_choreography(appearance, other_appearance, speed, zoom):
    """The fingerprints show the same footage, so only the tracks can reject the pair."""
    fingerprints = compute_fingerprint(render_dance()), compute_fingerprint(render_dance(), speed, zoom)
    track = build_track(appearance=appearance)
    assert find_pair_matches(*fingerprints, (track, build_track(appearance=appearance, speed=speed)))
    assert not find_pair_matches(
        *fingerprints, (track, build_track(appearance=other_appearance, speed=speed))
    )


def test_color_filter_does_not_reject_a_repost():
    original, repost = compute_fingerprint(render_dance()), compute_fingerprint(render_dance(), 1.2, 1.2)
    track = build_track(speed=1.2)
    tracks = build_track(), track._replace(colors=0.6 * track.colors + 90)
    assert len(find_pair_matches(original, 0.6 * repost + 90, tracks)) == 1


def test_pose_decides_a_moderate_motion_correlation():
    original = compute_fingerprint(render_dance())
    other = compute_fingerprint(render_dance(motion=2), 1.2, 1.2)
    repost = compute_fingerprint(render_dance(), 1.2, 1.2) + 0.4 * (other - other.mean(0))
    assert find_pair_matches(original, repost, (build_track(), build_track(speed=1.2)))
    assert not find_pair_matches(original, repost, (build_track(), build_track(motion=2, speed=1.2)))


def test_each_part_of_a_compilation_is_matched():
    dances = [render_dance(), render_dance(motion=2), render_dance(start_s=DURATION_S)]
    original = compute_fingerprint(np.concatenate([dances[0], dances[2]]))
    repost = compute_fingerprint(np.concatenate(dances[::-1]), 1.25, 1.2)
    first, second = find_pair_matches(original, repost)
    assert (first.start_s, first.end_s, first.map_time(4)) == pytest.approx((0, 8, 20 / 1.25), abs=0.7)
    assert (second.start_s, second.end_s, second.map_time(12)) == pytest.approx((8, 16, 4 / 1.25), abs=0.7)


def test_neighbor_search_finds_planted_pairs_across_groups_only():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(20_000, 60))
    vectors[-200:] = vectors[:200] + 0.3 * random.normal(size=(200, 60))
    groups = np.arange(len(vectors))
    groups[-100:] = groups[100:200]
    pairs, _ = find_similar_pairs(vectors, compute_lsh_signatures(vectors), groups, min_cosine=0.85)
    assert len(pairs) >= 95  # the search is approximate
    assert set(map(tuple, pairs.tolist())) <= {(index, 19_800 + index) for index in range(100)}


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0, 0.005, 0.05, 0.5, 1]), st.sampled_from([1, 500]))
def test_neighbor_search_after_insertions_equals_a_full_one(seed, new_fraction, pair_stride):
    random = np.random.default_rng(seed)
    # Clusters are larger than NEIGHBOR_COUNT, so that insertions separate some former neighbors.
    vectors = random.normal(size=(3, 60)).repeat(150, 0) + 0.5 * random.normal(size=(450, 60))
    arrays = vectors, compute_lsh_signatures(vectors), random.integers(0, 50, len(vectors))
    is_new = random.random(len(vectors)) < new_fraction
    old_pairs, _ = find_similar_pairs(*(array[~is_new] for array in arrays), 0.65)
    previous = PreviousSearch(is_new, np.flatnonzero(~is_new)[old_pairs[::pair_stride]])
    known_pairs = set(map(tuple, previous.pairs.tolist()))
    all_pairs, _ = find_similar_pairs(*arrays, 0.65)
    expected = [[a, b] for a, b in all_pairs.tolist() if is_new[a] or is_new[b] or (a, b) in known_pairs]
    assert pair_stride > 1 or len(expected) == len(all_pairs)
    assert find_similar_pairs(*arrays, 0.65, previous)[0].tolist() == expected


@functools.cache
def build_video_arrays(index):
    """Return the measurements of one of six videos: three versions of two dances."""
    motion, speed = 1 + index % 2, (1, 1, 1.2)[index // 2]
    track = build_track(motion, appearance=1 + (index == 2), speed=speed)  # only a tombstone matches video 2
    fingerprint = compute_fingerprint(render_dance(motion), speed, speed)
    return {"fingerprint": fingerprint, "pose_times": track[0], "points": track[1], "colours": track[2]}


def change_video(dataset, action, index):
    name = str(index)
    if action == "add":
        write_arrays(dataset, name, build_video_arrays(index))
    elif action == "delete":
        get_measurements_path(dataset, EXCLUDED_VIDEO_ID_PREFIX + name).unlink(missing_ok=True)
    elif name in list_measured_sources(dataset):
        write_tombstone_fingerprint(dataset, name)
    if action != "add":
        get_measurements_path(dataset, name).unlink(missing_ok=True)


def update_matches(dataset):
    return incremental.update_duplicate_matches(dataset, dict.fromkeys(list_measured_sources(dataset)))


def read_search_caches(dataset):
    return {path.name: dict(np.load(path)) for path in dataset.catalog_directory.glob("*.npz")}


@pytest.fixture
def searched_dataset(tmp_path):
    dataset = DatasetDirectory.ensure_dataset(tmp_path)
    for index in (0, 1, 4):
        change_video(dataset, "add", index)
    update_matches(dataset)
    return dataset


VIDEO_CHANGES = st.tuples(st.sampled_from(["add", "add", "remove", "delete"]), st.integers(0, 5))


@settings(max_examples=12)
@given(st.lists(st.lists(VIDEO_CHANGES, min_size=1, max_size=3), min_size=1, max_size=3))
def test_incremental_search_equals_a_full_one_and_retains_nothing_else(tmp_path_factory, steps):
    dataset = DatasetDirectory.ensure_dataset(tmp_path_factory.mktemp("dataset"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(candidates, "REFERENCE_WINDOW_COUNT", 50)  # each video raises the threshold
        for changes in ([("add", 0), ("add", 3), ("add", 4)], *steps):
            for change in changes:
                change_video(dataset, *change)
            matches = update_matches(dataset)
        names = sorted(
            list_measured_sources(dataset), key=lambda x: (x.removeprefix(EXCLUDED_VIDEO_ID_PREFIX), x)
        )
        fingerprints = [read_arrays(dataset, name, ["fingerprint"])["fingerprint"] for name in names]
        read_track = functools.partial(read_dancer_track, dataset)
        assert matches == find_duplicate_matches(names, fingerprints, read_track)
        caches = read_search_caches(dataset)
        shutil.rmtree(dataset.catalog_directory)
        update_matches(dataset)
        np.testing.assert_equal(caches, read_search_caches(dataset))


@pytest.mark.parametrize(("action", "index", "indexed_count"), [("add", 5, 1), ("remove", 1, 0)])
def test_search_reads_only_the_changed_video_and_its_candidates(
    searched_dataset, monkeypatch, action, index, indexed_count
):
    change_video(searched_dataset, action, index)
    monkeypatch.setattr(incremental, "read_arrays", read_file := Mock(wraps=read_arrays))
    monkeypatch.setattr(incremental, "find_candidates", find := Mock(wraps=candidates.find_candidates))
    assert ("0", "4") in [match[:2] for match in update_matches(searched_dataset)]
    assert {call.args[1].removeprefix(EXCLUDED_VIDEO_ID_PREFIX) for call in read_file.mock_calls} == {
        "1",
        str(index),
    }
    assert find.call_count == indexed_count


@pytest.mark.parametrize("file_name", [incremental.INDEX_FILE, incremental.SEARCH_FILE])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 1])
def test_corrupt_search_cache_is_rebuilt(searched_dataset, file_name, kept_fraction):
    data = bytearray((path := searched_dataset.catalog_directory / file_name).read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data[: int(len(data) * kept_fraction)])
    change_video(searched_dataset, "add", 5)
    assert [match[:2] for match in update_matches(searched_dataset)] == [("0", "4"), ("1", "5")]


@pytest.mark.parametrize(("speed", "shared_s", "expected"), [(1.5, 6.5, "a"), (0.75, 5.5, None)])
def test_duplicate_overlap_accounts_for_speed(speed, shared_s, expected):
    """Half of the 12 s clip is 6 s of its own time, whatever that lasts in the repost."""
    clips = [build_clip("a", 0, 12, width=720), build_clip("b", 0, 20, width=360)]
    mark_duplicates(clips, DuplicateIndex([DuplicateMatch("a", "b", 0, shared_s, 0, speed)]))
    assert [clip.get("duplicate_of") for clip in clips] == [None, expected]


@pytest.fixture
def released_dataset(tmp_path):
    shutil.unpack_archive(RELEASE_ARCHIVE, tmp_path)
    return DatasetDirectory.from_path(tmp_path / "dataset")


def test_released_tombstone_matches_a_repost(released_dataset):
    [name] = [
        name for name in list_measured_sources(released_dataset) if name.startswith(EXCLUDED_VIDEO_ID_PREFIX)
    ]
    fingerprint = load_file(released_dataset.measurements_directory / f"{name}.safetensors")["fingerprint"]
    cells = fingerprint.reshape(-1, 64).astype(np.float32)
    slower = cv2.resize(cells, None, fx=1, fy=1 / 0.8).reshape(-1, 8, 8)[..., ::-1]
    empty_track = {"pose_times": np.zeros(0), "points": np.zeros((0, 33, 3)), "colours": np.zeros((0, 3))}
    write_arrays(released_dataset, "repost", {"fingerprint": slower, **empty_track})
    [match] = update_segment_cache(released_dataset, {}, [name, "repost"], 20).matches
    assert (match.first, match.second, match.speed) == (name, "repost", pytest.approx(0.8, abs=0.02))


def test_tombstone_keeps_no_pose_or_color(released_dataset):
    source_id = min(
        name
        for name in list_measured_sources(released_dataset)
        if not name.startswith(EXCLUDED_VIDEO_ID_PREFIX)
    )
    write_tombstone_fingerprint(released_dataset, source_id)
    arrays = load_file(
        released_dataset.measurements_directory / f"{EXCLUDED_VIDEO_ID_PREFIX}{source_id}.safetensors"
    )
    assert [name for name, array in arrays.items() if array.size] == ["fingerprint"]


def test_cached_matches_of_the_previous_matcher_are_read_and_replaced(tmp_path):
    dataset, names = (
        DatasetDirectory.ensure_dataset(tmp_path),
        [f"{EXCLUDED_VIDEO_ID_PREFIX}a", f"{EXCLUDED_VIDEO_ID_PREFIX}b"],
    )
    for name, speed in zip(names, (1, 1.25), strict=True):
        write_arrays(dataset, name, {"fingerprint": compute_fingerprint(render_dance(), speed)})
    update_segment_cache(dataset, {}, names, 20)
    table, metadata = read_table(path := dataset.catalog_directory / "cache.parquet")
    write_table(
        path, table, metadata | {"compared": compute_short_hash(names), "matches": [[*names, 0, 3, 1]]}
    )
    assert read_duplicate_matches(dataset) == [DuplicateMatch(*names, 0, 3, 1, speed=1)]
    [match] = update_segment_cache(dataset, {}, names, 20).matches
    assert match.speed == pytest.approx(1.25, abs=0.02)
    assert read_duplicate_matches(dataset) == [match]


@skip_without_programs("ffmpeg")
def test_reposts_do_not_cross_splits(subject_locator, tmp_path, monkeypatch):
    def measure_in_process(dataset, tasks, *_):
        detect_people, estimator = subject_locator.detector.detect_in_frame, subject_locator.estimator
        for task in tasks:
            measure_video(task.path, detect_people, estimator).write_file(dataset, task.source_id)
        return {}

    monkeypatch.setattr("curation.pipeline.measure_sources", measure_in_process)
    original = write_video(
        tmp_path / "original.mp4", create_solo_scene(1, size=Size(216, 384)).iter_frames(5, 15), fps=15
    )
    run_ffmpeg("-i", original, "-vf setpts=PTS/1.1,fps=15 -preset veryfast", tmp_path / "faster.mp4")
    run_ffmpeg("-i", original, "-vf crop=iw:ih*0.85:0:0 -preset veryfast", tmp_path / "cropped.mp4")
    manifest, dataset = tmp_path / "manifest.csv", tmp_path / "dataset"
    manifest.write_text("url,split\noriginal.mp4,train\nfaster.mp4,test\ncropped.mp4,test\n")
    run_ingest(str(manifest), dataset=dataset, rules=SelectionRules(min_side=0, keep_duplicates=True))
    source_ids = [source["source_id"] for source in read_source_rows(dataset)]
    pairs = {frozenset(match[:2]) for match in read_duplicate_matches(DatasetDirectory.from_path(dataset))}
    assert pairs >= {frozenset([source_ids[0], repost_id]) for repost_id in source_ids[1:]}
    assert len({clip["split"] for clip in read_clip_rows(dataset, kept=True)}) == 1
    assert ["links_splits"] in [clip["reasons"] for clip in read_clip_rows(dataset)]
