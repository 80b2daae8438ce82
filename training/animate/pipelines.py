"""The pipelines of `tiktok3k animate`, from a driving video or from keypoints to an MP4 file.

The reference image shows the person to animate, and the driving video supplies the poses. Pose maps condition
each frame: images of drawn keypoints (`skeleton`), body-part ids (`seg`), `depth` and `normal`, which a model
called the annotator predicts. Keypoints are [frames, 308, 3] of x, y and confidence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from annotate.config import AnnotatorOptions
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.body.visualization import draw_skeleton
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.shards.transforms import CropResizeTransform, compute_dancer_crop, read_keypoints
from tiktok3k.video.audio import AudioClip
from tiktok3k.video.geometry import Size
from training.animate.output import write_generated_video
from training.animate.retargeting import compute_retargeting_crop
from training.model.sampling_config import MAX_DURATION_S, SamplingConfig
from training.motion.bones import CANVAS_SIZE, FPS
from training.trainer.run_directory import TrainingRun

_DURATION_TOLERANCE_S = 0.5


@dataclass(frozen=True)
class AnimationInputs:
    """The conditions of one video, fitted to each other at the model's resolution."""

    reference: np.ndarray
    """RGB, uint8 [height, width, 3]."""
    keypoints: np.ndarray
    """In pixels of `reference`."""
    pose_chunks: Iterator[dict[str, np.ndarray]]
    """The pose maps, as `generate_frames` takes them. They are decoded lazily."""
    fps: float
    audio: AudioClip | None = None


def prepare_from_video(
    run: TrainingRun,
    reference_path: Path,
    driving_path: Path,
    time_range_s: tuple[float, float],
    retarget: bool,
    annotator_options: AnnotatorOptions,
) -> AnimationInputs:
    """Annotate the driving video. `retarget` moves and scales its poses to match the reference person."""
    from training.animate.preprocessing import InputPreprocessor

    preprocessor = InputPreprocessor(run, annotator_options)
    reference = preprocessor.prepare_reference(reference_path)
    driving_sample, start_s = preprocessor.annotate_driving_video(driving_path, *time_range_s)
    frame_count, fps = driving_sample.row["frames"], driving_sample.row["fps"]
    duration_s = frame_count / fps
    require(
        duration_s < MAX_DURATION_S + _DURATION_TOLERANCE_S,
        f"--driving {driving_path} is longer than {MAX_DURATION_S} s; "
        "select a segment with --start and --seconds",
    )

    output_size = Size(run.config.width, run.config.height)
    keypoints = read_keypoints(driving_sample, range(frame_count))
    if retarget:
        crop = compute_retargeting_crop(keypoints, reference.keypoints, output_size)
    else:
        crop = compute_dancer_crop(keypoints, driving_sample.size, output_size)
    transform = CropResizeTransform(crop, output_size)
    return AnimationInputs(
        reference.image,
        transform.transform_keypoints(keypoints),
        transform.iter_chunks(driving_sample, MAP_NAMES),
        fps,
        AudioClip.from_file(driving_path, start_s, start_s + duration_s),
    )


def prepare_from_keypoints(
    run: TrainingRun, reference_path: Path, keypoints: np.ndarray, annotator_options: AnnotatorOptions
) -> AnimationInputs:
    """Fit `keypoints` to the reference. Their skeleton is the only pose map."""
    from training.animate.preprocessing import InputPreprocessor

    reference = InputPreprocessor(run, annotator_options).prepare_reference(reference_path)
    output_size = Size(run.config.width, run.config.height)
    crop = compute_retargeting_crop(keypoints, reference.keypoints, output_size)
    keypoints = CropResizeTransform(crop, output_size).transform_keypoints(keypoints)
    return AnimationInputs(reference.image, keypoints, _iter_skeleton_chunks(keypoints, output_size), FPS)


def write_animation(
    run: TrainingRun, inputs: AnimationInputs, sampling: SamplingConfig, compile: bool, output_path: Path
) -> None:
    """Generate the video with the latest checkpoint of `run`."""
    from training.animate.generation import generate_frames, load_sampler

    frames = generate_frames(load_sampler(run, compile), inputs.reference, inputs.pose_chunks, sampling)
    write_generated_video(output_path, frames, inputs.fps, inputs.audio)


def write_pose_preview(inputs: AnimationInputs, output_path: Path) -> None:
    """Draw the skeleton of each frame over the reference image."""
    frames = (draw_skeleton(pose, inputs.reference.copy()) for pose in inputs.keypoints)
    write_generated_video(output_path, frames, inputs.fps, inputs.audio)


def write_skeleton_video(keypoints: np.ndarray, output_path: Path) -> int:
    """Draw `keypoints`, in pixels of `CANVAS_SIZE`, on a black background. Return the frame count."""
    width, height = CANVAS_SIZE
    frames = (draw_skeleton(pose, np.zeros((height, width, 3), np.uint8)) for pose in keypoints)
    write_generated_video(output_path, frames, FPS)
    return len(keypoints)


def generate_motion(model_directory: Path, prompt: str, duration_s: float, seed: int) -> np.ndarray:
    """Load the text-to-motion model, and return the keypoints that it generates for `prompt`."""
    from training.motion.model import MotionModel

    return MotionModel.from_directory(model_directory).generate_keypoints(prompt, duration_s, seed)


def find_motion_model_directory(run_directory: Path | None, motion_directory: Path | None) -> Path:
    """Return `motion_directory` if it is passed, and else the first of RUN/motion and RUN with a model."""
    from training.motion.model import MODEL_FILE_NAME

    if motion_directory:
        candidates = [motion_directory]
    elif run_directory:
        candidates = [run_directory / "motion", run_directory]
    else:
        raise Tiktok3kError("--prompt needs RUN or --motion: the output directory of `tiktok3k train-motion`")
    for candidate in candidates:
        if (candidate / MODEL_FILE_NAME).is_file():
            return candidate
    raise Tiktok3kError(
        f"{candidates[0]} contains no motion model; "
        f"create one with `tiktok3k train-motion DIR --out {candidates[0]}`"
    )


def _iter_skeleton_chunks(keypoints: np.ndarray, size: Size) -> Iterator[dict[str, np.ndarray]]:
    """Yield one-frame chunks of `MAP_NAMES` with zeros, which the model ignores, in all but `skeleton`."""
    for pose in keypoints:
        zeros = np.zeros((1, size.height, size.width, 3), np.uint8)
        yield {
            "skeleton": draw_skeleton(pose, zeros[0].copy())[None],
            "seg": zeros[..., :1],
            "depth": zeros[..., :1].astype(np.float32),
            "normal": zeros,
        }
