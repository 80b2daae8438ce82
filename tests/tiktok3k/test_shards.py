import io
import json
from itertools import islice

import cv2
import numpy as np
import pytest
import torch

import tiktok3k
from tests.ground_truth import read_counter, render_ground_truth, write_dataset
from tests.support import FPS, compute_psnr, read_samples, serve_directory
from tiktok3k.body import keypoints, parts
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError, Tiktok3kError
from tiktok3k.shards.index import ShardIndex
from tiktok3k.shards.masks import MaskPadder
from tiktok3k.shards.status import list_stored_sample_keys
from tiktok3k.shards.sync import sync_shards
from tiktok3k.synthetic.datasets import write_shards

SIZE = (320, 180)


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards") / "dataset"
    write_dataset(directory, {1: 70, 2: 20, 3: 37})
    return directory


def open_stream(directory, **options):
    return tiktok3k.ClipStream(directory, **{"size": SIZE} | options)


def test_decode_matches_ground_truth_within_tolerance(tmp_path):
    write_dataset(tmp_path, {3: 20}, size=(576, 1024))
    [sample] = read_samples(tmp_path).values()
    arrays = tiktok3k.decode(sample)
    assert {len(array) for array in arrays.values()} == {20} == {json.loads(sample["json"])["frames"]}
    assert sum(map(len, sample.values())) / 20 < 50_000
    for index in (0, 7, 19):
        image, expected = render_ground_truth(3, index, (576, 1024))
        person_mask = expected.seg > 0
        assert compute_psnr(arrays["rgb"][index], image.rgb) >= 40
        assert np.array_equal(arrays["seg"][index], expected.seg)
        assert np.array_equal(arrays["skeleton"][index], expected.skeleton)
        assert np.abs(arrays["depth"][index] - expected.depth)[person_mask].mean() < 0.002 * np.ptp(
            expected.depth[person_mask]
        )
        expected_normals = expected.normal[person_mask] / 127.5 - 1
        cosines = (arrays["normal"][index][person_mask] * expected_normals).sum(-1) / np.linalg.norm(
            expected_normals, axis=1
        )
        assert np.degrees(np.arccos(cosines.clip(-1, 1))).mean() < 2
        assert not arrays["depth"][index][~person_mask].any()


def test_padding_keeps_masked_values_and_ignores_others():
    generator = np.random.default_rng(0)
    for _ in range(30):
        shape = tuple(generator.integers(2, 70, 2))
        mask = (generator.random(shape) < generator.choice([0, 0.002, 0.5, 1])).astype(np.uint8)
        padder = MaskPadder(mask)
        for values in (
            generator.integers(1024, size=shape, dtype=np.uint16),
            generator.integers(256, size=(*shape, 3), dtype=np.uint8),
        ):
            padded = padder.pad_image(values[padder.region])
            assert np.array_equal(padded[mask > 0], values[mask > 0])
            assert padded.max() <= values[mask > 0].max(initial=0)
            assert not padded[cv2.dilate(mask, np.ones((31, 31), np.uint8)) == 0].any()
            assert np.array_equal(padder.pad_image(cv2.copyTo(values, mask)[padder.region]), padded)


def test_decord_reads_frames_in_order(dataset_root):
    decord = pytest.importorskip("decord")
    video = decord.VideoReader(io.BytesIO(read_samples(dataset_root)["clip3"]["rgb.mp4"]))
    assert [read_counter(frame.asnumpy()) for frame in video] == list(range(37))
    assert video.get_avg_fps() == pytest.approx(FPS)


@pytest.mark.parametrize("stride", [1, 2])
def test_stream_aligns_maps_with_frames(dataset_root, stride):
    for item in islice(open_stream(dataset_root, stride=stride), 6):
        assert item["rgb"].shape == item["normal"].shape == item["skeleton"].shape == (8, 3, *SIZE)
        for index in range(8):
            frame_index = read_counter(item["rgb"][index].permute(1, 2, 0).numpy())
            assert frame_index == item["first_frame"] + index * stride
            seg = torch.from_numpy(
                render_ground_truth(int(item["clip_id"].removeprefix("clip")), frame_index)[1].seg
            )
            assert torch.equal(item["seg"][index, 0], seg)
            assert torch.equal(item["depth"][index, 0] > 0, seg > 0)
            assert torch.equal(item["normal"][index].any(0), seg > 0)
            assert (seg > 0)[item["skeleton"][index].amax(0) > 128].float().mean() > 0.85


def test_flip_swaps_left_right_and_negates_normal_x(dataset_root):
    flip_stream = open_stream(dataset_root, flip=True)
    flipped = next(item for item in flip_stream if item["flipped"])
    unflipped = open_stream(dataset_root).get_sample(flipped["number"])
    for name in ("rgb", "depth", "reference"):
        assert torch.equal(flipped[name], unflipped[name].flip(-1))
    assert torch.equal(
        flipped["seg"] == parts.INDEX["left_hand"], unflipped["seg"].flip(-1) == parts.INDEX["right_hand"]
    )
    person_mask, mirrored_normals = flipped["seg"][:, 0] > 0, unflipped["normal"].flip(-1)
    assert torch.equal(flipped["normal"][:, 0][person_mask], 255 - mirrored_normals[:, 0][person_mask])
    assert torch.equal(flipped["normal"][:, 1:], mirrored_normals[:, 1:])
    forearm_colors = [
        item["skeleton"][0]
        .permute(1, 2, 0)[item["seg"][0, 0] == parts.INDEX["left_lower_arm"]]
        .float()
        .sum(0)
        for item in (unflipped, flipped)
    ]
    assert torch.cosine_similarity(*forearm_colors, 0) > 0.97
    assert keypoints.FLIP_INDICES[keypoints.FLIP_INDICES].tolist() == list(range(308))


def test_stream_is_independent_of_worker_count_and_start(dataset_root):
    def load_batches(worker_count, start, batch_count):
        loader = torch.utils.data.DataLoader(
            open_stream(dataset_root, start=start, batch_size=2), 2, num_workers=worker_count
        )
        return [
            (batch["clip_id"], batch["first_frame"].tolist(), batch["rgb"].sum().item())
            for batch in islice(loader, batch_count)
        ]

    cv2.setNumThreads(0)
    assert load_batches(0, 0, 6)[2:] == load_batches(2, 4, 4)


def test_stream_visits_every_clip_and_mixes_by_weight(dataset_root, tmp_path):
    assert {item["clip_id"] for item in islice(open_stream(dataset_root), 3)} == {"clip1", "clip2", "clip3"}
    write_dataset(tmp_path, {9: 10})
    mixed_stream = open_stream({dataset_root: 1, tmp_path: 3}, frames=1, members=())
    assert 0.65 < np.mean([item["clip_id"] == "clip9" for item in islice(mixed_stream, 200)]) < 0.85


def test_stream_skips_and_counts_short_and_small_clips(dataset_root):
    assert open_stream(dataset_root, frames=30).skipped == {"too_short": 1, "too_small": 0}
    with pytest.raises(Tiktok3kError, match="3 would be enlarged"):
        tiktok3k.ClipStream(dataset_root)


def test_http_stream_reads_byte_ranges_and_retries(tmp_path):
    write_shards(tmp_path, {"clip1": [render_ground_truth(1, index) for index in range(16)] * 20}, FPS)
    with serve_directory(tmp_path) as server:
        remote_stream = open_stream(server.url)
        server.answers["/shards/train-000000.tar"] = [503]
        for number in range(10):
            assert torch.equal(
                remote_stream.get_sample(number)["rgb"], open_stream(tmp_path).get_sample(number)["rgb"]
            )
        assert 0 < server.range_bytes / 10 < (tmp_path / "shards/train-000000.tar").stat().st_size / 10


def test_stream_detects_single_bit_corruption(tmp_path):
    write_dataset(tmp_path, {1: 8})
    [row] = ShardIndex.from_dataset(DatasetDirectory(tmp_path)).table.to_pylist()
    shard = tmp_path / "shards/train-000000.tar"
    valid_bytes = shard.read_bytes()
    for member in row["members"]:
        if member["name"] not in ("json", "skeleton_raw.npy"):
            data = bytearray(valid_bytes)
            data[member["offset"] + member["group_bounds"][0] + 20] ^= 1
            shard.write_bytes(data)
            with pytest.raises(CorruptDataError, match=f"clip1.{member['name']} in train-000000.tar"):
                open_stream(tmp_path).get_sample(0)


def test_decode_rejects_missing_member(dataset_root):
    sample = read_samples(dataset_root)["clip2"]
    del sample["seg.mp4"]
    with pytest.raises(CorruptDataError, match=r"lacks seg\.mp4"):
        tiktok3k.decode(sample)


def test_sync_shards_rewrites_only_changed_shards_and_keeps_all_samples(tmp_path):
    expected_samples = write_dataset(tmp_path, {1: 8, 2: 8, 3: 8}, shard_bytes=1)
    dataset, original_samples = DatasetDirectory(tmp_path), read_samples(tmp_path)
    sync_shards(dataset, expected_samples[:1], 1)
    assert [path.name for path in dataset.shards_directory.glob("*.tar")] == ["train-000000.tar"]
    assert len(list_stored_sample_keys(dataset)) == 3
    sync_shards(dataset, expected_samples, 1)
    assert read_samples(tmp_path) == original_samples
    shard_names = sorted(path.name for path in dataset.shards_directory.glob("*.tar"))
    assert shard_names == ["train-000000.tar", "train-000003.tar", "train-000004.tar"]


def test_decode_rejects_newer_format_version(dataset_root):
    sample = read_samples(dataset_root)["clip2"]
    sample["json"] = json.loads(sample["json"]) | {"format_version": 99}
    with pytest.raises(Tiktok3kError, match="upgrade"):
        tiktok3k.decode(sample)
