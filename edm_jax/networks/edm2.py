"""The magnitude-preserving U-Net of EDM2 (Karras et al. 2024, Appendix B).

It has no biases and no GroupNorm: every operation keeps activations of unit size at unit size.
"""

import functools
import math
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from edm_jax.networks import ops
from edm_jax.networks.backbone import Embedded
from edm_jax.networks.layers import dropped, remembered
from edm_jax.networks.resampling import resample
from edm_jax.networks.skeleton import ApplyBlock, Skeleton
from edm_jax.networks.stacking import map_stacked

_RESIDUAL_SHARE, _CLIP = 0.3, 256


def _unit(v: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """v / (1e-4 + rms(v)). The tiny term keeps the gradient finite at v = 0."""
    rms = jnp.sqrt(jnp.mean(jnp.square(v.astype(jnp.float32)), axis, keepdims=True) + 1e-20)
    return (v * ops.materialise(1 / (1e-4 + rms))).astype(v.dtype)


@jax.jit
def _normalize_kernel(weight: Array) -> Array:
    """Gives each output channel's weights unit RMS, and returns a gain unchanged. Jitted, to trace a shape once."""
    return _unit(weight, tuple(range(weight.ndim - 1))) if weight.ndim > 1 else weight


def _normalize_kernels(params: Any) -> Any:
    return map_stacked(_normalize_kernel, params)


def _activate(x: Array) -> Array:
    return nn.silu(x) / 0.596


def _mix(a: Array, b: Array, share: float) -> Array:
    length = math.hypot(1 - share, share)
    return (1 - share) / length * a + share / length * b


def _concatenate(*parts: Array) -> Array:
    """Joins `parts` along the channels, so that each contributes equally, whatever its width."""
    total = sum(part.shape[-1] for part in parts)
    return jnp.concatenate([part * math.sqrt(total / (len(parts) * part.shape[-1])) for part in parts], axis=-1)


def _normal(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.normal(key, (math.prod(shape),), jnp.float32).reshape(shape)


class _Linear(nn.Module):
    """w · gain / √fan_in, where `EDM2UNet` has normalized w. A `gated` layer learns its gain, from 0."""

    width: int
    taps: int = 0
    gated: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        window = (self.taps,) * (x.ndim - 2) if self.taps else ()
        kernel = self.param("kernel", _normal, (*window, x.shape[-1], self.width))
        y = ops.conv(x, kernel / math.sqrt(kernel.size // self.width), remember=functools.partial(remembered, self))
        return y * self.param("gain", nn.initializers.zeros, (), jnp.float32) if self.gated else y


class _Embedding(nn.Module):
    features: int
    width: int

    @nn.compact
    def __call__(self, c_noise: Array, one_hot: Array, vector: Array, augment: Array) -> Array:
        def frozen(name: str, draw: Any) -> Array:
            return self.variable(
                "constants", name, lambda: draw(self.make_rng("params"), (self.features,), jnp.float32)
            ).value

        frequencies = frozen("frequencies", lambda *arguments: 2 * jnp.pi * jax.random.normal(*arguments))
        phases = frozen("phases", functools.partial(jax.random.uniform, maxval=2 * jnp.pi))
        h = _Linear(self.width, name="noise")(math.sqrt(2) * jnp.cos(c_noise[:, None] * frequencies + phases))
        if classes := one_hot.shape[-1]:
            h = _mix(h, _Linear(self.width, name="label")(one_hot * math.sqrt(classes)), 0.5)
        if vector.shape[-1]:
            h = _mix(h, _Linear(self.width, name="vector")(vector), 0.5)
        if augment.shape[-1]:
            # Not in the paper, which trains without augmentation.
            h += _Linear(self.width, gated=True, name="augment")(augment)
        return _activate(h)


class _Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        qkv = _unit(_Linear(3 * channels, name="qkv")(x).reshape(len(x), -1, 3, self.heads, channels // self.heads))
        return _Linear(channels, name="out")(ops.attention(*jnp.unstack(qkv, axis=2)).reshape(x.shape))


class _Block(nn.Module):
    width: int
    in_encoder: bool
    dropout: float
    heads: int
    resample: Literal["up", "down"] | None

    @nn.nowrap
    def _widened(self, x: Array) -> Array:
        return x if x.shape[-1] == self.width else _Linear(self.width, name="shortcut")(x)

    @nn.compact
    def __call__(self, x: Array, embedding: Array, dropout_seeds: Array | None) -> Array:
        x = ops.materialise(resample(x, self.resample, (1, 1)))
        if self.in_encoder:
            x = _unit(self._widened(x))
        h = ops.materialise(_Linear(self.width, taps=3, name="conv0")(_activate(x)))
        scale = 1 + _Linear(self.width, gated=True, name="affine")(embedding)
        h = dropped(self, _activate((h * ops.over_cells(scale, h)).astype(h.dtype)), self.dropout, dropout_seeds)
        x = _mix(self._widened(x), ops.materialise(_Linear(self.width, taps=3, name="conv1")(h)), _RESIDUAL_SHARE)
        if self.heads:
            x = _mix(x, _Attention(self.heads, name="attention")(x), _RESIDUAL_SHARE)
        if x.dtype == jnp.float16:
            # The clip would turn an overflow into a finite but wrong value, which sampling could not detect.
            x = jnp.where(jnp.isinf(x), jnp.nan, x)
        return jnp.clip(x, -_CLIP, _CLIP)


class EDM2UNet(Skeleton):
    """EDM2's magnitude-preserving U-Net. Level i has `channels * multipliers[i]` channels."""

    head_width: int = 64
    has_unit_weights: ClassVar[bool] = True

    def __call__(self, *arguments: Any, **conditions: Any) -> Array:
        """The arguments are `UNet`'s. Kernels are normalized before use, so that gradients are tangent to them."""
        if self.is_initializing():
            return super().__call__(*arguments, **conditions)
        return nn.map_variables(Skeleton.__call__, "params", _normalize_kernels)(self, *arguments, **conditions)

    @nn.nowrap
    def project(self, params: Any) -> Any:
        """Weights of a fixed size keep the effective learning rate what the schedule says."""
        return _normalize_kernels(params)

    @nn.nowrap
    def _block_maker(self, embedded: Embedded, dropout_seeds: Array | None) -> ApplyBlock:
        features, widest = self.channels * self.multipliers[0], self.channels * max(self.multipliers)
        embedding = _Embedding(features, widest, name="embedding")(*embedded)

        def block(
            x: Array,
            width: int,
            name: str,
            attention: bool = False,
            resample: Any = None,
            skips: tuple[Array, ...] = (),
        ) -> Array:
            module = _Block(
                width, name.startswith("encoder"), self.dropout, attention * self.heads(width), resample, name=name
            )
            return module(_concatenate(x, *skips), embedding, dropout_seeds)

        return block

    @nn.nowrap
    def _stem(self, x: Array) -> Array:
        # A channel of ones stands in for the biases.
        x = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
        return _Linear(self.channels * self.multipliers[0], taps=3, name="in_conv")(x)

    @nn.nowrap
    def _head(self, x: Array, outputs: int) -> Array:
        return _Linear(outputs, taps=3, gated=True, name="out_conv")(x)

    @nn.nowrap
    def heads(self, channels: int) -> int:
        return ops.heads_of(channels, self.head_width)
