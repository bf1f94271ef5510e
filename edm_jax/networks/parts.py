"""Convolution and attention a part at a time, for large pictures. The results are the same, so there are no seams."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from edm_jax.networks.winograd import Sizes

STRIP_BYTES, MOST_QUERIES = 2**23, 1024

# Unlike a plain global, this is part of the key of `jit`'s cache.
_SPARING = jax.make_user_context(False)


def sparing_memory() -> AbstractContextManager[Any]:
    """Has `ops` work in parts, which suits only forward passes."""
    return _SPARING(True)


def is_sparing() -> bool:
    return bool(_SPARING.value)


def by_strips(convolve: Callable[[Array, Sizes], Array], x: Array) -> Array:
    """`convolve(x, padding)` is 3×3. Its patches take several times the room of its input."""
    batch, height, *row = x.shape
    # A multiple of Winograd's tile.
    most = max(8, STRIP_BYTES // (4 * math.prod(row)) // 4 * 4)
    if height <= 2 * most:
        return convolve(x, (1, 1))
    count = math.ceil(height / most)
    rows = 4 * math.ceil(height / count / 4)
    x = lax.optimization_barrier(jnp.pad(x, [(0, 0), (1, 1 + count * rows - height), (0, 0), (0, 0)]))

    def strip(number: Array | int) -> Array:
        corner = number // count, number % count * rows, 0, 0
        return convolve(lax.dynamic_slice(x, corner, (1, rows + 2, *row)), (0, 1))[0]

    # XLA would make room for all layers' results at the start, if they began as constants.
    y = jnp.broadcast_to(x[0, 0, 0, 0], (batch * count, *jax.eval_shape(strip, 0).shape))
    y = lax.fori_loop(0, len(y), lambda number, y: y.at[number].set(strip(number)), y)
    return y.reshape(batch, -1, *y.shape[2:])[:, :height]


def by_queries(attend: Callable[[Array], Array], q: Array) -> Array:
    """All weights at once would grow with the square of the positions."""
    batch, positions, *heads = q.shape
    q = jnp.pad(q, [(0, 0), (0, -positions % MOST_QUERIES), (0, 0), (0, 0)])
    mixed = lax.map(attend, q.reshape(batch, -1, MOST_QUERIES, *heads).swapaxes(0, 1))
    return mixed.swapaxes(0, 1).reshape(batch, -1, *heads)[:, :positions]
