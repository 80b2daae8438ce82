"""`tiktok3k evaluate`: image and video quality metrics of generated dances.

FID-VID and FVD are Fréchet distances between network features of real and generated 16-frame windows. An
annotation set is one model's pose annotations, and a snapshot is a saved list of a dataset's clips. DANCER is
the paper whose animation model this package trains.
"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.dataset.layout import parse_annotation_set_name
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.options import format_flag_name, group_flag, require_in_range
from tiktok3k.storage.output_directory import OutputDirectory
from training.evaluation.file_names import CLIPS_FILE, JSON_FILE, MARKDOWN_FILE
from training.evaluation.slurm_job import submit_evaluation_job
from training.evaluation.tables import format_summary
from training.evaluation.weights import get_default_weights_directory
from training.model.sampling_config import SamplingConfig
from training.trainer.run_directory import RUN_FILE, TrainingRun

if TYPE_CHECKING:
    from training.evaluation.clips import ClipScorer

_MIN_SIZE = 32


def run_evaluate(
    generated: Path,
    real: str,
    /,
    *,
    out: Path = Path("scores"),
    split: Annotated[str, group_flag("Clips")] = "test",
    annotations: Annotated[str | None, group_flag("Clips")] = None,
    snapshot: Annotated[str | None, group_flag("Clips")] = None,
    step: Annotated[int | None, group_flag("Sampling")] = None,
    full_frame: Annotated[bool, group_flag("Sampling")] = False,
    limit: Annotated[int | None, group_flag("Clips")] = None,
    frames: Annotated[int | None, group_flag("Clips")] = None,
    size: Annotated[int, group_flag("Metrics")] = 256,
    window_stride: Annotated[int, group_flag("Metrics")] = 1,
    legacy: Annotated[bool, group_flag("Metrics")] = False,
    weights: Annotated[Path | None, group_flag("Metrics")] = None,
    overwrite: bool = False,
    sampling: SamplingConfig = SamplingConfig(),
    slurm_options: SlurmOptions = SlurmOptions(),
    task_index: Annotated[int, Parameter(show=False)] = 0,
    task_count: Annotated[int, Parameter(show=False)] = 1,
) -> None:
    """Compare generated videos with real ones, by the metrics of the DANCER paper. A rerun resumes.

    The protocol is that of DisCo (Wang et al., 2024): the center square of every frame, and every window of
    16 frames.

    Args:
        generated: A training run, or a directory of generated videos or of directories of frames.
        real: The dataset for a training run, or else the real videos or frames, with the same names.
        out: The output directory for the scores, and for the videos that a training run generates.
        split: The dataset split on which a training run is evaluated.
        annotations: The dataset's annotation set, or `none` for the unnamed one. Default: that of the run.
        snapshot: Take the clips and splits from this snapshot of the dataset.
        step: The step of the run's checkpoint. Default: the latest.
        full_frame: Generate whole frames, scaled to the run's shorter side, not crops around the dancer.
        limit: The maximum number of clips to evaluate.
        frames: The maximum number of frames of each clip.
        size: The side length in pixels to which the center square is resized.
        window_stride: The stride in frames between the 16-frame windows of FID-VID and FVD.
        legacy: Also report PSNR, L1 and LPIPS with the bugs of DisCo's code, as published tables do.
        weights: The directory of the metric networks' weights. Default: the download cache.
        overwrite: Replace files in --out that were edited, or that this command did not write.
        sampling: The diffusion sampling options for a training run.
        slurm_options: Whether and how to submit a Slurm array.
        task_index: This task's index in a Slurm array.
        task_count: The number of tasks in that array.
    """
    require_in_range(_MIN_SIZE, size=size)
    require_in_range(1, window_stride=window_stride, limit=limit, frames=frames, task_count=task_count)
    require_in_range(0, task_count - 1, task_index=task_index)
    require(not weights or weights.is_dir(), f"--weights {weights} is not a directory")
    output = OutputDirectory(out, overwrite)
    output.require_replaceable([JSON_FILE, MARKDOWN_FILE, CLIPS_FILE])
    run = TrainingRun.from_directory(generated) if (generated / RUN_FILE).exists() else None
    if run:
        step, annotations = run.resolve_step(step), annotations or run.config.annotations
    run_flags = {
        "annotations": annotations,
        "snapshot": snapshot,
        "step": step,
        "full_frame": full_frame or None,
    }
    for name, value in run_flags.items():
        require(
            run or value is None, f"{format_flag_name(name)} needs a training run, but {generated} is not one"
        )
    from training.evaluation.directories import DirectoryScorer
    from training.evaluation.evaluator import Evaluator
    from training.evaluation.runner import score_clips, write_summary
    from training.evaluation.store import EvaluationStore

    evaluator = Evaluator(weights or get_default_weights_directory(), size, window_stride, legacy)
    store = EvaluationStore(output, evaluator)
    scorer: ClipScorer
    if run:
        from training.evaluation.checkpoints import CheckpointScorer, ClipSelection

        selection = ClipSelection(
            location=real,
            split=split,
            annotations=parse_annotation_set_name(annotations),
            snapshot=snapshot,
            max_clip_count=limit,
            max_frame_count=frames,
            full_frame=full_frame,
        )
        scorer = CheckpointScorer(run, run.resolve_step(step), selection, sampling, store)
    else:
        scorer = DirectoryScorer(generated, Path(real), limit, frames)

    clips = store.list_unscored_clips(scorer.clips[task_index::task_count])
    if slurm_options.slurm and clips:
        flags: dict[str, object] = {
            "split": split,
            "limit": limit,
            "frames": frames,
            "size": size,
            "window_stride": window_stride,
        }
        flags |= {
            "legacy": legacy,
            "weights": weights,
            "overwrite": overwrite,
            **run_flags,
            **asdict(sampling),
        }
        needs_gpu = run.config.preset != "tiny" if run else bool(evaluator.networks)  # `tiny` is for CPUs
        job_id = submit_evaluation_job([generated, real], flags, out, len(clips), needs_gpu, slurm_options)
        print(f"Submitted job {job_id} for {format_count(len(clips), 'clip')}. It writes {out / JSON_FILE}")
        return
    score_clips(scorer, clips, evaluator, store)
    # `score_clips` drops the clips that the user removed or rejected meanwhile.
    require(scorer.clips, f"every clip was excluded from {real} during the evaluation")
    if task_count > 1 and (unscored_clips := store.list_unscored_clips(scorer.clips)):
        print(f"This task is done. Other tasks have {format_count(len(unscored_clips), 'clip')} left.")
        return
    print(format_summary(write_summary(scorer, evaluator, store)))
    print(f"Wrote {JSON_FILE}, {MARKDOWN_FILE} and {CLIPS_FILE} to {out}")
