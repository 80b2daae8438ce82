"""Downloads through yt-dlp: errors, retries and formats."""

from io import BytesIO

import numpy as np
import pytest
import yt_dlp.dependencies
from yt_dlp import YoutubeDL
from yt_dlp.extractor.common import InfoExtractor
from yt_dlp.networking import Response
from yt_dlp.networking.exceptions import HTTPError
from yt_dlp.utils import DownloadError

from curation.download.errors import classify_error
from curation.download.records import compute_url_key
from curation.download.urls import normalize_url, redact_secrets
from curation.download.ytdlp import VIDEO_FORMAT
from tests.curation.download_support import build_format, run_downloader
from tests.support import (
    run_ffmpeg,
    skip_without_programs,
)
from tiktok3k.video.audio import AudioClip
from tiktok3k.video.reader import VideoReader


@pytest.mark.parametrize(("retry_after", "expected_s"), [("7", 7), ("soon", 0), ("\N{SUPERSCRIPT TWO}", 0)])
def test_malformed_retry_after_header_is_ignored(retry_after, expected_s):
    cause = HTTPError(Response(BytesIO(), "", {"Retry-After": retry_after}, 429))
    assert classify_error(DownloadError("", (HTTPError, cause, None))).retry_after_s == expected_s


def test_blocking_site_is_skipped_until_the_next_run(site, tmp_path):
    run_downloader(tmp_path, site.urls[:1])
    site.answers = {f"/{index}.mp4": [403] * 99 for index in range(6)}
    for _ in range(5):
        site.requests.clear()
        records, downloader = run_downloader(tmp_path, site.urls)
        assert [bool(record.file) for record in records] == [True] + [False] * 5
        assert (len(downloader.pending), any(record.failure for record in records)) == (5, False)
        assert len({path for path, _ in site.requests} - {"/0.mp4"}) == 3
    site.answers = {}
    assert all(record.file for record in run_downloader(tmp_path, site.urls)[0])


def test_downloader_retries_only_transient_errors(site, tmp_path):
    site.answers = {"/0.mp4": [503], "/1.mp4": [404] * 9, "/2.mp4": [403] * 9}
    records, _ = run_downloader(tmp_path, site.urls[:4])
    assert [bool(record.file) for record in records] == [True, False, False, True]
    assert ("404" in records[1].failure, "403" in records[2].failure) == (True, True)
    assert [path for path, _ in site.requests].count("/1.mp4") == 1


def test_playlist_is_expanded_up_to_the_limit(site, tmp_path):
    items = "".join(f"<item><title>t</title><link>{url}</link></item>" for url in site.urls)
    (site.directory / "feed.xml").write_text(
        f'<?xml version="1.0"?><rss version="2.0"><channel>{items}</channel></rss>'
    )
    [record], _ = run_downloader(tmp_path, [f"{site.url}/feed.xml"], playlist_limit=3)
    assert len(record.entries) == len(list((tmp_path / "dataset/downloads").glob("*.video.mp4"))) == 3


def test_format_selector_skips_watermarked_upscaled_and_undecodable_formats():
    formats = [
        {"format_id": "plain", "vcodec": "h264"},
        {"format_id": "new", "vcodec": "bytevc2"},
        {"format_id": "marked", "vcodec": "h264", "format_note": "watermarked"},
        {"format_id": "upscaled", "vcodec": "h264", "format_note": "1080p, AI-upscaled"},
        {"format_id": "audio", "vcodec": "none"},
    ]
    formats = [{"protocol": "https", "acodec": "aac", "ext": "mp4", **fields} for fields in formats]
    selected = YoutubeDL({"quiet": True}).build_format_selector(VIDEO_FORMAT)(
        {"formats": formats, "incomplete_formats": False}
    )
    assert [video_format["format_id"] for video_format in selected] == ["plain"]


def test_urls_are_normalized_and_redacted():
    variants = [
        "tiktok.com/@a/video/12?is_from_webapp=1",
        "http://m.tiktok.com/@a/video/12/",
        "https://www.tiktok.com/@a/video/12#x",
    ]
    assert set(map(normalize_url, variants)) == {"https://www.tiktok.com/@a/video/12"}
    with pytest.raises(ValueError, match="only http"):
        normalize_url("file:///etc/hosts")
    assert (
        redact_secrets("https://me:pw@a.org/v?id=3&X-Amz-Signature=abc")
        == "https://a.org/v?id=3&X-Amz-Signature=HIDDEN"
    )


@pytest.mark.parametrize("url_count", [1, 30])
@pytest.mark.parametrize(
    "message",
    [
        "Video unavailable. The current session has been rate-limited for up to an hour",
        "Please sign in",
        "Video not available, status code 0",
        "Bitte warten",
    ],
)
def test_site_block_leaves_urls_pending_for_any_error_message(extractor, tmp_path, message, url_count):
    urls = extractor.set_posts(*[message] * url_count)
    for _ in range(4):
        extractor.requested_ids.clear()
        records, downloader = run_downloader(tmp_path, urls)
        assert (len(downloader.pending), any(record.failure for record in records)) == (url_count, False)
        assert len(extractor.requested_ids) == min(url_count, 3)


def test_deleted_posts_among_served_ones_fail_in_the_first_run(extractor, site, tmp_path):
    served, deleted = {"formats": [build_format(site, "0.mp4")]}, "Your IP address is blocked"
    posts = [deleted, served, *[deleted] * 5, served, "rate limit exceeded", deleted]
    records, downloader = run_downloader(tmp_path, urls := extractor.set_posts(*posts))
    assert [record.failure for record in records] == [post if post is deleted else None for post in posts]
    assert list(downloader.pending) == [compute_url_key(urls[-2])]


def test_media_server_block_leaves_urls_pending(extractor, site, tmp_path):
    urls = extractor.set_posts(*({"formats": [build_format(site, f"{index}.mp4")]} for index in range(3)))
    run_downloader(tmp_path, urls[:1])
    site.answers = {f"/{index}.mp4": [403] * 99 for index in range(3)}
    for _ in range(2):
        assert len(run_downloader(tmp_path, urls)[1].pending) == 2


def test_single_page_without_a_video_fails(site, tmp_path):
    (site.directory / "page.html").write_text("<html>Nothing</html>")
    [record], downloader = run_downloader(tmp_path, [f"{site.url}/page.html"])
    assert (record.failure, downloader.pending) == ("there is no video at this URL", {})


def test_profile_with_one_flat_entry_is_expanded(extractor, site, tmp_path):
    entry = {"_type": "url", "url": site.urls[0], "id": "0", "formats": None}
    [record], _ = run_downloader(tmp_path, extractor.set_posts({"_type": "playlist", "entries": [entry]}))
    assert record.entries == site.urls[:1]
    assert len(list(tmp_path.glob("dataset/downloads/*.video.mp4"))) == 1


def test_channel_tabs_are_interleaved_up_to_the_limit(extractor, site, tmp_path):
    tabs = [
        InfoExtractor.playlist_result(
            list(map(InfoExtractor.url_result, urls)), extractor="tab", extractor_key="Tab"
        )
        for urls in (site.urls[:4], site.urls[4:])
    ]
    urls = extractor.set_posts({"_type": "playlist", "entries": tabs})
    [record], _ = run_downloader(tmp_path, urls, playlist_limit=3)
    assert record.entries == [site.urls[0], site.urls[4], site.urls[1]]


def test_missing_format_falls_back_to_the_next(extractor, site, tmp_path):
    formats = [build_format(site, "0.mp4", height=720), build_format(site, "gone.mp4", height=1080)]
    records, _ = run_downloader(tmp_path, extractor.set_posts({"formats": formats}, {"formats": formats[1:]}))
    assert (tmp_path / "dataset/downloads" / records[0].file).read_bytes() == b"video 0"
    assert "404" in records[1].failure


@skip_without_programs("ffmpeg")
@pytest.mark.parametrize(
    ("video_name", "audio_name"),
    [("v.mp4", "a.m4a"), ("v.mp4", "a.webm"), ("v.webm", "a.m4a"), ("v.mp4", "a.mp4")],
)
def test_silent_format_is_muxed_with_the_audio_of_another_format(
    extractor, site, tmp_path, video_name, audio_name
):
    run_ffmpeg("-f lavfi -i testsrc=d=1:s=96x128:r=30 -pix_fmt yuv420p", site.directory / video_name)
    has_video = audio_name == "a.mp4"
    run_ffmpeg(
        "-f lavfi -i sine=d=1" + has_video * " -f lavfi -i testsrc=d=1:s=48x64", site.directory / audio_name
    )
    formats = [
        build_format(site, video_name, height=128, acodec="none"),
        build_format(site, audio_name, **({"height": 64} if has_video else {"vcodec": "none"})),
    ]
    [record], _ = run_downloader(tmp_path, extractor.set_posts({"formats": formats}))
    with VideoReader(path := tmp_path / "dataset/downloads" / record.file) as reader:
        frames = list(reader.iter_frames())
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(30) / 30, abs=0.002)
    assert frames[0].size == (96, 128)
    assert np.abs(AudioClip.from_file(path, 0, 1).samples).mean() > 0.03


def test_photo_post_fails_with_a_specific_reason(extractor, site, tmp_path):
    formats = [build_format(site, "0.mp4", vcodec="none")]
    [record], _ = run_downloader(tmp_path, extractor.set_posts({"formats": formats}))
    assert "photo post" in record.failure


@pytest.mark.parametrize(
    ("extractor_key", "fields"),
    [
        ("TikTok", {"uploader": "ana.b", "uploader_id": "12", "channel": "Ana B"}),
        ("Instagram", {"uploader": "Ana B", "uploader_id": "12", "channel": "ana.b"}),
        ("Youtube", {"uploader": "Ana B", "uploader_id": "@ana.b", "channel": "Ana B"}),
    ],
)
def test_creator_is_the_handle(extractor, site, tmp_path, extractor_key, fields):
    extractor.type.ie_key = classmethod(lambda _: extractor_key)
    [record], _ = run_downloader(
        tmp_path, extractor.set_posts({"formats": [build_format(site, "0.mp4")], **fields})
    )
    assert (record.columns["creator"].lstrip("@"), record.columns["creator_name"]) == ("ana.b", "Ana B")


def test_interrupted_download_is_resumed(extractor, site, tmp_path):
    (site.directory / "0.mp4").write_bytes(content := np.random.default_rng(0).bytes(60_000))
    site.max_response_bytes = 10_000
    [record], _ = run_downloader(tmp_path, extractor.set_posts({"formats": [build_format(site, "0.mp4")]}))
    assert (tmp_path / "dataset/downloads" / record.file).read_bytes() == content


def test_javascript_runtime_for_youtube_is_installed():
    assert YoutubeDL({"quiet": True})._js_runtimes["deno"].info.supported
    assert yt_dlp.dependencies.yt_dlp_ejs
