"""Giving a network its weights: their shapes alone, fresh ones, or stored ones once they are checked."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.models.backbones import fresh_variables
from edm_jax.models.model import Model
from edm_jax.networks.denoiser import Variables
from edm_jax.runtime import platform
from edm_jax.runtime.tensors import checked_tensors

MAX_PARAMETERS = 4 * 10**9


def variable_shapes(backbone: nn.Module, space: DataSpace) -> Variables:
    shapes: Variables = jax.eval_shape(lambda: fresh_variables(backbone, space))
    if (count := sum(leaf.size for leaf in jax.tree.leaves(shapes))) > MAX_PARAMETERS:
        raise UserError(f"This network has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}.")
    return shapes


def initialised(outline: Model, seed: int = 0) -> Model:
    """An outline is a model with shapes in place of its weights."""
    with jax.default_device(platform.host_device()):
        variables = jax.device_get(fresh_variables(outline.backbone, outline.space, seed))
    return dataclasses.replace(outline, variables=variables)


def checked_variables(shapes: Variables, tensors: Mapping[str, Any]) -> Variables:
    """Nests tensors named like "params/backbone/in_conv/kernel". Raises ValueError unless they are the network's."""
    flat = checked_tensors(tensors, traverse_util.flatten_dict(shapes, sep="/"))
    variables: Variables = traverse_util.unflatten_dict(flat, sep="/")
    return variables
