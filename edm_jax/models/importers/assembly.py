"""The last step of every importer: from renamed tensors to a checked model."""

import math
from typing import Any

import numpy as np

from edm_jax import registry
from edm_jax.data.conditions import Classes
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import EDM, Parameterisation
from edm_jax.models.latents import Latents
from edm_jax.models.model import Model
from edm_jax.networks.backbone import Backbone
from edm_jax.networks.denoiser import Variables
from edm_jax.networks.skeleton import Skeleton
from edm_jax.runtime.torch_files import as_kernel


def layer_tensor(layer: str, kind: str, tensor: np.ndarray) -> dict[str, np.ndarray]:
    """A PyTorch layer's "weight" or "bias", under our name and in our layout."""
    if kind == "weight":
        kind, tensor = ("scale", tensor) if tensor.ndim == 1 else ("kernel", as_kernel(tensor))
    return {f"params/backbone/{layer}/{kind}": tensor}


def numbered_classes(count: int, has_null: bool = False) -> Classes:
    return Classes(tuple(map(str, range(count))), has_null=has_null)


def _network_settings(backbone: Backbone, height: int) -> dict[str, Any]:
    if not isinstance(backbone, Skeleton):
        return {name: getattr(backbone, name) for name in ("width", "depth", "heads", "patch")}
    attention = [math.ceil(height / 2**level) for level in backbone.attention_levels]
    return {name: getattr(backbone, name) for name in ("channels", "multipliers", "blocks")} | {"attention": attention}


def assemble(
    architecture: str,
    backbone: Backbone,
    variables: Variables,
    parameterisation: Parameterisation,
    space: DataSpace,
    settings: dict[str, Any],
) -> Model:
    """Its settings say what the network is, and `settings` add how it was trained and is best sampled."""
    network = {"architecture": architecture} | _network_settings(backbone, space.of_signals.size[0])
    described = {f"network.{name}": value for name, value in network.items()} | {
        "data.resolution": space.size[0] if space.size[0] == space.size[1] else 0,
        "diffusion.parameterisation": registry.name_of("parameterisation", parameterisation),
    }
    if isinstance(parameterisation, EDM):
        described["diffusion.sigma_data"] = parameterisation.sigma_data
    if isinstance(space.codec, Latents):
        described["data.codec"] = space.codec.source
    values = described | settings
    record = {"config": values, "stated": list(values), "relative_paths": {}}
    return Model(backbone, variables, parameterisation, space, record)
