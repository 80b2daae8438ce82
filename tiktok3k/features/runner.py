"""Runs a feature extractor, such as an embedding model, on the kept clips that have no result yet.

A kept clip is one that passed the dataset's filter rules and human review. A key identifies one clip's
features, and a store holds one extractor's files. A clip's source video is withdrawn if the user removed it,
or it lacks consent or shows a minor; nothing may then be stored for it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from tiktok3k.cluster.stage import Stage, run_stage
from tiktok3k.cluster.tasks import ExecutorOptions, HeartbeatCallback
from tiktok3k.dataset.clip_tasks import ClipTask, iter_clip_tasks
from tiktok3k.diagnostics.timing import time_section
from tiktok3k.features.extractors import FEATURE_EXTRACTORS
from tiktok3k.features.store import FeatureStore, get_feature_key
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k.shards.exclusions import is_source_withdrawn, read_kept_clips
from tiktok3k.shards.failures import format_failures
from tiktok3k.shards.unpacked import get_clip_id
from tiktok3k.storage.atomic import write_json


@dataclass(frozen=True)
class FeaturePlan:
    """The keys of a dataset's kept clips, by the state of their features in `store`."""

    store: FeatureStore
    stored_keys: list[str]
    failed_keys: list[str]
    missing_keys: list[str]

    @classmethod
    def from_store(cls, store: FeatureStore) -> "FeaturePlan":
        """Compare the dataset's clips with the files of `store`."""
        clips = read_kept_clips(store.dataset, ["clip_id", "source_id"]).to_pylist()
        keys, stored, failed = list(map(get_feature_key, clips)), store.list_keys(), store.list_failed_keys()
        unstored_keys = [key for key in keys if key not in stored]
        return cls(
            store,
            stored_keys=[key for key in keys if key in stored],
            failed_keys=[key for key in unstored_keys if key in failed],
            missing_keys=[key for key in unstored_keys if key not in failed],
        )

    def format_status(self) -> str:
        """Format the counts, and the reasons for the first few failures."""
        store, clip_count = self.store, len(self.stored_keys + self.failed_keys + self.missing_keys)
        counts = f"{len(self.stored_keys):,} of {format_count(clip_count, 'clip')}"
        heading = strip_control_characters(f"Features: {store.name} version {store.version}, {counts}")
        return "\n".join([heading, *format_failures(self.failed_keys, store.get_failure_path)])


def extract_features(store: FeatureStore, keys: Collection[str], executor: ExecutorOptions) -> dict[str, str]:
    """Extract the features of `keys`, and return the reason for each one that had a transient error."""
    dataset = store.dataset
    # A `Stage` tells the pool of worker processes how to handle each task.
    stage = Stage[ClipTask](
        name="features",
        description=f"Extracting {store.name}",
        unit="clip",
        resources=FEATURE_EXTRACTORS.load_plugin(store.plugin).resources,
        create_worker=partial(_FeatureWorker, store),
        get_key=lambda task: f"{task.key}-{store.name}",
        is_withdrawn=lambda task: is_source_withdrawn(dataset, task.clip["source_id"]),
        delete_result=lambda task: store.get_path(task.key).unlink(missing_ok=True),
        write_failure=lambda task, reason: write_json(store.get_failure_path(task.key), {"reason": reason}),
    )
    tasks = iter_clip_tasks(dataset, ((key, get_clip_id(key)) for key in keys))
    pending = run_stage(dataset, stage, tasks, len(keys), executor)
    store.delete_replaced_versions()
    return pending


class _FeatureWorker:
    def __init__(self, store: FeatureStore) -> None:
        self._store, self._plugin = store, FEATURE_EXTRACTORS.load_plugin(store.plugin)
        self._extract_features = self._plugin.load_extractor()

    def __call__(self, task: ClipTask, heartbeat: HeartbeatCallback) -> None:
        from tiktok3k.video.clip import VideoClip  # `status` imports this module, and must not load PyAV

        path = task.resolve_verified_path(self._store.dataset)
        with time_section("inference"):
            features = self._extract_features(
                VideoClip.from_clip_row(task.clip, path, self._plugin.max_height)
            )
        self._store.write_features(task.key, features)
