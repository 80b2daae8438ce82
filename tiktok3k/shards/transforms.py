"""Reads a range of a sample's frames and maps, cropped, resized and optionally flipped.

A sample is one annotated clip. Maps are per-frame images: the drawn keypoints (`skeleton`), body-part ids
(`seg`), `depth` and surface normals (`normal`). A stack is an array [frames, height, width, channels]. A GOP
(group of pictures) is a run of `GOP_SIZE` video frames that decodes independently. A member is one of
the sample's files, such as the video of a map.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import av
import cv2
import numpy as np

from tiktok3k.body import parts
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.body.keypoints import FLIP_INDICES, NAMES, X_COLUMN, XY_COLUMNS
from tiktok3k.body.visualization import draw_skeleton
from tiktok3k.shards.decoding import iter_member_images, view_plane
from tiktok3k.shards.masks import compute_mask_slices
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.schema import (
    DEPTH,
    DEPTH_LEVELS,
    DEPTH_RANGE,
    MIN_DEPTH_RANGE,
    NORMAL,
    RGB,
    SEG,
    SKELETON,
)
from tiktok3k.shards.windows import compute_dancer_crop as compute_dancer_crop
from tiktok3k.shards.windows import crop_with_padding
from tiktok3k.video.filter_graph import build_filter_graph
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.video.writer import GOP_SIZE

STACK_NAMES = (RGB, *MAP_NAMES)
FAR_DEPTH_VALUE = 0.1
"""The normalized depth of the dancer's farthest point. The nearest is 1, and the background 0."""
_FLIPPED_PART_IDS = np.resize(np.array(parts.FLIP_INDICES, np.uint8), 256)

DrawPose = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Draws keypoints [308, 3] on a uint8 RGB canvas."""
_Region = tuple[slice, slice]


def read_keypoints(sample: SampleReader, frame_indices: Sequence[int]) -> np.ndarray:
    """Read x, y and confidence as float32 [len(frame_indices), 308, 3]."""
    return sample.read_array_rows(SKELETON, frame_indices, (len(NAMES), 3))


@dataclass(frozen=True)
class CropResizeTransform:
    """Crops the frames and maps of a sample, resizes them to `size`, and optionally flips them."""

    crop: Crop
    """In pixels of the sample. Regions outside the frame are padded with black."""
    size: Size
    flip: bool = False
    resize_in_yuv: bool = False
    """Resize RGB frames before the color conversion, which is several times faster and gives slightly
    different pixels. `crop` must be inside the frame."""

    @classmethod
    def from_full_frame(cls, sample: SampleReader, max_height: int) -> "CropResizeTransform":
        """Return a transform that does not crop, and scales down to at most `max_height`."""
        return cls(Crop(0, 0, *sample.size), sample.size.scale_by(min(1, max_height / sample.size.height)))

    def iter_frames(
        self, sample: SampleReader, names: Collection[str] = STACK_NAMES
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield the [height, width, channels] images `names` of each frame of `sample`."""
        for stacks in self.iter_chunks(sample, names):
            for frame in zip(*stacks.values(), strict=True):
                yield dict(zip(stacks, frame, strict=True))

    def iter_chunks(
        self, sample: SampleReader, names: Collection[str] = STACK_NAMES, max_frame_count: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield `read_stacks` for each GOP of `sample`, up to `max_frame_count` frames in total."""
        frame_indices = range(sample.row["frames"])[:max_frame_count]
        for start in frame_indices[::GOP_SIZE]:
            chunk = frame_indices[start : start + GOP_SIZE]
            yield self.read_stacks(sample, chunk, read_keypoints(sample, chunk), names)

    def read_stacks(
        self,
        sample: SampleReader,
        frame_indices: Sequence[int],
        keypoints: np.ndarray,
        names: Collection[str] = STACK_NAMES,
    ) -> dict[str, np.ndarray]:
        """Return the arrays `names` as [frames, height, width, channels]. A missing map is all 0.

        `keypoints` are those of `frame_indices` in pixels of the sample, and are drawn as the skeleton map.
        Depth is float32 from 1 (nearest) to `FAR_DEPTH_VALUE`, and the other arrays are uint8.
        """
        stacks = {}
        if RGB in names:
            stacks[RGB] = self.allocate_stack(len(frame_indices), 3)
            for index, image in enumerate(self.iter_images(sample, RGB, frame_indices)):
                stacks[RGB][index] = image
        if SKELETON in names:
            stacks[SKELETON] = self.draw_poses(keypoints, draw_skeleton)
        if {SEG, DEPTH, NORMAL}.intersection(names):
            seg = stacks[SEG] = self._read_seg(sample, frame_indices)
            regions = list(map(compute_mask_slices, seg))
            if DEPTH in names:
                stacks[DEPTH] = self._read_depth(sample, frame_indices, seg, regions)
            if NORMAL in names:
                stacks[NORMAL] = self._read_normals(sample, frame_indices, seg, regions)
        return {name: stacks[name] for name in STACK_NAMES if name in names}

    def allocate_stack(self, frame_count: int, channel_count: int, dtype: type = np.uint8) -> np.ndarray:
        """Return zeros of shape [frame_count, height, width, channel_count]."""
        return np.zeros((frame_count, self.size.height, self.size.width, channel_count), dtype)

    def draw_poses(self, keypoints: np.ndarray, draw_pose: DrawPose) -> np.ndarray:
        """Draw `keypoints` [frames, 308, 3], in pixels of the sample, as uint8 [frames, height, width, 3]."""
        stack = self.allocate_stack(len(keypoints), 3)
        for frame_keypoints, canvas in zip(self.transform_keypoints(keypoints), stack, strict=True):
            draw_pose(frame_keypoints, canvas)
        return stack

    def transform_keypoints(self, keypoints: np.ndarray) -> np.ndarray:
        """Map `keypoints` [..., 308, 3] to output pixels. A flip also swaps left and right keypoints."""
        keypoints = keypoints[..., FLIP_INDICES, :] if self.flip else keypoints.copy()
        scale = np.divide(self.size, self.crop.size)
        xy_in_crop = keypoints[..., XY_COLUMNS] - (self.crop.x, self.crop.y)
        keypoints[..., XY_COLUMNS] = (xy_in_crop + 0.5) * scale - 0.5
        if self.flip:
            keypoints[..., X_COLUMN] = self.size.width - 1 - keypoints[..., X_COLUMN]
        return keypoints

    def iter_images(
        self, sample: SampleReader, name: str, frame_indices: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yield the transformed frames of the video `name`, with their stored values."""
        return self.transform_frames(sample.decode_frames(name, frame_indices), name)

    def transform_frames(self, frames: Iterable[av.VideoFrame], name: str) -> Iterator[np.ndarray]:
        """Convert and transform the decoded `frames` of the video `name`."""
        if name == RGB and self.resize_in_yuv and self.crop.size != self.size:
            for image in iter_member_images(self._resize_yuv_frames(frames), name):
                yield cv2.flip(image, 1) if self.flip else image
        else:
            for image in iter_member_images(frames, name):
                yield self._transform_image(image, name)

    def _resize_yuv_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        scaler = "area" if self.crop.width > self.size.width else "bicubic"
        filters = [
            ("crop", "{2}:{3}:{0}:{1}:exact=1".format(*self.crop)),
            ("scale", "{}:{}:flags={}".format(*self.size, scaler)),
        ]
        graph = None
        for frame in frames:
            graph = graph or build_filter_graph(frame, filters)
            graph.vpush(frame)
            yield graph.vpull()

    def _transform_image(self, image: np.ndarray, name: str) -> np.ndarray:
        """Transform one decoded image of the video `name`. The result may be a view of `image`."""
        # Interpolation would create invalid part ids, and mix the background into depth and normals.
        rgb_interpolation = cv2.INTER_AREA if self.crop.width > self.size.width else cv2.INTER_CUBIC
        interpolation = rgb_interpolation if name == RGB else cv2.INTER_NEAREST_EXACT
        image = crop_with_padding(image, self.crop)
        if self.crop.size != self.size:
            image = cv2.resize(image, self.size, interpolation=interpolation)
        return cv2.flip(image, 1) if self.flip else image

    def _read_seg(self, sample: SampleReader, frame_indices: Sequence[int]) -> np.ndarray:
        seg = self.allocate_stack(len(frame_indices), 1)
        if sample.has_video(SEG):
            for index, part_ids in enumerate(self.iter_images(sample, SEG, frame_indices)):
                seg[index, ..., 0] = cv2.LUT(part_ids, _FLIPPED_PART_IDS) if self.flip else part_ids
        return seg

    def _read_depth(
        self, sample: SampleReader, frame_indices: Sequence[int], seg: np.ndarray, regions: list[_Region]
    ) -> np.ndarray:
        depth = self.allocate_stack(len(frame_indices), 1, np.float32)
        if sample.has_video(DEPTH):
            depth_ranges = _read_normalized_depth_ranges(sample, frame_indices).tolist()
            for index, quantized_depth in enumerate(self.iter_images(sample, DEPTH, frame_indices)):
                region, (near, far) = regions[index], depth_ranges[index]
                values = quantized_depth[region] * np.float32((far - near) / DEPTH_LEVELS)
                values += np.float32(near)
                values.clip(FAR_DEPTH_VALUE, 1, out=values)
                cv2.copyTo(values, seg[index][region], depth[index, ..., 0][region])
        return depth

    def _read_normals(
        self, sample: SampleReader, frame_indices: Sequence[int], seg: np.ndarray, regions: list[_Region]
    ) -> np.ndarray:
        normals = self.allocate_stack(len(frame_indices), 3)
        if sample.has_video(NORMAL):
            for index, frame in enumerate(sample.decode_frames(NORMAL, frame_indices)):
                # H.264 stores RGB as green, blue and red planes. Only the dancer's region is interleaved.
                region = regions[index]
                y, z, x = (self._transform_image(view_plane(plane), NORMAL)[region] for plane in frame.planes)
                vectors = cv2.merge([~x if self.flip else x, y, z])  # ~x is 255 - x, which negates X
                cv2.copyTo(vectors, seg[index][region], normals[index][region])
        return normals


def _read_normalized_depth_ranges(sample: SampleReader, frame_indices: Sequence[int]) -> np.ndarray:
    near, far = sample.row["near"], sample.row["far"]  # the dancer's depth range over the whole clip
    depth_ranges = sample.read_array_rows(DEPTH_RANGE, frame_indices, (2,))
    return 1 - (1 - FAR_DEPTH_VALUE) * ((depth_ranges - near) / max(far - near, MIN_DEPTH_RANGE))
