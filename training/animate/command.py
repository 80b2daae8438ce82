"""`tiktok3k animate`: generates a dance video from a photo.

The driving video supplies the poses, and a skeleton is a line drawing of one. An annotator is the model that
extracts keypoints, body parts, depth and normals from the inputs. The motion model turns text into keypoints.
"""

from pathlib import Path
from typing import Annotated

from annotate.config import AnnotatorOptions
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.formatting import format_count
from tiktok3k.options import NegatableFlag, group_flag, require_in_range, require_positive
from training.model.sampling_config import MAX_DURATION_S, SamplingConfig
from training.trainer.run_directory import TrainingRun

_DEFAULT_PROMPT_DURATION_S = 5


def run_animate(
    run: Path | None = None,
    /,
    *,
    out: Path,
    reference: Path | None = None,
    driving: Annotated[Path | None, group_flag("Motion source")] = None,
    prompt: Annotated[str | None, group_flag("Motion source")] = None,
    motion: Annotated[Path | None, group_flag("Motion source")] = None,
    start: Annotated[float, group_flag("Motion source")] = 0,
    seconds: Annotated[float | None, group_flag("Motion source")] = None,
    pose_only: bool = False,
    preview: bool = False,
    fit: Annotated[NegatableFlag, group_flag("Motion source")] = True,
    overwrite: bool = False,
    sampling: SamplingConfig = SamplingConfig(),
    annotator_options: AnnotatorOptions = AnnotatorOptions(),
) -> None:
    """Animate the person in a reference image with a driving video or a text prompt.

    Args:
        run: The training run directory. With --pose-only, the output directory of `train-motion` suffices.
        out: The MP4 file to write.
        reference: An image of the person to animate.
        driving: The video, or directory of frames, that supplies the poses and the audio.
        prompt: A text description of the dance.
        motion: The output directory of `train-motion`. Default: RUN/motion.
        start: The start time in the driving video, in seconds.
        seconds: The duration. Default: the rest of the driving video, or 5 for a prompt.
        pose_only: Write the prompt's skeleton video, which needs no reference image or video model.
        preview: Write the fitted skeleton over the reference image, without loading the video model.
        fit: Translate and scale the driving poses to match the person in the reference image.
        overwrite: Replace --out if it exists.
        sampling: The options of the denoising loop.
        annotator_options: Overrides of the annotator that produced the run's training data.
    """
    require((driving is None) != (prompt is None), "pass exactly one of --driving VIDEO and --prompt TEXT")
    require(prompt is not None or not pose_only, "--pose-only requires --prompt")
    require(not (preview and pose_only), "--preview and --pose-only are mutually exclusive")
    require_positive(seconds=seconds)
    require_in_range(0, MAX_DURATION_S, seconds=seconds)
    require_in_range(0, start=start)
    _validate_output_path(out, driving, overwrite)
    from training.animate import pipelines

    if prompt is not None:
        model_directory = pipelines.find_motion_model_directory(run, motion)
        duration_s = seconds or _DEFAULT_PROMPT_DURATION_S
        keypoints = pipelines.generate_motion(model_directory, prompt, duration_s, sampling.seed)
    if pose_only:
        frame_count = pipelines.write_skeleton_video(keypoints, out)
    elif run is None or reference is None:
        raise Tiktok3kError("RUN and --reference are required: tiktok3k animate RUN --reference PHOTO")
    else:
        training_run = TrainingRun.from_directory(run)
        if not preview:
            training_run.require_checkpoint()
        if driving:
            # Without --seconds, read past the limit so that a longer video is rejected, not truncated.
            time_range_s = (start, start + (seconds or MAX_DURATION_S + 1))
            inputs = pipelines.prepare_from_video(
                training_run, reference, driving, time_range_s, fit, annotator_options
            )
        else:
            inputs = pipelines.prepare_from_keypoints(training_run, reference, keypoints, annotator_options)
        if preview:
            pipelines.write_pose_preview(inputs, out)
        else:
            pipelines.write_animation(training_run, inputs, sampling, not annotator_options.no_compile, out)
        frame_count = len(inputs.keypoints)
    print(f"Wrote {out}: {format_count(frame_count, 'frame')}")


def _validate_output_path(path: Path, driving_path: Path | None, overwrite: bool) -> None:
    require(path.suffix.lower() == ".mp4" and not path.is_dir(), f"--out must be an .mp4 file, got {path}")
    if path.exists():
        is_driving_video = driving_path and driving_path.exists() and path.samefile(driving_path)
        require(not is_driving_video, f"--out {path} would overwrite the driving video")
        require(overwrite, f"{path} exists already; choose another --out, or add --overwrite")
