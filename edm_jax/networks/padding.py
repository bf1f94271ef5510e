"""What lies beyond an edge: zeros, or along a periodic axis the other end. Every convolution and filter pads here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Unlike a plain global, this is part of the key of `jit`'s cache.
_PERIODIC = jax.make_user_context(())


def wrapping(axes: tuple[int, ...]) -> AbstractContextManager[Any]:
    """Makes these spatial axes, counted from 0, periodic in all layers at once."""
    return _PERIODIC(axes)


def wraps(axis: int) -> bool:
    return axis in _PERIODIC.value


def padded(x: Array, margins: Sequence[tuple[int, int]]) -> Array:
    """`margins` are (before, after) for each spatial axis."""
    for mode, periodic in (("wrap", True), ("constant", False)):
        widths = [margin if wraps(axis) == periodic else (0, 0) for axis, margin in enumerate(margins)]
        if any(map(any, widths)):
            x = jnp.pad(x, [(0, 0), *widths, (0, 0)], mode)
    return x


def wrapped(x: Array, padding: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
    """For an operation that adds zeros by itself: `x` padded along periodic axes, and the padding that is left."""
    margins = [(p, p) if wraps(axis) else (0, 0) for axis, p in enumerate(padding)]
    return padded(x, margins), tuple(0 if wraps(axis) else p for axis, p in enumerate(padding))
