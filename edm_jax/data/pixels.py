"""From an opened image to its pixels, and from those to one size."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms, ImageOps

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB's, or is one that viewers cannot apply either."""
    try:
        given = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(given).lower():
            return None
        # Without its cache of the last pixel, threads can share a transform.
        return ImageCms.buildTransform(given, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):
        return None


def decode(image: Image.Image) -> tuple[np.ndarray, bool]:
    """Upright (height, width, 1 or 3) uint8 pixels in sRGB, and whether a colour profile was applied for that.

    Transparent parts are shown over white.
    """
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are not 8-bit or 16-bit")
        # Pillow's own conversion clips 16-bit grey to white instead of scaling it.
        values = np.where(values == image.info.get("transparency"), 65535, values)
        return np.rint(values / 257).astype(np.uint8)[..., None], False
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    stored_mode, profile = "CMYK" if image.mode == "CMYK" else mode, image.info.get("icc_profile")
    transform = _to_srgb(profile, stored_mode) if profile else None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if transform:
        image = transform.apply(image.convert(stored_mode))
    return np.atleast_3d(np.asarray(image.convert(mode))), transform is not None


def fit(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crops the centre to this aspect and resizes it, with antialiasing. A height of 0 changes nothing."""
    if not height or pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.float64:
        # Pillow resizes in float32, which needs values near 0 and of ordinary size.
        offset, scale = pixels.mean(axis=(0, 1)), np.ptp(pixels, axis=(0, 1)) + np.finfo(np.float64).tiny
        return offset + scale * fit(((pixels - offset) / scale).astype(np.float32), height, width)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0)]
    fitted = (ImageOps.fit(plane, (width, height), Image.Resampling.LANCZOS) for plane in planes)
    return np.stack([np.asarray(plane) for plane in fitted], axis=-1)
