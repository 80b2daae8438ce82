"""Reads the photo of the person to animate, with its EXIF orientation and color profile applied."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener

from tiktok3k.errors import Tiktok3kError, require

_MIN_SIDE_PX = 32
_MAX_SIDE_PX = 2048


def read_image(path: Path) -> np.ndarray:
    """Return sRGB uint8 [height, width, 3], composited over white, with even sides of at most 2048 pixels."""
    register_heif_opener()
    require(path.is_file(), f"the image file {path} does not exist")
    try:
        with Image.open(path) as original:
            image = ImageOps.exif_transpose(original)
            icc_profile = original.info.get("icc_profile")
            if image.mode.startswith("I"):  # 16-bit grayscale
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if icc_profile and image.mode in ("RGB", "RGBA"):
                srgb_profile = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb_profile) or image
            image = image.convert("RGBA")
    except (OSError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise Tiktok3kError(f"cannot read the image {path}: {error}") from error
    image.thumbnail((_MAX_SIDE_PX, _MAX_SIDE_PX))
    require(
        min(image.size) >= _MIN_SIDE_PX,
        f"each side of {path} must be at least {_MIN_SIDE_PX} pixels, got {image.width}x{image.height}",
    )
    rgb = np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
    return np.ascontiguousarray(rgb[: image.height // 2 * 2, : image.width // 2 * 2])
