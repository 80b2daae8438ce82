"""The column indices of the two-dimensional arrays in `SourceMeasurements`, the analysis of one video."""

TIME_COLUMN = 0
"""Of the detections, quality and text overlay arrays, in seconds."""


class DetectionColumn:
    """The result of the person detector on one frame. The box is in fractions of the frame size."""

    BOX = slice(1, 5)
    """Left, top, right and bottom of the primary person: the largest confidently detected one."""
    TOP = 2
    BOTTOM = 4
    SCORE = 5
    """0 if no person was detected."""
    SECONDARY_SCORE = 6
    """The score of a second person, or 0."""
    SECONDARY_VOTE = 7
    """1 if that is a real person, -1 if it is a reflection or a poster, and 0 if undecided. Measurements of
    version 1 lack this column.
    """


class ShotColumn:
    """One shot: a run of frames without a cut. Sizes are in pixels."""

    START = 0
    END = 1
    SPAN = slice(0, 2)
    """The frame indices [START, END)."""
    FRAME_SIZE = slice(2, 4)
    """Width and height."""
    ACTIVE_AREA = slice(4, 8)
    """The x, y, width and height of the frame without its letterbox."""
    ACTIVE_ORIGIN = slice(4, 6)
    ACTIVE_SIZE = slice(6, 8)
    COUNT = 8


class QualityColumn:
    """The image quality inside the dancer's box, on one frame."""

    SHARPNESS = 1
    BRIGHTNESS = 2
    COUNT = 3


class TextColumn:
    """The coverage by text overlays in one window of frames. The time is that of the window's center."""

    FRAME_COVERAGE = 1
    DANCER_COVERAGE = 2
    COUNT = 3
