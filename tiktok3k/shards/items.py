"""Reads one item of the dataset `ClipStream`: a random window of a sample, with only the requested members.

A sample is one annotated clip, a window is a sequence of its frames, and a member is a key of the item. A
stack is an array [frames, height, width, channels]. The reference is one frame from anywhere in the clip.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any

import cv2
import numpy as np
import torch

from tiktok3k.body.dwpose import DWPOSE_STYLE, WAN_ANIMATE_STYLE, draw_dwpose
from tiktok3k.errors import require
from tiktok3k.shards.decoding import iter_member_images
from tiktok3k.shards.index import GOP_CENTERS_COLUMN, IndexRow
from tiktok3k.shards.lookups import CaptionLookup, SourceAudioLookup
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.schema import RGB, SEG
from tiktok3k.shards.shard_reader import ShardReader
from tiktok3k.shards.transforms import STACK_NAMES, CropResizeTransform, read_keypoints
from tiktok3k.shards.windows import compute_dancer_crop, compute_face_crops, compute_frame_offsets, crop_face
from tiktok3k.video.audio import SAMPLE_RATE
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.video.writer import GOP_SIZE

_POSE_STYLES = {"dwpose": DWPOSE_STYLE, "wan_pose": WAN_ANIMATE_STYLE}
"""Skeleton images as the pose estimator DWPose and the video model Wan-Animate draw them."""
DEFAULT_MEMBERS = (*STACK_NAMES, "reference")
MEMBERS = (*DEFAULT_MEMBERS, *_POSE_STYLES, "mask", "keypoints", "face", "caption", "audio", "frame_indices")

_ITEM_SALT = 1
"""Added to the seed sequence, so that an item's random numbers are independent of the clip order's."""
_MAX_REFERENCE_OFFSET = 0.25
"""The dancer's maximum distance from the crop's center in a reference frame, in crop widths."""


def parse_members(members: Collection[str]) -> frozenset[str]:
    """Return one name, or a collection of names, as a set. Raise if any is not in `MEMBERS`."""
    names = frozenset([members] if isinstance(members, str) else members)
    unknown_names = sorted(map(repr, names.difference(MEMBERS)))
    require(not unknown_names, f"members must be among {', '.join(MEMBERS)}; got {', '.join(unknown_names)}")
    return names


@dataclass(frozen=True, kw_only=True)
class ItemOptions:
    """The arguments of `ClipStream` that determine an item's content."""

    members: frozenset[str]
    frame_count: int
    stride: int
    fps: float | None
    flip: bool
    face_size: int
    weight_by_confidence: bool
    resize_in_yuv: bool
    """Resize frames before the conversion to RGB, which is faster and gives slightly different pixels."""

    def __post_init__(self) -> None:
        require(
            self.fps or "audio" not in self.members,
            "the member audio needs fps, so that all items have the same duration; got fps=None",
        )

    def compute_frame_offsets(self, clip_fps: float) -> list[int]:
        """Return the indices of an item's frames relative to its first, in a clip stored at `clip_fps`."""
        return [
            self.stride * offset for offset in compute_frame_offsets(self.frame_count, clip_fps, self.fps)
        ]


class ItemReader:
    """Reads items from the samples of one dataset."""

    def __init__(self, shards: ShardReader, options: ItemOptions) -> None:
        self._options = options
        self._captions = CaptionLookup(shards) if "caption" in options.members else None
        self._audio = SourceAudioLookup(shards) if "audio" in options.members else None

    def read_item(self, seed: int, number: int, size: Size, sample: SampleReader) -> dict[str, Any]:
        """Return item `number` from `sample` at `size`. The members do not affect its window or flip."""
        options, row = self._options, sample.row
        generator = np.random.default_rng([seed, _ITEM_SALT, number])
        offsets = options.compute_frame_offsets(row["fps"])
        first_frame = int(generator.integers(row["frames"] - offsets[-1]))
        frame_indices = [first_frame + offset for offset in offsets]
        keypoints = read_keypoints(sample, frame_indices)
        crop = compute_dancer_crop(keypoints, sample.size, size)
        reference_index = _choose_reference_index(row, crop, generator)
        flip = options.flip and bool(generator.integers(2))
        transform = CropResizeTransform(crop, size, flip, options.resize_in_yuv)

        item = self._read_frame_members(sample, frame_indices, keypoints, transform)
        if "reference" in options.members:
            [reference] = transform.iter_images(sample, RGB, [reference_index])
            item["reference"] = torch.from_numpy(reference.copy()).permute(2, 0, 1)
        if self._captions:
            item["caption"] = self._captions.read_caption(sample)
        if self._audio and options.fps:
            duration_s = options.frame_count / options.fps
            audio = self._audio.read_audio(sample, first_frame / row["fps"], duration_s)
            silence = torch.zeros(2, round(duration_s * SAMPLE_RATE), dtype=torch.float32)
            item |= {"audio": torch.from_numpy(audio.samples) if audio else silence, "has_audio": bool(audio)}
        return item | {
            "clip_id": row["clip_id"],
            "first_frame": first_frame,
            "flipped": flip,
            "number": number,
        }

    def _read_frame_members(
        self,
        sample: SampleReader,
        frame_indices: list[int],
        keypoints: np.ndarray,
        transform: CropResizeTransform,
    ) -> dict[str, Any]:
        """Return the members that have a row for each frame. No video is decoded twice."""
        members, item, stacks = self._options.members, {}, {}
        if "face" in members:
            face_crops = compute_face_crops(keypoints)
            stacks = self._read_faces_and_frames(sample, frame_indices, face_crops, transform)
            item["has_face"] = torch.tensor([crop is not None for crop in face_crops])
        names = members.difference(stacks) | ({SEG} if "mask" in members else set())  # SEG: body-part ids
        stacks |= transform.read_stacks(sample, frame_indices, keypoints, names)
        if "mask" in members:
            require(
                sample.has_video(SEG),
                f"the member mask needs the map seg, which clip {sample.row['clip_id']} does not have",
            )
            stacks["mask"] = (stacks[SEG] if SEG in members else stacks.pop(SEG)) > 0
        for name, style in _POSE_STYLES.items():
            if name in members:
                draw_pose = partial(
                    draw_dwpose, style=style, weight_by_confidence=self._options.weight_by_confidence
                )
                stacks[name] = transform.draw_poses(keypoints, draw_pose)
        if "keypoints" in members:
            item["keypoints"] = torch.from_numpy(transform.transform_keypoints(keypoints))
        if "frame_indices" in members:
            item["frame_indices"] = torch.tensor(frame_indices)
        return convert_to_tensors(stacks) | item

    def _read_faces_and_frames(
        self,
        sample: SampleReader,
        frame_indices: list[int],
        face_crops: list[Crop | None],
        transform: CropResizeTransform,
    ) -> dict[str, np.ndarray]:
        """Return `face`, which is cut from the stored frames at full resolution, and `rgb` if requested."""
        frame_count, face_size = len(frame_indices), self._options.face_size
        stacks = {"face": np.empty((frame_count, face_size, face_size, 3), np.uint8)}
        frames = sample.decode_frames(RGB, frame_indices)
        if RGB in self._options.members:
            stacks[RGB] = transform.allocate_stack(frame_count, 3)
            frames, frames_to_transform = tee(frames)
            transformed_images = transform.transform_frames(frames_to_transform, RGB)
        for index, image in enumerate(iter_member_images(frames, RGB)):
            face = crop_face(image, face_crops[index], face_size)
            stacks["face"][index] = cv2.flip(face, 1) if transform.flip else face
            if RGB in stacks:
                stacks[RGB][index] = next(transformed_images)
        return stacks


def convert_to_tensors(stacks: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """View each [frames, height, width, channels] array as a [frames, channels, height, width] tensor."""
    return {name: torch.from_numpy(stack).permute(0, 3, 1, 2) for name, stack in stacks.items()}


def _choose_reference_index(row: IndexRow, crop: Crop, generator: np.random.Generator) -> int:
    """Choose a random keyframe, which is cheap to decode, with the dancer near the center of `crop`.

    A keyframe starts each GOP (group of pictures) of `GOP_SIZE` frames.
    """
    centers_x, _ = np.array(row[GOP_CENTERS_COLUMN]).T  # the dancer's position at each keyframe
    offsets = np.abs(centers_x - crop.x - crop.width / 2)
    max_offset = max(crop.width * _MAX_REFERENCE_OFFSET, offsets.min())
    return GOP_SIZE * int(generator.choice(np.flatnonzero(offsets <= max_offset)))
