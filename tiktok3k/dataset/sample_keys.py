"""Computes the key of a sample: the frames and annotations of one clip, as stored in a WebDataset shard.

The key changes with the clip's geometry and with the settings of the annotating model, so an outdated sample
is never reused. A clip's source is the video that it was cut from.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tiktok3k.storage.hashing import compute_short_hash

KEY_COLUMNS = ("clip_id", "source_id", "frames", "width", "height", "crop_x", "crop_y")
"""The columns of the clips table in a sample key. Those after the ids are hashed as the `repr` of a list."""


def compute_sample_keys(clips: pa.Table, spec: Mapping[str, Any]) -> list[str]:
    """Return `CLIP_ID-SOURCE_ID-HASH` for each row of `clips`. `spec` holds the model's settings."""
    spec_hash = compute_short_hash(spec)
    return [
        f"{clip_id}-{source_id}-{zlib.crc32(f'{geometry}{spec_hash}'.encode()):08x}"
        for clip_id, source_id, *geometry in zip(*clips.select(KEY_COLUMNS).to_pydict().values(), strict=True)
    ]
