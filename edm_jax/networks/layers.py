"""Layers with weights. Weights are float32; each layer computes in the type of its input.

The gradient of a weight that applies to every pixel, such as a bias, is always summed in float32.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from edm_jax.networks import ops
from edm_jax.networks.normalization import group_norm
from edm_jax.networks.padding import padded
from edm_jax.networks.resampling import downsample, resample, upsample
from edm_jax.networks.styles import AttentionKind, Style


def _uniform(key: Array, shape: tuple[int, ...], limit: float) -> Array:
    return jax.random.uniform(key, (math.prod(shape),), jnp.float32, -limit, limit).reshape(shape)


def remembered(module: nn.Module, name: str, compute: Callable[[], Array]) -> Array:
    """A value derived from weights alone, kept in the "prepared" collection if the caller asks for one."""
    asked = module.is_mutable_collection("prepared") and not module.is_initializing()
    return (
        module.variable("prepared", name, compute).value
        if asked or module.has_variable("prepared", name)
        else compute()
    )


def dropped(module: nn.Module, x: Array, rate: float, seeds: Array | None) -> Array:
    """Dropout with a mask of this module's own, if there are seeds."""
    return ops.dropout(x, rate, seeds, zlib.crc32("/".join(module.path).encode())) if rate and seeds is not None else x


class Linear(nn.Module):
    """A dense layer over the last axis or, with `taps`, a convolution of that many along each spatial axis."""

    style: Style
    width: int
    taps: int = 0
    stride: int = 1
    use_bias: bool = True
    # "last" marks a layer that starts near zero, so that its residual branch starts switched off.
    role: Literal["plain", "qkv", "last"] = "plain"

    def _limits(self, inputs: int, area: int) -> tuple[float, float]:
        """Bounds of the uniform initial kernel and bias."""
        if self.style.initialisation == "xavier":
            gain = {"plain": 1, "qkv": math.sqrt(0.2), "last": 1e-5}[self.role]
            return gain * math.sqrt(6 / (area * (inputs + self.width))), 0
        limit = 0 if self.role == "last" else 1 / math.sqrt(area * inputs)
        return limit, limit

    @nn.nowrap
    def _get_weights(self, x: Array, *skips: Array) -> tuple[Array, Array]:
        """Returns the kernel and the bias for `x` and `skips`, joined along the channels."""
        inputs = sum(part.shape[-1] for part in (x, *skips))
        window = (self.taps,) * (x.ndim - 2) if self.taps else ()
        kernel_limit, bias_limit = self._limits(inputs, math.prod(window))
        kernel = self.param("kernel", _uniform, (*window, inputs, self.width), kernel_limit)
        return kernel, self.param("bias", _uniform, (self.width,), bias_limit) if self.use_bias else jnp.zeros(())

    @nn.compact
    def apply_kernel(self, x: Array, *skips: Array, padding: int | None = None, gain: float = 1) -> tuple[Array, Array]:
        """Returns the output without its bias, and the bias, for a caller that can add it at less cost.

        `gain` scales both. A dense layer takes `skips` as further channels of `x`, without concatenating them.
        """
        kernel, bias = (weight * gain for weight in self._get_weights(x, *skips))
        if self.taps:
            margins = None if padding is None else (padding,) * (x.ndim - 2)
            return ops.conv(x, kernel, self.stride, margins, functools.partial(remembered, self)), bias
        parts = x, *skips
        return functools.reduce(jnp.add, map(ops.dense, parts, ops.split_like(kernel, parts, axis=0))), bias

    @nn.compact
    def split_outputs(self, x: Array, count: int) -> list[Array]:
        """Returns `jnp.split(self(x), count, axis=-1)` of a dense layer, as separate products that need no copy."""
        kernels, biases = (jnp.split(weight, count, axis=-1) for weight in self._get_weights(x))
        return [ops.add_bias(ops.dense(x, kernel), bias) for kernel, bias in zip(kernels, biases, strict=True)]

    def __call__(self, x: Array, padding: int | None = None, smooth_down: bool = False) -> Array:
        """With `smooth_down`, the style's filter halves the size before the bias is added."""
        y, bias = self.apply_kernel(x, padding=padding)
        if smooth_down:
            y = downsample(y, self.style.resampling_filter, padding=0)
        return ops.add_bias(y, bias) if self.use_bias else y


class Norm(nn.Module):
    """GroupNorm, an optional per-example `h (1 + scale) + shift`, and SiLU."""

    style: Style
    activate: bool = True

    @nn.compact
    def __call__(self, *parts: Array, shift: Array | float = 0.0, modulation: Array | None = None) -> Array:
        """The input is `parts`, joined along the channels, plus `shift` for each channel."""
        channels = sum(part.shape[-1] for part in parts)
        scale = self.param("scale", nn.initializers.ones, (channels,), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (channels,), jnp.float32)
        if modulation is not None:
            gain, offset = jnp.split(modulation, 2, axis=-1)
            scale, bias = scale * (1 + gain), bias * (1 + gain) + offset
        groups = self.style.groups(channels)
        return group_norm(parts, shift, scale, bias, groups, self.style.norm_epsilon, self.activate)


def _waves(angles: Array, style: Style) -> Array:
    waves = [jnp.sin(angles), jnp.cos(angles)]
    return jnp.concatenate(waves[::-1] if style.cosines_first else waves, axis=-1)


def sinusoids(c_noise: ArrayLike, features: int, style: Style) -> Array:
    """At frequencies that fall from 1 to about 1 / 10,000."""
    count = features // 2
    frequencies = 1e-4 ** (jnp.arange(count, dtype=jnp.float32) / (count - style.frequency_shift))
    return _waves(jnp.asarray(c_noise)[:, None] * frequencies, style)


class Embedding(nn.Module):
    """Turns the noise level, the class, a vector condition and the augmentation labels into one vector per example."""

    style: Style
    features: int
    width: int

    def _features(self, c_noise: Array) -> Array:
        if self.style.features == "positional":
            return sinusoids(c_noise, self.features, self.style)
        drawn = self.variable(
            "constants",
            "frequencies",
            lambda: 16 * jax.random.normal(self.make_rng("params"), (self.features // 2,), jnp.float32),
        )
        return _waves(c_noise[:, None] * (2 * jnp.pi * drawn.value), self.style)

    @nn.compact
    def __call__(self, c_noise: Array, one_hot: Array, vector: Array, augment: Array) -> Array:
        style, width = self.style, self.width
        h = self._features(c_noise)
        classes = one_hot.shape[-1]
        if classes and not style.late_label:
            h += Linear(style, h.shape[-1], name="label")(one_hot * math.sqrt(classes))
        if vector.shape[-1]:
            h += Linear(style, h.shape[-1], use_bias=False, name="vector")(vector)
        if augment.shape[-1]:
            role: Literal["last", "plain"] = "last" if style.late_label else "plain"
            h += Linear(style, h.shape[-1], use_bias=False, role=role, name="augment")(augment.astype(h.dtype))
        h = nn.silu(Linear(style, width, name="dense0")(h))
        h = Linear(style, width, name="dense1")(h)
        if classes and style.late_label:
            table = self.param("classes", nn.initializers.normal(1.0), (classes, width), jnp.float32)
            h += ops.dense(one_hot, table)
        return nn.silu(h)


def apply_self_attention(projection: Linear, x: Array, heads: int) -> Array:
    """Attends over all cells of `x`. The channels of `projection` are laid out (q/k/v, head, channel)."""
    q, k, v = (part.reshape(len(x), -1, heads, x.shape[-1] // heads) for part in projection.split_outputs(x, 3))
    return ops.attention(q, k, v).reshape(x.shape)


class Attention(nn.Module):
    style: Style
    is_normalised: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        h = Norm(self.style, activate=False, name="norm")(x) if self.is_normalised else x
        h = apply_self_attention(
            Linear(self.style, 3 * channels, role="qkv", name="qkv"), h, self.style.heads(channels)
        )
        return Linear(self.style, channels, role="last", name="out")(h)


class Block(nn.Module):
    """A residual block of two convolutions, which may resample and may end in attention."""

    style: Style
    width: int
    dropout: float = 0.0
    resample: Literal["up", "down"] | None = None
    attention: AttentionKind = "none"

    @nn.compact
    def __call__(
        self, x: Array, *skips: Array, embedding: Array | None = None, dropout_seeds: Array | None = None
    ) -> Array:
        """`skips` are further channels of `x`."""
        style, width, scale = self.style, self.width, self.style.residual_scale
        h = resample(Norm(style, name="norm0")(x, *skips), self.resample, style.resampling_filter)
        is_projected = h.shape[-1] != width or (self.resample and style.project_resampled)
        # The bias and the embedding's shift are folded into the norm's coefficients.
        h, shift = Linear(style, width, taps=3, name="conv0").apply_kernel(h)
        modulation = None
        if embedding is not None and style.scale_and_shift:
            modulation = Linear(style, 2 * width, name="affine")(embedding)
        elif embedding is not None:
            shift += Linear(style, width, name="affine")(embedding)
        h = dropped(self, Norm(style, name="norm1")(h, shift=shift, modulation=modulation), self.dropout, dropout_seeds)
        h, bias = Linear(style, width, taps=3, role="last", name="conv1").apply_kernel(h, gain=scale)

        # The shortcut commutes with resampling, so it is applied at the lower resolution.
        x = downsample(x, style.resampling_filter) if self.resample == "down" else x
        if is_projected:
            x, shortcut_bias = Linear(style, width, name="shortcut").apply_kernel(x, *skips, gain=scale)
            bias += shortcut_bias
        else:
            x = jnp.concatenate([x, *skips], axis=-1) * scale
        x = upsample(x, style.resampling_filter) if self.resample == "up" else x
        # cuDNN adds both inside the convolution. The barrier has the gradient of this sum computed in a single pass.
        x = lax.optimization_barrier(ops.add_bias(h, bias) + x)
        if self.attention != "none" and style.heads(width):
            x = (x + Attention(style, self.attention == "normalised", name="attention")(x)) * scale
        return x


def strided_down(style: Style, x: Array, name: str) -> Array:
    x = padded(x, [(int(style.symmetric_stride), 1)] * (x.ndim - 2))
    return Linear(style, x.shape[-1], taps=3, stride=2, name=name)(x, padding=0)


def convolved_up(style: Style, x: Array, name: str) -> Array:
    return Linear(style, x.shape[-1], taps=3, name=name)(upsample(x, (1, 1)))
