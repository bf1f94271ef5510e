"""From any name of a model to the reader that opens it, and the reader of our own folders."""

import dataclasses
import os
from typing import Any

import flax.linen as nn
import numpy as np
from etils import epath

from edm_jax import registry
from edm_jax.data.cells import PREFIX, with_cells
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import Parameterisation, for_jumping
from edm_jax.errors import UserError
from edm_jax.models.backbones import Needs, own_fields
from edm_jax.models.building import checked_variables, variable_shapes
from edm_jax.models.descriptions import CUSTOM, probed_coefficients, probes_agree
from edm_jax.models.folder import DESCRIPTION, WEIGHTS, read_description, read_weights
from edm_jax.models.importers import diffusers, nvidia
from edm_jax.models.latents import Latents
from edm_jax.models.model import Model
from edm_jax.runtime.downloads import download, is_url
from edm_jax.runtime.files import PathLike, as_path, changed_keys, reading, with_tuples

_KINDS = (
    "a run, a model folder, a diffusers folder, an NVIDIA .pkl file, its URL, or hf:OWNER/NAME[/SUBFOLDER][@REVISION]"
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def _missing_code(what: str, name: str) -> UserError:
    return UserError(
        f"This model's {what} is a {name}, whose code a model folder does not hold. Give the --config file "
        f"that has it, or open it with load(path, {what}=...)."
    )


def _backbone(stored: dict[str, Any], needs: Needs | None, given: nn.Module | None) -> nn.Module:
    fields = with_tuples(stored)
    if (kind := fields.pop("kind")) != CUSTOM:
        return registry.lookup("backbone", kind).from_fields(fields)
    if given is None:
        raise _missing_code("backbone", stored["class"])
    backbone = needs.fit(given) if needs else given
    trained = stored.get("fields", {})
    found = dict.fromkeys(trained, "absent") | own_fields(backbone)
    for name in changed_keys(trained, found):
        raise UserError(f"This model's {stored['class']} was trained with {name} = {trained[name]}, not {found[name]}.")
    return backbone


def _parameterisation(record: dict[str, Any], given: Parameterisation | None) -> Parameterisation:
    fields = {k: np.array(v) if isinstance(v, list) else v for k, v in record["parameterisation"].items()}
    kind, is_bounded = str(fields.pop("kind")), fields.pop("bounded", False)
    found = given if kind == CUSTOM else registry.lookup("parameterisation", kind)(**fields)
    if found is None:
        raise _missing_code("parameterisation", str(fields["class"]))
    found = for_jumping(found) if is_bounded else found
    if kind == CUSTOM and not probes_agree(record["coefficients"], probed_coefficients(found)):
        raise UserError(f"This model was trained with a {fields['class']} that has other coefficients than {given}.")
    return found


def _space(record: dict[str, Any], tensors: dict[str, np.ndarray]) -> DataSpace:
    fields = with_tuples(with_cells(record["data"], tensors))
    space = DataSpace.from_stored(fields)
    if "latents" not in fields:
        return space
    return dataclasses.replace(space, codec=Latents(record["config"]["data.codec"], **fields["latents"]))


def _read_folder(folder: epath.Path, backbone: nn.Module | None, parameterisation: Parameterisation | None) -> Model:
    record = read_description(folder)
    with reading(folder / DESCRIPTION, "a description of a model"):
        network, seen = record["network"], int(record["images_seen"])
        needs = Needs(**network["fitted"]) if network.get("fitted") else None
        backbone, parameterisation = _backbone(network, needs, backbone), _parameterisation(record, parameterisation)
        space = _space(record, tensors := read_weights(folder))
    with reading(folder / WEIGHTS, f"the weights that {DESCRIPTION} describes"):
        weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(PREFIX)}
        variables = checked_variables(variable_shapes(backbone, space), weights)
    knows_fields = network["kind"] != CUSTOM or "fields" in network
    return Model(
        backbone, variables, parameterisation, space, record, seen, folder, needs=needs, knows_fields=knows_fields
    )


def open_model(source: PathLike, backbone: nn.Module | None, parameterisation: Parameterisation | None) -> Model:
    """`backbone` and `parameterisation` are used only if the model's are a user's own."""
    name = os.fspath(source)
    if name.startswith("hf:"):
        return diffusers.read_model(name)
    if is_url(name):
        return nvidia.read_snapshot(download(name, notice=nvidia.LICENCE_NOTICE), name)
    path = as_path(name)
    for folder in (path, path / "model"):
        if (folder / DESCRIPTION).exists():
            return _read_folder(folder, backbone, parameterisation)
    if not path.exists():
        raise UserError(f"{path} does not exist. A model is {_KINDS}.")
    if not path.is_dir():
        if path.suffix in _WEIGHT_SUFFIXES:
            raise UserError(f"{path} is a weights file, which does not describe its network. A model is {_KINDS}.")
        return nvidia.read_snapshot(path, os.fspath(path))
    if (path / "run.json").exists():
        raise UserError(f"The run in {path} has not saved a model yet. Train until its first checkpoint.")
    if diffusers.holds_model(path):
        return diffusers.read_model(name)
    raise UserError(f"{path} holds no model. A model is {_KINDS}.")
