"""Helpers for the download and listing tests."""

from curation.download.options import DownloadOptions
from curation.download.records import compute_url_key, read_record
from curation.download.scheduler import Downloader
from curation.inputs import has_removed_creator
from tiktok3k.dataset.layout import DatasetDirectory


def run_downloader(tmp_path, urls, **options):
    dataset = DatasetDirectory.ensure_dataset(tmp_path / "dataset")
    downloader = Downloader(dataset, DownloadOptions(pause_seconds=0, **options), urls, has_removed_creator)
    while missing_urls := downloader.list_missing_urls():
        list(downloader.download_urls(missing_urls))
    return [read_record(dataset, compute_url_key(url)) for url in urls], downloader


def build_format(site, name, **fields):
    return {"format_id": name, "url": f"{site.url}/{name}", "vcodec": "h264", "acodec": "aac", **fields}
