"""From the names and layouts of NVIDIA's SongUNet and DhariwalUNet to ours."""

import dataclasses
import re
from typing import Any

import numpy as np

from edm_jax import registry
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import IDDPM, Parameterisation
from edm_jax.models.building import checked_variables, variable_shapes
from edm_jax.models.importers.assembly import assemble, layer_tensor, numbered_classes
from edm_jax.models.model import Model
from edm_jax.networks.styles import Style
from edm_jax.networks.unet import UNet

_EMBEDDING = {
    "map_label": "label", "map_augment": "augment", "map_layer0": "dense0", "map_layer1": "dense1",
    "emb_label": "label", "emb_noise": "noise",
}  # fmt: skip
_IN_BLOCK = {
    "skip": "shortcut", "norm2": "attention/norm", "qkv": "attention/qkv", "proj": "attention/out",
    "conv_skip": "shortcut", "attn_qkv": "attention/qkv", "attn_proj": "attention/out",
    "conv_res0": "conv0", "conv_res1": "conv1", "emb_linear": "affine",
}  # fmt: skip
_FIXED = {"conv": "in_conv", "in0": "middle0", "in1": "middle1", "aux_norm": "out_norm", "aux_conv": "out_conv"}
_STAGE = re.compile(r"(enc|dec)\.(\d+)x\d+_(\w+)(?:\.(\w+))?")

# The paper's samplers for its 64×64 models, which need more steps than CIFAR-10's 18.
_FACES_SAMPLER = {"sampler.steps": 40}
_IMAGENET_SAMPLER = {
    "sampler.steps": 256, "sampler.churn": 40, "sampler.churn_min": 0.05, "sampler.churn_max": 50, "sampler.churn_noise": 1.003,
}  # fmt: skip


def layer_name(published: str, resolution: int) -> str:
    """Our path for a layer, such as encoder1_block0/attention/qkv for enc.16x16_block0.qkv."""
    if not (match := _STAGE.fullmatch(published)):
        return f"embedding/{_EMBEDDING[published]}" if published in _EMBEDDING else published
    side, size, stage, inner = match.groups()
    level = (resolution // int(size)).bit_length() - 1
    name = _FIXED.get(stage) or f"{side}oder{level}_{'side' if stage == 'aux_residual' else stage}"
    return f"{name}/{_IN_BLOCK.get(inner, inner)}" if inner else name


def split_heads(tensor: np.ndarray, heads: int) -> np.ndarray:
    """Reorders qkv's outputs from (head, channel, q/k/v) to (q/k/v, head, channel)."""
    return np.moveaxis(tensor.reshape(heads, -1, 3, *tensor.shape[1:]), 2, 0).reshape(tensor.shape)


def head_width(published: dict[str, np.ndarray], attributes: dict[str, dict[str, Any]], suffix: str) -> int:
    """The channels in the narrowest attention head. `suffix` ends the names of the qkv weights."""
    heads = {
        name: int(attributes[name.removesuffix(suffix)]["num_heads"]) for name in published if name.endswith(suffix)
    }
    return min((len(published[name]) // (3 * count) for name, count in heads.items()), default=64)


def level_layout(tensors: dict[str, np.ndarray]) -> tuple[list[int], int, tuple[int, ...]]:
    """From our names: each level's width, the blocks in a level, and the levels that attend."""
    blocks = {name.split("/")[2] for name in tensors}
    levels = [level for level in range(10) if f"encoder{level}_block0" in blocks]
    widths = [tensors[f"params/backbone/encoder{level}_block0/conv1/kernel"].shape[-1] for level in levels]
    attending = tuple(i for i in levels if f"params/backbone/encoder{i}_block0/attention/qkv/kernel" in tensors)
    return widths, sum(name.startswith("encoder0_block") for name in blocks), attending


def _style(architecture: str, published: dict[str, np.ndarray], tensors: dict[str, np.ndarray], channels: int) -> Style:
    """The architecture's style, with what its constructor's arguments may have changed."""
    features, embedding = tensors["params/backbone/embedding/dense0/kernel"].shape
    style = dataclasses.replace(
        registry.lookup("style", architecture),
        features_per_channel=features // channels,
        embedding_per_channel=embedding // channels,
        side_stream=any("_side/" in name for name in tensors),
    )
    for name, stored in published.items():
        if name.endswith("conv0.resample_filter"):
            taps = (1, 1) if stored.size == 4 else (1, 3, 3, 1)
            if stored.size != len(taps) ** 2 or not np.allclose(stored.ravel(), np.kron(taps, taps) / sum(taps) ** 2):
                raise NotImplementedError("its resampling filter is neither 1,1 nor 1,3,3,1")
            return dataclasses.replace(style, resampling_filter=taps)
    return style


def unet_model(
    published: dict[str, np.ndarray],
    attributes: dict[str, dict[str, Any]],
    parameterisation: Parameterisation,
    resolution: int,
) -> Model:
    """`published` holds tensors by their full names, and `attributes` each module's, by its path."""
    is_adm = "model.out_conv.weight" in published
    architecture = "adm" if is_adm else "ncsnpp" if "model.map_noise.freqs" in published else "ddpmpp"
    tensors, heads_wide = {}, head_width(published, attributes, ".qkv.weight")
    for name, tensor in published.items():
        layer, _, kind = name.removeprefix("model.").rpartition(".")
        if layer.endswith(".qkv"):
            tensor = split_heads(tensor, len(tensor) // (3 * heads_wide) if is_adm else 1)
        ours = layer_name(layer, resolution)
        if ours == "out_conv" and isinstance(parameterisation, IDDPM) and kind != "resample_filter":
            # Only the image's channels: iDDPM's network also predicts a variance, which no sampler here uses.
            tensor = tensor[: published[f"model.enc.{resolution}x{resolution}_conv.weight"].shape[1]]
        if kind == "freqs":
            tensors["constants/backbone/embedding/frequencies"] = tensor
        elif ours == "embedding/label" and is_adm:
            tensors["params/backbone/embedding/classes"] = tensor.T
        elif kind in ("weight", "bias"):
            tensors |= layer_tensor(ours, kind, tensor)

    def inputs_of(layer: str) -> int:
        return int(published[f"model.{layer}.weight"].shape[1]) if f"model.{layer}.weight" in published else 0

    *_, image_channels, stem = tensors["params/backbone/in_conv/kernel"].shape
    channels = inputs_of("map_layer0") if is_adm else stem
    widths, blocks, attention_levels = level_layout(tensors)
    style = _style(architecture, published, tensors, channels)
    backbone = UNet(
        style=dataclasses.replace(style, head_width=heads_wide) if is_adm else style,
        channels=channels,
        multipliers=tuple(width // channels for width in widths),
        blocks=blocks,
        attention_levels=attention_levels,
        classes=inputs_of("map_label"),
        augment_labels=inputs_of("map_augment"),
    )
    settings: dict[str, Any] = {} if resolution < 64 else _IMAGENET_SAMPLER if is_adm else _FACES_SAMPLER
    shape, label_dropout = (resolution, resolution, image_channels), attributes.get("model", {}).get("label_dropout", 0)
    # Fine-tuning then goes on dropping labels as the model's own training did.
    settings = settings | {"train.label_dropout": label_dropout}
    space = DataSpace(shape, classes=numbered_classes(backbone.classes, bool(label_dropout)))
    variables = checked_variables(variable_shapes(backbone, space), tensors)
    return assemble(architecture, backbone, variables, parameterisation, space, settings)
