"""Reads (demuxes) one stream's packets, with continuous timestamps even where the file resets its clock.

`pts` and `dts` are a packet's presentation and decoding timestamps. A splice is the boundary between two
concatenated segments of an MPEG-TS (transport stream) file.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

import av

MAX_TIMESTAMP_GAP_S = 10
"""A longer step is a discontinuity and not a gap in the recording. FFmpeg uses the same threshold."""
_SPLICE_PACKET_COUNT = 2
"""The number of packets before a keyframe that a splice can flag as corrupt."""


def allows_discontinuities(container: av.container.InputContainer) -> bool:
    """Return whether timestamps may jump, as they do between concatenated MPEG-TS segments."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def iter_packets(stream: av.stream.Stream) -> Iterator[av.Packet]:
    """Yield the non-empty packets of `stream`, up to where the file ends or is truncated."""
    packets = _demux_stream(stream)
    if allows_discontinuities(stream.container):
        return _clear_corruption_at_splices(_remove_discontinuities(packets))
    return packets


def skip_to_keyframe(packets: Iterator[av.Packet], time_s: float) -> Iterator[av.Packet]:
    """Yield `packets` from the last keyframe at or before `time_s`."""
    packets_since_keyframe: list[av.Packet] = []
    for packet in packets:
        packets_since_keyframe.append(packet)
        if packet.pts is not None and packet.pts * packet.time_base > time_s:
            break
        if packet.is_keyframe and packet.pts is not None:
            packets_since_keyframe = [packet]
    yield from packets_since_keyframe
    yield from packets


def _demux_stream(stream: av.stream.Stream) -> Iterator[av.Packet]:
    with suppress(av.InvalidDataError, av.EOFError):
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


def _remove_discontinuities(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    offset, step, last_dts = 0, 0, None
    for packet in packets:
        if packet.dts is not None:
            if last_dts is not None:
                gap = packet.dts + offset - last_dts
                if 0 <= gap * packet.time_base <= MAX_TIMESTAMP_GAP_S:
                    step = gap
                else:
                    offset += (packet.duration or step) - gap
            packet.dts = last_dts = packet.dts + offset
        if packet.pts is not None:
            packet.pts += offset
        yield packet


def _clear_corruption_at_splices(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """Clear the corruption flag of the packets just before a keyframe.

    A new MPEG-TS segment resets the continuity counter, so the demuxer flags such a packet. The decoder
    still reports actual corruption in it.
    """
    buffered: deque[av.Packet] = deque()
    for packet in packets:
        for buffered_packet in buffered:
            buffered_packet.is_corrupt &= not packet.is_keyframe
        buffered.append(packet)
        if len(buffered) > _SPLICE_PACKET_COUNT:
            yield buffered.popleft()
    yield from buffered
