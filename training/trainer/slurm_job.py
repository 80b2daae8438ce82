"""Submission of a training run to Slurm."""

from tiktok3k.cluster.slurm import SlurmOptions
from training.config import DatasetWeights, TrainingConfig
from training.trainer.run_directory import TrainingRun

_CPUS_PER_RANK = 2
"""In addition to one for each data loader worker."""
_RANK_MEMORY_GB = 16
"""Each rank loads the models into host memory."""
_TINY_RANK_MEMORY_GB = 3
"""With `--preset tiny`, a small model for CPUs."""
_LOADER_WORKER_MEMORY_GB = 1
_CHECKPOINT_MEMORY_GB = 20
"""Rank 0 copies the optimizer state to host memory to save it."""


def submit_training_job(
    run: TrainingRun, datasets: DatasetWeights, slurm_options: SlurmOptions, force: bool, profile: bool
) -> str:
    """Write `run.json`, from which the job reads its config. Submit one task per GPU; return the job ID."""
    run.write_file()
    config = run.config
    arguments = [*datasets, f"--out={run.directory}", "--weights", *datasets.values()]
    if force:
        arguments.append("--force")
    if profile:
        arguments.append("--profile")
    gpus_per_node = int(config.preset != "tiny") if slurm_options.gpus is None else slurm_options.gpus
    ranks_per_node = max(gpus_per_node, 1)
    cpus_per_node = slurm_options.cpus or ranks_per_node * (config.loader_workers + _CPUS_PER_RANK)
    cpus_per_task = max(cpus_per_node // ranks_per_node, 1)
    sbatch_flags = [
        f"--nodes={slurm_options.nodes}",
        f"--ntasks-per-node={ranks_per_node}",
        f"--mem={_estimate_node_memory_gb(config, ranks_per_node)}G",
    ]
    log_path = run.directory.resolve() / "slurm-%j.log"
    return slurm_options.submit_job(
        "train.sbatch", arguments, log_path, cpus_per_task, gpus_per_node, sbatch_flags
    )


def _estimate_node_memory_gb(config: TrainingConfig, rank_count: int) -> int:
    loader_memory_gb = config.loader_workers * _LOADER_WORKER_MEMORY_GB
    if config.preset == "tiny":
        return rank_count * (_TINY_RANK_MEMORY_GB + loader_memory_gb)
    return rank_count * (_RANK_MEMORY_GB + loader_memory_gb) + _CHECKPOINT_MEMORY_GB
