import struct
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc
from hypothesis import given
from hypothesis import strategies as st

from tests.support import (
    FPS,
    SIZE,
    compute_psnr,
    render_dance_frames,
    run_ffmpeg,
    skip_without_programs,
    write_video,
)
from tiktok3k.errors import InputError
from tiktok3k.video.audio import SAMPLE_RATE, AudioClip
from tiktok3k.video.geometry import Crop
from tiktok3k.video.reader import VideoReader, open_video
from tiktok3k.video.timing import MAX_FPS, compute_clip_fps, compute_frame_count, resample_frames
from tiktok3k.video.writer import VideoWriter

pytestmark = skip_without_programs("ffmpeg")
COLOR_FLAGS = "-colorspace bt709 -color_primaries bt709 -color_trc bt709"
X264_FLAGS = f"-c:v libx264 -preset ultrafast -crf 12 -bf 2 {COLOR_FLAGS}"
HLG_FLAGS = "zscale=t=arib-std-b67:p=bt2020:m=bt2020nc:npl=203,format=yuv420p10le -c:v libx265"
TKHD_MATRIX_OFFSET = 44


@pytest.fixture(scope="module")
def source_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "source.mp4", render_dance_frames(1)[:FPS])


def read_frames(path, start_s=0):
    with VideoReader(path) as reader:
        return [(frame.time_s, frame.to_rgb()) for frame in reader.iter_frames(start_s)]


@pytest.mark.parametrize(
    ("name", "options", "min_psnr_db"),
    [
        ("vp9.webm", f"-c:v libvpx-vp9 -deadline realtime -b:v 3M {COLOR_FLAGS}", 33),
        ("av1.mp4", f"-c:v libsvtav1 -preset 12 -crf 20 {COLOR_FLAGS}", 33),
        ("late_start.ts", f"{X264_FLAGS} -output_ts_offset 600", 35),
        ("full_range.mp4", f"-vf scale=out_range=pc {X264_FLAGS} -pix_fmt yuvj420p -color_range pc", 35),
        ("non_square.mp4", f"-vf scale=480:640,setsar=3/4 {X264_FLAGS}", 33),
        ("interlaced.mp4", f"-vf setfield=tff {X264_FLAGS} -flags +ildct", 30),
        (
            "hlg.mov",
            f"-vf {HLG_FLAGS} -colorspace bt2020nc -color_primaries bt2020 -color_trc arib-std-b67",
            25,
        ),
        ("log.mp4", "-c copy -bsf:v h264_metadata=transfer_characteristics=9:colour_primaries=3", 35),
        ("b_frames.avi", f"{X264_FLAGS} -x264-params bframes=3:b-adapt=0", 35),
        ("-mi baile.v2 été 舞蹈.MP4", "-c copy", 35),
    ],
)
def test_reader_decodes_same_frames_from_each_format(source_video, tmp_path, name, options, min_psnr_db):
    frames = read_frames(run_ffmpeg("-i", source_video, options, tmp_path / name))
    assert [time_s for time_s, _ in frames] == pytest.approx(np.arange(FPS) / FPS, abs=1e-3)
    assert compute_psnr(frames[10][1], render_dance_frames(1)[10]) > min_psnr_db


@pytest.mark.parametrize(
    ("rotation_filter", "cos", "sin"), [("transpose=cclock", 0, 1), ("hflip,vflip", -1, 0)]
)
def test_reader_applies_rotation_before_crop(source_video, tmp_path, rotation_filter, cos, sin):
    path = run_ffmpeg(
        "-i",
        source_video,
        f"-vf {rotation_filter} {X264_FLAGS} -movflags +faststart",
        tmp_path / "rotated.mp4",
    )
    data = bytearray(path.read_bytes())
    display_matrix = (cos << 16, sin << 16, 0, -sin << 16, cos << 16, 0, 0, 0, 1 << 30)
    struct.pack_into(">9i", data, data.index(b"tkhd") + TKHD_MATRIX_OFFSET, *display_matrix)
    path.write_bytes(data)
    crop = Crop(40, 100, 200, 300)
    with VideoReader(path) as reader:
        frame = next(reader.iter_frames())
        assert frame.size == SIZE
        assert compute_psnr(frame.to_yuv(crop.size, crop).rgb, render_dance_frames(1)[0][crop.slices]) > 33


def test_reader_applies_edit_list(source_video, tmp_path):
    frames = read_frames(run_ffmpeg("-ss 0.5 -i", source_video, "-c copy", tmp_path / "trimmed.mp4"))
    assert (len(frames), frames[0][0]) == (12, 0)
    assert compute_psnr(frames[0][1], render_dance_frames(1)[12]) > 35


def test_reader_preserves_variable_rate_timestamps(source_video, tmp_path):
    path = run_ffmpeg(
        "-i",
        source_video,
        f"-vf select=lt(n\\,12)+not(mod(n\\,3)) -fps_mode vfr {X264_FLAGS}",
        tmp_path / "vfr.mp4",
    )
    assert [round(time_s * FPS) for time_s, _ in read_frames(path)] == [*range(12), 12, 15, 18, 21]


def test_header_duration_excludes_leading_audio(source_video, tmp_path):
    arguments = "-f lavfi -i sine=d=12 -itsoffset 10 -i", source_video, "-map 1:v -map 0:a -c:v copy"
    for name in ("delayed.mkv", "delayed.mp4"):
        with VideoReader(run_ffmpeg(*arguments, tmp_path / name)) as reader:
            assert len(list(reader.iter_frames())) == FPS
            assert (reader.header_duration_s or 0) <= 1.01
            assert not reader.is_declared_longer_than(2)
            assert reader.is_declared_longer_than(0.5)


@pytest.mark.parametrize("offsets_s", [(100, 0), (0, 0), (0, 3), (0, 20_000)])
def test_reader_removes_discontinuities_between_segments(tmp_path, offsets_s):
    segments = [
        run_ffmpeg(
            f"-f lavfi -i testsrc=s=96x128:r={FPS}:d=6 -f lavfi -i aevalsrc=sin(3000*t)*gte(t\\,5):d=6",
            f"-ss {3 * index} -t 3 -pix_fmt yuv420p {X264_FLAGS} -g 20 -avoid_negative_ts disabled",
            f"-output_ts_offset {offset_s}",
            tmp_path / f"{index}.ts",
        ).read_bytes()
        for index, offset_s in enumerate(offsets_s)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(segments))
    with VideoReader(path) as reader:
        frames = [(frame.time_s, frame.to_rgb()) for frame in reader.iter_frames()]
        assert (reader.corrupt_spans_s, reader.is_declared_longer_than(7)) == ([], False)
    assert [time_s for time_s, _ in frames] == pytest.approx(np.arange(6 * FPS) / FPS, abs=1e-3)
    np.testing.assert_equal(read_frames(path, 4.5), frames[round(4.5 * FPS) :])
    assert np.argmax(np.abs(AudioClip.from_file(path, 4, 6).samples[0]) > 0.3) / SAMPLE_RATE == pytest.approx(
        1, abs=0.1
    )


def test_seek_matches_sequential_decoding(tmp_path):
    path = write_video(tmp_path / "long.mp4", render_dance_frames(1))
    for (seek_time_s, seek_frame), (time_s, frame) in zip(
        read_frames(path, 4), read_frames(path)[4 * FPS :], strict=True
    ):
        assert seek_time_s == time_s
        assert np.array_equal(seek_frame, frame)


@pytest.mark.parametrize(
    ("corrupt_content", "cause"),
    [
        (lambda _: b"", "empty"),
        (lambda _: b"<html>", "web page"),
        (lambda video: video[:9000], "index is missing"),
    ],
)
def test_reader_error_names_cause_of_invalid_file(source_video, tmp_path, corrupt_content, cause):
    (path := tmp_path / "invalid.mp4").write_bytes(corrupt_content(source_video.read_bytes()))
    with pytest.raises(InputError, match=cause):
        VideoReader(path)


def test_reader_rejects_audio_with_cover_art(source_video, tmp_path):
    cover_path = run_ffmpeg("-i", source_video, "-frames:v 1", tmp_path / "cover.jpg")
    audio_path = run_ffmpeg(
        "-f lavfi -i sine=d=1 -i",
        cover_path,
        "-map 0 -map 1 -c:v copy -disposition:v attached_pic",
        tmp_path / "a.mp4",
    )
    with pytest.raises(InputError, match="only audio"):
        VideoReader(audio_path)


def test_writer_keeps_audio_synchronized(source_video, tmp_path):
    tone_input = "-f lavfi -i aevalsrc=sin(3000*t)*gte(t\\,0.75):d=1:s=44100"
    source = run_ffmpeg(
        "-i", source_video, tone_input, "-c:v copy -output_ts_offset 5", tmp_path / "beep.mkv"
    )
    with VideoWriter(tmp_path / "out.mp4", FPS, audio=AudioClip.from_file(source, 0.5, 1)) as video:
        for frame in render_dance_frames(1)[12:24]:
            video.write_frame(frame)
    samples = AudioClip.from_file(tmp_path / "out.mp4", 0, 0.5).samples[0]
    assert np.argmax(np.abs(samples) > 0.3) / SAMPLE_RATE == pytest.approx(0.25, abs=0.01)
    assert AudioClip.from_file(source_video, 0, 1) is None


def test_writer_tags_colorspace_as_bt709(source_video):
    with av.open(source_video) as container:
        assert container.streams.video[0].codec_context.colorspace == Colorspace.ITU709


@given(st.floats(1, 240))
def test_compute_clip_fps_uses_smallest_divisor(fps):
    divisor = round(fps / compute_clip_fps(fps))
    assert compute_clip_fps(fps) <= MAX_FPS
    assert divisor == 1 or fps / (divisor - 1) > MAX_FPS


@given(st.lists(st.integers(5, 200), min_size=2, max_size=40), st.sampled_from([12, 25, 29.97]))
def test_resample_frames_selects_nearest_frame(steps_ms, fps):
    times = np.cumsum(steps_ms) / 1000
    resampled = list(resample_frames((SimpleNamespace(time_s=t) for t in times), times[0], times[-1], fps))
    assert len(resampled) == compute_frame_count(times[0], times[-1], fps)
    for index, frame in enumerate(resampled):
        expected_time_s = times[0] + index / fps
        assert abs(frame.time_s - expected_time_s) <= np.abs(times[:-1] - expected_time_s).min() + 1e-3


def test_hdr_conversions_match_ffmpeg_tone_mapping(source_video, tmp_path):
    color_flags = "-colorspace bt2020nc -color_primaries bt2020 -color_trc arib-std-b67"
    path = run_ffmpeg("-i", source_video, f"-frames:v 2 -vf {HLG_FLAGS} {color_flags}", tmp_path / "hlg.mov")
    with VideoReader(path) as reader:
        frame = next(reader.iter_frames())
    expected = frame.decoded.reformat(
        format="rgb24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709
    ).to_ndarray()
    yuv_image = frame.to_yuv(frame.size)
    assert yuv_image.yuv.color_trc == ColorTrc.BT709
    assert min(compute_psnr(rgb, expected) for rgb in (frame.to_rgb(), yuv_image.rgb)) > 35
    assert frame.to_gray().mean() == pytest.approx((expected @ [0.2126, 0.7152, 0.0722]).mean(), abs=3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("directory_name", ["frames", "take%03d"])
@pytest.mark.parametrize(
    ("pattern", "codec_suffix"), [("{}.png", ".png"), ("{}.png", ".jpg"), ("{}_720p.webp", ".webp")]
)
def test_image_sequence_decodes_without_warnings(tmp_path, directory_name, pattern, codec_suffix):
    (directory := tmp_path / directory_name).mkdir()
    for index in range(3):
        image = np.full((32, 32, 3), 100 * index, np.uint8)
        cv2.imencode(codec_suffix, image)[1].tofile(directory / pattern.format(index))
    with open_video(directory) as reader:
        levels = [frame.to_rgb().mean() for frame in reader.iter_frames()]
    assert levels == pytest.approx([0, 100, 200], abs=3)


def test_image_sequence_with_a_repeated_frame_number_is_rejected(tmp_path):
    for name in ("1.png", "2.png", "2_mask.png"):
        cv2.imwrite(tmp_path / name, np.zeros((32, 32, 3), np.uint8))
    with pytest.raises(InputError, match=r"2\.png and 2_mask\.png have the same frame number"):
        VideoReader(tmp_path)
