"""Measurement and selection of edited synthetic videos, with the real detector and pose model."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from curation.measure.measurements import DancerTrack
from curation.measure.worker import measure_video
from curation.select.duplicates.search import find_duplicate_matches
from curation.select.rules import SelectionRules
from curation.select.segments import SegmentationInput, segment_sources
from tests.support import (
    FPS,
    SIZE,
    create_solo_scene,
    render_dance_frames,
    run_ffmpeg,
    skip_without_programs,
    write_video,
)
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene

RULES = SelectionRules(min_seconds=2, min_side=0)
LETTERBOX_HEIGHT = 70
PILLARBOX_WIDTH = 388


@pytest.fixture
def measure_source(subject_locator, tmp_path):
    """A function from a video's path or RGB frames to its measurements."""

    def measure_path_or_frames(video, *, detect_people=True):
        path = video if isinstance(video, Path) else write_video(tmp_path / "video.mp4", video)
        detect = subject_locator.detector.detect_in_frame if detect_people else lambda *_: np.zeros((0, 5))
        return measure_video(path, detect, subject_locator.estimator)

    return measure_path_or_frames


@pytest.fixture
def select_segments(measure_source):
    """A function from a video to its segment rows with `reasons`. Asserts that they partition the video."""

    def build_rows(video):
        measurements = measure_source(video)
        rows = segment_sources([SegmentationInput("source", measurements)], RULES.max_seconds)
        starts_s, ends_s = [row["start_s"] for row in rows], [row["end_s"] for row in rows]
        assert [*starts_s, measurements.times[-1]] == [0, *ends_s]
        return [
            row
            | {"reasons": [row["frame_reason"]] if row["frame_reason"] else RULES.get_rejection_reasons(row)}
            for row in rows
        ]

    return build_rows


def get_kept_spans(rows):
    return [(round(row["start_s"], 2), round(row["end_s"], 2)) for row in rows if not row["reasons"]]


def add_caption(frame, y, text="follow for more", scale=1.0):
    return cv2.putText(
        frame.copy(), text, (30, y), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), 2, cv2.LINE_AA
    )


def add_captioned_letterbox(frame):
    letterboxed = cv2.copyMakeBorder(frame, LETTERBOX_HEIGHT, LETTERBOX_HEIGHT, 0, 0, cv2.BORDER_CONSTANT)
    return add_caption(letterboxed, LETTERBOX_HEIGHT // 2, "wait", 0.7)


def add_colored_pillarbox(frame):
    return cv2.copyMakeBorder(
        frame, 0, 0, PILLARBOX_WIDTH, PILLARBOX_WIDTH, cv2.BORDER_CONSTANT, value=(250, 40, 120)
    )


def add_blurred_pillarbox(frame):
    blurred = cv2.GaussianBlur(cv2.resize(frame[220:420], (64, 36)), (0, 0), 2)
    canvas = cv2.resize(blurred, (SIZE.width + 2 * PILLARBOX_WIDTH, SIZE.height))
    canvas[:, PILLARBOX_WIDTH:-PILLARBOX_WIDTH] = frame
    return canvas


@pytest.mark.parametrize(("leading_count", "trailing_count"), [(7, 5), (33, 21)])
def test_selection_rejects_only_leading_and_trailing_black_frames(
    select_segments, leading_count, trailing_count
):
    frames = render_dance_frames(1)[:60]
    black_frame = np.zeros_like(frames[0])
    rows = select_segments([black_frame] * leading_count + frames + [black_frame] * trailing_count)
    assert [(row["frames"], row["reasons"]) for row in rows] == [
        (leading_count, ["blank"]),
        (60, []),
        (trailing_count, ["blank"]),
    ]


@pytest.mark.parametrize(
    ("add_borders", "expected_origin"),
    [
        (add_captioned_letterbox, (0, LETTERBOX_HEIGHT)),
        (add_colored_pillarbox, (PILLARBOX_WIDTH, 0)),
        (add_blurred_pillarbox, (PILLARBOX_WIDTH, 0)),
    ],
    ids=["captioned", "colored", "blurred"],
)
def test_selection_crops_letterbox(select_segments, add_borders, expected_origin):
    [row] = select_segments(map(add_borders, render_dance_frames(1)[:60]))
    assert (row["crop_x"], row["crop_y"], row["width"], row["height"]) == (*expected_origin, *SIZE)
    assert row["reasons"] == []


def test_selection_rejects_end_card_and_trailing_freeze_frame(select_segments):
    frames = render_dance_frames(1)[:72]
    end_card = add_caption(np.full_like(frames[0], 20), 320)
    assert get_kept_spans(select_segments(frames + [end_card] * 36)) == [(0, 3)]
    assert get_kept_spans(select_segments(frames + frames[-1:] * 36)) == [(0, 3)]


def test_selection_splits_clips_at_jump_cut_and_hard_cut(select_segments):
    frames = render_dance_frames(1)[:54] + render_dance_frames(1)[66:] + render_dance_frames(2)[:54]
    assert get_kept_spans(select_segments(frames)) == [(0, 2.25), (2.25, 4.5), (4.5, 6.75)]


def test_selection_keeps_upper_body_framing(select_segments):
    [row] = select_segments(frame[100:400] for frame in render_dance_frames(1)[:72])
    assert (row["reasons"], row["framing"]) == ([], "upper")


def test_selection_rejects_static_pose_with_camera_motion(select_segments):
    image = render_dance_frames(1)[0]
    transforms = (
        cv2.getRotationMatrix2D((180, 900), 3 * np.sin(index / 5), 1 + index / 900) for index in range(72)
    )
    rows = select_segments(
        cv2.warpAffine(image, transform, SIZE, borderMode=cv2.BORDER_REFLECT) for transform in transforms
    )
    assert [row["reasons"] for row in rows] == [["not_dancing"]]


def test_selection_rejects_secondary_person_and_ignores_bystander(select_segments):
    dancer = SyntheticDancer(1, center_x=0.33, height=0.5)

    def iter_frames(secondary_height):
        """Yield 6 s in which a second person enters from the right and stays from 4.0 s to 5.2 s."""
        for index in range(6 * FPS):
            center_x = 0.8 + max(abs(index / FPS - 4.6) - 0.6, 0)
            scene = SyntheticScene(1, [dancer, SyntheticDancer(4, center_x, secondary_height)], SIZE)
            yield scene.render_frame(index / FPS)[0]

    rows = select_segments(iter_frames(secondary_height=0.42))
    [(start_s, end_s)] = get_kept_spans(rows)
    assert start_s == 0
    assert 2.4 < end_s < 3.8
    assert ["second_person"] in [row["reasons"] for row in rows]
    assert get_kept_spans(select_segments(iter_frames(secondary_height=0.12))) == [(0, 6)]


def test_selection_rejects_text_on_dancer(select_segments):
    [row] = select_segments(
        add_caption(add_caption(frame, 300), 340) for frame in render_dance_frames(1)[:72]
    )
    assert row["reasons"] == ["text_on_dancer"]


def test_selection_scores_and_keeps_corner_watermark(select_segments):
    [row] = select_segments(
        add_caption(frame, 620, "@someone_42", 0.6) for frame in render_dance_frames(1)[:72]
    )
    assert (row["reasons"], row["text_on_dancer"]) == ([], 0)
    assert row["text_in_picture"] > 0.002


@skip_without_programs("ffmpeg")
def test_selection_splits_clips_at_resolution_change(select_segments, tmp_path):
    source_path = write_video(tmp_path / "source.mp4", render_dance_frames(1))
    first_path = run_ffmpeg("-t 2.5 -i", source_path, "-bf 0 -preset ultrafast", tmp_path / "first.ts")
    second_path = run_ffmpeg(
        "-ss 2.5 -i",
        source_path,
        "-s 270x480 -bf 0 -preset ultrafast -output_ts_offset 2.5",
        tmp_path / "second.ts",
    )
    concatenated_path = tmp_path / "concatenated.ts"
    concatenated_path.write_bytes(first_path.read_bytes() + second_path.read_bytes())
    assert [row["width"] for row in select_segments(concatenated_path) if not row["reasons"]] == [360, 270]


@skip_without_programs("ffmpeg")
def test_selection_keeps_valid_part_of_truncated_file(select_segments, tmp_path):
    source_path = write_video(tmp_path / "source.mp4", render_dance_frames(1))
    data = run_ffmpeg(
        "-i", source_path, "-c copy -movflags +faststart", tmp_path / "complete.mp4"
    ).read_bytes()
    truncated_path = tmp_path / "truncated.mp4"
    truncated_path.write_bytes(data[: len(data) * 7 // 10])
    rows = select_segments(truncated_path)
    assert [row["reasons"] for row in rows] == [[], ["damaged"]]
    assert 2.5 < rows[0]["end_s"] < 3.6


def test_duplicate_search_matches_edited_versions_but_not_similar_videos(measure_source):
    frames = render_dance_frames(1)
    videos = {
        "original": frames,
        "downscaled": [cv2.resize(frame, (216, 384), interpolation=cv2.INTER_AREA) for frame in frames],
        "mirrored": [frame[:, ::-1] for frame in frames],
        "trimmed": frames[25:-10],
        "watermarked": [add_caption(frame, 60) for frame in frames],
        "pillarboxed": map(add_blurred_pillarbox, frames),
        "same_background": create_solo_scene(7, background_seed=1).iter_frames(5, FPS),
        "same_motion": create_solo_scene(1, appearance_seed=3).iter_frames(5, FPS),
    }
    sources = {
        name: measure_source(video, detect_people=name in ("original", "same_motion"))
        for name, video in videos.items()
    }
    tracks = {
        name: DancerTrack(source.pose_times, source.keypoints, source.torso_colors)
        for name, source in sources.items()
    }
    matches = find_duplicate_matches(
        list(sources), [source.fingerprint for source in sources.values()], tracks.__getitem__
    )
    shifts_s = {match.second: match.shift_s for match in matches if match.first == "original"}
    expected_shifts_s = {
        "downscaled": 0,
        "mirrored": 0,
        "trimmed": -25 / FPS,
        "watermarked": 0,
        "pillarboxed": 0,
    }
    assert shifts_s == pytest.approx(expected_shifts_s, abs=0.09)
