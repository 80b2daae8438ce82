"""Random sequences of commands, edits, restores and kills preserve a dataset's invariants.

The commands run in this process. Only the Ray workers are replaced: measurements are copied from a real
ingest, and each clip gets a small synthetic sample.
"""

import io
import json
import math
import os
import shutil
import tarfile
import tempfile
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from annotate.command import run_annotate
from annotate.config import AnnotatorOptions
from curation.catalog_builder import reselect_clips
from curation.ingest import run_ingest
from curation.removal import delete_withdrawn_data
from curation.select.decisions import ReviewDecision
from curation.select.exclusions import update_exclusions
from curation.select.rules import SelectionRules
from tests.app.fake_workers import copy_measurements, write_synthetic_samples
from tests.support import SYNTHETIC_RULES, read_clip_rows
from tiktok3k.dataset.layout import SNAPSHOT_SPLIT, DatasetDirectory
from tiktok3k.dataset.snapshots import Snapshot, select_index_rows
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.index import ShardIndex
from tiktok3k.shards.shard_reader import SampleGoneError, ShardReader
from tiktok3k.shards.unpacked import get_clip_id, get_source_id
from tiktok3k.video.formats import compute_content_sha256
from tiktok3k_app.commands.remove import SourceQuery, run_remove
from tiktok3k_app.commands.select import run_select
from tiktok3k_app.commands.snapshot import run_snapshot
from tiktok3k_app.commands.verify import run_verify
from tiktok3k_app.export.command import run_export

NAMES = ("first", "second", "third", "repost")
DUPLICATES = {"first": "repost", "repost": "first"}
SOURCE_ID_LENGTH = 16
video_names = st.sampled_from(NAMES)
kill_points = st.none() | st.none() | st.integers(0, 12)
"""The number of renames and deletions that a command makes before it is killed."""


class SimulatedKill(BaseException):
    """Stands in for SIGKILL, so `except Exception` must not catch it."""


@pytest.fixture(scope="module")
def videos(manifest, tmp_path_factory):
    """A directory with `videos`, of which `repost` duplicates `first`."""
    root = tmp_path_factory.mktemp("invariants")
    (root / "videos").mkdir()
    for name in NAMES[:3]:
        shutil.copy(manifest.with_name(f"{name}.mp4"), root / "videos")
    (root / "videos/repost.mp4").write_bytes((root / "videos/first.mp4").read_bytes() + b"\0")
    return root


@contextmanager
def kill_after(operation_count):
    """Allow `operation_count` renames and deletions, then fail all others, including those of cleanup."""
    remaining_count = operation_count

    def wrap_operation(function):
        def call_or_kill(*args, **kwargs):
            nonlocal remaining_count
            remaining_count -= 1
            if remaining_count < 0:
                raise SimulatedKill
            return function(*args, **kwargs)

        return call_or_kill

    with patch.multiple(os, replace=wrap_operation(os.replace), unlink=wrap_operation(os.unlink)):
        yield


class DatasetMachine(RuleBasedStateMachine):
    def __init__(self, videos, measured_dataset):
        super().__init__()
        self.measured_dataset, self.snapshot_splits = measured_dataset, {}
        self.videos, self.root = videos, Path(tempfile.mkdtemp(dir=videos))
        self.path, self.export_path = self.root / "dataset", self.root / "export"
        self.source_ids = {
            name: compute_content_sha256(videos / f"videos/{name}.mp4")[:SOURCE_ID_LENGTH] for name in NAMES
        }
        self.rows = {name: {"consent": "", "split": "", "caption": ""} for name in NAMES}
        self.withdrawn_ids, self.ambiguous_ids, self.rejected_ids = set(), set(), set()
        self.possibly_withdrawn_ids = set()  # includes withdrawals whose command was killed
        self.samples, self.splits, self.open_reader, self.backup = {}, {}, None, {}

    def teardown(self):
        shutil.rmtree(self.root)

    def write_samples(self, plan, keys, factory, *_):
        for task in plan.iter_tasks(keys):
            write_synthetic_samples(plan, [task.key], factory)
            self.samples[task.key] = task.clip
        return {}

    def run_command(self, command, kill_point=None):
        """Return whether the command succeeded."""
        with (
            patch("curation.pipeline.measure_sources", partial(copy_measurements, self.measured_dataset)),
            patch("annotate.jobs.runner.annotate_clips", self.write_samples),
            patch("os.fsync"),
            redirect_stdout(io.StringIO()),
        ):
            try:
                with kill_after(math.inf if kill_point is None else kill_point):
                    command()
                return True
            except (SimulatedKill, Tiktok3kError):
                for lease in self.path.glob(".*lease"):  # its owner would be dead
                    shutil.rmtree(lease)
                return False

    def get_ids_with_duplicates(self, name):
        return {self.source_ids[name], self.source_ids[DUPLICATES.get(name, name)]}

    def record_withdrawal(self, name, has_succeeded):
        self.possibly_withdrawn_ids |= self.get_ids_with_duplicates(name)
        self.withdrawn_ids |= self.get_ids_with_duplicates(name) if has_succeeded else set()

    def ingest_manifest(self, kill_point=None):
        lines = [
            f"../videos/{name}.mp4,{name}_creator,{','.join(row.values())}\n"
            for name, row in self.rows.items()
        ]
        (manifest := self.root / "manifest.csv").write_text(
            "".join(["url,creator,consent,split,caption\n", *lines])
        )
        has_succeeded = self.run_command(
            lambda: run_ingest(str(manifest), dataset=self.path, rules=SelectionRules(**SYNTHETIC_RULES)),
            kill_point,
        )
        assert has_succeeded or kill_point is not None
        ambiguous = {self.source_ids[name] for name, row in self.rows.items() if row["consent"] == "maybe"}
        self.ambiguous_ids = ambiguous if has_succeeded else ambiguous & self.ambiguous_ids
        for name in (name for name, row in self.rows.items() if row["consent"] == "no"):
            self.record_withdrawal(name, has_succeeded)

    @initialize()
    def build_dataset(self):
        self.rows["third"]["split"] = "test"
        self.ingest_manifest()
        assert self.run_command(lambda: run_snapshot(self.path, "paper"))
        assert self.run_command(lambda: run_annotate(self.path, options=AnnotatorOptions(annotator="lite")))
        self.snapshot_splits = self.read_snapshot_splits()
        assert len(self.snapshot_splits) == 3
        self.open_reader = ShardReader(self.path)
        self.back_up_shards()

    @rule(
        name=video_names,
        change=st.sampled_from(
            [("consent", value) for value in ("", "yes", "no", "maybe")]
            + [("split", value) for value in ("", "train", "val", "test")]
            + [("caption", "edited"), None]
        ),
        kill_point=kill_points,
    )
    def edit_manifest(self, name, change, kill_point):
        if change:
            self.rows.setdefault(name, {"consent": "", "split": "", "caption": ""}).update([change])
        elif len(self.rows) > 1:
            self.rows.pop(name, None)
        self.ingest_manifest(kill_point)

    @rule(kill_point=kill_points)
    def ingest_directory(self, kill_point):
        self.run_command(lambda: run_ingest(str(self.videos / "videos"), dataset=self.path), kill_point)

    @rule(
        rules=st.sampled_from(
            [
                {"min_seconds": 4.8, "max_seconds": 20},
                {"min_seconds": 1, "max_seconds": 3},
                {"test_share": 0.9},
                {"keep_duplicates": True},
                {"target": 1},
                {"target": None},
            ]
        ),
        kill_point=kill_points,
    )
    def change_rules(self, rules, kill_point):
        self.run_command(lambda: run_select(self.path, rules=SelectionRules(**rules)), kill_point)

    @rule(
        name=video_names,
        reason=st.sampled_from(["other", "trimmed", "under_age", ""]),
        is_server_killed=st.booleans(),
    )
    def decide_in_review(self, name, reason, is_server_killed):
        dataset, source_id = DatasetDirectory.from_path(self.path), self.source_ids[name]
        verdict = {"": "keep", "trimmed": "trim"}.get(reason, "reject")
        ReviewDecision(
            source_id=source_id, start_s=0, end_s=1 if reason else 5, verdict=verdict, reason=reason
        ).write_file(dataset)
        update_exclusions(dataset)
        self.rejected_ids = self.rejected_ids | {source_id} if reason else self.rejected_ids - {source_id}
        has_succeeded = not is_server_killed and self.run_command(
            lambda: (reselect_clips(dataset), delete_withdrawn_data(dataset))
        )
        if reason == "under_age":
            self.record_withdrawal(name, has_succeeded)

    @rule(kill_point=kill_points)
    def annotate_clips(self, kill_point):
        self.run_command(lambda: run_select(self.path))
        has_succeeded = self.run_command(
            lambda: run_annotate(self.path, options=AnnotatorOptions(annotator="lite")), kill_point
        )
        if has_succeeded:
            self.run_command(lambda: run_remove(self.path))  # finishes a killed removal
            assert self.run_command(lambda: run_verify(self.path))
            is_excluded = Exclusions.from_dataset(DatasetDirectory.from_path(self.path)).is_excluded
            expected = {key: split for key, split in self.snapshot_splits.items() if not is_excluded(key)}
            assert self.read_snapshot_splits() == expected

    def read_snapshot_splits(self):
        index = ShardIndex.from_dataset(dataset := DatasetDirectory.from_path(self.path))
        rows = select_index_rows(
            index.table, index.annotator, Snapshot.from_dataset(dataset, "paper")
        ).to_pylist()
        return {row["annotation"]: row["split"] for row in rows}

    @rule(name=video_names, is_by_creator=st.booleans(), kill_point=kill_points)
    def remove_source(self, name, is_by_creator, kill_point):
        query = (
            SourceQuery(creator=(f"{name}_creator",))
            if is_by_creator
            else SourceQuery(source=(self.source_ids[name],))
        )
        self.record_withdrawal(
            name, self.run_command(lambda: run_remove(self.path, query=query, yes=True), kill_point)
        )

    @rule(kill_point=kill_points)
    def export_keypoints(self, kill_point):
        if self.run_command(lambda: run_export(self.path, format="coco", out=self.export_path), kill_point):
            exported_ids = {path.stem for path in self.export_path.glob("clips/*.json")}
            assert not [
                key for key in self.samples if get_clip_id(key) in exported_ids and self.is_excluded(key)
            ]

    @rule()
    def back_up_shards(self):
        self.backup = {
            path: path.read_bytes()
            for pattern in ("*.tar", "*.parquet")
            for path in self.path.glob(f"shards/{pattern}")
        }

    @rule(suffix=st.sampled_from([".tar", ".parquet"]), kill_point=kill_points)
    def restore_backup_and_repair(self, suffix, kill_point):
        for path, content in self.backup.items():
            if path.suffix == suffix:
                path.write_bytes(content)
        self.run_command(lambda: run_verify(self.path, repair=True), kill_point)
        self.check_verify_passes_only_without_withdrawn_samples()
        self.run_command(lambda: run_verify(self.path, repair=True))

    def is_excluded(self, key):
        source_id = get_source_id(key)
        is_rejected = source_id in self.rejected_ids and self.samples[key]["start_s"] < 0.9
        return source_id in self.withdrawn_ids | self.ambiguous_ids or is_rejected

    def list_stored_samples(self):
        """List (key, split) from the files, without the index. An unpacked sample has no split."""
        samples = [(path.stem, None) for path in self.path.glob("annotations/*.zip")]
        for path in self.path.glob("shards/*.tar"):
            with tarfile.open(path) as tar:
                records = (
                    json.load(tar.extractfile(member)) for member in tar if member.name.endswith(".json")
                )
                samples += [(metadata["annotation"], path.name.partition("-")[0]) for metadata in records]
        return samples

    @invariant()
    def check_nothing_excluded_is_readable(self):
        readable = set(ShardReader(self.path).index["annotation"].to_pylist())
        with patch("tiktok3k.shards.shard_reader.EXCLUSIONS_INTERVAL_S", 0):
            for row_index, key in enumerate(self.open_reader.index["annotation"].to_pylist()):
                with suppress(SampleGoneError):
                    self.open_reader.read_sample(row_index, lambda sample: sample.read_member("json"))
                    readable.add(key)
        assert not list(filter(self.is_excluded, readable))
        assert not self.withdrawn_ids & {get_source_id(key) for key, _ in self.list_stored_samples()}
        exported = "".join(f"{path.name}{path.read_text()}" for path in self.export_path.glob("*.csv"))
        exported += "".join(path.name for path in self.export_path.glob("clips/*"))
        assert not [
            key
            for key in self.samples
            if get_source_id(key) in self.withdrawn_ids and get_clip_id(key) in exported
        ]

    @invariant()
    def check_no_other_annotation_is_lost(self):
        expected = {key for key in self.samples if get_source_id(key) not in self.possibly_withdrawn_ids}
        assert expected <= {key for key, _ in self.list_stored_samples()}

    @invariant()
    def check_no_clip_changes_split(self):
        pairs = [(clip["source_id"], clip["split"]) for clip in read_clip_rows(self.path)]
        pairs += [(get_source_id(key), split) for key, split in self.list_stored_samples()]
        for source_id, split in pairs:
            assert split in (None, SNAPSHOT_SPLIT) or self.splits.setdefault(source_id, split) == split

    @invariant()
    def check_verify_passes_only_without_withdrawn_samples(self):
        """A killed command's withdrawal counts once its tombstone or mark is on disk."""
        marks = [*self.path.glob("removed/*"), *self.path.glob("consent/*.refused")]
        marks += [path for path in self.path.glob("decisions/*.json") if "under_age" in path.read_text()]
        withdrawn = self.withdrawn_ids | {path.name.partition(".")[0] for path in marks}
        if withdrawn & {get_source_id(key) for key, _ in self.list_stored_samples()}:
            assert not self.run_command(lambda: run_verify(self.path))


def test_random_command_sequences_preserve_the_invariants(videos, ingested_dataset):
    options = settings(max_examples=25, stateful_step_count=14, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: DatasetMachine(videos, ingested_dataset), settings=options)
