"""The diffusion transformer (Peebles and Xie 2023), for data of any rank."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from edm_jax.errors import UserError
from edm_jax.limits import MAX_BLOCKS
from edm_jax.networks import ops
from edm_jax.networks.backbone import Backbone, joined_fields
from edm_jax.networks.layers import Embedding, Linear, apply_self_attention, dropped
from edm_jax.networks.padding import padded
from edm_jax.networks.styles import Style

STYLE = Style(cosines_first=True, late_label=True)
NOISE_FEATURES = 256


def _as_tokens(x: Array, patch: int) -> Array:
    """(batch, *size, channels) as (batch, patches, each one's cells and channels)."""
    axes = x.ndim - 2
    x = x.reshape(len(x), *(n for length in x.shape[1:-1] for n in (length // patch, patch)), -1)
    x = x.transpose(0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), -1)
    return x.reshape(len(x), -1, patch**axes * x.shape[-1])


def _from_tokens(tokens: Array, grid: tuple[int, ...], patch: int) -> Array:
    axes = len(grid)
    x = tokens.reshape(len(tokens), *grid, *[patch] * axes, -1)
    x = x.transpose(0, *(n for axis in range(1, axes + 1) for n in (axis, axes + axis)), -1)
    return x.reshape(len(x), *(patch * length for length in grid), -1)


def _positions(grid: tuple[int, ...], width: int) -> np.ndarray:
    """Sines and then cosines of each patch's place along each axis, the last axis first."""
    table = np.zeros((math.prod(grid), width), np.float32)
    if grid:
        count = width // (2 * len(grid))
        angles = np.indices(grid)[::-1].reshape(len(grid), -1, 1) * 1e-4 ** (np.arange(count) / count)
        waves = np.hstack([wave(along_axis) for along_axis in angles for wave in (np.sin, np.cos)])
        table[:, : waves.shape[1]] = waves
    return table


def _modulated(x: Array, shift: Array, scale: Array, epsilon: float = 1e-6) -> Array:
    """LayerNorm, with the scale and the shift of each example, computed in float32."""
    wide = x.astype(jnp.float32)
    mean = wide.mean(axis=-1, keepdims=True)
    gain = lax.rsqrt(jnp.maximum(jnp.mean(wide**2, axis=-1, keepdims=True) - mean**2, 0) + epsilon)
    # Without the barrier, XLA stores the products that the backward pass sums over the tokens, in float32.
    mean, gain, scale, shift = lax.optimization_barrier((mean, gain, scale, shift))
    return ops.narrowed((wide - mean) * gain * (1 + scale) + shift)


def _add_gated(x: Array, gate: Array, branch: Array, bias: Array) -> Array:
    """Returns x + gate (branch + bias). The barriers let one pass over the gradient of x serve `gate` and `bias`."""
    gate, offset = lax.optimization_barrier((gate, gate * bias))
    return lax.optimization_barrier((x + gate * branch + offset).astype(x.dtype))


class _Block(nn.Module):
    """adaLN-Zero: the embedding shifts, scales and gates both branches."""

    heads: int
    dropout: float
    epsilon: float

    @nn.compact
    def __call__(self, x: Array, embedding: Array, dropout_seeds: Array | None) -> Array:
        width = x.shape[-1]
        modulation = Linear(STYLE, 6 * width, role="last", name="affine")(embedding)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(modulation[:, None], 6, axis=-1)

        h = apply_self_attention(Linear(STYLE, 3 * width, name="qkv"), _modulated(x, shift, scale), self.heads)
        x = _add_gated(x, gate, *Linear(STYLE, width, name="out").apply_kernel(h))

        h = Linear(STYLE, 4 * width, name="dense0")(_modulated(x, mlp_shift, mlp_scale, self.epsilon))
        # With no intermediate value to keep, cuBLAS computes GELU inside the product.
        h = dropped(self, jax.checkpoint(nn.gelu)(h), self.dropout, dropout_seeds)
        return _add_gated(x, mlp_gate, *Linear(STYLE, width, name="dense1").apply_kernel(h))


class DiT(Backbone):
    """A transformer of `depth` blocks over patches of `patch` cells a side. The defaults are DiT-S/2."""

    width: int = 384
    depth: int = 12
    heads: int = 6
    patch: int = 2
    classes: int = 0
    augment_labels: int = 0
    dropout: float = 0.0
    # Where diffusers' models can differ: the ε before each MLP, and whether each block has its own embedding.
    mlp_epsilon: float = 1e-6
    shares_embedding: bool = True

    def __post_init__(self) -> None:
        if self.depth > MAX_BLOCKS:
            raise UserError(f"The limit for a transformer is {MAX_BLOCKS} blocks.")
        if self.width % self.heads:
            raise UserError(f"A transformer's heads ({self.heads}) must divide its width ({self.width}).")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch *size channels"],
        c_noise: Float[Array, " batch"],
        labels: Int[Array, " batch"] | None = None,
        augment: Float[Array, "batch augment_labels"] | None = None,
        dropout_seeds: UInt32[Array, " batch"] | None = None,
        condition: Float[Array, "batch *size condition_channels"] | Float[Array, "batch entries"] | None = None,
        mask: Float[Array, "batch *size channels"] | None = None,
    ) -> Float[Array, "batch *size channels"]:
        """The arguments are a U-Net's."""
        _, *size, outputs = x.shape
        x = padded(joined_fields(x, condition, mask), [(0, -length % self.patch) for length in size])
        grid = tuple(length // self.patch for length in x.shape[1:-1])
        embedded = self._embedded(c_noise, labels, condition, augment)
        first = embedding = Embedding(STYLE, NOISE_FEATURES, self.width, name="embedding")(*embedded)
        # In 16 bits, the rounding of the input would be a good part of the noise at low σ.
        with ops.computing_in("float32"):
            x = Linear(STYLE, self.width, name="in_dense")(_as_tokens(x, self.patch)) + _positions(grid, self.width)
        x = ops.narrowed(x)
        for i in range(self.depth):
            if i and not self.shares_embedding:
                embedding = Embedding(STYLE, NOISE_FEATURES, self.width, name=f"block{i}_embedding")(*embedded)
            x = _Block(self.heads, self.dropout, self.mlp_epsilon, name=f"block{i}")(x, embedding, dropout_seeds)
        with ops.computing_in("float32"):
            modulation = Linear(STYLE, 2 * self.width, role="last", name="out_affine")(first)
            shift, scale = jnp.split(modulation[:, None], 2, axis=-1)
            x = _modulated(x, shift, scale)
            x = Linear(STYLE, self.patch ** len(size) * outputs, role="last", name="out_dense")(x)
        return _from_tokens(x, grid, self.patch)[:, *map(slice, size)]

    @nn.nowrap
    def activation_bytes(self, *size: int) -> int:
        """Roughly what one example needs in a float32 training step, for choosing batch sizes."""
        tokens = math.prod(math.ceil(length / self.patch) for length in size)
        return self.depth * tokens * (100 * self.width + 8 * self.heads * tokens)
