"""The worker that annotates clips, and stores each in a file of its own until it is packed into a shard.

A shard is a WebDataset tar file. An annotator is a model that predicts maps (keypoints, body parts, depth and
normals), and `spec` is its settings. A sample is one annotated clip, and its members are its files. A clip's
source is the video that it was cut from.
"""

from contextlib import suppress

import cv2

from annotate.annotators.base import AnnotatorFactory
from annotate.pipeline import annotate_clip
from tiktok3k.cluster.task_log import create_run_name
from tiktok3k.cluster.tasks import HeartbeatCallback
from tiktok3k.dataset.clip_tasks import ClipTask
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.diagnostics.timing import pop_section_seconds
from tiktok3k.errors import InputError, Tiktok3kError
from tiktok3k.shards.unpacked import get_unpacked_sample_path, write_unpacked_sample
from tiktok3k.storage.atomic import write_json
from tiktok3k.video.clip import VideoClip

VALIDATION_FILE = "self-check.json"
"""The warnings of the annotator's last validation, in the annotations directory."""
_PROFILE_FRAME_COUNT = 32


class ClipWorker:
    """Loads the annotator once, and validates it on the first clip. With `profile`, it profiles that clip."""

    def __init__(self, dataset: DatasetDirectory, factory: AnnotatorFactory, profile: bool = False) -> None:
        cv2.setNumThreads(1)
        self._dataset, self._factory, self._annotator = dataset, factory, factory.load_annotator()
        self._metadata: dict[str, object] = {
            "annotator": {**factory.spec.to_dict(), "revisions": factory.revisions}
        }
        self._is_validated, self._should_profile = False, profile
        self._validation_error: Tiktok3kError | None = None

    def __call__(self, task: ClipTask, heartbeat: HeartbeatCallback) -> None:
        """Annotate the clip, unless another job has stored it. `heartbeat` is called after each frame."""
        if (output_path := get_unpacked_sample_path(self._dataset, task.key)).exists():
            return
        spec = self._factory.spec
        clip = VideoClip.from_clip_row(task.clip, task.resolve_verified_path(self._dataset), spec.max_height)
        self._validate_annotator(clip)
        if self._should_profile:
            self._should_profile = False
            self._profile_annotator(clip)
        metadata = {"clip_id": task.clip["clip_id"], "source_id": task.clip["source_id"], **self._metadata}
        members = annotate_clip(
            clip,
            self._annotator,
            spec.maps,
            metadata,
            heartbeat,
            parallel=self._factory.uses_gpu,
            should_check_quality=not task.is_unfiltered,  # ingested with --no-filter
        )
        write_unpacked_sample(output_path, members)

    def _validate_annotator(self, clip: VideoClip) -> None:
        if self._validation_error:
            raise self._validation_error
        validate_annotator = self._factory.plugin.validate_annotator
        if self._is_validated or validate_annotator is None:
            return
        try:
            report = validate_annotator(self._factory, self._annotator, clip)
        except InputError:  # the clip is unreadable, so the next one is used
            raise
        except Tiktok3kError as error:
            self._validation_error = error
            raise
        write_json(self._dataset.annotations_directory / VALIDATION_FILE, report.warnings)
        self._metadata |= report.sample_metadata
        self._is_validated = True
        pop_section_seconds()  # reset the timers: loading and compiling are not this clip's inference

    def _profile_annotator(self, clip: VideoClip) -> None:
        from tiktok3k.diagnostics.profiler import record_profile

        directory = self._dataset.jobs_directory / "profiles" / create_run_name("annotate")
        clip, maps = clip.truncate_frames(_PROFILE_FRAME_COUNT), self._factory.spec.maps
        with record_profile(directory), suppress(InputError):
            annotate_clip(clip, self._annotator, maps, {}, parallel=self._factory.uses_gpu)
        pop_section_seconds()
