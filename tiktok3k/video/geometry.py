"""Sizes and rectangles in integer pixels."""

from typing import NamedTuple


class Size(NamedTuple):
    """An image size. The order is OpenCV's, and the reverse of an array's shape."""

    width: int
    height: int

    def scale_by(self, factor: float) -> "Size":
        """Multiply by `factor` and round both sides to even numbers, as YUV 4:2:0 video requires."""
        return Size(*(max(2, 2 * round(side * factor / 2)) for side in self))

    def limit_long_side(self, long_side: int) -> "Size":
        """Scale down until the longer side is at most `long_side`. Never scale up."""
        return self.scale_by(min(1.0, long_side / max(self)))


class Crop(NamedTuple):
    """A rectangle whose top left corner is (x, y)."""

    x: int
    y: int
    width: int
    height: int

    @property
    def size(self) -> Size:
        """The width and height."""
        return Size(self.width, self.height)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that index the rectangle in an image array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


def compute_centered_crop(center: tuple[float, float], size: Size, frame_size: Size) -> Crop:
    """Return the crop of `size` inside `frame_size` that is centered closest to `center`, at even offsets."""
    x, y = (
        int(min(max(coordinate - side / 2, 0), frame_side - side)) // 2 * 2
        for coordinate, side, frame_side in zip(center, size, frame_size, strict=True)
    )
    return Crop(x, y, *size)
