"""Synthetic datasets with ground-truth annotations, and the frame index encoded in each image."""

import functools

import numpy as np

from tests.support import FPS, create_solo_scene
from tiktok3k.shards.sync import SHARD_BYTES
from tiktok3k.synthetic.datasets import write_shards
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Size

_COUNTER_BIT_COUNT = 9
_get_cached_scene = functools.cache(create_solo_scene)


def _get_cell_side(rgb):
    return rgb.shape[1] // (_COUNTER_BIT_COUNT + 1)


def draw_counter(rgb, frame_index):
    """Return a copy of `rgb` with the bits of `frame_index` as black and white cells along the top edge."""
    rgb, side = rgb.copy(), _get_cell_side(rgb)
    bits = (frame_index >> np.arange(_COUNTER_BIT_COUNT)) & 1
    rgb[:side, : side * _COUNTER_BIT_COUNT] = 255 * bits.repeat(side)[:, None]
    return rgb


def read_counter(rgb):
    """Return the frame index that `draw_counter` encoded."""
    side = _get_cell_side(rgb)
    bits = rgb[side // 2, side // 2 : side * _COUNTER_BIT_COUNT : side, 1] > 128
    return int(bits @ (1 << np.arange(_COUNTER_BIT_COUNT)))


def render_ground_truth(seed, frame_index, size=(180, 320)):
    """Return the YUV image and the annotations of one frame of `write_dataset`. `size` is (width, height)."""
    rgb, annotations = _get_cached_scene(seed, size=Size(*size)).render_ground_truth(frame_index / FPS)
    return YuvImage.from_rgb(draw_counter(rgb, frame_index)), annotations


def write_dataset(dataset_directory, frame_counts_by_seed, size=(180, 320), shard_bytes=SHARD_BYTES):
    """Write a clip named `clip{seed}` for each seed, and return the sample records."""
    clips = {
        f"clip{seed}": map(functools.partial(render_ground_truth, seed, size=size), range(frame_count))
        for seed, frame_count in frame_counts_by_seed.items()
    }
    return write_shards(dataset_directory, clips, FPS, shard_bytes=shard_bytes)
