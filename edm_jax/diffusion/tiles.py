"""Denoising a domain of any size with a denoiser of small tiles, as CorrDiff does."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from edm_jax.diffusion.denoise import Denoise, prepared
from edm_jax.diffusion.node import Node


def _along_an_axis(length: int, side: int, overlap: float, wraps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's cells and its weights for them, as (tiles, side). A cell's weights add up to 1."""
    if side >= length:
        return np.arange(length)[None], np.ones((1, length))
    shared = min(round(overlap * side), side - 1)
    span = length if wraps else length - side
    starts = np.linspace(0, span, math.ceil(span / (side - shared)) + 1).round().astype(int)
    cells = (starts[: -1 if wraps else None, None] + np.arange(side)) % length
    # How far each cell is from where its tile was cut. The domain's own edges are no cuts.
    from_start = np.tile(np.arange(side, dtype=float), (len(cells), 1))
    from_end = from_start[:, ::-1].copy()
    if not wraps:
        from_start[0] = from_end[-1] = np.inf
    margin = shared // 4
    weights = np.clip(np.minimum(from_start, from_end) + 1 - margin, 0, shared + 1 - 2 * margin)
    return cells, weights / np.bincount(cells.ravel(), weights.ravel())[cells]


def tile_count(size: tuple[int, ...], tile: tuple[int, ...], overlap: float, periodic: tuple[int, ...]) -> int:
    return math.prod(len(_along_an_axis(size[a], tile[a], overlap, a in periodic)[0]) for a in range(len(size)))


class TiledDenoiser(Node):
    """D(x; σ) = Σ_t w_t D(x_t; σ), over overlapping tiles x_t of one noisy domain. Any solver can use it.

    A tile's weight is 0 in the outer quarter of its overlap, and rises across the middle half. So a denoiser that
    sees no further than that quarter gives exactly what it would on the whole domain.

    Attributes:
        denoise: of batches of tiles.
        tile: their size along each spatial axis.
        overlap: the least share of that which neighbours have in common.
        periodic: the spatial axes, counted from 0, around which tiles wrap.
        at_once: about how many tiles go into one call.
    """

    denoise: Denoise
    tile: tuple[int, ...] = struct.field(pytree_node=False)
    overlap: float = struct.field(pytree_node=False, default=0.25)
    periodic: tuple[int, ...] = struct.field(pytree_node=False, default=())
    at_once: int = struct.field(pytree_node=False, default=8)
    conditions: dict[str, Any] = struct.field(default_factory=dict)

    def given(self, **conditions: Any) -> "TiledDenoiser":
        """For a bound denoiser: other conditioning. What has the spatial axes of x is cut as x is."""
        return self.replace(conditions=self.conditions | conditions)

    def _groups(self, x: Array) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each axis, the cells and the weights as (calls, tiles, side), shaped to broadcast with the others'."""
        size, rank = x.shape[1:-1], x.ndim - 2
        axes = [_along_an_axis(size[a], self.tile[a], self.overlap, a in self.periodic) for a in range(rank)]
        counts = [len(cells) for cells, _ in axes]
        total = math.prod(counts)
        calls = math.ceil(total / max(1, self.at_once // len(x)))
        # The last call is filled up with tiles of no weight.
        numbers = np.arange(calls * math.ceil(total / calls)).reshape(calls, -1)
        cells, weights = [], []
        for axis, places in enumerate(np.unravel_index(numbers % total, counts)):
            shape = (*numbers.shape, *(-1 if a == axis else 1 for a in range(rank)))
            cells.append(axes[axis][0][places].reshape(shape).astype(np.int32))
            weights.append((axes[axis][1][places] * (numbers < total)[..., None]).reshape(shape).astype(x.dtype))
        return cells, weights

    def _cut(self, x: Array, sigma: Any, cells: list[Any]) -> tuple[Denoise, Array, Array]:
        def cut(values: Array) -> Array:
            if values.ndim != x.ndim:
                return jnp.broadcast_to(values, (len(x), *values.shape[1:])).repeat(len(cells[0]), axis=0)
            tiles = jnp.broadcast_to(values, (len(x), *values.shape[1:]))[:, *cells]
            return tiles.reshape(-1, *tiles.shape[2:])

        denoise: Any = self.denoise
        denoise = denoise.given(**jax.tree.map(cut, self.conditions)) if self.conditions else denoise
        return denoise, cut(x), cut(jnp.asarray(sigma, x.dtype).reshape(-1))

    def __call__(self, x: Array, sigma: Any) -> Array:
        # A gradient would otherwise keep the activations of every tile.
        @jax.checkpoint
        def add_tiles(total: Array, group: tuple[list[Array], list[Array]]) -> tuple[Array, None]:
            cells, weights = group
            denoise, tiles, sigmas = self._cut(x, sigma, cells)
            denoised = denoise(tiles, sigmas).reshape(len(x), -1, *tiles.shape[1:])
            return total.at[:, *cells].add(denoised * jnp.expand_dims(math.prod(weights), -1)), None

        return lax.scan(add_tiles, jnp.zeros_like(x), self._groups(x))[0]

    def prepared_for(self, x: Array) -> "TiledDenoiser":
        denoise, tiles, _ = self._cut(x, 1.0, [cells[0] for cells in self._groups(x)[0]])
        return self.replace(denoise=prepared(denoise, tiles))
