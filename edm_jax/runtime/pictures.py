"""Samples as PNG files and as grids."""

import io
import math

import numpy as np
from etils import epath
from PIL import Image

from edm_jax.runtime.files import write_atomically


def png_bytes(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    # Generated images barely compress, so harder settings only cost time.
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def image_grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """Tiles uint8 images row by row, with thin gaps. Unless grey or RGB, it shows the first channel."""
    images = images if images.shape[-1] == 3 else images[..., :1]
    columns = columns or math.ceil(math.sqrt(len(images)))
    gap = 2
    cells = np.pad(images, [(0, -len(images) % columns), (0, gap), (0, gap), (0, 0)], constant_values=255)
    _, height, width, channels = cells.shape
    grid = cells.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return grid.reshape(-1, columns * width, channels)[:-gap, :-gap]


def save_png(path: epath.Path, image: np.ndarray, durable: bool = True) -> None:
    write_atomically(path, png_bytes(image), durable)
