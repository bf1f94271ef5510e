"""The Inception v3 that FID is defined with (Heusel et al. 2017), up to its 2048 pooled features.

Layers keep their published names. Batch normalisation is folded into the convolutions.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from edm_jax.networks import ops

SIZE, FEATURES = 299, 2048
_NORM_EPSILON = 1e-3

Conv: TypeAlias = Callable[..., Array]


def _resize_matrix(size: int) -> np.ndarray:
    """TensorFlow 1's bilinear resize, which neither shifts by half a pixel nor antialiases."""
    source = np.minimum(np.arange(SIZE) * size / SIZE, size - 1)
    return np.maximum(0, 1 - np.abs(source[:, None] - np.arange(size))).astype(np.float32)


def _pool(x: Array, combine: Callable[[Array, Array], Array], stride: int, padding: int) -> Array:
    """Combines each 3×3 window. Zeros pad a maximum correctly, as its inputs have passed a ReLU."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    for axis in (1, 2):
        x, span = ops.materialise(x), x.shape[axis] - 2
        x = functools.reduce(combine, (lax.slice_in_dim(x, k, k + span, stride, axis) for k in range(3)))
    return x


def _average_pool(x: Array) -> Array:
    """Leaves the padding out of the count."""
    rows, columns = (np.convolve(np.ones(size, np.float32), np.ones(3, np.float32), "same") for size in x.shape[1:3])
    return _pool(x, jnp.add, 1, 1) * (1 / np.outer(rows, columns))[..., None]


def _shrink(x: Array) -> Array:
    return _pool(x, jnp.maximum, 2, 0)


class _Conv(nn.Module):
    width: int
    taps: tuple[int, int]

    @nn.compact
    def __call__(self, x: Array, stride: int, padded: bool, averaged: bool) -> Array:
        kernel = self.param("kernel", nn.initializers.zeros, (*self.taps, x.shape[-1], self.width), jnp.float32)
        y = ops.conv(x, kernel, stride, None if padded else (0, 0))
        # Pooling commutes with a 1×1 convolution, and has far fewer channels after it.
        y = _average_pool(y) if averaged else y
        return nn.relu(y + self.param("bias", nn.initializers.zeros, (self.width,), jnp.float32))


def _conv(
    block: str, x: Array, name: str, width: int, taps: tuple[int, int] = (1, 1), edge: Literal["pad", "crop", "halve"] = "pad",
    averaged: bool = False,
) -> Array:  # fmt: skip
    return _Conv(width, taps, name=block + name)(x, 1 + (edge == "halve"), edge == "pad", averaged)


def _chain(conv: Conv, x: Array, branch: str, *layers: tuple[Any, ...]) -> Array:
    """Layers named BRANCH_1, BRANCH_2 and so on, each given as the arguments that follow its name."""
    for number, layer in enumerate(layers, 1):
        x = conv(x, f"{branch}_{number}", *layer)
    return x


_SQUARE, _WIDE, _TALL = (3, 3), (1, 7), (7, 1)


def _at_35(conv: Conv, x: Array, pooled_width: int) -> list[Array]:
    return [
        conv(x, "1x1", 64),
        _chain(conv, x, "5x5", (48,), (64, (5, 5))),
        _chain(conv, x, "3x3dbl", (64,), (96, _SQUARE), (96, _SQUARE)),
        conv(x, "_pool", pooled_width, averaged=True),
    ]


def _to_17(conv: Conv, x: Array) -> list[Array]:
    double = _chain(conv, x, "3x3dbl", (64,), (96, _SQUARE), (96, _SQUARE, "halve"))
    return [conv(x, "3x3", 384, _SQUARE, "halve"), double, _shrink(x)]


def _at_17(conv: Conv, x: Array, inner: int) -> list[Array]:
    return [
        conv(x, "1x1", 192),
        _chain(conv, x, "7x7", (inner,), (inner, _WIDE), (192, _TALL)),
        _chain(conv, x, "7x7dbl", (inner,), (inner, _TALL), (inner, _WIDE), (inner, _TALL), (192, _WIDE)),
        conv(x, "_pool", 192, averaged=True),
    ]


def _to_8(conv: Conv, x: Array) -> list[Array]:
    return [
        _chain(conv, x, "3x3", (192,), (320, _SQUARE, "halve")),
        _chain(conv, x, "7x7x3", (192,), (192, _WIDE), (192, _TALL), (192, _SQUARE, "halve")),
        _shrink(x),
    ]


def _at_8(conv: Conv, x: Array, max_pooled: bool) -> list[Array]:
    single, double = _chain(conv, x, "3x3", (384,)), _chain(conv, x, "3x3dbl", (448,), (384, _SQUARE))
    return [
        conv(x, "1x1", 320),
        conv(single, "3x3_2a", 384, (1, 3)),
        conv(single, "3x3_2b", 384, (3, 1)),
        conv(double, "3x3dbl_3a", 384, (1, 3)),
        conv(double, "3x3dbl_3b", 384, (3, 1)),
        conv(_pool(x, jnp.maximum, 1, 1), "_pool", 192) if max_pooled else conv(x, "_pool", 192, averaged=True),
    ]


_BLOCKS: dict[str, tuple[Any, ...]] = {
    "5b": (_at_35, 32), "5c": (_at_35, 64), "5d": (_at_35, 64), "6a": (_to_17,),
    "6b": (_at_17, 128), "6c": (_at_17, 160), "6d": (_at_17, 160), "6e": (_at_17, 192),
    "7a": (_to_8,), "7b": (_at_8, False), "7c": (_at_8, True),
}  # fmt: skip


class Inception(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        """uint8 images, grey or RGB, of any size."""
        x = (images.astype(jnp.float32) - 128) / 128
        rows, columns = _resize_matrix(x.shape[1]), _resize_matrix(x.shape[2])
        x = jnp.einsum("yh,xw,bhwc->byxc", rows, columns, x, precision=lax.Precision.HIGHEST)
        x = jnp.broadcast_to(x, (len(x), SIZE, SIZE, 3))

        stem = functools.partial(_conv, "Conv2d_")
        x = stem(x, "1a_3x3", 32, _SQUARE, "halve")
        x = stem(x, "2a_3x3", 32, _SQUARE, "crop")
        x = _shrink(stem(x, "2b_3x3", 64, _SQUARE))
        x = stem(x, "3b_1x1", 80)
        x = _shrink(stem(x, "4a_3x3", 192, _SQUARE, "crop"))
        for name, (branches, *arguments) in _BLOCKS.items():
            conv = functools.partial(_conv, f"Mixed_{name}.branch")
            x = ops.materialise(jnp.concatenate(branches(conv, x, *arguments), axis=-1))
        return x.mean(axis=(1, 2))


def inception_variables(published: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """From the tensors of the official file. Raises KeyError or ValueError if they are another network's."""
    shapes = jax.eval_shape(Inception().init, jax.random.key(0), np.zeros((1, 8, 8, 3), np.uint8))
    params = {}
    for layer, expected in shapes["params"].items():
        scale, bias, mean, variance = (
            published[f"{layer}.bn.{name}"].astype(np.float64)
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = scale / np.sqrt(variance + _NORM_EPSILON)
        kernel = published[f"{layer}.conv.weight"].transpose(2, 3, 1, 0) * gain
        if kernel.shape != expected["kernel"].shape:
            raise ValueError(f"{layer} has the wrong shape")
        params[layer] = {
            "kernel": kernel.astype(np.float32, order="C"),
            "bias": (bias - mean * gain).astype(np.float32),
        }
    return {"params": params}
