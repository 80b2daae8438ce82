"""Playlists, feeds and searches as input: filters, refreshing and `--target`."""

import shutil

import pytest
from hypothesis import given, strategies
from yt_dlp.extractor import gen_extractor_classes

from curation.download.options import ListingFilter
from curation.download.target import compute_batch_size
from curation.download.urls import get_rate_limit_key, is_url, normalize_url
from curation.download.ytdlp import find_broken_extractor
from tests.curation.download_support import build_format, run_downloader
from tests.support import (
    SYNTHETIC_RULES,
    read_clip_rows,
    read_source_rows,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k_app.api import run_command


def write_feed(site, name, items):
    """Write an RSS feed of (file name, title, duration in seconds) items, and return its URL."""
    body = "".join(
        f'<item><title>{title}</title><enclosure url="{site.url}/{file}"/><guid>{file}</guid>'
        f"<itunes:duration>{duration_s}</itunes:duration></item>"
        for file, title, duration_s in items
    )
    (site.directory / name).write_text(
        '<?xml version="1.0"?><rss version="2.0" xmlns:itunes="http://www.itunes.com/dtds/podcast-1.0.dtd">'
        f"<channel>{body}</channel></rss>"
    )
    return f"{site.url}/{name}"


def pop_requested_names(site):
    names = sorted({path[1:] for path, _ in site.requests})
    site.requests.clear()
    return names


def download_input(source, tmp_path, **flags):
    run_command("ingest", source, dataset=tmp_path / "dataset", download_only=True, pause_seconds=0, **flags)
    return read_source_rows(tmp_path / "dataset")


def test_listing_is_filtered_before_download_and_changes_only_on_refresh(site, tmp_path, capsys):
    items = [
        ("0.mp4", "Solo DANCE", 15),
        ("1.mp4", "dance tutorial", 15),
        ("2.mp4", "dance", 900),
        ("3.mp4", "vlog", 15),
    ]
    url = write_feed(site, "feed.xml", items)
    (manifest := tmp_path / "manifest.csv").write_text(f"url,consent,license,genre\n{url},yes,CC-BY,tap\n")
    assert download_input(manifest, tmp_path, min_video_seconds=1000) == []
    assert download_input(manifest, tmp_path, min_video_seconds=0, reject_title=".") == []
    [row] = download_input(
        manifest, tmp_path, match_title="dance", reject_title="tutorial", max_video_seconds=60
    )
    assert [row[name] for name in ("title", "consent", "license", "genre", "playlist")] == [
        "Solo DANCE",
        "yes",
        "CC-BY",
        "tap",
        url,
    ]
    assert pop_requested_names(site) == ["0.mp4", "feed.xml"]
    assert "Skipped by duration or title: 3 listed videos" in capsys.readouterr().out

    write_feed(site, "feed.xml", [("4.mp4", "new dance", 15), ("5.mp4", "new vlog", 15)])
    assert (download_input(manifest, tmp_path), pop_requested_names(site)) == ([row], [])
    rows = download_input(manifest, tmp_path, refresh_listings=True)
    assert [row["title"] for row in rows] == ["Solo DANCE", "new dance"]
    assert pop_requested_names(site) == ["4.mp4", "feed.xml"]

    (site.directory / "feed.xml").unlink()
    assert download_input(manifest, tmp_path, refresh_listings=True) == rows
    assert pop_requested_names(site) == ["feed.xml"]
    assert (
        len(
            download_input(
                manifest,
                tmp_path,
                max_video_seconds="none",
                match_title="",
                reject_title="solo|tutorial|vlog",
            )
        )
        == 3
    )
    assert pop_requested_names(site) == ["2.mp4"]

    manifest.write_text(f"url,consent\n{url},no\n")
    assert {row["status"] for row in download_input(manifest, tmp_path, refresh_listings=True)} == {"removed"}
    assert [row["status"] for row in download_input(site.urls[3], tmp_path)] == ["removed"] * 7
    assert pop_requested_names(site) == []


def test_page_with_several_videos_is_a_listing_that_a_larger_limit_extends(site, tmp_path):
    (site.directory / "page.html").write_text(
        "".join(f'<video src="{url}"></video>' for url in site.urls[:3])
    )
    for limit, expected in ((2, ["0.mp4", "1.mp4", "page.html"]), (9, ["2.mp4", "page.html"]), (99, [])):
        run_downloader(tmp_path, [f"{site.url}/page.html"], playlist_limit=limit)
        assert pop_requested_names(site) == expected


def test_search_skips_by_page_metadata_and_keeps_removed_creators_out(extractor, site, tmp_path):
    posts = [("Removed Ana", 10), ("bo", 10), ("bo", 500), ("Removed Ana", 10), ("Removed Ana", 10)]
    posts = [
        {"formats": [build_format(site, f"{index}.mp4")], "uploader": creator, "duration": duration_s}
        for index, (creator, duration_s) in enumerate(posts)
    ]
    extractor.set_posts(*posts[:3])
    extractor.listed_fields = {post_id: {"uploader": "Removed Ana"} for post_id in "03"}
    query = "ytsearch5: solo dance, outdoors"
    assert len(download_input(query, tmp_path, playlist_limit=1, max_video_seconds=60)) == 2
    assert pop_requested_names(site) == ["0.mp4", "1.mp4"]
    run_command("remove", tmp_path / "dataset", creator="Removed Ana", yes=True)
    extractor.set_posts(*posts)
    extractor.requested_ids.clear()
    rows = download_input(query, tmp_path, refresh_listings=True)
    assert [row["creator"] for row in rows] == ["bo"]
    assert (extractor.requested_ids, site.requests) == (["solo dance, outdoors", "4"], [])
    assert not any("Removed Ana" in path.read_text() for path in tmp_path.glob("dataset/**/*.json"))


def test_target_stops_downloads_and_a_larger_target_resumes(site, manifest, ingested_dataset, tmp_path):
    shutil.copytree(manifest.parent, site.directory, dirs_exist_ok=True)
    dataset = DatasetDirectory.ensure_dataset(tmp_path / "dataset").root
    shutil.copytree(ingested_dataset / "measurements", dataset / "measurements")
    urls = [
        write_feed(site, f"{name}.xml", [(f"{video}.mp4", video, 5) for video in videos])
        for name, videos in (("a", ["first", "third"]), ("b", ["second", "duo"]))
    ]
    (links := tmp_path / "links.txt").write_text("\n".join(urls))

    def ingest_links(**flags):
        run_command("ingest", links, dataset=dataset, pause_seconds=0, **SYNTHETIC_RULES, **flags)
        return len(read_clip_rows(dataset, kept=True)), pop_requested_names(site)

    assert ingest_links(target=2) == (2, ["a.xml", "b.xml", "first.mp4", "second.mp4"])
    assert ingest_links() == ingest_links(offline=True) == (2, [])
    with pytest.raises(Tiktok3kError, match="2 rows still pending"):
        ingest_links(target=3, offline=True)
    assert ingest_links() == (3, ["third.mp4"])


@given(*[strategies.integers(0, 5000)] * 3)
def test_batch_is_empty_only_at_the_target_and_at_most_doubles_the_sources(
    target_count, kept_count, source_count
):
    batch_size = compute_batch_size(target_count, kept_count, source_count)
    assert (batch_size == 0) == (kept_count >= target_count)
    assert 0 <= batch_size <= max(source_count, 16)


def test_queries_and_broken_listings_match_the_extractors_of_ytdlp():
    for query, site_name, extractor_name in (
        ("ytsearch50: a  b", "youtube.com", "youtube:search"),
        ("bilisearchall:a", "bilibili.com", "BiliBiliSearch"),
        ("nicosearchdate3:a", "nicovideo.jp", "nicovideo:search:date"),
        ("tiktokuser:MS4w", "tiktok.com", "tiktok:user"),
    ):
        url = normalize_url(query)
        assert (is_url(query), get_rate_limit_key(url), find_broken_extractor(url)) == (True, site_name, None)
        extractor_class = next(x for x in gen_extractor_classes() if x.suitable(url))
        assert extractor_name == extractor_class.IE_NAME
    assert find_broken_extractor("https://www.tiktok.com/tag/dance") == "tiktok:tag"


@pytest.mark.parametrize("flags", [{"match_title": "("}, {"min_video_seconds": 9, "max_video_seconds": 3}])
def test_invalid_listing_filter_names_its_flag(flags):
    with pytest.raises(Tiktok3kError, match=next(iter(flags)).replace("_", "-")):
        ListingFilter(**flags)
