"""From the names and layouts of NVIDIA's EDM2 U-Net to ours."""

from typing import Any

import numpy as np

from edm_jax.data.codecs import Pixels
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import Parameterisation
from edm_jax.models.building import checked_variables, variable_shapes
from edm_jax.models.importers.assembly import assemble, layer_tensor, numbered_classes
from edm_jax.models.importers.nvidia_unet import head_width, layer_name, level_layout, split_heads
from edm_jax.models.latents import Latents
from edm_jax.models.model import Model
from edm_jax.networks.edm2 import EDM2UNet

_FIXED = {"label_balance": 0.5, "concat_balance": 0.5, "res_balance": 0.3, "attn_balance": 0.3, "clip_act": 256}
_CONSTANTS = {"emb_fourier.freqs": "frequencies", "emb_fourier.phases": "phases"}


def _check_constants(attributes: dict[str, dict[str, Any]]) -> None:
    for module in attributes.values():
        for name, value in _FIXED.items():
            if module.get(name, value) != value:
                raise NotImplementedError(f"its {name} is not {value}, which is the only one implemented")
        if module.get("resample_filter", [1, 1]) not in ([1, 1], (1, 1)):
            raise NotImplementedError("its resampling filter is not 1,1")


def edm2_model(
    published: dict[str, np.ndarray],
    attributes: dict[str, dict[str, Any]],
    parameterisation: Parameterisation,
    resolution: int,
    latents: Latents | None = None,
    settings: dict[str, Any] | None = None,
) -> Model:
    """The loss's u(σ) is left behind: sampling does not use it, and fine-tuning learns its own."""
    _check_constants(attributes)
    heads_wide, tensors = head_width(published, attributes, ".attn_qkv.weight"), {}
    for full_name, tensor in published.items():
        name = full_name.removeprefix("unet.")
        layer, _, kind = name.rpartition(".")
        if name in _CONSTANTS:
            tensors[f"constants/backbone/embedding/{_CONSTANTS[name]}"] = tensor
        elif kind.endswith("_gain"):
            owner = f"{layer_name(layer, resolution)}/affine" if layer else "out_conv"
            tensors[f"params/backbone/{owner}/gain"] = tensor
        elif not name.startswith("logvar"):
            tensor = split_heads(tensor, len(tensor) // (3 * heads_wide)) if layer.endswith("qkv") else tensor
            tensors |= layer_tensor(layer_name(layer, resolution), kind, tensor)
    widths, blocks, attention_levels = level_layout(tensors)
    base = int(np.gcd.reduce(widths))
    backbone = EDM2UNet(
        channels=base,
        multipliers=tuple(width // base for width in widths),
        blocks=blocks,
        attention_levels=attention_levels,
        classes=published["unet.emb_label.weight"].shape[1] if "unet.emb_label.weight" in published else 0,
        head_width=heads_wide,
    )
    shape = resolution, resolution, len(published["unet.out_conv.weight"])
    if latents:
        shape = resolution * latents.factor, resolution * latents.factor, latents.channels
    space = DataSpace(shape, latents or Pixels(), numbered_classes(backbone.classes))
    variables = checked_variables(variable_shapes(backbone, space), tensors)
    return assemble("edm2", backbone, variables, parameterisation, space, {"sampler.steps": 32} | (settings or {}))
