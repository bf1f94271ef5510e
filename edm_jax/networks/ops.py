"""The operations beneath the layers, which differ by platform.

GPUs and TPUs get native convolutions. The CPU gets matrix products, which XLA runs faster there,
and whose gradients stay fast inside `lax.scan`. Both read the same weights. Arrays are
(batch, *spatial axes, channels), with up to three spatial axes.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from edm_jax.networks import parts, products, winograd
from edm_jax.networks.padding import wrapped
from edm_jax.networks.winograd import Sizes
from edm_jax.runtime import platform


def _tuned_for_cpu(x: Array) -> bool:
    # Winograd's transforms amplify rounding errors beyond what 16 bits can take.
    return platform.is_cpu() and x.dtype == jnp.float32


# Unlike a plain global, this is part of the key of `jit`'s cache.
_PRECISION = jax.make_user_context("float32")


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Sets it for these operations and, as far as JAX's default reaches, for a user's own layers."""
    with _PRECISION(precision), jax.default_matmul_precision("tensorfloat32" if precision == "float16" else precision):
        yield


def narrowed(x: Array) -> Array:
    """In the type that a network's inner layers compute in."""
    return x.astype(_PRECISION.value) if platform.has_narrow_activations(_PRECISION.value) else x


# In narrower products, rounding the operands takes as long as it saves.
_LEAST_ROUNDED_WIDTH = 32


def _rounds_operands(*widths: int) -> bool:
    return platform.is_cpu() and _PRECISION.value == "bfloat16" and min(widths) >= _LEAST_ROUNDED_WIDTH


def _precision(x: Array) -> lax.Precision:
    """Accelerators round float32 products to 16 or 19 bits unless told not to."""
    if x.dtype != jnp.float32:
        return lax.Precision.DEFAULT
    return lax.Precision.HIGHEST if _PRECISION.value == "float32" else lax.Precision.HIGH


def materialise(x: Array) -> Array:
    """Stops XLA's CPU backend from recomputing `x` inside each loop that reads it."""
    return lax.optimization_barrier(x) if platform.is_cpu() else x


def dense(x: Array, kernel: Array) -> Array:
    """x @ kernel over the last axis."""
    rows = x.reshape(-1, x.shape[-1])
    if _rounds_operands(len(rows), *kernel.shape):
        y = products.rounded_product(rows, kernel)
    else:
        y = jnp.matmul(rows, kernel.astype(x.dtype), precision=_precision(x))
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def add_bias(y: Array, bias: Array) -> Array:
    """Adds in the type of `y`, which cuBLAS and cuDNN can do inside their kernels. The gradient is summed in float32."""
    return y + bias.astype(y.dtype)


@add_bias.defjvp
def _add_bias_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return add_bias(*primals), (tangents[0] + tangents[1]).astype(primals[0].dtype)


def split_like(values: Array, parts: Sequence[Array], axis: int) -> list[Array]:
    """Splits `values` along `axis` into the channel counts of `parts`."""
    return list(lax.split(values, [part.shape[-1] for part in parts], axis))


def over_cells(values: Array, x: Array) -> Array:
    """Shapes (batch, channels) to apply to every cell of `x`."""
    return jnp.expand_dims(values, range(1, x.ndim - 1))


def _fix_layout(x: Array) -> Array:
    """Stops cuDNN's layout of a kernel from spreading into the optimizer, which would then transpose all its arrays."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape) if platform.name() == "gpu" else x


def native_conv(x: Array, kernel: Array, stride: int, padding: Sizes) -> Array:
    axes = "DHW"[-len(padding) :]
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride,) * len(padding),
        [(p, p) for p in padding],
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        precision=_precision(x),
    )


def _with_zeros(x: Array, padding: Sizes) -> Array:
    return jnp.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)])


def _shifted(x: Array, taps: Sizes, stride: int = 1) -> list[Array]:
    """For each tap, the cells that it meets."""
    reach = np.subtract(x.shape[1:-1], taps) + 1
    strides = (1, *[stride] * len(taps), 1)
    return [lax.slice(x, (0, *tap, 0), (len(x), *(tap + reach), x.shape[-1]), strides) for tap in np.ndindex(taps)]


def _patch_conv(x: Array, kernel: Array, stride: int, padding: Sizes) -> Array:
    """Lays each pixel's neighbourhood along the channels, for one matrix product."""
    shifted = _shifted(materialise(_with_zeros(x, padding)), kernel.shape[:-2], stride)
    return dense(jnp.concatenate(shifted, axis=-1), kernel.reshape(-1, kernel.shape[-1]))


def _thin_conv(x: Array, kernel: Array, padding: Sizes) -> Array:
    """For a few outputs: one product gives each pixel's share for every tap, and the shares are shifted and summed."""
    inputs, outputs = kernel.shape[-2:]
    shares = _with_zeros(materialise(dense(x, jnp.moveaxis(kernel, -2, 0).reshape(inputs, -1))), padding)
    shifted = enumerate(_shifted(shares, kernel.shape[:-2]))
    return functools.reduce(lax.add, (each[..., tap * outputs : (tap + 1) * outputs] for tap, each in shifted))


# Tile sizes, by kernel taps, whose float32 error stays below 1e-5.
_TILES = {1: (1,), 3: (2, 4), 5: (2, 4), 7: (2, 4)}
# Transforming one point of a kernel takes as long as multiplying this many patches by it.
_WEIGHT_COST = 24
# With fewer input channels than this, the transforms cost more than they save.
_WINOGRAD_MIN_CHANNELS = 8
# As in a network's last layer. Native kernels pad these to 32 or more, and Winograd's would transform every input.
_MOST_THIN_OUTPUTS = 4


def winograd_tile(shape: tuple[int, ...], taps: Sizes, padding: Sizes) -> Sizes | None:
    """The cheapest tile for an input of this shape, or None if plain products are cheaper."""
    batch, *size, channels = shape
    if channels < _WINOGRAD_MIN_CHANNELS or not all(r in _TILES and p < r for r, p in zip(taps, padding, strict=True)):
        return None
    output = np.array(size) + 2 * np.array(padding) - taps + 1

    def cost(tile: Sizes) -> float:
        points, patches = np.prod(np.add(tile, taps) - 1), np.prod(np.ceil(output / tile))
        return float(points * (batch * patches + _WEIGHT_COST))

    best = min(itertools.product(*(_TILES[r] for r in taps)), key=cost)
    return best if cost(best) < math.prod(taps) * (batch * output.prod() + _WEIGHT_COST / 2) else None


def conv(
    x: Array,
    kernel: Array,
    stride: int = 1,
    padding: Sizes | None = None,
    remember: Callable[[str, Callable[[], Array]], Array] = lambda name, compute: compute(),
) -> Array:
    """Correlates `x` with a kernel of (*taps, inputs, outputs). The default padding keeps the size at stride 1.

    Whatever is derived from the kernel alone goes through `remember`, which may have it already.
    """
    taps, (inputs, outputs) = kernel.shape[:-2], kernel.shape[-2:]
    if not taps:
        return dense(x, remember("dense", lambda: kernel))
    x, padding = wrapped(x, tuple(r // 2 for r in taps) if padding is None else padding)
    if stride == 1 and x.dtype == jnp.float32 and outputs <= _MOST_THIN_OUTPUTS < inputs:
        return _thin_conv(x, kernel, padding)
    if not _tuned_for_cpu(x):
        return native_conv(x, remember(x.dtype.name, lambda: _fix_layout(kernel.astype(x.dtype))), stride, padding)
    if stride == 1 and max(taps) == 1:
        return dense(x, kernel.reshape(inputs, outputs))
    if stride == 1 and (tile := winograd_tile(x.shape, taps, padding)):
        if parts.is_sparing():
            # Or all kernels would be transformed at the start.
            x, kernel = lax.optimization_barrier((x, kernel))
        dtype = "bfloat16" if _rounds_operands(inputs, outputs) else "float32"
        weights = remember(f"{dtype}{tile}", lambda: winograd.transform_kernel(kernel, tile, dtype))

        def convolve(x: Array, padding: Sizes) -> Array:
            return winograd.convolve(x, kernel, weights, taps, padding)

        in_strips = parts.is_sparing() and taps == (3, 3) and padding == (1, 1)
        return parts.by_strips(convolve, x) if in_strips else convolve(x, padding)
    return _patch_conv(x, kernel, stride, padding)


def heads_of(channels: int, head_width: int) -> int:
    """The most heads of at least this width that divide the channels. With 0, a layer has no attention."""
    return next((count for count in range(channels // head_width, 0, -1) if channels % count == 0), 0)


def _cudnn_attends(q: Array) -> bool:
    """cuDNN raises on other types, on wider heads, on cards older than Ampere, and in training on odd lengths."""
    _, positions, _, width = q.shape
    has_width = (width <= 128 and width % 8 == 0) or (width == 256 and platform.compute_capability() == 9)
    suits = q.dtype.itemsize == 2 and has_width and positions % 2 == 0
    return suits and platform.compute_capability() >= 8


def _stacked_attention(q: Array, k: Array, v: Array) -> Array:
    """As a stack of plain products, one for each example and head, which divides once they are small again."""
    batch, positions, heads, width = q.shape
    multiply = products.rounded_product if _rounds_operands(positions, width) else products.product
    q, k, v = (x.swapaxes(1, 2).reshape(batch * heads, -1, width) for x in (q / math.sqrt(width), k, v))
    logits = multiply(q, k.mT)
    weights = materialise(jnp.exp(logits - lax.stop_gradient(logits.max(axis=-1, keepdims=True))))
    mixed = multiply(weights, v) / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(batch, heads, positions, width).swapaxes(1, 2)


def attention(q: Array, k: Array, v: Array) -> Array:
    """softmax(q kᵀ / √width) v over (batch, positions, heads, width), the softmax in float32."""
    width = q.shape[-1]
    if _cudnn_attends(q):
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    if parts.is_sparing() and q.shape[1] > parts.MOST_QUERIES:
        return parts.by_queries(lambda some: attention(some, k, v), q)
    if _tuned_for_cpu(q):
        return _stacked_attention(q, k, v)
    logits = jnp.einsum("bqhc,bkhc->bhqk", q, k, precision=_precision(q), preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits / math.sqrt(width)).astype(v.dtype)
    return jnp.einsum("bhqk,bkhc->bqhc", weights, v, precision=_precision(v))


def _scramble(bits: Array) -> Array:
    """A bijection of uint32 in which each input bit flips about half the output bits."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def dropout(x: Array, rate: float, seeds: Array, layer: int) -> Array:
    """Dropout whose mask is a hash of (the example's uint32 seed, `layer`, position).

    It costs a few integer operations where Threefry costs a hundred, fuses with its neighbours,
    and gives an example the same mask however the batch is split.
    """
    stream = jnp.expand_dims(materialise(_scramble(seeds ^ np.uint32(layer))), range(1, x.ndim))
    positions = jnp.arange(x[0].size, dtype=jnp.uint32).reshape(x.shape[1:])
    kept = _scramble((positions * np.uint32(0x9E3779B1)) ^ stream) >= np.uint32(rate * 2**32)
    return jnp.where(kept, x / (1 - rate), 0)
