"""Tone mapping from HDR to BT.709 through a 3D lookup table (LUT).

FFmpeg's `scale` filter can tone-map, but it does so at full resolution, and each filter graph takes seconds
to initialize. So its mapping is sampled into a LUT once per process, which is applied after downscaling.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import av
import numpy as np
from av.video.reformatter import ColorTrc

from tiktok3k.video.filter_graph import Filters, build_filter_graph

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

_LUT_SIDE = 33
_MAX_VALUE = 2**16 - 1
_lut_cache: dict[tuple[int, int, bytes], str] = {}
"""The text of a `.cube` file, by transfer function, primaries and mastering display metadata."""


@contextmanager
def open_tone_mapping_filters(frame: av.VideoFrame) -> Iterator[Filters]:
    """Yield the filters that convert frames with the HDR metadata of `frame` to 16-bit BT.709 RGB.

    There are none if `frame` is not HDR. Build the graph inside the block: they read a temporary file.
    """
    if frame.color_trc not in HDR_TRANSFERS:
        yield []
        return
    mastering_metadata = bytes(frame.side_data.get("MASTERING_DISPLAY_METADATA") or b"")
    if (key := (frame.color_trc, frame.color_primaries, mastering_metadata)) not in _lut_cache:
        rows = ("{:.5f} {:.5f} {:.5f}\n".format(*rgb) for rgb in _sample_lut(frame).tolist())
        _lut_cache[key] = f"LUT_3D_SIZE {_LUT_SIDE}\n{''.join(rows)}"
    with tempfile.NamedTemporaryFile("w", suffix=".cube") as file:
        print(_lut_cache[key], file=file, flush=True)
        yield [
            ("format", "gbrp16le"),
            ("lut3d", f"file='{file.name}'"),
            ("setparams", "color_trc=bt709:color_primaries=bt709"),
            ("sidedata", "delete"),
        ]


def _sample_lut(frame: av.VideoFrame) -> np.ndarray:
    """Return the mapped RGB in 0-1 of each grid color, as [_LUT_SIDE ** 3, 3] with red varying fastest."""
    # PyAV cannot attach HDR metadata to a new frame, so the grid overwrites a resized copy of `frame`.
    grid_frame = _apply_filters(frame, [("scale", f"{_LUT_SIDE**2}:{_LUT_SIDE}"), ("format", "rgb48le")])
    grid = np.indices([_LUT_SIDE] * 3)[::-1].transpose(1, 2, 3, 0) * _MAX_VALUE / (_LUT_SIDE - 1)
    rows = np.frombuffer(grid_frame.planes[0], np.uint16).reshape(_LUT_SIDE, -1)
    rows[:, : 3 * _LUT_SIDE**2] = grid.round().reshape(_LUT_SIDE, -1)
    filters = [("scale", "out_transfer=bt709:out_primaries=bt709"), ("format", "rgb48le")]
    return _apply_filters(grid_frame, filters).to_ndarray().reshape(-1, 3) / _MAX_VALUE


def _apply_filters(frame: av.VideoFrame, filters: Filters) -> av.VideoFrame:
    graph = build_filter_graph(frame, filters)
    graph.vpush(frame)
    return graph.vpull()
