"""`tiktok3k remove`."""

import json
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.app.fake_workers import build_template_sample
from tests.app.helpers import create_feature_store, find_residual_files
from tests.app.in_process import run_in_process
from tests.support import (
    TIKTOK3K,
    kill_when,
    read_clip_rows,
    read_samples,
    render_dance_frames,
    run_cli,
    serve_directory,
    wait_until,
    write_video,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.features.store import get_feature_key
from tiktok3k.shards.compaction import compact_shards
from tiktok3k.shards.index import ShardIndex
from tiktok3k.shards.status import ExpectedSample
from tiktok3k.shards.sync import sync_shards
from tiktok3k.shards.unpacked import get_unpacked_sample_path, write_unpacked_sample
from tiktok3k_app.commands.remove import SourceQuery, run_remove
from tiktok3k_app.commands.verify import run_verify

SMALL_SAMPLE_FLAGS = ["--maps=skeleton", "--max-height=160"]


def test_remove_leaves_no_files_after_a_kill_and_excludes_duplicates(manifest, dataset, tmp_path):
    clip, original_samples = read_clip_rows(dataset)[0], read_samples(dataset)
    run_in_process("annotate", dataset, "--limit", 1)
    assert "add --yes" in run_in_process("remove", dataset, "--creator", "@Ann_Dances", expected_status=1)
    assert len(find_residual_files(dataset, clip, "first.mp4", "ann_dances")) > 5
    unaffected_shards = {path.name for path in dataset.glob("shards/val-*")}
    command = ["remove", dataset, "--source", "first.mp4", "--yes"]
    with DatasetDirectory.from_path(
        dataset
    ).acquire_write_lock():  # prevents the command from finishing before the kill
        kill_when(lambda: list(dataset.glob("measurements/like-*")), *command)
    assert "removal was not finished" in run_in_process("verify", dataset, expected_status=1)
    run_in_process(*command)
    run_in_process("ingest", manifest, "--dataset", dataset)
    assert find_residual_files(dataset, clip, "first.mp4", "ann_dances", "north") == []
    assert read_samples(dataset) == {
        key: sample for key, sample in original_samples.items() if key != clip["clip_id"]
    }
    assert unaffected_shards < {path.name for path in dataset.glob("shards/*")}
    assert manifest.with_name("first.mp4").exists()
    assert "is valid" in run_in_process("verify", dataset)
    write_video(tmp_path / "repost.mp4", [frame[:, ::-1] for frame in render_dance_frames(1)[6:]])
    with serve_directory(tmp_path) as server:
        run_cli("ingest", url := f"{server.url}/repost.mp4", "--dataset", dataset)
        repost = read_clip_rows(dataset)[-1]
        assert repost["reasons"] == ["excluded"]
        run_in_process("remove", dataset, "--clip", repost["clip_id"], "--yes")
        server.requests.clear()
        run_in_process("ingest", url, "--dataset", dataset)
        assert not server.requests
    assert find_residual_files(dataset, repost, "repost") == []


def test_remove_leaves_no_files_while_annotate_runs(ingested_dataset_copy):
    clip = read_clip_rows(ingested_dataset_copy)[0]
    with subprocess.Popen(
        [
            *TIKTOK3K,
            "annotate",
            ingested_dataset_copy,
            "--annotator",
            "lite",
            "--workers",
            "1",
            *SMALL_SAMPLE_FLAGS,
        ]
    ) as annotator:
        wait_until(lambda: (ingested_dataset_copy / "annotations/annotator.json").exists())
        run_in_process("remove", ingested_dataset_copy, "--creator", "ann_dances", "--yes")
    assert (annotator.returncode, len(read_samples(ingested_dataset_copy))) == (0, 2)
    assert find_residual_files(ingested_dataset_copy, clip, "first.mp4", "ann_dances") == []


def test_remove_is_finished_by_repair_when_a_shard_is_truncated(dataset):
    first, second, _ = ShardIndex.from_dataset(DatasetDirectory.from_path(dataset)).table.to_pylist()
    [clip] = [clip for clip in read_clip_rows(dataset) if clip["clip_id"] == first["clip_id"]]
    (dataset / "previews").mkdir()
    (dataset / "previews" / f"{first['annotation']}.maps.mp4").touch()
    os.truncate(dataset / "shards" / second["shard"], second["members"][0]["offset"] + 9)
    assert "is truncated" in run_in_process("status", dataset)
    assert "not finished" in run_in_process(
        "remove", dataset, "--clip", clip["clip_id"], "--yes", expected_status=1
    )
    assert "lack 1 kept clip" in run_in_process("verify", dataset, "--repair", expected_status=1)
    assert find_residual_files(dataset, clip) == []


def test_remove_deletes_the_features_of_the_source_in_every_version(dataset):
    stores = [create_feature_store(dataset, version) for version in (1, 2)]
    removed_clip, *other_clips = read_clip_rows(dataset, kept=True)
    run_remove(dataset, query=SourceQuery(clip=(removed_clip["clip_id"],)), yes=True)
    assert set(dataset.glob("features/tags/*.npz")) == {
        store.get_path(get_feature_key(clip)) for store in stores for clip in other_clips
    }
    run_verify(dataset)


def test_remove_names_the_flag_that_matches_no_source(dataset):
    with pytest.raises(Tiktok3kError, match="no source that matches --creator nobody"):
        run_remove(dataset, query=SourceQuery(creator=("nobody",)), yes=True)


@settings(max_examples=8)
@given(st.sets(st.integers(0, 4), max_size=4))
def test_compaction_writes_the_same_shard_and_index_as_packing(tmp_path_factory, deleted_indices):
    members = build_template_sample()
    samples = [
        ExpectedSample(f"clip{index}", f"clip{index}-0", "train", json.dumps({"caption": "x" * 300 * index}))
        for index in range(5)
    ]
    kept_samples = [sample for index, sample in enumerate(samples) if index not in deleted_indices]
    compacted, packed = (DatasetDirectory.ensure_dataset(tmp_path_factory.mktemp("shards")) for _ in range(2))
    for directory, packed_samples in ((compacted, samples), (packed, kept_samples)):
        for sample in packed_samples:
            metadata = json.loads(members["json"]) | {"clip_id": sample.clip_id, "annotator": {}}
            write_unpacked_sample(
                get_unpacked_sample_path(directory, sample.sample_key),
                members | {"json": json.dumps(metadata)},
            )
        sync_shards(directory, packed_samples)
    compact_shards(compacted, [samples[index].sample_key for index in deleted_indices])
    [actual_path], [expected_path] = (x.shards_directory.glob("*.tar") for x in (compacted, packed))
    assert actual_path.read_bytes() == expected_path.read_bytes()
    actual, expected = (ShardIndex.from_dataset(x).table.drop_columns("shard") for x in (compacted, packed))
    assert actual.equals(expected)
