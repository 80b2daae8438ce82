import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import tiktok3k
from tests.ground_truth import read_counter, render_ground_truth
from tests.support import FPS, compute_psnr, read_samples, run_ffmpeg, serve_directory
from tiktok3k.body import parts
from tiktok3k.body.dwpose import draw_dwpose
from tiktok3k.body.keypoints import INDEX
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards import stream as stream_module
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.items import MEMBERS
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.schedule import Schedule
from tiktok3k.shards.windows import choose_bucket, compute_face_crops, list_windows, parse_buckets
from tiktok3k.synthetic.datasets import write_shards
from tiktok3k.video.audio import SAMPLE_RATE
from tiktok3k.video.geometry import Size

PORTRAIT, LANDSCAPE = (160, 90), (90, 160)
BUCKETS = [(80, 48), (48, 80)]


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    """Clips 1 and 2 are portrait, and clip 3 is landscape. Only clip 1 has a caption."""
    directory = tmp_path_factory.mktemp("windows") / "dataset"
    clips = {
        f"clip{seed}": [render_ground_truth(seed, index, size[::-1]) for index in range(frame_count)]
        for seed, frame_count, size in ((1, 40, PORTRAIT), (2, 13, PORTRAIT), (3, 20, LANDSCAPE))
    }
    write_shards(
        directory,
        clips,
        FPS,
        lambda clip_id: ("train", {"caption": "a dancer"} if clip_id == "clip1" else {}),
    )
    return directory


def open_stream(directory, **options):
    return tiktok3k.ClipStream(directory, **{"frames": 9, "size": PORTRAIT} | options)


def convert_to_image(tensor):
    return tensor.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("fps", [16, 30, 1])
def test_stream_takes_nearest_frames_at_fps(dataset_root, fps):
    frame_count = 2 if fps == 1 else 9
    stream = open_stream(dataset_root, frames=frame_count, fps=fps, members=("rgb", "mask", "frame_indices"))
    for item in islice(stream, 3):
        indices = item["frame_indices"].numpy()
        assert [read_counter(convert_to_image(frame)) for frame in item["rgb"]] == indices.tolist()
        assert np.abs(indices - item["first_frame"] - np.arange(frame_count) * FPS / fps).max() <= 0.5
        _, expected = render_ground_truth(int(item["clip_id"][-1]), indices[-1], PORTRAIT[::-1])
        assert np.array_equal(item["mask"][-1, 0], expected.seg > 0)


def test_stream_skips_clips_shorter_than_window_at_fps(dataset_root):
    assert open_stream(dataset_root, fps=16).skipped["too_short"] == 0  # spans exactly clip 2's 13 frames
    assert open_stream(dataset_root, fps=16, frames=10).skipped["too_short"] == 1


def test_batches_hold_one_bucket_and_resume_at_any_world_size(dataset_root, monkeypatch):
    def read_items(world_size, batch_size, start, end):
        samples = {}
        for rank in range(world_size):
            monkeypatch.setattr(
                stream_module, "_get_rank_and_world_size", lambda rank=rank: (rank, world_size)
            )
            options = {"batch_size": batch_size, "global_batch_size": 4, "start": start, "flip": True}
            stream = open_stream(dataset_root, frames=1, buckets=BUCKETS, members="rgb", **options)
            loader = torch.utils.data.DataLoader(stream, batch_size)
            for batch in islice(loader, (end - start) // world_size // batch_size):
                for number, clip_id, rgb in zip(batch["number"], batch["clip_id"], batch["rgb"], strict=True):
                    assert rgb.shape[-2:] == BUCKETS[clip_id == "clip3"]
                    samples[int(number)] = clip_id, rgb.numpy().tobytes()
        return samples

    expected = read_items(1, 4, 0, 24)
    assert sorted(clip_id for clip_id, _ in expected.values()) == sorted(["clip1", "clip2", "clip3"] * 8)
    assert read_items(2, 2, 0, 12) | read_items(3, 4, 12, 24) == expected


def test_schedule_draws_all_clips_equally_in_single_bucket_batches():
    generator = np.random.default_rng(0)
    for seed in range(20):
        clip_counts, batch_size = [*generator.integers(0, 5, 3), 1], int(generator.integers(1, 5))
        schedule = Schedule([1], [clip_counts], batch_size)
        draws = [schedule.draw_clips(seed, number) for number in range(2 * batch_size * sum(clip_counts))]
        clips = np.array([(bucket, order[0]) for _, bucket, order in draws])
        assert not np.ptp(clips[:, 0].reshape(-1, batch_size), axis=1).any()
        assert np.unique(clips, axis=0, return_counts=True)[1].tolist() == [2 * batch_size] * sum(clip_counts)


def test_default_stream_keeps_order_of_first_release(dataset_root):
    stream = tiktok3k.ClipStream(dataset_root, size=(64, 40), flip=True, batch_size=2)
    draws = [(item["clip_id"], item["first_frame"], item["flipped"]) for item in islice(stream, 5)]
    assert draws == [
        ("clip3", 6, True),
        ("clip2", 4, True),
        ("clip1", 18, False),
        ("clip1", 4, True),
        ("clip3", 2, False),
    ]
    assert list(stream.get_sample(0)) == [
        *("rgb", "skeleton", "seg", "depth", "normal", "reference"),
        *("clip_id", "first_frame", "flipped", "number"),
    ]


def test_excluded_bucket_is_filled_from_other_buckets(dataset_root, tmp_path, monkeypatch):
    directory = shutil.copytree(dataset_root, tmp_path / "dataset")
    stream = open_stream(directory, frames=1, buckets=BUCKETS, members="rgb")
    assert stream.bucket_counts == {BUCKETS[0]: 2, BUCKETS[1]: 1}
    number = next(item["number"] for item in stream if item["clip_id"] == "clip3")
    monkeypatch.setattr("tiktok3k.shards.shard_reader.EXCLUSIONS_INTERVAL_S", 0)
    Exclusions(rejected_clips=frozenset({"clip3"})).write_files(DatasetDirectory(directory))
    substitute = stream.get_sample(number)
    assert substitute["clip_id"] != "clip3"
    assert substitute["rgb"].shape[-2:] == BUCKETS[1]


def test_yuv_resize_matches_rgb_resize(dataset_root):
    for size in ((101, 75), (176, 112)):
        streams = [open_stream(dataset_root, size=size, flip=True, fps=fps) for fps in (None, FPS)]
        for expected, actual in islice(zip(*streams, strict=True), 3):
            assert compute_psnr(actual["rgb"].numpy(), expected["rgb"].numpy()) > 30
            assert torch.equal(actual["seg"], expected["seg"])
    repeated_frames = open_stream(dataset_root, size=(80, 48), fps=2 * FPS, members="rgb").get_sample(0)[
        "rgb"
    ]
    assert torch.equal(repeated_frames[:-1:2], repeated_frames[1::2])


def test_each_member_is_read_alone_with_same_content(dataset_root, monkeypatch):
    options = {"fps": 16, "flip": True, "face_size": 16, "size": (80, 48)}
    members = set(MEMBERS) - {"audio"}
    expected = next(item for item in open_stream(dataset_root, members=members, **options) if item["flipped"])
    decoded_names, decode_frames = [], SampleReader.decode_frames
    monkeypatch.setattr(
        SampleReader,
        "decode_frames",
        lambda sample, name, indices: decoded_names.append(name) or decode_frames(sample, name, indices),
    )
    videos = dict.fromkeys(("rgb", "reference", "face"), ("rgb",)) | dict.fromkeys(("seg", "mask"), ("seg",))
    videos |= {"depth": ("seg", "depth"), "normal": ("seg", "normal")}
    for name in members:
        decoded_names.clear()
        item = open_stream(dataset_root, members=[name], **options).get_sample(expected["number"])
        assert item.keys() & members == {name}
        assert np.array_equal(item[name], expected[name])
        assert tuple(decoded_names) == videos.get(name, ())


def test_keypoints_pose_and_face_agree_with_frames(dataset_root):
    options = {"frames": 1, "members": ("seg", "keypoints", "dwpose", "face"), "face_size": 32}
    flipped = next(item for item in open_stream(dataset_root, flip=True, **options) if item["flipped"])
    unflipped = open_stream(dataset_root, **options).get_sample(flipped["number"])
    assert torch.equal(flipped["face"], unflipped["face"].flip(-1))
    for item in (flipped, unflipped):
        keypoints = item["keypoints"][0].numpy()
        expected_pose = draw_dwpose(keypoints, np.zeros((*PORTRAIT, 3), np.uint8))
        assert expected_pose.any()
        assert np.array_equal(convert_to_image(item["dwpose"][0]), expected_pose)
        x, y = keypoints[INDEX["nose"], :2].round().astype(int)
        assert item["seg"][0, 0, y, x] == parts.INDEX["face_neck"]
        assert item["has_face"].all()


def test_face_crop_is_filled_by_head_and_absent_without_keypoints():
    _, annotations = render_ground_truth(1, 0, (360, 640))
    crop, missing_crop = compute_face_crops(np.stack([annotations.skeleton, 0 * annotations.skeleton]))
    is_head = np.isin(annotations.seg, [parts.INDEX["face_neck"], parts.INDEX["hair"]])
    assert is_head[crop.slices].mean() > 0.5
    assert is_head[crop.slices].sum() > 0.5 * is_head.sum()
    assert missing_crop is None


def test_caption_comes_from_catalog_or_else_from_sample(dataset_root, tmp_path):
    def read_captions(location):
        stream = open_stream(location, size=(16, 16), members="caption")
        return {item["clip_id"]: item["caption"] for item in islice(stream, 3)}

    directory = shutil.copytree(dataset_root, tmp_path / "dataset")
    stored_captions, path = (
        {"clip1": "a dancer", "clip2": "", "clip3": ""},
        directory / "catalog/clips.parquet",
    )
    assert read_captions(directory) == stored_captions
    write_table(path, pa.table({"clip_id": ["clip1", "clip2"]}), {})
    assert read_captions(directory) == stored_captions
    write_table(path, pa.table({"clip_id": ["clip2", "clip3"], "caption": ["generated", None]}), {})
    with serve_directory(directory) as server:
        assert read_captions(server.url) == stored_captions | {"clip2": "generated"}


def test_audio_is_synchronized_with_frames(dataset, tmp_path):
    options = {"fps": 16, "size": (64, 40), "members": "audio"}
    silent_item = open_stream(dataset, **options).get_sample(0)
    assert not silent_item["has_audio"]
    assert torch.equal(silent_item["audio"], torch.zeros(2, 9 * SAMPLE_RATE // 16))

    # Replace every source by a video whose audio samples are their time in units of 100 s.
    video = run_ffmpeg(
        "-f lavfi -i color=s=32x32:d=30:r=1 -f lavfi -i aevalsrc=t/100|t/100:d=30:s=48000 -c:a pcm_f32le",
        tmp_path / "ramp.mov",
    )
    directory = DatasetDirectory(dataset)
    sources, metadata = read_table(path := directory.catalog_directory / catalog.SOURCES_FILE)
    rows = [row | {"file": str(video), "file_bytes": video.stat().st_size} for row in sources.to_pylist()]
    write_table(path, pa.Table.from_pylist(rows, sources.schema), metadata)
    clips = {row["clip_id"]: row for row in catalog.read_clips(directory).to_pylist()}
    for item in islice(open_stream(dataset, **options), 4):
        clip = clips[item["clip_id"]]
        start_s = clip["start_s"] + item["first_frame"] / clip["fps"]
        assert item["has_audio"]
        assert item["audio"].shape == silent_item["audio"].shape
        assert 100 * item["audio"][0, [0, SAMPLE_RATE // 2]].numpy() == pytest.approx(
            [start_s, start_s + 0.5], abs=0.002
        )


def test_stream_reads_annotation_set_and_snapshot_over_http(dataset):
    directory = DatasetDirectory(dataset)
    clips, metadata = read_table(directory.catalog_directory / catalog.CLIPS_FILE)
    frozen_clip = next(row for row in clips.to_pylist() if row["kept"] and row["split"] == "train")
    write_table(
        dataset / "snapshots/paper/clips.parquet",
        pa.Table.from_pylist([frozen_clip | {"split": "test"}], clips.schema),
        metadata | {"clip_counts": {"test": 1}},
    )
    (dataset / "annotation_sets/other").mkdir(parents=True)
    directory.shards_directory.rename(directory.select_annotation_set("other").shards_directory)
    with serve_directory(dataset) as server:
        options = {"size": (64, 40), "members": "rgb", "annotations": "other"}
        stream = open_stream(server.url, split="test", snapshot="paper", **options)
        assert (stream.clip_count, stream.get_sample(0)["clip_id"]) == (1, frozen_clip["clip_id"])
        with pytest.raises(Tiktok3kError, match="has no snapshot 'draft'"):
            open_stream(server.url, snapshot="draft", **options)
    with pytest.raises(Tiktok3kError, match="select one of its annotation sets: other"):
        open_stream(dataset)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps must be positive"),
        ({"fps": 16, "stride": 2}, "either fps or stride"),
        ({"members": ["rgb", "pose"]}, "got 'pose'"),
        ({"members": "audio"}, "needs fps"),
        ({"members": "audio", "fps": 16}, "needs a local dataset with its catalog"),
        ({"buckets": "1080p"}, "got '1080p'"),
        ({"buckets": []}, "buckets must be"),
        ({"buckets": (832, 480)}, "buckets must be"),
        ({"buckets": "720p"}, "3 would be enlarged"),
        ({"buckets": BUCKETS, "batch_size": 2, "start": 3}, "start must be a multiple"),
        ({"buckets": BUCKETS, "batch_size": 2, "global_batch_size": 3}, "multiple of batch_size=2"),
        ({"annotations": "missing"}, "no annotation set 'missing'"),
        ({"snapshot": "../catalog"}, "the name of a snapshot"),
    ],
)
def test_stream_rejects_invalid_options(dataset_root, options, message):
    with pytest.raises(Tiktok3kError, match=message):
        open_stream(dataset_root, **options)


def test_windows_are_consecutive_and_inside_clip():
    assert list_windows(5, 8, 16) == [[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]]
    assert list_windows(11, 30, 15, 3) == [[0, 2, 4], [6, 8, 10]]
    assert list_windows(150, 30, 16, 81) == []
    assert [window[-1] for window in list_windows(151, 30, 16, 81)] == [150]


def test_bucket_has_nearest_aspect_ratio_then_nearest_scale():
    buckets = parse_buckets("480p") + parse_buckets("1280x720, 720x1280")
    assert choose_bucket(Size(1080, 1920), buckets) == Size(720, 1280)
    assert choose_bucket(Size(406, 720), buckets) == Size(480, 832)
    assert choose_bucket(Size(1000, 1024), buckets) == Size(624, 624)


@pytest.mark.parametrize("row_format", [None, "numpy", "torch"])
def test_decode_takes_rows_of_hugging_face_datasets(dataset_root, tmp_path, row_format):
    datasets = pytest.importorskip("datasets")
    shard = str(dataset_root / "shards/train-000000.tar")
    rows = datasets.load_dataset(
        "webdataset", data_files=shard, split="train", cache_dir=tmp_path, streaming=True
    )
    for name in rows.column_names:
        rows = rows.cast_column(name, datasets.Video(decode=False)) if name.endswith(".mp4") else rows
    actual, expected = (
        tiktok3k.decode(next(iter(rows.with_format(row_format)))),
        tiktok3k.decode(read_samples(dataset_root)["clip1"]),
    )
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)
