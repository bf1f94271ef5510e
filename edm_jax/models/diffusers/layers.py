"""What diffusers calls each of our layers, and its layout of their tensors. Both ways are derived from this."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from flax import traverse_util

from edm_jax.runtime.torch_files import as_kernel

Tensors: TypeAlias = dict[str, np.ndarray]
# From the path of one of our layers to the names of those that it joins, which are three for "qkv".
Naming: TypeAlias = Callable[[str], list[str]]

_QKV = ("to_q", "to_k", "to_v")
_EARLIER_NAMES = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}
_OUTSIDE_BLOCKS = {
    "in_conv": "conv_in", "out_conv": "conv_out", "out_norm": "conv_norm_out", "embedding": "class_embedding",
    "embedding/dense0": "time_embedding.linear_1", "embedding/dense1": "time_embedding.linear_2",
}  # fmt: skip
_IN_A_BLOCK = {
    "": ["conv"], "norm0": ["norm1"], "conv0": ["conv1"], "norm1": ["norm2"], "conv1": ["conv2"],
    "affine": ["time_emb_proj"], "shortcut": ["conv_shortcut"],
    "attention/norm": ["group_norm"], "attention/qkv": _QKV, "attention/out": ["to_out.0"],
}  # fmt: skip
_IN_A_TRANSFORMER = {
    "in_dense": ["pos_embed.proj"], "out_affine": ["proj_out_1"], "out_dense": ["proj_out_2"],
    "affine": ["norm1.linear"], "qkv": [f"attn1.{name}" for name in _QKV], "out": ["attn1.to_out.0"],
    "dense0": ["ff.net.0.proj"], "dense1": ["ff.net.2"], "embedding": ["norm1.emb.class_embedder.embedding_table"],
    "embedding/dense0": ["norm1.emb.timestep_embedder.linear_1"],
    "embedding/dense1": ["norm1.emb.timestep_embedder.linear_2"],
}  # fmt: skip
# Dense layers here, and 1×1 convolutions there.
_POINTWISE = ("conv_shortcut", "quant_conv")


def unet_names(levels: int, layer: str) -> list[str]:
    if layer in _OUTSIDE_BLOCKS:
        return [_OUTSIDE_BLOCKS[layer]]
    block, _, inner = layer.partition("/")
    kind = "attentions" if inner.startswith("attention") else "resnets"
    # There, resampling ends the level that it leaves; here, it starts the level that it reaches.
    match re.findall(r"[a-z]+|\d+", block):
        case ["middle", index]:
            place = f"mid_block.{kind}.{index}"
        case ["encoder", level, "down"]:
            place = f"down_blocks.{int(level) - 1}.downsamplers.0"
        case ["encoder", level, "block", index]:
            place = f"down_blocks.{level}.{kind}.{index}"
        case ["decoder", level, "up"]:
            place = f"up_blocks.{levels - 2 - int(level)}.upsamplers.0"
        case ["decoder", level, "block", index]:
            place = f"up_blocks.{levels - 1 - int(level)}.{kind}.{index}"
    return [f"{place}.{name}" for name in _IN_A_BLOCK[inner]]


def vae_names(levels: int, layer: str) -> list[str]:
    half, _, inner = layer.partition("/")
    if inner == "mix":
        return ["quant_conv" if half == "encoder" else "post_quant_conv"]
    return [f"{half}.{name}" for name in unet_names(levels, inner)]


def dit_names(layer: str) -> list[str]:
    """Each block has an embedding there, and the head uses the first."""
    match = re.fullmatch(r"block(\d+)[/_](.+)", f"block0_{layer}" if layer.startswith("embedding") else layer)
    if not match:
        return _IN_A_TRANSFORMER[layer]
    return [f"transformer_blocks.{match[1]}.{name}" for name in _IN_A_TRANSFORMER[match[2]]]


def _published_names(name: str, naming: Naming) -> list[str]:
    layer, _, kind = name.rpartition("/")
    return [f"{each}.{'bias' if kind == 'bias' else 'weight'}" for each in naming(layer)]


def imported(published: Mapping[str, np.ndarray], shapes: Any, naming: Naming) -> Tensors:
    """By the flat names of the parameters in `shapes`. Raises ValueError if one is missing or left over."""
    earlier = re.compile("|".join(map(re.escape, _EARLIER_NAMES)))
    left = {earlier.sub(lambda match: _EARLIER_NAMES[match[0]], name): tensor for name, tensor in published.items()}
    tensors = {}
    for name in traverse_util.flatten_dict(shapes, sep="/"):
        keys = _published_names(name, naming)
        if missing := [key for key in keys if key not in left]:
            raise ValueError(f"it has no {missing[0]}")
        parts = [as_kernel(left.pop(key)) if name.endswith("kernel") else left.pop(key) for key in keys]
        tensors[name] = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
    if left:
        raise ValueError(f"the network that is described has no {min(left)}")
    return tensors


def exported(tensors: Mapping[str, np.ndarray], naming: Naming) -> Tensors:
    """The inverse of `imported`."""
    published = {}
    for name, tensor in tensors.items():
        keys = _published_names(name, naming)
        for key, part in zip(keys, np.split(tensor, len(keys), axis=-1), strict=True):
            if name.endswith("kernel"):
                part = part[None, None] if key.removesuffix(".weight").endswith(_POINTWISE) else part
                part = np.moveaxis(part, (-1, -2), (0, 1))
            published[key] = np.ascontiguousarray(part, np.float32)
    return published
