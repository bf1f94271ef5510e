"""Opening image files, and reading the numbers that Pillow would lose: TIFF's bands and tags, and 16-bit PNG."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from edm_jax.errors import UserError

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_HAS_FRAMES = "is an animation or a stack of several frames. Save each as a file of its own."
_ORIENTATION, _GDAL_NODATA = 274, 42113
# By photometric interpretation: RGB, CMYK, YCbCr and L*a*b*. Others have one.
_COLOR_COUNTS = {2: 3, 5: 4, 6: 3, 8: 3}


class Raster(NamedTuple):
    # Upright (height, width, bands) floats, with NaN for missing values.
    values: np.ndarray
    stored_dtype: np.dtype[Any]
    has_alpha: bool = False
    has_nodata_tag: bool = False
    # Whether it has only colours, in integers that are all present, and so may be reduced to 8-bit pixels.
    is_picture: bool = True
    # How the values differ from the colour channels as they are stored.
    note: str = ""


def open_image(content: bytes, name: str) -> Image.Image:
    """Reads only the header."""
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    # A camera's JPEG may carry previews and depth maps as further frames. `read_raster` checks a TIFF's pages.
    if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
        raise UserError(f"{name} {_HAS_FRAMES}")
    return image


def _orient_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Applies a TIFF or EXIF orientation, from 1 to 8, to the first two axes."""
    values = values.swapaxes(0, 1) if 5 <= orientation <= 8 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _read_deep_image(content: bytes, name: str) -> Raster | None:
    image = open_image(content, name)
    # In a PNG file, byte 24 is the bit depth.
    if image.format == "PNG" and content[24] == 16:
        import imagecodecs  # Slow to import.

        stored = np.atleast_3d(imagecodecs.png_decode(content))
    elif image.mode in ("I", "F"):
        stored = np.atleast_3d(np.asarray(image))
    else:
        return None
    colors = _orient_upright(stored[..., : 1 if stored.shape[2] < 3 else 3], image.getexif().get(_ORIENTATION, 1))
    return Raster(colors.astype(np.float32), stored.dtype, image.has_transparency_data, is_picture=image.mode != "F")


def _find_nodata(stored: np.ndarray, tag: str) -> np.ndarray:
    nodata = float(tag.replace(",", "."))
    # The extremes of a float type are often written with too few digits.
    return np.isclose(stored, nodata, rtol=1e-5, atol=0) if abs(nodata) > 1e38 else stored == nodata


def _read_tiff(content: bytes, name: str) -> Raster | None:
    import tifffile  # Slow to import.

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        pages: list[Any] = list(file.pages)
        # Overviews are smaller copies of the first page.
        page, others = pages[0], [each for each in pages[1:] if not each.is_reduced]
        if page.imagedepth > 1 or not all(each.is_mask for each in others):
            raise UserError(f"{name} {_HAS_FRAMES}")
        if Image.MAX_IMAGE_PIXELS and (count := page.imagelength * page.imagewidth) > 2 * Image.MAX_IMAGE_PIXELS:
            raise UserError(f"{name} has {count} pixels, more than {2 * Image.MAX_IMAGE_PIXELS}. Split it into tiles.")
        color_count, nodata = _COLOR_COUNTS.get(page.photometric, 1), page.tags.valueof(_GDAL_NODATA)
        has_alpha = page.samplesperpixel == color_count + 1 and page.extrasamples != (0,)
        has_bands = page.samplesperpixel > color_count + has_alpha
        if page.dtype in (np.uint8, bool) and not (has_bands or nodata or others):
            return None
        # From (planes, depth, height, width, interleaved bands).
        stored = np.concatenate(page.asarray(squeeze=False)[:, 0], axis=-1)
        is_missing = _find_nodata(stored, nodata) if nodata else np.zeros(stored.shape, bool)
        for mask in others:
            is_missing |= mask.asarray()[..., None] == 0
        orientation = page.tags.valueof(_ORIENTATION, 1)
    values = stored.astype(np.float64 if stored.itemsize == 8 else np.float32, casting="same_kind")
    values[is_missing] = np.nan
    if has_alpha:
        # Writers tag any fourth band as alpha by default. One that is nowhere opaque is a measurement.
        is_opaque = stored[..., -1] == (1 if stored.dtype.kind == "f" else np.iinfo(stored.dtype).max)
        values = values[..., :-1] if is_opaque.all() else values
        has_alpha, has_bands = bool(is_opaque.any() and not is_opaque.all()), not is_opaque.any()
    notes = {
        "cells marked as no-data are missing": is_missing.any(),
        f"all {values.shape[2]} bands are kept": has_bands or values.shape[2] not in (1, 3),
    }
    is_picture = stored.dtype.kind != "f" and stored.dtype != np.int8 and not (has_bands or is_missing.any())
    note = " and ".join(text for text, applies in notes.items() if applies)
    values = _orient_upright(values, orientation)
    return Raster(
        values, stored.dtype, has_alpha, bool(nodata or others), is_picture, note and f"In TIFF files, {note}"
    )


def read_raster(content: bytes, name: str) -> Raster | None:
    """Returns None for an ordinary 8-bit picture, whose palette, colour space and transparency Pillow handles."""
    return _read_tiff(content, name) if content.startswith(_TIFF_SIGNATURES) else _read_deep_image(content, name)
