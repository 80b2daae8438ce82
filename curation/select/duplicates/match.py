"""The record of a time range that two videos share."""

from typing import NamedTuple

MATCHER_VERSION = 3
"""Increment it when a change can alter the matches or their cache files, so that they are computed again."""


class DuplicateMatch(NamedTuple):
    """`start_s` to `end_s` of video `first` shows the same footage as a range of video `second`."""

    first: str
    second: str
    start_s: float
    end_s: float
    shift_s: float
    """The time in the second video that corresponds to time 0 in the first."""
    speed: float = 1.0
    """The playback speed of the second video relative to the first."""

    def map_time(self, time_s: float) -> float:
        """Return the time in the second video that shows `time_s` of the first."""
        return time_s / self.speed + self.shift_s

    def swap_videos(self) -> DuplicateMatch:
        """Return the same match with the two videos swapped."""
        start_s, end_s = self.map_time(self.start_s), self.map_time(self.end_s)
        return DuplicateMatch(
            self.second, self.first, start_s, end_s, -self.shift_s * self.speed, 1 / self.speed
        )
