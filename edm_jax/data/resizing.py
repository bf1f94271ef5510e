"""Resizing along any number of axes, on the host or on a device, where axes may be periodic."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from edm_jax.data import pixels
from edm_jax.errors import UserError


class Taps(NamedTuple):
    """Along one axis, the old cells that each new one is made of, and their weights. Both are (new cells, taps)."""

    cells: np.ndarray
    weights: np.ndarray


def _normalised(cells: np.ndarray, weights: np.ndarray, old: int, wraps: bool) -> Taps:
    weights = weights if wraps else np.where((cells >= 0) & (cells < old), weights, 0)
    cells = cells % old if wraps else cells.clip(0, old - 1)
    return Taps(cells, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32))


@functools.lru_cache(maxsize=32)
def cubic_taps(old: int, new: int, wraps: bool = False) -> Taps:
    """Keys's (1981) kernel with a = −½, widened when shrinking."""
    if old == new:
        return Taps(np.arange(old)[:, None], np.ones((old, 1), np.float32))
    centres, width = (np.arange(new)[:, None] + 0.5) * old / new - 0.5, max(1, old / new)
    cells = np.floor(centres - 2 * width).astype(int) + 1 + np.arange(math.ceil(4 * width))
    d = np.abs(cells - centres) / width
    weights = np.where(d < 1, (1.5 * d - 2.5) * d**2 + 1, np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))
    return _normalised(cells, weights, old, wraps)


@functools.lru_cache(maxsize=32)
def _area_taps(old: int, new: int) -> Taps:
    starts, width = np.arange(new)[:, None] * old / new, old / new
    cells = np.floor(starts).astype(int) + np.arange(math.ceil(width) + bool(old % new))
    overlaps = np.minimum(cells + 1, starts + width) - np.maximum(cells, starts)
    return _normalised(cells, np.where(overlaps > 1e-9, overlaps, 0), old, wraps=False)


def resized(values: Any, taps: Sequence[Taps]) -> Any:
    """Along the axes before the last. NumPy's arrays and JAX's are answered in kind."""
    for axis, (cells, weights) in enumerate(taps, start=-len(taps) - 1):
        shares = weights.T.reshape(*weights.T.shape, *[1] * (-axis - 1))
        values = sum(values.take(column, axis=axis) * share for column, share in zip(cells.T, shares, strict=True))
    return values


def area_means(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Each new cell is the mean of the old ones in it that are not missing."""
    taps = list(map(_area_taps, values.shape[-len(size) - 1 : -1], size))
    present = ~np.isnan(values)
    totals, shares = (resized(each.astype(np.float64), taps) for each in (np.where(present, values, 0), present))
    means = totals / np.where(shares, shares, np.nan)
    return (means.round() if values.dtype == np.uint8 else means).astype(values.dtype)


def resize_to_square(image: np.ndarray, side: int, method: str) -> np.ndarray:
    """Returns the centre of `image` at `side`, with the `data.resize` method. A side of 0 changes nothing.

    "adm" is the preprocessing of Dhariwal and Nichol (2021), on which ImageNet's FID references are computed.
    """
    if method != "adm" or not side or image.shape[:2] == (side, side):
        return pixels.fit(image, side, side)
    if image.dtype != np.uint8:
        raise UserError(f"data.resize=adm takes 8-bit images, and this data is {image.dtype}. Set it to lanczos.")
    planes = []
    for plane in map(Image.fromarray, np.moveaxis(image, -1, 0)):
        while min(plane.size) >= 2 * side:
            plane = plane.resize((plane.width // 2, plane.height // 2), Image.Resampling.BOX)
        width, height = (round(length * (side / min(plane.size))) for length in plane.size)
        top, left = (height - side) // 2, (width - side) // 2
        planes.append(
            np.asarray(plane.resize((width, height), Image.Resampling.BICUBIC))[top : top + side, left : left + side]
        )
    return np.stack(planes, axis=-1)
