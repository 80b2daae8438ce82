"""Locates and decodes the GOPs (groups of pictures) of a video that `VideoWriter` wrote.

A GOP is a run of `GOP_SIZE` frames that decodes independently. H.264 data is a sequence of NAL (network
abstraction layer) units, each a header or a slice, which here is one frame's pixels. MP4 prefixes each unit
with its length, whereas a bare decoder expects a start code.
"""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

import av

from tiktok3k.video.writer import GOP_SIZE

_START_CODE = b"\0\0\0\1"
_SLICE_NAL_TYPES = (1, 5)  # a predicted frame, and a keyframe
_NAL_TYPE_MASK = 0x1F
_LENGTH_PREFIX_BYTES = 4


def find_gop_offsets(video: bytes) -> list[int]:
    """Return the byte offset of each GOP in the MP4 file `video`, followed by the end of the last."""
    with _open_without_decoder(video) as container:
        frames = container.streams.video[0].index_entries
        return [*(frame.pos for frame in frames if frame.is_keyframe), frames[-1].pos + frames[-1].size]


def decode_gops(gops: Sequence[memoryview], frame_indices: Iterable[int]) -> Iterator[av.VideoFrame]:
    """Yield the ascending `frame_indices`, which may repeat, of consecutive `gops` of an MP4 file.

    Each GOP is decoded only as far as its last requested frame.
    """
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    for gop_index, indices in groupby(frame_indices, lambda index: index // GOP_SIZE):
        repeat_counts = Counter(index % GOP_SIZE for index in indices)
        for position, packet in enumerate(islice(_iter_packets(gops[gop_index]), max(repeat_counts) + 1)):
            # No frame depends on a later one, so each packet gives its frame at once.
            yield from decoder.decode(packet) * repeat_counts[position]


def _iter_packets(gop: memoryview) -> Iterator[av.Packet]:
    """Yield a packet for each frame, with start codes instead of MP4's length prefixes."""
    position, nal_units = 0, [memoryview(b"")]
    while position < len(gop):
        start = position + _LENGTH_PREFIX_BYTES
        position = start + int.from_bytes(gop[position:start])
        nal_units.append(gop[start:position])
        if gop[start] & _NAL_TYPE_MASK in _SLICE_NAL_TYPES:
            yield av.Packet(_START_CODE.join(nal_units))
            del nal_units[1:]


def decode_video(video: bytes) -> Iterator[av.VideoFrame]:
    """Yield all frames of the file `video`."""
    with av.open(io.BytesIO(video)) as container:
        yield from container.decode(video=0)


def _open_without_decoder(video: bytes) -> av.container.InputContainer:
    """Open `video` without decoding a frame to probe it, which is most of the cost of opening."""
    return av.open(io.BytesIO(video), format="mp4", container_options={"codec_whitelist": "none"})
