"""What `slurm/annotate.sbatch` and `slurm/pack.sbatch` run.

An array task runs an annotator, a model that predicts keypoints, body parts, depth and normals, on its part
of the clips that `slurm_array.py` listed. The packing job then moves the samples (annotated clips, each with
a unique key) into WebDataset tar files. `PLAN_FILE` assigns the clips to tasks, whereas `AnnotationPlan`
compares the samples that should exist with the stored ones.
"""

from pathlib import Path

from annotate.annotators.base import AnnotatorFactory
from annotate.config import AnnotationSpec, AnnotatorOptions
from annotate.jobs.plan import AnnotationPlan, pack_samples
from annotate.jobs.progress import format_annotation_progress
from annotate.jobs.runner import annotate_clips
from annotate.jobs.slurm_array import PLAN_FILE, open_job_dataset
from tiktok3k.cli import create_app, run_app
from tiktok3k.cluster.stage import require_no_pending_tasks
from tiktok3k.cluster.tasks import ExecutorOptions
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.storage.atomic import read_json, write_json

app = create_app("python -m annotate.jobs.task")


@app.command(name="run")
def run_array_task(job_directory: Path, task_index: int) -> None:
    """Annotate the missing samples of one task of the plan in JOB_DIRECTORY."""
    stored_plan = read_json(job_directory / PLAN_FILE)
    dataset, tasks = open_job_dataset(job_directory), stored_plan["tasks"]
    require(
        task_index < len(tasks), f"the plan has {format_count(len(tasks), 'task')}, got index {task_index}"
    )
    (job_directory / f"task-{task_index}.started").touch()
    (failure_path := job_directory / f"task-{task_index}.failed.json").unlink(missing_ok=True)
    plan, spec = AnnotationPlan(dataset), AnnotationSpec(**stored_plan["recipe"])  # the model's settings
    require(plan.spec == spec, f"the plan is for {spec}, but the dataset is now for {plan.spec}")
    models = {name: Path(path) for name, path in stored_plan["models"].items()}
    # `running` holds the options that do not affect the output, such as the batch size.
    factory = AnnotatorFactory(spec, AnnotatorOptions(**stored_plan["running"]), models)
    sample_keys = set(plan.missing_keys).intersection(tasks[task_index])
    print(f"Task {task_index}: {format_count(len(sample_keys), 'clip')} to annotate", flush=True)
    profile = stored_plan.get("profile", False)
    if sample_keys and (pending := annotate_clips(plan, sample_keys, factory, ExecutorOptions(), profile)):
        write_json(failure_path, next(iter(pending.values())))  # the first error that a rerun should retry
        require_no_pending_tasks(pending, "clip")


@app.command(name="pack")
def pack_dataset(directory: Path) -> None:
    """Pack the stored samples, and fail if any are missing.

    DIRECTORY is a job's directory, or a dataset for its default annotations.
    """
    is_job = (directory / PLAN_FILE).exists()
    dataset = open_job_dataset(directory) if is_job else DatasetDirectory.from_path(directory)
    dataset.delete_stale_temporary_files()
    AnnotationPlan(
        dataset
    ).require_review_decisions_applied()  # the table of clips must reflect the user's last review
    plan = pack_samples(dataset)
    print(format_annotation_progress(plan))
    hint = f"run `tiktok3k {dataset.format_annotate_command()} --slurm`"
    require(not plan.missing_keys, f"{format_count(len(plan.missing_keys), 'clip')} still pending; {hint}")


if __name__ == "__main__":
    run_app(app)
