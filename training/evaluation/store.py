"""The output directory of `evaluate`, which keeps each clip's files so that a rerun resumes.

A clip is a pair of a real and a generated video, and its result holds their quality metrics. `source_id`
identifies the dataset's video that the real one was cut from.
"""

from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from tiktok3k.errors import Tiktok3kError
from tiktok3k.storage.atomic import delete_stale_temporary_files
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.storage.output_directory import OutputDirectory
from training.evaluation.clips import EvaluationClip
from training.evaluation.evaluator import ClipResult, Evaluator

VIDEOS_DIRECTORY = "videos"
_RESULTS_DIRECTORY = "results"
_RESULT_VERSION = 1
"""Increment it when a metric's definition changes, so that stored results are recomputed."""


class EvaluationStore:
    """Writes per-clip files, each recorded with a hash of its inputs and the video that it derives from."""

    def __init__(self, output: OutputDirectory, evaluator: Evaluator) -> None:
        self.output = output
        # Every setting that affects a clip's metrics. `protocol` is the frame size and the frame windows, and
        # `legacy` adds metrics that reproduce the bugs of published evaluation code.
        self._settings = [_RESULT_VERSION, evaluator.protocol, evaluator.weights_sha256, evaluator.legacy]
        for directory in (output.root / _RESULTS_DIRECTORY, *output.root.glob(f"{VIDEOS_DIRECTORY}/*/")):
            delete_stale_temporary_files(directory)

    def list_unscored_clips(self, clips: list[EvaluationClip]) -> list[EvaluationClip]:
        """List the `clips` without an up-to-date result. Raise if a user's file has a result's name."""
        records = self.output.read_metadata()
        unscored_clips = [
            clip
            for clip in clips
            if records.get(name := _get_result_name(clip), {}).get("key") != self._compute_key(clip)
            or not self.is_intact(name)
        ]
        self.output.require_replaceable(map(_get_result_name, unscored_clips))
        return unscored_clips

    def is_intact(self, name: str) -> bool:
        """Return whether the file `name` exists with the content that was written."""
        try:
            OutputDirectory(self.output.root).require_replaceable([name])
        except Tiktok3kError:
            return False
        return (self.output.root / name).exists()

    def write_clip_file(self, clip: EvaluationClip, name: str) -> AbstractContextManager[Path]:
        """Return a context that yields a temporary path, which then becomes the file `name` of `clip`."""
        source_ids = {clip.name: clip.source_id} if clip.source_id else {}
        return self.output.write_entry(name, key=self._compute_key(clip), clips=source_ids)

    def write_result(self, clip: EvaluationClip, result: ClipResult) -> None:
        """Store the result of `clip`."""
        with self.write_clip_file(clip, _get_result_name(clip)) as path, path.open("wb") as file:
            np.savez(file, allow_pickle=False, **result)

    def get_result_path(self, clip: EvaluationClip) -> Path:
        """Return the path of the `ClipResult` of `clip`, an .npz file."""
        return self.output.root / _get_result_name(clip)

    def _compute_key(self, clip: EvaluationClip) -> str:
        return compute_short_hash(clip.identity, self._settings)


def _get_result_name(clip: EvaluationClip) -> str:
    return f"{_RESULTS_DIRECTORY}/{clip.name}.npz"
