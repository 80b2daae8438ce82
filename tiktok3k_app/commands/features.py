"""`tiktok3k features`: runs feature extractors, such as DINOv2, over a dataset's clips.

A kept clip is one that passed the dataset's filter rules and human review. A store holds one extractor's
output files, by clip key, and a plan lists which of them are missing or failed. A clip
is pending if a rerun should retry it. A stage is one step of the pipeline, such as this command.
"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.cluster.stage import require_no_pending_tasks, submit_stage_job
from tiktok3k.cluster.tasks import ExecutorOptions
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.features.extractors import FEATURE_EXTRACTORS
from tiktok3k.features.runner import FeaturePlan, extract_features
from tiktok3k.features.store import FeatureStore, list_feature_stores


def run_features(
    dataset: Path,
    /,
    *extractors: Annotated[str, Parameter(name="EXTRACTOR")],
    retry_failed: bool = False,
    executor: ExecutorOptions = ExecutorOptions(),
    slurm_options: SlurmOptions = SlurmOptions(),
) -> None:
    """Compute per-clip features, such as embeddings, tags or captions, for the kept clips that lack them.

    Args:
        dataset: The dataset directory.
        extractors: dinov2, caption=MODEL, or plugins. By default, those that have run on this dataset.
        retry_failed: Retry the clips that failed before.
        executor: The Ray settings.
        slurm_options: The Slurm settings.
    """
    directory = DatasetDirectory.from_path(dataset)
    names = list(extractors) or [store.plugin for store in list_feature_stores(directory)]
    require(
        names,
        f"name a feature extractor: {', '.join(FEATURE_EXTRACTORS.list_names())} or package.module:Name",
    )
    plugins = {name: FEATURE_EXTRACTORS.load_plugin(name) for name in names}
    require(
        len({plugin.name for plugin in plugins.values()}) == len(plugins),
        f"the feature extractors {', '.join(plugins)} must have distinct names",
    )
    directory.delete_stale_temporary_files()
    pending: dict[str, str] = {}
    for name, plugin in plugins.items():
        plan = FeaturePlan.from_store(store := FeatureStore(directory, plugin.name, name, plugin.version))
        retry_keys = plan.failed_keys if retry_failed else []
        for key in retry_keys:
            store.get_failure_path(key).unlink(missing_ok=True)
        if keys := plan.missing_keys + retry_keys:
            plugin.fetch_weights()
            store.write_extractor_record()
        if keys and not slurm_options.slurm:
            pending |= extract_features(store, keys, executor)
        print(FeaturePlan.from_store(store).format_status())
    if not slurm_options.slurm and any(plugin.name == "caption" for plugin in plugins.values()):
        from curation.catalog_builder import reselect_clips

        reselect_clips(directory)  # it fills the `caption` column of the table of clips
    require_no_pending_tasks(pending, "clip")
    if slurm_options.slurm:
        command = ["tiktok3k_app", "features", str(directory.root), *plugins]
        gpu_count = int(any(plugin.resources.workers_per_gpu for plugin in plugins.values()))
        job_id = submit_stage_job(directory, "features", command, slurm_options, executor, gpu_count)
        print(f"Submitted job {job_id}. Its log is {directory.jobs_directory}/features-{job_id}.log")
