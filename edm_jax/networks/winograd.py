"""Stride-1 convolution with fewer multiplications, for the CPU (Lavin and Gray 2016).

An output tile of m pixels needs m + r − 1 products in place of m·r, once the input patch d and the
r-tap kernel g are evaluated at as many points: y = Aᵀ [(G g) ⊙ (Bᵀ d)]. In two dimensions, with
m = 4 and r = 3, that is 36 for 144, and in three 216 for 1728. Summed over channels, each point is one matrix product.

The shape of this code is measured. The transforms are one pass an axis of strided slices and sums, which
XLA turns into vector loops only while barriers keep it from fusing, and so recomputing, the passes.
"""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from numpy.polynomial import polynomial

from edm_jax.networks.products import product, product_gradients

# One number for each spatial axis.
Sizes: TypeAlias = tuple[int, ...]

# Reciprocal pairs near 1 keep the transforms well conditioned. The last point is always infinity.
_POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    8: (0, 1, -1, 2, -2, 1 / 2, -1 / 2),
    10: (0, 4 / 5, -4 / 5, 5 / 4, -5 / 4, 2 / 5, -2 / 5, 5 / 2, -5 / 2),
}


class _Transforms(NamedTuple):
    patch: np.ndarray  # Bᵀ, (points, points)
    kernel: np.ndarray  # G, (points, taps)
    output: np.ndarray  # Aᵀ, (tile, points)


@functools.cache
def _transforms(tile: int, taps: int) -> _Transforms:
    """The Toom-Cook matrices of F(tile, taps)."""
    count = tile + taps - 1
    points = np.array(_POINTS[count], np.float64)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([points[:, None] ** np.arange(terms), np.eye(terms)[-1]])

    # Row i of Bᵀ is the polynomial that vanishes at every point but the i-th; G takes its scale.
    others = [np.delete(points, i) for i in range(count - 1)]
    rows = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    patch = np.array([*rows, polynomial.polyfromroots(points)]).round(12)
    scales = np.array([*(np.prod(p - roots) for p, roots in zip(points, others, strict=True)), 1])
    return _Transforms(patch, evaluation(taps) / scales[:, None], evaluation(tile).T)


def _mix(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """Stacks Σ_j matrix[i, j] parts[j] along `axis`, leaving out the zeros."""
    sums = [
        functools.reduce(lax.add, (p if c == 1 else float(c) * p for c, p in zip(row, parts, strict=True) if c))
        for row in matrix
    ]
    return jnp.stack(sums, axis)


def _to_points(
    x: Array, matrices: list[np.ndarray], tile: Sizes, tiles: Sizes, margin: Sizes, dtype: DTypeLike
) -> Array:
    """Cuts (batch, *size, channels) into patches, as (points, patches, channels)."""
    extents = [m * (n - 1) + matrix.shape[1] for m, n, matrix in zip(tile, tiles, matrices, strict=True)]
    pads = [(p, extent - size - p) for p, extent, size in zip(margin, extents, x.shape[1:-1], strict=True)]
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)])
    for side in reversed(range(len(tile))):
        x = lax.optimization_barrier(x)
        axis, span = x.ndim - 1 - len(tile) + side, tile[side] * (tiles[side] - 1) + 1
        offsets = range(matrices[side].shape[1])
        x = _mix(matrices[side], [lax.slice_in_dim(x, k, k + span, tile[side], axis) for k in offsets], 0)
    return lax.optimization_barrier(x.astype(dtype)).reshape(math.prod(x.shape[: len(tile)]), -1, x.shape[-1])


def _from_points(y: Array, matrices: list[np.ndarray], tile: Sizes, size: Sizes, margin: Sizes) -> Array:
    """The transpose of `_to_points`, from (*points, batch, *tiles, channels).

    Where patches overlap, a pixel also gathers from the patches before and after its own.
    """
    for side in range(len(tile)):
        matrix, m = matrices[side].T, tile[side]
        axis, count = len(tile) + side, -(-size[side] // m)
        blocks, parts = [], []
        for shift in range(-len(matrix) // m, len(matrix) // m + 1):
            rows = np.arange(m) + margin[side] + shift * m
            inside = (rows >= 0) & (rows < len(matrix))
            if inside.any():
                blocks.append(matrix[rows % len(matrix)] * inside[:, None])
                pads = [(0, 0, 0)] * (y.ndim - 1)
                pads[axis] = (shift, count - y.shape[axis + 1] - shift, 0)
                parts += [lax.pad(part, np.float32(0), pads) for part in y]
        y = _mix(np.hstack(blocks), parts, axis + 1)
        y = y if side == len(tile) - 1 else lax.optimization_barrier(y)
    y = y.reshape(len(y), *np.multiply(y.shape[1:-1:2], tile), y.shape[-1])
    return y[:, *map(slice, size)]


class _Plan(NamedTuple):
    """The geometry of one convolution."""

    axes: list[_Transforms]
    tile: Sizes
    tiles: Sizes
    size: Sizes

    @classmethod
    def of(cls, x: Array, weights: Array, taps: Sizes, padding: Sizes) -> "_Plan":
        tile = np.subtract(weights.shape[:-2], taps) + 1
        size = np.subtract(x.shape[1:-1], taps) + 2 * np.array(padding) + 1
        tiles = -(-size // tile)
        return cls(list(map(_transforms, tile.tolist(), taps)), *(tuple(n.tolist()) for n in (tile, tiles, size)))


def _expansion(axes: list[_Transforms]) -> np.ndarray:
    return functools.reduce(np.kron, (axis.kernel for axis in axes)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def transform_kernel(kernel: Array, tile: Sizes, dtype: str = "float32") -> Array:
    """G g Gᵀ, as (*points, inputs, outputs). Its gradient is `convolve`'s to give."""
    axes = list(map(_transforms, tile, kernel.shape[:-2]))
    taps = lax.stop_gradient(kernel).reshape(math.prod(kernel.shape[:-2]), -1)
    weights = product(jnp.asarray(_expansion(axes)), taps).astype(dtype)
    return weights.reshape(*(len(axis.kernel) for axis in axes), *kernel.shape[-2:])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _forward(x: Array, weights: Array, taps: Sizes, padding: Sizes) -> Array:
    axes, tile, tiles, size = _Plan.of(x, weights, taps, padding)
    patches = _to_points(x, [axis.patch for axis in axes], tile, tiles, padding, weights.dtype)
    y = product(patches, weights.reshape(-1, *weights.shape[-2:]))
    y = y.reshape(*weights.shape[:-2], len(x), *tiles, -1)
    return _from_points(y, [axis.output.T for axis in axes], tile, size, (0,) * len(axes))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(taps: Sizes, padding: Sizes, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array, None]:
    """The forward pass transposed by hand: XLA's own transposes of strided slices are slow."""
    x, weights = saved
    axes, tile, tiles, _ = _Plan.of(x, weights, taps, padding)
    matrices = [axis.patch for axis in axes]
    dy = _to_points(dy, [axis.output.T for axis in axes], tile, tiles, (0,) * len(axes), weights.dtype)
    patches = _to_points(x, matrices, tile, tiles, padding, weights.dtype)
    d_patches, d_weights = product_gradients(patches, weights.reshape(-1, *weights.shape[-2:]), dy)
    d_patches = d_patches.reshape(*weights.shape[:-2], len(x), *tiles, -1)
    dx = _from_points(d_patches, matrices, tile, x.shape[1:-1], padding)
    d_kernel = product(jnp.asarray(_expansion(axes).T), d_weights.reshape(len(d_weights), -1))
    return lax.optimization_barrier(dx), d_kernel.reshape(*taps, *weights.shape[-2:]), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def convolve(x: Array, kernel: Array, weights: Array, taps: Sizes, padding: Sizes) -> Array:
    """Correlates `x`, padded with zeros on each side, with a kernel of `taps` whose transform is `weights`.

    The patches are rounded to the type of those once transformed, as the transforms would amplify that error.
    """
    return _forward(x, weights, taps, padding)


convolve.defvjp(lambda x, kernel, weights, *layout: (_forward(x, weights, *layout), (x, weights)), _backward)
