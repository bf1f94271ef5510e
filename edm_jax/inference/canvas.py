"""Working on a picture of any size: bringing it to the model's, and the result back into it."""

import dataclasses
import math

import numpy as np
from PIL import Image

from edm_jax.data.form import Form
from edm_jax.errors import UserError

# The window around a mask is this many times its size, where the picture allows.
_CONTEXT = 3
# Fine detail fades where an edit changes the signal by about this much.
_DETAIL_KEPT_BELOW = 0.2


def _resized(values: np.ndarray, size: tuple[int, ...], method: Image.Resampling = Image.Resampling.BOX) -> np.ndarray:
    """By default, each new pixel is the mean of the old ones in it, and depends on no others."""
    if values.shape[:-1] == size[:-1]:
        return values.astype(np.float32)
    planes = (Image.fromarray(plane) for plane in np.moveaxis(values.astype(np.float32), -1, 0))
    return np.stack([np.asarray(plane.resize((size[1], size[0]), method)) for plane in planes], axis=-1)


def _smoothly_resized(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return _resized(values, size, Image.Resampling.BICUBIC)


def mask_for(mask: np.ndarray, shape: tuple[int, ...], names: tuple[str, str]) -> np.ndarray:
    """At the picture's size. However thin a stroke is, it stays."""
    if mask.shape in (shape, (*shape[:-1], 1)):
        return mask
    if len(shape) != 3:
        raise UserError(f"{names[0]} has shape {mask.shape}, and must have that of {names[1]}, {shape}.")
    (height, width, channels), (rows, columns, _) = mask.shape, shape
    # Rounding either size to whole pixels is no other proportion.
    if abs(height * columns - width * rows) > max(height + width, rows + columns) / 2 or channels not in (1, shape[2]):
        raise UserError(
            f"The mask must have the proportions of its picture, but {names[0]} has shape {mask.shape} "
            f"and {names[1]} {shape}."
        )
    return _resized(mask, shape) > 0


def known_cells(known: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """At a coarser size. A cell is painted if any part of it is, unless a fine scatter would then hide most of them."""
    share, is_whole = _resized(known, size), _resized(~known, size) == 0
    return is_whole if is_whole.mean() >= share.mean() / 2 else share > 0.25


def _window(mask: np.ndarray, size: tuple[int, ...]) -> tuple[slice, ...]:
    """The mask and its surroundings, in the model's proportions if the picture allows, and never magnified."""
    spans = [np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2))]
    needed = max((span[-1] + 1 - span[0]) / side for span, side in zip(spans, size[:2], strict=True))
    largest = min(mask.shape[0] / size[0], mask.shape[1] / size[1])
    zoom = max(1, _CONTEXT * needed)
    # A window that the mask would nearly fill shows too little. It is then squeezed.
    zoom = min(zoom, largest) if 1.5 * needed <= largest else zoom
    window = []
    for span, side, whole in zip(spans, size[:2], mask.shape[:2], strict=True):
        length = min(whole, math.ceil(zoom * side))
        start = int(np.clip((span[0] + span[-1] + 1 - length) // 2, 0, whole - length))
        window.append(slice(start, start + length))
    return tuple(window)


@dataclasses.dataclass(frozen=True)
class Inpainting:
    space: Form
    picture: np.ndarray
    mask: np.ndarray

    @property
    def _part(self) -> tuple[slice, ...]:
        # A place in a field has a meaning of its own, so fields are shown whole.
        return _window(self.mask, self.space.shape) if self.space.is_pixels and self.mask.any() else (slice(None),)

    def shown(self) -> np.ndarray:
        """The signal at the model's size, with NaN where it paints."""
        part, size = self._part, self.space.shape
        signal = self.space.to_signal(self.picture[part])
        known = ~self.mask[part] & ~np.isnan(signal)
        share, total = _resized(known, size), _resized(np.where(known, signal, 0), size)
        return np.where(known_cells(known, size), total / np.maximum(share, 0.25), np.float32("nan"))

    def result(self, x: np.ndarray) -> np.ndarray:
        part = self._part
        painted = self.space.from_signal(_smoothly_resized(x, self.picture[part].shape))
        result = self.picture.astype(np.result_type(self.picture, painted))
        result[part] = np.where(self.mask[part], painted, result[part])
        return result


@dataclasses.dataclass(frozen=True)
class Editing:
    space: Form
    picture: np.ndarray

    def shown(self) -> np.ndarray:
        return _resized(np.nan_to_num(self.space.to_signal(self.picture)), self.space.shape)

    def result(self, x: np.ndarray) -> np.ndarray:
        """Detail too fine for the model is kept wherever the edit changed little."""
        size, shown = self.picture.shape, self.shown()
        detail = np.nan_to_num(self.space.to_signal(self.picture)) - _smoothly_resized(shown, size)
        change = np.mean((x - shown) ** 2, axis=-1, keepdims=True)
        kept = _resized(np.exp(-change / _DETAIL_KEPT_BELOW**2), size, Image.Resampling.BILINEAR)
        return self.space.from_signal(_smoothly_resized(x, size) + kept * detail)
