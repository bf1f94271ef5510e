"""Given pictures as the signal of a latent model, and the way back."""

import dataclasses
from collections.abc import Callable

import numpy as np

from edm_jax.data.space import DataSpace
from edm_jax.inference.canvas import known_cells
from edm_jax.inference.columns import Column
from edm_jax.models.latents import Latents


def _extended(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With its nearest values wherever it is NaN, and how far away those were."""
    from scipy import ndimage  # Slow to import.

    distances, nearest = ndimage.distance_transform_edt(np.isnan(picture).any(axis=-1), return_indices=True)
    return np.nan_to_num(picture[*nearest]), distances[..., None]


def as_signals(pictures: Column, space: DataSpace) -> Column:
    """`pictures` run from −1 to 1. Where they are NaN, so is the signal."""
    if not isinstance(codec := space.codec, Latents):
        return pictures
    # Each latent depends on pixels far around it, so a hole needs colours that do not stand out.
    signals = codec.encoded(len(pictures), lambda rows: np.stack([_extended(each)[0] for each in pictures[rows]]))

    def read(rows: np.ndarray) -> np.ndarray:
        known = [known_cells(~np.isnan(each).any(axis=-1, keepdims=True), signals.shape[1:]) for each in pictures[rows]]
        return np.where(known, signals[rows], np.float32("nan"))

    return dataclasses.replace(pictures, read=read)


def as_pictures(signals: np.ndarray, shown: Callable[[int], np.ndarray], space: DataSpace) -> np.ndarray:
    """`shown(i)` is what result i was made from.

    Around a hole, decoded pixels are only near the given ones. That difference fades into the hole, or it would be a seam.
    """
    if not isinstance(codec := space.codec, Latents):
        return signals
    from scipy import ndimage

    pictures = np.array(codec.decoded(signals))
    for index, picture in enumerate(pictures):
        difference, distances = _extended(shown(index) - picture)
        if distances.any():
            smooth = ndimage.gaussian_filter(difference, codec.factor / 4, axes=(0, 1))
            # At the edge it is exact. Further in, that would draw streaks.
            near = np.exp(-4 * distances / codec.factor)
            picture += (near * difference + (1 - near) * smooth) * np.exp(-distances / codec.factor)
    return pictures
