"""Models and their settings: a new one from a config, and a stored one with the config that it had."""

import dataclasses
import functools
import math
import os
from typing import Any

import flax.linen as nn
from etils import epath
from ml_collections import ConfigDict

from edm_jax import registry
from edm_jax.data import augment
from edm_jax.data.conditions import Vector
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import Parameterisation, for_jumping
from edm_jax.errors import UserError
from edm_jax.inference.posthoc import reconstructed
from edm_jax.models.backbones import Needs, offers
from edm_jax.models.building import variable_shapes
from edm_jax.models.folder import DESCRIPTION
from edm_jax.models.loading import open_model
from edm_jax.models.model import Model
from edm_jax.networks.dit import DiT
from edm_jax.networks.ops import heads_of
from edm_jax.networks.unet import UNet
from edm_jax.runtime.files import PathLike, as_path, is_local, reading
from edm_jax.settings.choices import chosen, present
from edm_jax.settings.config import Settings, filled_in, make_config, override_model_config, with_origin
from edm_jax.settings.kinds import is_absent, is_own
from edm_jax.settings.latents import located
from edm_jax.settings.sizes import suitable_levels, suitable_patch, with_sizes
from edm_jax.settings.stated import Origin, stated
from edm_jax.settings.table import checked
from edm_jax.settings.usage import Exclusion, Usage, declare_usage

BACKBONE, PARAMETERISATION = "network.architecture", "diffusion.parameterisation"


def _transformer(config: ConfigDict, shape: tuple[int, ...]) -> DiT:
    network = config.network
    width, depth = network.width or 4 * network.channels, network.depth or 4 * network.blocks
    heads = network.heads or heads_of(width, min(64, max(1, width // 4)))
    return DiT(width, depth, heads, network.patch or suitable_patch(shape, width))


def _get_level_heights(network: ConfigDict, size: tuple[int, ...]) -> list[int]:
    return [math.ceil(size[0] / 2**level) for level in range(len(network.multipliers))] if size else []


def _backbone(config: ConfigDict, shape: tuple[int, ...], as_in_diffusers: bool) -> nn.Module:
    network, name, size = config.network, present(BACKBONE, config[BACKBONE]), shape[:-1]
    if name == "dit":
        return _transformer(config, shape)
    if is_own(name):
        return name
    multipliers = network.multipliers
    attending = tuple(i for i, height in enumerate(_get_level_heights(network, size)) if height in network.attention)
    if not multipliers:
        multipliers, attending = suitable_levels(size)
    layout = network.channels, multipliers, network.blocks, attending
    if name not in registry.names("style"):
        return registry.lookup("backbone", name)(*layout)
    style = registry.lookup("style", name)
    if as_in_diffusers and name in ("ddpm", "adm"):
        style = style.as_in_diffusers(network.channels * math.gcd(*multipliers))
    return UNet(*layout, style=style)


def get_structure_usage(config: ConfigDict, space: DataSpace) -> Usage:
    """Declares the settings from which `outline_model` builds a new network and parameterisation."""
    network, is_dit = config.network, config[BACKBONE] == "dit"
    heights = _get_level_heights(network, space.of_crops.size)
    unet_keys, dit_keys = (
        "network.multipliers network.attention",
        "network.width network.depth network.heads network.patch",
    )
    return declare_usage(
        "network.* diffusion.parameterisation diffusion.sigma_data",
        Exclusion(is_own(config[BACKBONE]), f"network.channels network.blocks {unet_keys} {dit_keys}", "a custom backbone has its own fields"),
        Exclusion(not is_dit, dit_keys, "network.architecture is not `dit`"),
        Exclusion(is_dit, unet_keys, "network.architecture is `dit`"),
        Exclusion(is_dit and network.width, "network.channels", "network.width is set"),
        Exclusion(is_dit and network.depth, "network.blocks", "network.depth is set"),
        Exclusion(not network.multipliers, "network.attention", "network.multipliers is empty, so attention is chosen for the resolution"),
        Exclusion(network.attention and set(heights).isdisjoint(network.attention), "network.attention", f"the heights of the network's levels are {heights}"),
        Exclusion(config[PARAMETERISATION] != "edm", "diffusion.sigma_data", "diffusion.parameterisation is not `edm`"),
    )  # fmt: skip


def needs_from(config: ConfigDict, space: DataSpace) -> Needs:
    return Needs(len(space.classes), augment.LABELS if config.train.augment else 0, config.train.dropout)


def is_distilled(model: Model) -> bool:
    return bool(model.config.diffusion.objective == "consistency")


def check_is_denoiser(model: Model, work: str) -> None:
    if is_distilled(model):
        raise UserError(
            f"A distilled model jumps to a sample and is no denoiser, so it cannot serve for {work}. "
            "Use the model that it was distilled from."
        )


def with_config(model: Model, config: ConfigDict) -> Model:
    """As trained with these settings."""
    classes = model.space.classes
    classes = dataclasses.replace(classes, has_null=bool(classes and config.train.label_dropout))
    space = dataclasses.replace(model.space, classes=classes)
    if isinstance(vector := space.condition, Vector):
        space = dataclasses.replace(
            space, condition=dataclasses.replace(vector, has_null=bool(config.train.label_dropout))
        )
    config = with_origin(config, Origin.INHERITED)
    return dataclasses.replace(model, config=config, precision=config.precision, space=space)


def outline_model(
    config: ConfigDict, space: DataSpace, like: Model | None = None, fit: bool = True, as_in_diffusers: bool = True
) -> Model:
    """The model that `config` describes, or the same kind as `like`, with shapes in place of its weights."""
    config = with_sizes(config, space.of_crops.shape)
    backbone = like.backbone if like else _backbone(config, space.of_crops.shape, as_in_diffusers)
    parameterisation = like.parameterisation if like else chosen(config, PARAMETERISATION, "parameterisation")
    needs = needs_from(config, space) if fit and offers(backbone, "fit") else None
    backbone = needs.fit(backbone) if needs else backbone
    model = with_config(Model(backbone, variable_shapes(backbone, space), parameterisation, space, needs=needs), config)
    return dataclasses.replace(model, parameterisation=for_jumping(parameterisation)) if is_distilled(model) else model


def _stored_config(record: dict[str, Any], folder: epath.Path | None) -> ConfigDict:
    """A path that is gone is looked for where it would be had it moved with the folder."""
    values = record["config"]
    for key, relative in record["relative_paths"].items():
        is_gone = folder and is_local(folder) and not os.path.exists(values[key])
        if folder and is_gone and (moved := as_path(folder / relative)).exists():
            values[key] = os.fspath(moved)
    unstated = {key: checked(key, values[key]) for key in values.keys() - record["stated"]}
    return filled_in(make_config({key: values[key] for key in record["stated"] if key in values}), unstated)


def load(
    source: PathLike, *, backbone: nn.Module | None = None, parameterisation: Parameterisation | None = None
) -> Model:
    """Opens a run, a model folder, a diffusers folder, an NVIDIA `.pkl` file or URL, or `hf:OWNER/NAME`.

    A folder holds no code, so a model that has a `backbone` or a `parameterisation` of your own needs it again.
    """
    model = open_model(source, backbone, parameterisation)
    with reading(model.folder / DESCRIPTION if model.folder else source, "a description of a model"):
        config = _stored_config(model.config, model.folder)
    opened = {BACKBONE: model.backbone, PARAMETERISATION: model.parameterisation}
    config = make_config(config, {key: value for key, value in opened.items() if is_absent(config[key])})
    config = with_origin(config, Origin.INHERITED)
    return dataclasses.replace(located(model, config), config=config, precision=config.precision)


def load_with(source: PathLike | Model, settings: Settings | None) -> Model:
    """With whichever objects these settings hold."""
    if isinstance(source, Model):
        return source
    own = {key: value for key, value in stated(settings or {}).items() if is_own(value)}
    return load(source, backbone=own.get(BACKBONE), parameterisation=own.get(PARAMETERISATION))


def load_like(source: PathLike, model: Model) -> Model:
    """With the objects of a related model, such as a later one of the same run."""
    return load(source, backbone=model.backbone, parameterisation=model.parameterisation)


def configured(model: Model, *settings: Settings | None) -> ConfigDict:
    """The model's own settings under those that `settings` state, which cannot change its structure."""
    return override_model_config(model.config, *filter(None, settings))


@functools.lru_cache(maxsize=1)
def _averaged(model: Model, length: float) -> Model:
    return dataclasses.replace(reconstructed(model, length), config=configured(model, {"sampler.ema": 0}))


def with_ema(model: Model, length: float) -> Model:
    """The model whose weights are the power-function average of this length, σ_rel. 0 changes nothing.

    Example:
        with_ema(load("runs/edm2"), 0.07).save("models/edm2-0.07")
    """
    return _averaged(model, configured(model, {"sampler.ema": length}).sampler.ema) if length else model
