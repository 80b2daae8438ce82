"""Trimming clips on the review page."""

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from curation.catalog_builder import reselect_clips
from curation.select.rules import SelectionRules
from tests.app import review_support
from tests.app.review_support import APPROVED, KEPT, POOR_IMAGE, TRIMMED, load_grid, press_keys, run_server
from tests.support import (
    FPS,
    read_clip_rows,
    wait_until,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.video.timing import compute_frame_count
from tiktok3k_app.review.trimming import compute_trim_span

browser, page = review_support.browser, review_support.page

CANVAS_ROW_MEANS = """() => {
  const canvas = document.querySelector("canvas");
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const means = Array(height).fill(0);
  for (let index = 0; index < width * height; index++)
    means[Math.floor(index / width)] += data[4 * index + 1] / width;
  return means;
}"""


def seek_to_time(page, time_s):
    """Pause the opened clip at `time_s`, which may lie between two frames."""
    page.wait_for_function("() => document.querySelector('#player').readyState >= 2")
    page.evaluate("(time) => { player.pause(); player.currentTime = time; }", time_s)
    page.wait_for_function("() => !player.seeking")


def read_frame_spans(directory, source_index, kept=None):
    clips = [clip for clip in read_clip_rows(directory, kept) if clip["source_row"] == source_index]
    return [(pytest.approx(clip["start_s"] * FPS), pytest.approx(clip["end_s"] * FPS)) for clip in clips]


def test_trim_between_two_frames_keeps_the_marked_frames(page, ingested_dataset_copy):
    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url)
        press_keys(page, "Enter")
        seek_to_time(page, 80.7 / FPS)
        press_keys(page, "t")
        expect(page.locator("#toasts")).to_contain_text("Nothing to trim")
        press_keys(page, "i")
        seek_to_time(page, 30.4 / FPS)
        press_keys(page, "o", "t")
        expect(page.locator("#toasts")).to_contain_text(
            "The end mark (frame 30) is before the start mark (frame 80)."
        )
        press_keys(page, ".", "i")
        seek_to_time(page, 80.7 / FPS)
        press_keys(page, "o")
        expect(page.locator("#marks")).to_have_text("marked 31 to 80")

        # The preview has every frame, and the canvas shows the one that was marked.
        [preview_path] = (ingested_dataset_copy / "previews").glob("*.full.mp4")
        with av.open(preview_path) as preview:
            row_means = np.array(
                [frame.to_ndarray(format="rgb24")[..., 1].mean(1) for frame in preview.decode()]
            )
        assert len(row_means) == read_clip_rows(ingested_dataset_copy)[0]["frames"] == 120
        wait_until(lambda: (row_means - page.evaluate(CANVAS_ROW_MEANS)).std(1).argmin() == 80, timeout_s=5)

        press_keys(page, "t")
        expect(page.locator("#segments dd")).to_have_text([TRIMMED, APPROVED, TRIMMED])
        expect(page.locator("#scores")).to_contain_text("50 frames")
        assert read_frame_spans(ingested_dataset_copy, 0, kept=True) == [(31, 81)]
        expect(badges).to_have_text([APPROVED, KEPT, "kept · val"])
        press_keys(page, "u")
        expect(page.locator("#segments dd")).to_have_text([KEPT])
        assert read_frame_spans(ingested_dataset_copy, 0) == [(0, 120)]


def test_trim_leaves_neighbors_unchanged_and_timeline_decisions_reach_the_grid(page, ingested_dataset_copy):
    reselect_clips(
        DatasetDirectory.from_path(ingested_dataset_copy),
        SelectionRules(min_seconds=0, max_seconds=1.5, min_motion=0),
    )
    clips = [clip for clip in read_clip_rows(ingested_dataset_copy) if clip["source_row"] == 0]
    kept_count = len(read_clip_rows(ingested_dataset_copy, kept=True))
    assert len(clips) == 4
    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url, "&creator=ann")
        press_keys(page, "Enter")
        page.locator("#timeline button").nth(1).click()
        press_keys(page, "4")
        expect(page.locator("#verdict")).to_have_text(POOR_IMAGE)
        press_keys(page, "Escape")
        expect(badges).to_have_text([KEPT, POOR_IMAGE, KEPT, KEPT])
        expect(page.locator("#counts")).to_have_text(f"4 matching · {kept_count - 1} kept")

        press_keys(page, "Enter")
        seek_to_time(page, 9.6 / FPS)
        press_keys(page, "i", "t")
        expect(page.locator("#segments dd")).to_have_text([TRIMMED, APPROVED, POOR_IMAGE, KEPT, KEPT])
        expect(page.locator("#provenance")).to_contain_text(
            read_clip_rows(ingested_dataset_copy)[1]["clip_id"]
        )
    _, trimmed, *neighbors = (
        clip for clip in read_clip_rows(ingested_dataset_copy) if clip["source_row"] == 0
    )
    assert (trimmed["start_s"], trimmed["end_s"]) == (pytest.approx(9 / FPS), clips[0]["end_s"])
    assert [clip["clip_id"] for clip in neighbors] == [clip["clip_id"] for clip in clips[1:]]


@pytest.mark.parametrize(
    ("times", "fps", "frame_range", "expected_indices"),
    [
        (np.arange(121) / 59.94, 29.97, (5, 20), (10, 42)),
        (np.arange(120) / 60, 30, (0, 59), (0, 119)),
        (np.array([0, 0.1, 0.2, 0.6, 0.7, 0.8]), 10, (1, 2), (1, 3)),
        (np.array([0, 0.1, 0.2, 0.6, 0.7, 0.8]), 10, (5, 5), (3, 4)),
    ],
)
def test_trim_span_lies_on_source_frames_at_any_rate(times, fps, frame_range, expected_indices):
    clip = {"start_s": 0, "end_s": times[-1], "fps": fps, "frames": compute_frame_count(0, times[-1], fps)}
    assert compute_trim_span(clip, times, *frame_range) == tuple(times[list(expected_indices)])
