"""Generates the clips of a dataset with one checkpoint of a training run, and scores them.

A sample is an annotated clip, stored under a unique key in a shard (a tar file), and its source is the video
that it was cut from. Pose maps are the images of keypoints, body parts, depth and normals that condition each
frame. An annotator is a model that predicts them; `LiteAnnotator` is one for CPUs.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.shard_reader import SampleGoneError, ShardReader
from tiktok3k.shards.transforms import CropResizeTransform, compute_dancer_crop, read_keypoints
from tiktok3k.shards.unpacked import get_source_id
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.video.writer import EncoderConfig, VideoWriter
from training.animate.output import METADATA_TAGS
from training.config import MUTABLE_ON_RESUME, VAE_SCALE_FACTOR
from training.dataset_usage import record_evaluated_videos
from training.evaluation.clips import EvaluationClip
from training.evaluation.directories import iter_video_frames
from training.evaluation.evaluator import ClipResult, Evaluator
from training.evaluation.pose_adherence import compute_pose_adherence
from training.evaluation.store import VIDEOS_DIRECTORY, EvaluationStore
from training.model.sampling_config import SamplingConfig
from training.trainer.run_directory import RUN_FILE, TrainingRun

if TYPE_CHECKING:
    from annotate.annotators.lite import LiteAnnotator
    from training.model.sampler import VideoSampler

logger = logging.getLogger(__name__)

_LOSSLESS_ENCODING = EncoderConfig("rgb24", crf=0)
"""A stored video has exactly the generated pixels, so scoring it later gives the same metrics."""


@dataclass(frozen=True, kw_only=True)
class ClipSelection:
    """Which clips of a dataset to generate, and which part of each. See the flags of `evaluate`."""

    location: str
    split: str
    annotations: str | None
    """Which annotator's output to read, if the dataset has several."""
    snapshot: str | None
    """The name of a saved list of clips and splits."""
    max_clip_count: int | None
    max_frame_count: int | None
    full_frame: bool


class CheckpointScorer:
    """Generates each clip from its first frame and its own pose maps, and compares it with the real one."""

    supports_threads = False

    def __init__(
        self,
        run: TrainingRun,
        step: int,
        selection: ClipSelection,
        sampling: SamplingConfig,
        store: EvaluationStore,
    ) -> None:
        self._run, self._step, self._selection, self._sampling = run, step, selection, sampling
        self._store = store
        self._shards = ShardReader(
            selection.location, annotations=selection.annotations, snapshot=selection.snapshot
        )
        rows = self._shards.index.select(["clip_id", SAMPLE_KEY_COLUMN, "split"]).to_pylist()
        self._row_indices = {row["clip_id"]: index for index, row in enumerate(rows)}
        rows = [row for row in rows if row["split"] == selection.split][: selection.max_clip_count]
        require(rows, f"{selection.location} has no {selection.split} clips; choose another --split")
        self._weights_sha256 = run.compute_weight_hashes(step)
        model_config = {
            name: value for name, value in asdict(run.config).items() if name not in MUTABLE_ON_RESUME
        }
        settings = [asdict(sampling), selection.max_frame_count, selection.full_frame, self._shards.annotator]
        settings_hash = compute_short_hash(self._weights_sha256, model_config, settings)
        # Other weights or settings get another directory, so that no generated video is ever replaced.
        directory = f"{VIDEOS_DIRECTORY}/step-{step:08d}-{settings_hash[:8]}"
        self.clips = [
            EvaluationClip(
                row["clip_id"],
                {"sample_key": row[SAMPLE_KEY_COLUMN], "video": f"{directory}/{row['clip_id']}.mp4"},
                get_source_id(row[SAMPLE_KEY_COLUMN]),
            )
            for row in rows
        ]
        self._training_overlap_count = self._count_training_overlap()
        self._log_warnings()
        # Register the output with the dataset, so that removing a source deletes its generated videos.
        record_evaluated_videos(
            selection.location, store.output.root, [clip.source_id or "" for clip in self.clips]
        )

    def score_clip(self, clip: EvaluationClip, evaluator: Evaluator) -> ClipResult | None:
        """Generate the video of `clip` unless it is stored already, and score it."""
        video_name, row_index = clip.identity["video"], self._row_indices[clip.name]
        try:
            sample = SampleReader.from_members(self._shards.read_sample(row_index, SampleReader.read_members))
            frame_range = range(sample.row["frames"])[: self._selection.max_frame_count]
            keypoints = read_keypoints(sample, frame_range)
            transform = self._build_transform(sample, keypoints)
            if not self._store.is_intact(video_name):
                self._store.output.require_replaceable([video_name])  # raises if the user edited the file
                self._write_video(clip, self._generate_frames(sample, transform), sample.row["fps"])
            self._shards.read_sample(row_index, lambda _: None)  # raises if the user removed the clip
        except SampleGoneError:
            self._store.output.delete_entry(video_name)
            return None
        video_path = self._store.output.root / video_name
        real_frames = transform.iter_images(sample, "rgb", frame_range)
        result = evaluator.score_frames(clip.name, real_frames, iter_video_frames(video_path))
        adherence = compute_pose_adherence(
            self._annotator,
            transform.transform_keypoints(keypoints),
            iter_video_frames(video_path),
            sample.row["fps"],
        )
        # `follows_*` is the similarity of the generated poses to the input poses.
        return result | {f"follows_{name}": np.array([score], float) for name, score in adherence.items()}

    def build_metadata(self) -> dict[str, Any]:
        """Return the checkpoint and the dataset. Its version is a hash of the evaluated samples' keys."""
        selection = self._selection
        return {
            "dataset": {
                "location": selection.location,
                "version": compute_short_hash([clip.identity["sample_key"] for clip in self.clips]),
                "index_hash": self._shards.digest,
                "split": selection.split,
                "annotations": selection.annotations,
                "snapshot": selection.snapshot,
                "annotator": self._shards.annotator,
            },
            "run": {
                "directory": str(self._run.directory),
                "step": self._step,
                "split": selection.split,
                "weights_sha256": self._weights_sha256,
                **asdict(self._sampling),
                "full_frame": selection.full_frame,
                "clips_seen_in_training": self._training_overlap_count,
                "config": asdict(self._run.config),
                "indexes": self._run.indexes,  # the hash and weight of each training dataset
            },
        }

    @cached_property
    def _sampler(self) -> "VideoSampler":
        from training.animate.generation import load_sampler

        return load_sampler(self._run, step=self._step)

    @cached_property
    def _annotator(self) -> "LiteAnnotator":
        from annotate.annotators.lite import LiteAnnotator
        from tiktok3k.models.download import fetch_pose_model

        return LiteAnnotator(fetch_pose_model(), ())

    def _build_transform(self, sample: SampleReader, keypoints: np.ndarray) -> CropResizeTransform:
        size = Size(self._run.config.width, self._run.config.height)
        if not self._selection.full_frame:
            return CropResizeTransform(compute_dancer_crop(keypoints, sample.size, size), size)
        latent_scale = min(size) / min(sample.size) / VAE_SCALE_FACTOR
        size = Size(*(VAE_SCALE_FACTOR * round(side * latent_scale) for side in sample.size))
        return CropResizeTransform(Crop(0, 0, *sample.size), size)

    def _generate_frames(self, sample: SampleReader, transform: CropResizeTransform) -> Iterator[np.ndarray]:
        from training.animate.generation import generate_frames

        reference = next(transform.iter_images(sample, "rgb", range(1)))
        pose_chunks = transform.iter_chunks(sample, MAP_NAMES, self._selection.max_frame_count)
        return generate_frames(self._sampler, reference, pose_chunks, self._sampling)

    def _write_video(self, clip: EvaluationClip, frames: Iterable[np.ndarray], fps: float) -> None:
        with (
            self._store.write_clip_file(clip, clip.identity["video"]) as path,
            VideoWriter(path, fps, _LOSSLESS_ENCODING, tags=METADATA_TAGS) as writer,
        ):
            for frame in frames:
                writer.write_frame(frame)

    def _count_training_overlap(self) -> int:
        """Count the clips whose source is in the training split of the run, or of those it started from."""
        source_ids: set[str] = set()
        directory, visited_directories = self._run.directory.resolve(), set()
        while directory not in visited_directories and (directory / RUN_FILE).exists():
            visited_directories.add(directory)
            run = TrainingRun.from_directory(directory)
            source_ids |= run.read_training_source_ids()
            directory = Path(run.init_from or directory)
        return sum(clip.source_id in source_ids for clip in self.clips)

    def _log_warnings(self) -> None:
        if self._training_overlap_count:
            logger.warning(
                "%s trained on the source videos of %d of these %s",
                self._run.directory,
                self._training_overlap_count,
                format_count(len(self.clips), "clip"),
            )
        trained, evaluated = map(_format_annotator, (self._run.annotator, self._shards.annotator))
        if trained != evaluated:
            logger.warning(
                "the run was trained on the annotator %s, and these clips are from %s; see --annotations",
                trained,
                evaluated,
            )


def _format_annotator(spec: Mapping[str, Any] | None) -> str:
    """Format the name and maps of a stored `AnnotationSpec`, as `lite (skeleton, seg)`."""
    spec = spec or {}
    map_names = [name for name in MAP_NAMES if name in spec.get("maps", MAP_NAMES)]
    return f"{spec.get('name')} ({', '.join(map_names)})"
