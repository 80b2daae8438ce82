"""`python -m curation.ingest`: from URLs and files to the catalog, a dataset's tables of videos and clips.

A manifest is a table of video URLs or paths, and a source is one of its videos. To measure a source is to
detect its cuts, people, poses and image quality; until then it is pending. Filter rules on the measurements
select the clips. A listing is the videos of a profile, playlist or search.
"""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from curation.download.options import DownloadOptions, ListingFilter
from curation.download.urls import redact_secrets
from curation.select.rules import ResetOptions, SelectionRules
from tiktok3k.cli import run_command
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.cluster.tasks import ExecutorOptions
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.options import group_flag


def run_ingest(  # noqa: D417 (the option classes document their own flags)
    source: Annotated[str, Parameter(name="INPUT")],
    /,
    *,
    dataset: Annotated[Path, Parameter(alias="--out")] = Path("dataset"),
    download_only: Annotated[bool, group_flag("Downloads")] = False,
    offline: Annotated[bool, group_flag("Downloads")] = False,
    retry_failed: bool = False,
    exclude_like: Path | None = None,
    no_filter: Annotated[bool | None, Parameter(negative="--filter")] = None,
    rules: SelectionRules = SelectionRules(),
    resets: ResetOptions = ResetOptions(),
    download_options: DownloadOptions = DownloadOptions(),
    listing_filter: ListingFilter = ListingFilter(),
    executor: ExecutorOptions = ExecutorOptions(),
    slurm_options: SlurmOptions = SlurmOptions(),
) -> int:
    """Download and measure videos, and select the clips in which one person dances.

    Args:
        source: A manifest, a directory, a video, the URL of a video, profile or playlist, or ytsearchN:TEXT.
        dataset: The dataset directory. It is created if it does not exist.
        download_only: Only download, whatever --target is. This needs neither Ray nor a model.
        offline: Never download; URLs that are not downloaded yet stay pending.
        retry_failed: Retry the rows that failed before.
        exclude_like: A benchmark's videos. Their duplicates are rejected in this and every later run.
        no_filter: Take each source of INPUT whole, as one clip that no rule applies to, as for a benchmark.
            Later runs on INPUT keep this setting until --filter is given.
    """
    from curation.pipeline import IngestPipeline
    from curation.summary import format_catalog_summary, format_source_statuses, suggest_next_command

    require(not (download_only and offline), "--download-only and --offline are mutually exclusive")
    require(
        not (download_options.refresh_listings and offline),
        "--refresh-listings and --offline are mutually exclusive",
    )
    if slurm_options.slurm:
        executor.require_no_cluster()  # before hours of downloading
    pipeline = IngestPipeline(
        source, dataset, download_options, retry_failed, rules, resets, no_filter, listing_filter
    )
    if slurm_options.slurm and not download_only:
        job_id = pipeline.submit_slurm_job(slurm_options, executor, offline, exclude_like)
        print(f"Submitted job {job_id}. Its log is {pipeline.dataset.jobs_directory}/ingest-{job_id}.log")
        return 0
    if download_only:
        pipeline.download_sources()
    else:
        pipeline.measure_sources(executor, offline, exclude_like)
    rows = pipeline.update_catalog(download_only)
    status_counts = Counter(row["status"] for row in rows)
    if download_only:
        print("\n".join(format_source_statuses(rows)))
        quoted_source = shlex.quote(redact_secrets(source))
        print(f"Next: tiktok3k ingest {quoted_source} --dataset {pipeline.dataset} --offline")
    else:
        print(format_catalog_summary(pipeline.dataset))
    if skipped_count := pipeline.count_skipped_videos():
        print(f"Skipped by duration or title: {format_count(skipped_count, 'listed video')}")
    pending_count = status_counts["pending"]
    # --target is the number of clips to keep. `file_from_dataset` is a path, unset until the download.
    surplus_url_count = sum(row["status"] == "pending" and not row["file_from_dataset"] for row in rows)
    if surplus_url_count and not download_only and pipeline.is_target_reached():
        pending_count -= surplus_url_count
        print(f"--target is reached; a larger one resumes with {format_count(surplus_url_count, 'URL')}.")
    require(
        not pending_count,
        f"{format_count(pending_count, 'row')} still pending; run this again to resume",
    )
    require(status_counts["ok"] or not status_counts["failed"], "no source could be read")
    if not download_only:
        print(suggest_next_command(pipeline.dataset))
    return 0


if __name__ == "__main__":
    run_command("python -m curation.ingest", run_ingest)
