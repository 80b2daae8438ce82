"""The steps of one run of `tiktok3k ingest`: download, measure, and write the catalog.

A source is one video of the input, such as a manifest (a table of videos), and an entry is a stored row of
that. A listing is a profile, playlist or search. To measure is to detect cuts, people, poses and image
quality. The catalog is the tables of sources and clips, where a clip is kept if it passes the filter rules.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from curation.catalog_builder import list_blocked_sources, merge_with_stored_rules, rebuild_catalog
from curation.consent import read_consent_marks, update_consent_marks
from curation.download.options import DownloadOptions, ListingFilter
from curation.download.records import compute_url_key, get_record_path
from curation.download.scheduler import Downloader
from curation.download.target import compute_batch_size
from curation.download.urls import normalize_url, redact_secrets
from curation.inputs import has_removed_creator, read_input_entries, register_input
from curation.manifest.parser import read_manifest_rows
from curation.measure.measurements import (
    EXCLUDED_VIDEO_ID_PREFIX,
    MeasureTask,
    delete_failure,
    list_measured_sources,
    read_failures,
)
from curation.measure.models import ModelPaths
from curation.measure.runner import fingerprint_excluded_videos, measure_sources
from curation.measure.versions import list_outdated_sources
from curation.removal import delete_withdrawn_data, purge_removed_sources
from curation.select.pinning import pin_kept_clips
from curation.select.rules import NO_RULE_PLUGINS, ResetOptions, SelectionRules
from curation.source_resolver import resolve_sources
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.cluster.stage import submit_stage_job
from tiktok3k.cluster.tasks import ExecutorOptions
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory, is_unfiltered
from tiktok3k.dataset.records import SourceRow
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k.options import format_flags

logger = logging.getLogger(__name__)


class IngestPipeline:
    """Downloads, measures and filters the videos of one input.

    The constructor validates the input and the rules, creates the dataset, and registers the input in it.
    `--target` is the number of kept clips at which downloading stops.
    """

    def __init__(
        self,
        source: str,
        dataset_directory: Path,
        download_options: DownloadOptions,
        retry_failed: bool,
        rules: SelectionRules,
        resets: ResetOptions,
        no_filter: bool | None = None,
        listing_filter: ListingFilter = ListingFilter(),
    ) -> None:
        rows = read_manifest_rows(source)
        # These two raise before anything is written.
        merged_rules = merge_with_stored_rules(DatasetDirectory(dataset_directory), rules, resets)
        download_options.read_cookies()
        self._input_location, self._rules, self._resets = source, rules, resets
        self.dataset = dataset = DatasetDirectory.ensure_dataset(dataset_directory)
        dataset.delete_stale_temporary_files()
        self._entries = register_input(dataset, source, rows, no_filter, listing_filter)
        if retry_failed:
            self._delete_failures()
        update_consent_marks(dataset)  # records where the manifest refuses the filmed person's consent
        # Before hours of downloading, delete withdrawn sources: removed, without consent or showing a minor.
        delete_withdrawn_data(dataset)
        self._blocked_ids = set(list_blocked_sources(dataset))  # removed, or without clear consent
        urls = []
        for row in rows:
            with suppress(ValueError):  # a row with an invalid URL has failed already
                if row.path is None:
                    urls.append(normalize_url(row.input))
        filter_fields = next(
            (entry["listing_filter"] for entry in self._entries if "listing_filter" in entry), {}
        )
        self._downloader = Downloader(
            dataset,
            download_options,
            urls,
            has_removed_creator,
            ListingFilter(**filter_fields),
            self._blocked_ids,
        )
        self._should_refresh_listings = download_options.refresh_listings
        self._target_count = None if any(map(is_unfiltered, self._entries)) else merged_rules.target
        self._pending: dict[str, str] = {}  # why each source that a rerun should retry is unfinished
        self._are_counts_stale = True
        self._kept_count = self._source_count = 0

    def download_sources(self, stop_at_target: bool = False) -> None:
        """Download the missing videos without measuring them.

        With `stop_at_target`, download none if the sources that are measured already reach `--target`.
        """
        self._refresh_listings()
        if stop_at_target and not self._select_next_urls():
            return
        while urls := self._downloader.list_missing_urls():
            deque(self._iter_downloads(urls), maxlen=0)

    def measure_sources(self, executor: ExecutorOptions, offline: bool, exclude_like: Path | None) -> None:
        """Measure the local files, and unless `offline`, download and measure the others concurrently.

        With `--target`, the downloads come in batches, and stop once enough clips are kept.
        """
        dataset = self.dataset
        if exclude_like:
            paths = [row.path for row in read_manifest_rows(str(exclude_like)) if row.path]
            # A fingerprint is a perceptual hash, by which the duplicates of these videos are rejected.
            fingerprint_excluded_videos(dataset, paths, executor)
        measured_ids, outdated_ids = list_measured_sources(dataset), list_outdated_sources(dataset)
        # An earlier version measured `outdated_ids`. Pinning preserves the time ranges of their clips.
        pin_kept_clips(dataset, outdated_ids)
        skipped_ids = (measured_ids - outdated_ids) | set(read_failures(dataset)) | self._blocked_ids
        if not offline:
            self._refresh_listings()
        local_paths = self._find_local_paths(outdated_ids) | self._find_refused_paths(measured_ids)
        local_tasks = [MeasureTask(*item) for item in local_paths.items() if item[0] not in skipped_ids]

        def measure_batch(tasks: list[MeasureTask], urls: list[str]) -> None:
            def iter_tasks() -> Iterator[MeasureTask]:
                for task in chain(tasks, self._iter_downloads(urls)):
                    self._are_counts_stale = True
                    if task.source_id not in skipped_ids:
                        skipped_ids.add(task.source_id)
                        yield task

            self._pending |= measure_sources(dataset, iter_tasks(), len(tasks) + len(urls), executor)

        try:
            # The clips of the local files count toward a target, so then no download may precede them.
            measure_batch(
                local_tasks, [] if offline or self._target_count is not None else self._select_next_urls()
            )
            while not offline and (urls := self._select_next_urls()):
                pending_count = len(self._pending)
                measure_batch([], urls)
                if len(self._pending) - pending_count == len(urls):  # the workers cannot make progress
                    break
        finally:
            self._downloader.stop_threads()

    def submit_slurm_job(
        self, slurm_options: SlurmOptions, executor: ExecutorOptions, offline: bool, exclude_like: Path | None
    ) -> str:
        """Download on this machine, which has internet access, and submit the rest. Return the job id."""
        ModelPaths.fetch_files()
        if not offline:
            self.download_sources(stop_at_target=True)
        flags = self._rules.overrides | asdict(self._resets)
        if "rule" in flags:
            flags["rule"] = self._rules.rule or NO_RULE_PLUGINS
        source = (
            str(Path(self._input_location).absolute())
            if self._input_location.startswith("-")
            else self._input_location
        )
        arguments = [source, f"--dataset={self.dataset.root}", *format_flags(flags)]
        if exclude_like:
            arguments.append(f"--exclude-like={exclude_like}")
        command = ["curation.ingest", "--offline", *arguments]
        return submit_stage_job(self.dataset, "ingest", command, slurm_options, executor)

    def update_catalog(self, download_only: bool) -> list[SourceRow]:
        """Write the catalog, and return this input's rows. With `download_only`, `ok` means downloaded."""
        purge_removed_sources(self.dataset)
        pending = self._pending | self._downloader.pending
        catalog_rows = rebuild_catalog(self.dataset, self._rules, self._resets, pending)
        delete_withdrawn_data(self.dataset)  # again, for the duplicates that `rebuild_catalog` found
        input_rows = list(resolve_sources(self.dataset, self._entries))
        if not download_only:
            input_ids = {row["source_id"] for row in input_rows}
            return [row for row in catalog_rows if row["source_id"] in input_ids]
        removed = {row["source_id"]: row["reason"] for row in catalog_rows if row["status"] == "removed"}
        for row in input_rows:
            if (source_id := row["source_id"]) in removed:
                row["status"], row["reason"] = "removed", removed[source_id]
            else:
                row["reason"] = pending.get(source_id, row["reason"])
        return input_rows

    def is_target_reached(self) -> bool:
        """Return whether `--target` applies to this input, and the catalog keeps that many clips."""
        return self._target_count is not None and self._count_clips_and_sources()[0] >= self._target_count

    def count_skipped_videos(self) -> int:
        """Count the videos of this input's listings that its filter skips."""
        entries = [entry for entry in self._entries if "listing_filter" in entry]
        listed_rows = list(resolve_sources(self.dataset, entries, include_skipped=True))
        return len(listed_rows) - len(list(resolve_sources(self.dataset, entries)))

    def _select_next_urls(self) -> list[str]:
        """Return the URLs to request next: all that are missing, or those that `--target` should need."""
        urls = self._downloader.list_missing_urls()
        if self._target_count is None or not urls:
            return urls
        if self._are_counts_stale:
            rebuild_catalog(self.dataset, self._rules, self._resets, self._pending)
            self._kept_count, self._source_count = self._count_clips_and_sources()
            self._are_counts_stale = False
            logger.info(
                "%s kept, of a target of %s",
                format_count(self._kept_count, "clip"),
                f"{self._target_count:,}",
            )
        return urls[: compute_batch_size(self._target_count, self._kept_count, self._source_count)]

    def _count_clips_and_sources(self) -> tuple[int, int]:
        """Return the numbers of kept clips and of measured sources, without those of `--no-filter`."""
        sources = catalog.read_sources(self.dataset, ["released_crop"]).to_pylist()  # marks `--no-filter`
        clips = catalog.read_clips(self.dataset, ["source_id", "source_row", "kept"]).to_pylist()
        clips = [clip for clip in clips if not is_unfiltered(sources[clip["source_row"]])]
        return sum(clip["kept"] for clip in clips), len({clip["source_id"] for clip in clips})

    def _refresh_listings(self) -> None:
        if not self._should_refresh_listings:
            return
        urls = self._downloader.list_stored_listings()
        deque(self._iter_downloads(urls), maxlen=0)
        pending = self._downloader.pending
        for url in urls:
            if reason := pending.get(compute_url_key(url)):
                message = f"the stored listing of {redact_secrets(url)} is kept: {reason}"
                logger.warning("%s", strip_control_characters(message))

    def _find_local_paths(self, outdated_ids: set[str]) -> dict[str, Path]:
        """Return the files of this input, and those of `outdated_ids` from every input, by source id."""
        dataset = self.dataset
        all_rows = resolve_sources(dataset, read_input_entries(dataset)) if outdated_ids else ()
        rows = [row for row in all_rows if row["source_id"] in outdated_ids]
        rows = [row for row in (*rows, *resolve_sources(dataset, self._entries)) if row["status"] == "ok"]
        rows.sort(key=lambda row: -row["file_bytes"])  # so that no worker starts a large file last
        return {row["source_id"]: dataset.root / row["file_from_dataset"] for row in rows}

    def _find_refused_paths(self, measured_ids: set[str]) -> dict[str, Path]:
        """Return the files without consent. Only their perceptual hash is stored, to exclude duplicates."""
        refused_ids = read_consent_marks(self.dataset).refused - measured_ids
        return {
            EXCLUDED_VIDEO_ID_PREFIX + entry["source_id"]: self.dataset.root / entry["file_from_dataset"]
            for entry in self._entries
            if entry["source_id"] in refused_ids and entry.get("file_from_dataset")
        }

    def _iter_downloads(self, urls: list[str]) -> Iterator[MeasureTask]:
        records = self._downloader.download_urls(urls)
        for record in create_progress_bar(
            records, description="Downloading", unit="URL", total=len(urls), quiet=not urls
        ):
            if record.source_id and record.file:
                yield MeasureTask(record.source_id, self.dataset.downloads_directory / record.file)

    def _delete_failures(self) -> None:
        """Delete this input's failure records, and the downloads that never decoded and may be corrupt."""
        dataset = self.dataset
        failures, measured_ids = read_failures(dataset), list_measured_sources(dataset)
        for row in list(resolve_sources(dataset, self._entries)):
            if row["status"] == "failed":
                get_record_path(dataset, row["source_id"]).unlink(missing_ok=True)
            elif row["source_id"] in failures:
                if row["status"] == "ok" and not row["file"] and row["source_id"] not in measured_ids:
                    (dataset.root / row["file_from_dataset"]).unlink(missing_ok=True)
                delete_failure(dataset, row["source_id"])
