"""`tiktok3k verify`, and the other commands on corrupt or inconsistent datasets."""

import os
import shutil
import tarfile

import numpy as np
import pytest

from annotate.jobs.plan import AnnotationPlan
from annotate.jobs.task import pack_dataset
from curation.select.decisions import ReviewDecision
from tests.app.helpers import create_feature_store, reject_clip
from tests.app.in_process import run_in_process
from tests.support import (
    read_clip_rows,
    read_samples,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError, Tiktok3kError
from tiktok3k.features.store import FeatureStore, get_feature_key
from tiktok3k.shards.index import ShardIndex
from tiktok3k.shards.reindex import rebuild_index
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.sync import sync_shards
from tiktok3k.shards.unpacked import get_unpacked_sample_path, write_unpacked_sample
from tiktok3k_app.commands.remove import SourceQuery, run_remove
from tiktok3k_app.commands.select import run_select
from tiktok3k_app.commands.verify import run_verify


def read_verify_issues(dataset, capsys):
    """Return the output of a `verify` that must fail."""
    capsys.readouterr()
    with pytest.raises(Tiktok3kError, match=r"has \d+ issue"):
        run_verify(dataset)
    return capsys.readouterr().out


def test_verify_reports_each_corruption_and_repair_keeps_valid_samples(dataset):
    shard = next(dataset.glob("shards/train-*"))
    [valid_row, corrupt_row] = ShardIndex.from_dataset(DatasetDirectory.from_path(dataset)).table.to_pylist()[
        :2
    ]
    original_bytes, member = shard.read_bytes(), corrupt_row["members"][2]
    shard.unlink()
    assert f"{shard.name} is missing" in run_in_process("verify", dataset, expected_status=1)
    shard.write_bytes(original_bytes[: member["offset"] - tarfile.BLOCKSIZE])
    assert "is truncated" in run_in_process("verify", dataset, expected_status=1)
    for relative_offset, message in (
        (-500, "The header of"),
        (9, f"{corrupt_row['clip_id']}.{member['name']} in {shard.name} is corrupt"),
    ):
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[member["offset"] + relative_offset] ^= 1
        shard.write_bytes(corrupt_bytes)
        assert message in run_in_process("verify", dataset, expected_status=1)
    assert "lack 1 kept clip" in run_in_process("verify", dataset, "--repair", expected_status=1)
    assert valid_row["clip_id"] in read_samples(dataset)
    assert corrupt_row["clip_id"] not in read_samples(dataset)


@pytest.mark.parametrize("corruption", ["deleted", "truncated"])
def test_repair_rebuilds_an_unreadable_index(dataset, corruption):
    expected_index, path = (
        ShardIndex.from_dataset(DatasetDirectory.from_path(dataset)),
        dataset / "shards/index.parquet",
    )
    if corruption == "deleted":
        path.unlink()
    else:
        os.truncate(path, 100)
    assert "--repair" in run_in_process("annotate", dataset, expected_status=1)
    assert "is valid: 3 samples" in run_in_process("verify", dataset, "--repair")
    assert ShardIndex.from_dataset(DatasetDirectory.from_path(dataset)) == expected_index


def test_rebuild_index_keeps_the_complete_samples_of_a_truncated_shard(dataset):
    first, second, third = ShardIndex.from_dataset(DatasetDirectory.from_path(dataset)).table.to_pylist()
    for end in (second["members"][-1]["offset"] + 9, second["members"][0]["offset"] + 9):
        os.truncate(dataset / "shards" / second["shard"], end)
        rebuild_index(DatasetDirectory.from_path(dataset))
        assert ShardIndex.from_dataset(DatasetDirectory.from_path(dataset)).table["clip_id"].to_pylist() == [
            first["clip_id"],
            third["clip_id"],
        ]


def test_verify_names_any_truncated_file(dataset):
    shutil.rmtree(dataset / "jobs")  # diagnostics, not data
    for name in ("measurement_versions.json", "duplicate_index.npz", "duplicate_search.npz"):
        (dataset / "catalog" / name).unlink(missing_ok=True)  # caches, which are rebuilt if they are corrupt
    for path in [path for path in dataset.rglob("*") if path.is_file() and path.suffix != ".tar"]:
        original_bytes = path.read_bytes()
        path.write_bytes(original_bytes[:9])
        try:
            run_verify(dataset)
        except CorruptDataError as error:
            assert path.name in str(error)
        else:
            pytest.fail(f"{path} was truncated, but verify passed")
        path.write_bytes(original_bytes)


def test_commands_reject_a_partial_copy_and_keep_its_samples(manifest, dataset):
    original_samples, clip = read_samples(dataset), read_clip_rows(dataset)[0]
    (dataset / "annotations/annotator.json").unlink()
    assert "Annotated: 3 of 3 clips, 324 frames, with lite" in run_in_process("annotate", dataset)
    next(dataset.glob("measurements/*.safetensors")).unlink()
    assert "measurements of 1 source" in run_in_process("verify", dataset, expected_status=1)
    shutil.rmtree(dataset / "inputs")
    ingest_command = ["ingest", manifest.with_name("duo.mp4"), "--dataset", dataset]
    for command in (
        ["verify", dataset],
        ["remove", dataset, "--clip", clip["clip_id"], "--yes"],
        ingest_command,
    ):
        assert "inputs is missing" in run_in_process(*command, expected_status=1)
    (dataset / "dataset.json").unlink()
    assert "dataset.json is missing" in run_in_process(*ingest_command, expected_status=1)
    assert read_samples(dataset) == original_samples


def test_stale_catalog_blocks_annotation_until_select(dataset):
    clip = read_clip_rows(dataset)[0]
    ReviewDecision(
        source_id=clip["source_id"], start_s=1, end_s=2, verdict="reject", reason="other"
    ).write_file(DatasetDirectory.from_path(dataset))
    assert "tiktok3k select" in run_in_process("annotate", dataset, expected_status=1)
    with pytest.raises(Tiktok3kError, match="tiktok3k select"):
        pack_dataset(dataset)
    run_in_process("select", dataset)
    assert "disagree on 1 clip" in run_in_process("verify", dataset, expected_status=1)


@pytest.mark.parametrize("corruption", ["empty", "truncated", "array byte", "ZIP offset"])
def test_verify_reports_a_corrupt_feature_file_and_repair_deletes_it(dataset, capsys, corruption):
    store = create_feature_store(dataset)
    run_verify(dataset)
    corrupt_key, *valid_keys = sorted(store.list_keys())
    path = store.get_path(corrupt_key)
    data = bytearray(path.read_bytes())
    if corruption == "array byte":
        data[data.index(np.float32(3).tobytes())] ^= 1
    elif corruption == "ZIP offset":
        data[-4] ^= 1  # in the end record's offset of the central directory
    else:
        del data[0 if corruption == "empty" else 100 :]
    path.write_bytes(data)
    output = read_verify_issues(dataset, capsys)
    assert f"features/tags/{path.name} is corrupt" in output
    assert "--repair" in output
    assert path.exists()
    run_verify(dataset, repair=True)
    assert f"tiktok3k features {store.dataset} tags" in capsys.readouterr().out
    assert store.list_keys() == set(valid_keys)
    run_verify(dataset)


def test_verify_checks_the_features_of_a_rejected_clip(dataset, capsys):
    store, clip = create_feature_store(dataset), read_clip_rows(dataset)[0]
    reject_clip(dataset, clip, "other")
    os.truncate(path := store.get_path(get_feature_key(clip)), 9)
    assert f"{path.name} is corrupt" in read_verify_issues(dataset, capsys)


def test_verify_ignores_features_of_an_old_version(dataset):
    old_store = create_feature_store(dataset, version=1)
    os.truncate(path := old_store.get_path(min(old_store.list_keys())), 9)
    FeatureStore(old_store.dataset, old_store.name, old_store.plugin, 2).write_extractor_record()
    run_verify(dataset)
    run_verify(dataset, repair=True)
    assert path.exists()


@pytest.mark.parametrize("version", [1, 2], ids=["old version", "current version"])
@pytest.mark.parametrize("withdrawal", ["removal", "under_age"])
def test_verify_reports_features_of_a_withdrawn_source(dataset, capsys, withdrawal, version):
    current_store, clip = create_feature_store(dataset, version=2), read_clip_rows(dataset)[0]
    if withdrawal == "removal":
        run_remove(dataset, query=SourceQuery(clip=(clip["clip_id"],)), yes=True)
        fix_command, run_fix = "remove", run_remove
    else:
        reject_clip(dataset, clip, "under_age")
        run_select(dataset)
        fix_command, run_fix = "select", run_select
    run_verify(dataset)
    store = FeatureStore(current_store.dataset, current_store.name, current_store.plugin, version)
    store.write_features(get_feature_key(clip), {"score": 1.0})
    output = read_verify_issues(dataset, capsys)
    assert "A removal was not finished" in output
    assert f"tiktok3k {fix_command} " in output
    run_fix(dataset)
    assert not store.get_path(get_feature_key(clip)).exists()
    run_verify(dataset)


@pytest.mark.parametrize("name", ["json", "rgb.mp4", "skeleton.npy"])
def test_verify_reports_a_member_with_another_frame_count(dataset, capsys, name):
    directory = DatasetDirectory.from_path(dataset)
    store, (key, other_key, _) = SampleStore(directory), AnnotationPlan(directory).stored_keys
    members = store.read_members(key) | store.read_members(other_key, [name])
    if name == "json":
        members[name] = store.read_members(key)[name].replace(b'"frames": 120', b'"frames": 108')
    sync_shards(directory, [])
    write_unpacked_sample(get_unpacked_sample_path(directory, key), members)
    pack_dataset(dataset)
    assert "have different frame counts: [108, 120]" in read_verify_issues(dataset, capsys)
