"""Halving and doubling every spatial axis, with a separable filter."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from edm_jax.networks.ops import materialise
from edm_jax.networks.padding import padded


def downsample(x: Array, taps: tuple[int, ...], padding: int | None = None) -> Array:
    """Low-passes each channel with the filter `taps`, and keeps every second pixel."""
    padding = (len(taps) - 1) // 2 if padding is None else padding
    x = materialise(padded(x, [(padding, padding)] * (x.ndim - 2)))
    for axis in range(1, x.ndim - 1):
        # Even and odd pixels as an axis of their own: strided slices have slow gradients.
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        size = pairs.shape[axis] - len(taps) // 2 + 1
        terms = (
            tap
            / sum(taps)
            * lax.index_in_dim(lax.slice_in_dim(pairs, k // 2, k // 2 + size, axis=axis), k % 2, axis + 1, False)
            for k, tap in enumerate(taps)
        )
        x = materialise(functools.reduce(lax.add, terms))
    return x


def upsample(x: Array, taps: tuple[int, ...]) -> Array:
    """The transpose of `downsample`, times 2 for each axis."""
    batch, *size, channels = x.shape
    if len(taps) == 2:
        spaced = jnp.expand_dims(materialise(x), range(2, 2 * len(size) + 1, 2))
        repeated = jnp.broadcast_to(spaced, (batch, *(n for length in size for n in (length, 2)), channels))
        return repeated.reshape(batch, *(2 * length for length in size), channels)
    far, near = 2 * taps[0] / sum(taps), 2 * taps[1] / sum(taps)
    for axis in range(1, x.ndim - 1):
        wider = materialise(padded(x, [(1, 1) if a == axis else (0, 0) for a in range(1, x.ndim - 1)]))
        before, at, after = (lax.slice_in_dim(wider, k, k + x.shape[axis], axis=axis) for k in range(3))
        pairs = jnp.stack([near * at + far * before, near * at + far * after], axis + 1)
        x = pairs.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return materialise(x)


def resample(x: Array, direction: Literal["up", "down"] | None, taps: tuple[int, ...]) -> Array:
    return x if direction is None else upsample(x, taps) if direction == "up" else downsample(x, taps)
