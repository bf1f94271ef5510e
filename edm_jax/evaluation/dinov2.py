"""DINOv2 (Oquab et al. 2023), whose class token FD-DINOv2 compares (Stein et al. 2023)."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array, lax

from edm_jax.networks import ops

SIZE, PATCH = 224, 14
_GRID = SIZE // PATCH
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

_Dense = functools.partial(nn.Dense, precision=lax.Precision.HIGHEST)
_Norm = functools.partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False)


class _Layer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        batch, tokens, width = x.shape
        h = _Norm(name="norm1")(x)
        q, k, v = (
            _Dense(width, name=name)(h).reshape(batch, tokens, self.heads, -1) for name in ("query", "key", "value")
        )
        h = _Dense(width, name="dense")(ops.attention(q, k, v).reshape(x.shape))
        x += h * self.param("layer_scale1", nn.initializers.ones, (width,))
        h = nn.gelu(_Dense(4 * width, name="fc1")(_Norm(name="norm2")(x)), approximate=False)
        return x + _Dense(width, name="fc2")(h) * self.param("layer_scale2", nn.initializers.ones, (width,)), None


class Dinov2(nn.Module):
    width: int
    depth: int
    heads: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """uint8 images, grey or RGB, of any size. They are resized, not cropped."""
        batch, channels = len(images), images.shape[-1]
        x = jax.image.resize(images.astype(jnp.float32) / 255, (batch, SIZE, SIZE, channels), "cubic", antialias=True)
        x = ((x - _MEAN) / _DEVIATION).reshape(batch, _GRID, PATCH, _GRID, PATCH, 3)
        x = _Dense(self.width, name="patches")(x.swapaxes(2, 3).reshape(batch, _GRID**2, -1))
        # The class token is the first position's vector, added to nothing.
        x = jnp.pad(x, [(0, 0), (1, 0), (0, 0)]) + self.param(
            "positions", nn.initializers.zeros, (_GRID**2 + 1, self.width)
        )
        layers = nn.scan(_Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth)
        x, _ = layers(self.heads, name="layers")(x, None)
        token: Array = _Norm(name="norm")(x[:, 0])
        return token


def _bicubic_matrix(size: int, offset: float) -> np.ndarray:
    """PyTorch's bicubic resize of the position table. Its kernel has a = −0.75, where JAX's has −0.5."""
    source = (np.arange(_GRID) + 0.5) * size / (_GRID + offset) - 0.5
    taps = np.floor(source)[:, None] + np.arange(-1, 3)
    d = np.abs(source[:, None] - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    matrix: np.ndarray = np.einsum("ot,ots->os", weights, np.eye(size)[np.clip(taps, 0, size - 1).astype(int)])
    return matrix


def dinov2_network(
    config: Mapping[str, Any], published: Mapping[str, np.ndarray], offset: float
) -> tuple[Dinov2, dict[str, Any]]:
    """From the config.json and the tensors of a `facebook/dinov2-*` repository.

    Positions are resized as if to `offset` more patches a side: 0.1 in the authors' model, and 0 in transformers'.
    """
    if (config["model_type"], config["patch_size"], config["use_swiglu_ffn"]) != ("dinov2", PATCH, False):
        raise ValueError("only DINOv2 small, base and large are implemented")
    module = Dinov2(config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"])

    def stacked(name: str) -> np.ndarray:
        return np.stack([published[f"encoder.layer.{i}.{name}"].T for i in range(module.depth)])

    table = published["embeddings.position_embeddings"][0]
    side = math.isqrt(len(table))
    resize = _bicubic_matrix(side, offset)
    positions = np.kron(resize, resize) @ table[1:]
    projection = published["embeddings.patch_embeddings.projection.weight"]
    params = {
        "positions": np.vstack([table[0] + published["embeddings.cls_token"][0], positions]),
        "patches/kernel": projection.transpose(2, 3, 1, 0).reshape(-1, module.width),
        "patches/bias": published["embeddings.patch_embeddings.projection.bias"],
        "norm/scale": published["layernorm.weight"],
        "norm/bias": published["layernorm.bias"],
        **{f"layers/{name}": stacked(f"{name}.lambda1") for name in ("layer_scale1", "layer_scale2")},
    }
    attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    for layer in ("norm1", *attention, "attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"):
        name = layer.rpartition(".")[2]
        params[f"layers/{name}/{'scale' if 'norm' in name else 'kernel'}"] = stacked(f"{layer}.weight")
        params[f"layers/{name}/bias"] = stacked(f"{layer}.bias")
    flat = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in params.items()}
    return module, {"params": traverse_util.unflatten_dict(flat, sep="/")}
