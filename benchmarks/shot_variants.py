"""Derives videos with known transitions from real footage, in memory and at the detector's input size.

A jump cut deletes frames within one shot. In a wipe, a moving edge reveals the next shot. In a push, the next
shot slides the previous one out.
"""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from tiktok3k.errors import Tiktok3kError
from tiktok3k.video.reader import VideoReader
from tiktok3k.vision.shots.detector import ShotDetector, compute_thumbnail_size
from tiktok3k.vision.shots.spans import Span

JUMP_RANGE_S = (0.5, 3.0)
TRANSITION_RANGE_S = (0.3, 1.5)
TRANSITION_KINDS = ("dissolve", "wipe", "push")
SHOT_MARGIN_S = 1.2
"""The duration of each shot outside a gradual transition."""
MAX_VIDEO_S = 40
"""Only this much of a video is read."""

_LABEL_COLUMNS = ("file", "verdict", "cuts_s", "dance_intervals_s", "split")
_TRANSITION_FRAME_RATES = (15, 24, 25, 30, 30, 60)
_MAX_REFINEMENT_STRENGTH = 0.5
"""The unsharp mask that imitates an encoder's refinement of a repeated frame."""


@dataclass(frozen=True)
class Video:
    """Decoded frames."""

    name: str
    frames: np.ndarray
    """uint8 RGB [frame_count, height, width, 3]."""
    fps: float
    speed: float = 1
    """Seconds of the recording per second of playback."""
    is_dance: bool = False
    dance_interval_s: tuple[float, float] = (0, MAX_VIDEO_S)

    @property
    def duration_s(self) -> float:
        """The playback duration."""
        return len(self.frames) / self.fps

    def trim_interval(self, start_s: float, end_s: float) -> "Video":
        """Return the frames in [`start_s`, `end_s`)."""
        return replace(self, frames=self.frames[round(start_s * self.fps) : round(end_s * self.fps)])

    def sample_excerpt(self, duration_s: float, random: Generator) -> "Video":
        """Return `duration_s` from a random position, or the whole video if it is shorter."""
        start_s = random.uniform(0, max(self.duration_s - duration_s, 0))
        return self.trim_interval(start_s, start_s + duration_s)


def read_video(path: Path, max_duration_s: float = MAX_VIDEO_S) -> Video:
    """Decode the first `max_duration_s` of the video at `path`."""
    with VideoReader(path) as reader:
        size, frames = None, []
        for frame in islice(reader.iter_frames(), round(max_duration_s * reader.fps)):
            size = size or compute_thumbnail_size(frame.size)
            frames.append(frame.to_rgb(size))
        return Video(path.name, np.array(frames), float(reader.fps))


def iter_continuous_videos(video_directory: Path, labels: Path, split: str) -> Iterator[Video]:
    """Yield the videos of `split` whose `cuts_s` in the table `labels` is `none`, and open no other."""
    with labels.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, restval="")
        if missing_columns := [name for name in _LABEL_COLUMNS if name not in (reader.fieldnames or ())]:
            raise Tiktok3kError(f"labels={labels} lacks the columns {', '.join(missing_columns)}")
        rows = [row for row in reader if row["split"] == split and row["cuts_s"].strip() == "none"]
    if not rows:
        raise Tiktok3kError(f"labels={labels} has no row with split={split} and cuts_s=none")
    for row in rows:
        intervals_s = [
            (float(start), float(end))
            for start, end in (interval.split("-") for interval in row["dance_intervals_s"].split())
        ]
        yield replace(
            read_video(video_directory / row["file"]),
            is_dance=row["verdict"] == "keep",
            dance_interval_s=max(intervals_s, key=np.ptp, default=(0, MAX_VIDEO_S)),
        )


def feed_detector(video: Video) -> ShotDetector:
    """Return a detector that has processed every frame of `video`."""
    detector = ShotDetector(video.fps)
    for index, frame in enumerate(video.frames):
        detector.process_frame(frame, index / video.fps)
    return detector


def convert_frame_rate(video: Video, random: Generator, fps: float) -> Video:
    """Drop or duplicate frames to reach `fps`."""
    indices = np.arange(random.uniform(), len(video.frames), video.fps / fps).astype(int)
    return replace(video, frames=_select_frames(video.frames, indices, random), fps=fps)


def apply_pulldown(video: Video, random: Generator) -> Video:
    """Convert to a lower frame rate and then to 30 fps, which duplicates frames unevenly."""
    return convert_frame_rate(convert_frame_rate(video, random, random.choice([18, 20, 24, 25])), random, 30)


def repeat_random_frames(video: Video, random: Generator) -> Video:
    """Replace one frame in eight by its predecessor, so that the motion after it is doubled."""
    indices = np.arange(len(video.frames))
    indices[1:] -= random.random(len(indices) - 1) < 1 / 8
    indices[2:] = np.where(indices[2:] - indices[:-2] == 1, indices[1:-1], indices[2:])
    return replace(video, frames=_select_frames(video.frames, indices, random))


def apply_slow_motion(video: Video, random: Generator) -> Video:
    """Slow down by duplicating frames."""
    speed = random.uniform(0.3, 0.7)
    return replace(convert_frame_rate(video, random, video.fps / speed), fps=video.fps, speed=speed)


def blend_frames(video: Video, random: Generator) -> Video:
    """Convert to a higher frame rate by blending adjacent frames."""
    fps = min(video.fps * random.uniform(1.2, 2), 60)
    indices, weights = np.divmod(np.arange(0, len(video.frames) - 1, video.fps / fps), 1)
    frames = [
        cv2.addWeighted(video.frames[index], 1 - weight, video.frames[index + 1], weight, 0)
        for index, weight in zip(indices.astype(int), weights, strict=True)
    ]
    return replace(video, frames=np.array(frames), fps=fps)


def add_camera_shake(video: Video, random: Generator) -> Video:
    """Move, rotate and zoom the view like a handheld camera, with less amplitude at higher frequencies."""
    frequencies_hz = np.array([0.15, 0.4, 1, 2.5, 6]) * random.uniform(0.7, 1.3, (4, 5))
    times_s = np.arange(len(video.frames))[:, None, None] / video.fps
    waves = np.sin(2 * np.pi * (frequencies_hz * times_s + random.random((4, 5))))
    x, y, angle, zoom = (waves @ [1, 0.7, 0.25, 0.08, 0.02]).T * random.uniform(0.3, 1)
    return _transform_view(video, 0.5 + 0.1 * x, 0.5 + 0.06 * y, 3 * angle, 1.4 + 0.15 * zoom)


def crop_upper_body(video: Video, random: Generator) -> Video:
    """Zoom in on the upper part of the region with motion."""
    motion = video.frames[:: round(video.fps / 4) or 1, ..., 1].var(0) + 1e-6
    y, x = (np.indices(motion.shape) * motion).sum((1, 2)) / motion.sum() / motion.shape
    zoom = random.uniform(1.6, 2.2)
    x, y = np.clip([x, y - 0.1], 0.5 / zoom, 1 - 0.5 / zoom)
    return _transform_view(video, *(np.full(len(video.frames), value) for value in (x, y, 0, zoom)))


def add_flashing_lights(video: Video, random: Generator) -> Video:
    """Switch or fade between colored lights that are uneven across the frame, with white flashes."""
    frame_count, height, width, _ = video.frames.shape
    phases = np.cumsum(random.uniform(0.5, 1.5, frame_count)) / (video.fps * random.uniform(0.15, 1.5))
    indices, weights = np.divmod(phases, 1)
    weights = (weights * random.choice([1, 4, 1000])).clip(0, 1)
    light_count = int(indices[-1]) + 2
    lights = random.uniform(0.35, 1.3, (light_count, 1, 1, 3)) * random.uniform(
        0.7, 1.3, (light_count, 3, 2, 1)
    )
    frames = []
    for frame, index, weight in zip(video.frames, indices.astype(int), weights, strict=True):
        gain = (lights[index] * (1 - weight) + lights[index + 1] * weight).astype(np.float32)
        flash_level = random.uniform(30, 110) * (random.random() < 0.04)
        frames.append(cv2.convertScaleAbs(frame * cv2.resize(gain, (width, height)), beta=flash_level))
    return replace(video, frames=np.array(frames))


def add_changing_captions(video: Video, random: Generator) -> Video:
    """Show another caption, or none, about every second."""
    parts = np.array_split(video.frames, max(round(video.duration_s), 1))
    frames = [add_overlay(part, random) if random.random() < 0.7 else part for part in parts]
    return replace(video, frames=np.concatenate(frames))


VARIANTS: dict[str, Callable[[Video, Generator], Video]] = {
    "original": lambda video, _: video,
    **{f"{fps} fps": partial(convert_frame_rate, fps=fps) for fps in (15, 16, 24, 60)},
    "pulldown": apply_pulldown,
    "stalls": repeat_random_frames,
    "slow motion": apply_slow_motion,
    "blended frames": blend_frames,
    "handheld": add_camera_shake,
    "close-up": crop_upper_body,
    "flashing lights": add_flashing_lights,
    "captions": add_changing_captions,
}
"""Changes that add no transition."""


def add_overlay(frames: np.ndarray, random: Generator) -> np.ndarray:
    """Return `frames` under a static caption, on a banner of up to 28% of the height or none, and a logo."""
    height, width = frames.shape[1:3]
    layer = np.zeros((2 * height, 2 * width, 4), np.uint8)  # supersampled, with premultiplied alpha
    banner_height = round(2 * height * random.uniform(0.1, 0.28))
    top = round((2 * height - banner_height) * random.choice([0.05, 0.8, 0.9, 1]))
    if random.random() < 0.6:
        layer[top : top + banner_height] = np.array([*random.integers(0, 160, 3), 255]) * random.choice(
            [0.8, 1]
        )
    for baseline in range(top + 15, top + banner_height, 17):
        text = "".join(random.choice(list("ABDEHKMNRSTaeghnorsu   "), random.integers(8, 30)))
        for color, thickness in (((0, 0, 0, 255), 4), ((255, 255, 255, 255), 2)):
            cv2.putText(layer, text, (10, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, thickness)
    if random.random() < 0.5:
        cv2.circle(layer, (2 * width - 24, 24), 16, (*random.integers(0, 256, 3).tolist(), 255), -1)
    overlay = cv2.resize(layer, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
    transparency = (1 - overlay[..., 3:] / 255).repeat(3, -1)
    return (frames * transparency + overlay[..., :3].copy()).clip(0, 255).astype(np.uint8)


def splice_jump_cut(video: Video, random: Generator, margin_s: float = 1) -> tuple[Video, int] | None:
    """Delete `JUMP_RANGE_S` of the recording at a random position, and keep `margin_s` on each side.

    Returns:
        The video and the index of the frame after the cut, or None if `video` is too short.
    """
    min_jump_s, max_jump_s = (jump_s / video.speed for jump_s in JUMP_RANGE_S)
    max_jump_s = min(max_jump_s, video.duration_s - 2 * margin_s)
    if max_jump_s < min_jump_s:
        return None
    excerpt = video.sample_excerpt(random.uniform(min_jump_s, max_jump_s) + 2 * margin_s, random)
    margin = round(margin_s * video.fps)
    return replace(video, frames=np.concatenate([excerpt.frames[:margin], excerpt.frames[-margin:]])), margin


def render_transition(
    first: Video, second: Video, kind: str, has_overlay: bool, random: Generator
) -> tuple[Video, Span]:
    """Join random excerpts by a transition of `kind`, with random duration, rate, easing and direction.

    Returns:
        The video, at the size of `first`, and the span of the frames that show both shots.
    """
    fps, duration_s = float(random.choice(_TRANSITION_FRAME_RATES)), random.uniform(*TRANSITION_RANGE_S)
    outgoing, incoming = (
        convert_frame_rate(video.sample_excerpt(duration_s + SHOT_MARGIN_S, random), random, fps).frames
        for video in (first, second)
    )
    incoming = _resize_to_cover(incoming, *outgoing.shape[1:3])
    length = min(round(duration_s * fps), len(outgoing) - 1, len(incoming) - 1)
    progress = np.arange(1, length + 1) / (length + 1)
    if random.random() < 0.4:
        progress = progress**2 * (3 - 2 * progress)
    start = len(outgoing) - length
    mixed = _mix_frames(outgoing[start:], incoming[:length], progress, kind, random)
    frames = np.concatenate([outgoing[:start], mixed, incoming[length:]])
    frames = add_overlay(frames, random) if has_overlay else frames
    return Video(f"{first.name} to {second.name}", frames, fps), (start, start + length)


def _mix_frames(
    outgoing: np.ndarray, incoming: np.ndarray, progress: np.ndarray, kind: str, random: Generator
) -> np.ndarray:
    rotation_count = int(random.integers(4))
    outgoing, incoming = (np.rot90(frames, rotation_count, (1, 2)) for frames in (outgoing, incoming))
    height, width = outgoing.shape[1:3]
    if kind == "push":
        stacked_frames, offsets = (
            np.concatenate([outgoing, incoming], 1),
            (progress * height).round().astype(int),
        )
        mixed = np.array(
            [pair[offset : offset + height] for pair, offset in zip(stacked_frames, offsets, strict=True)]
        )
    else:
        weights = progress[:, None, None]
        if kind == "wipe":  # straight, diagonal or circular, with a hard or a soft edge
            y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
            order = [y, y, (x + y) / 2, np.hypot(x - 0.5, y - 0.5) * 2**0.5][random.integers(4)]
            softness = random.choice([0.01, 0.15])
            weights = ((weights * (1 + softness) - order) / softness).clip(0, 1)
        weights = weights[..., None].astype(np.float32)
        mixed = (outgoing * (1 - weights) + incoming * weights).round().astype(np.uint8)
    return np.rot90(mixed, -rotation_count, (1, 2))


def _resize_to_cover(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crop the center of `frames` to the aspect ratio of `width` by `height`, and scale it to that size."""
    scale = min(frames.shape[1] / height, frames.shape[2] / width)
    crop_height, crop_width = round(height * scale), round(width * scale)
    top, left = (frames.shape[1] - crop_height) // 2, (frames.shape[2] - crop_width) // 2
    crops = frames[:, top : top + crop_height, left : left + crop_width]
    return np.array([cv2.resize(crop, (width, height)) for crop in crops])


def _select_frames(frames: np.ndarray, indices: np.ndarray, random: Generator) -> np.ndarray:
    """Return `frames[indices]`, with a third of the duplicates refined as by an encoder."""
    selected = frames[indices]
    for position in np.flatnonzero(np.diff(indices) == 0) + 1:
        if random.random() < 1 / 3:
            frame, strength = selected[position], random.uniform(0, _MAX_REFINEMENT_STRENGTH)
            selected[position] = cv2.addWeighted(frame, 1 + strength, cv2.blur(frame, (3, 3)), -strength, 0)
    return selected


def _transform_view(video: Video, x: np.ndarray, y: np.ndarray, angle: np.ndarray, zoom: np.ndarray) -> Video:
    """Center each frame on normalized `x` and `y`, rotate it by `angle` degrees and scale it by `zoom`."""
    height, width = video.frames.shape[1:3]
    frames = []
    for index, frame in enumerate(video.frames):
        center = float(x[index] * width), float(y[index] * height)
        matrix = cv2.getRotationMatrix2D(center, float(angle[index]), float(zoom[index]))
        matrix[:, 2] += width / 2 - center[0], height / 2 - center[1]
        frames.append(cv2.warpAffine(frame, matrix, (width, height), borderMode=cv2.BORDER_REFLECT))
    return replace(video, frames=np.array(frames))
