"""Configs: all settings at once, checked, with the one rule of precedence."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from edm_jax.errors import UserError
from edm_jax.limits import MAX_LEVELS
from edm_jax.settings.stated import Config, Origin, get_origins, stated
from edm_jax.settings.table import SETTINGS, STRUCTURAL, checked, flatten

Settings: TypeAlias = ConfigDict | Mapping[str, Any]


def _check_together(flat: Mapping[str, Any]) -> None:
    if len(flat["network.multipliers"]) > MAX_LEVELS:
        raise UserError(f"network.multipliers must list at most {MAX_LEVELS} levels, such as 1,2,2.")
    for key in ("train.ema_length", "sampler.ema"):
        if 0 < flat[key] < 0.001:
            raise UserError(f"{key} must be 0, or at least 0.001, not {flat[key]:g}.")
    if flat["evaluate.members"] == 1:
        raise UserError("evaluate.members must be 0, or at least 2.")
    if flat["network.channels"] % 2 or flat["network.channels"] == 2:
        raise UserError(f"network.channels must be even and at least 4, not {flat['network.channels']}.")
    for name in ("sigma", "churn", "restart", "guidance"):
        low, high = f"sampler.{name}_min", f"sampler.{name}_max"
        if flat[low] > flat[high] > 0:
            raise UserError(f"{low} ({flat[low]:g}) must not exceed {high} ({flat[high]:g}).")
    if flat["sweep.job"] >= flat["sweep.jobs"]:
        raise UserError(f"sweep.job counts from 0, so it must be below sweep.jobs ({flat['sweep.jobs']}).")
    if flat["sampler.solver"] == "rk45" and (flat["sampler.churn"] or flat["sampler.restarts"]):
        raise UserError("rk45 adds no noise. Set sampler.churn and sampler.restarts to 0, or choose another solver.")


def merge_overrides(*layers: Settings | None) -> ConfigDict:
    """Returns only the settings that `layers` state, validated and with their origins. Later layers take precedence."""
    given = [layer for layer in layers if layer]
    values = {key: checked(key, value) for layer in given for key, value in stated(layer).items()}
    return Config.of(values, {key: origin for layer in given for key, origin in get_origins(layer).items()})


def with_origin(settings: Settings, origin: Origin) -> ConfigDict:
    """Returns a copy of `settings` in which every stated value has this `origin`."""
    values = {key: checked(key, value) for key, value in flatten(settings).items()}
    return Config.of(values, dict.fromkeys(stated(settings), origin))


def make_config(*layers: Settings) -> ConfigDict:
    """The first layer over the defaults, and over that what each further layer states, as a new locked ConfigDict.

    This is the one rule of precedence. A default that a preset merely carries overrides nothing.

    Example:
        make_config(preset("cifar"), {"train.batch": 256})
    """
    overrides = merge_overrides(*layers)
    carried = {key: checked(key, value) for layer in layers[:1] for key, value in flatten(layer).items()}
    flat = {key: setting.default for key, setting in SETTINGS.items()} | carried | flatten(overrides)
    _check_together(flat)
    return Config.of(flat, get_origins(overrides))


def filled_in(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """`config` with values that nobody stated, such as measured ones. They do not pass on to another run."""
    origins = {key: origin for key, origin in get_origins(config).items() if key not in values}
    return Config.of(flatten(config) | dict(values), origins)


def override_model_config(model_config: ConfigDict, *layers: Settings) -> ConfigDict:
    """Returns `model_config` under what `layers` state, except that the model keeps its structure."""
    return make_config(model_config, *layers, section(model_config, *STRUCTURAL))


def section(config: Settings, *prefixes: str) -> dict[str, Any]:
    """The settings whose dotted names start with one of `prefixes`."""
    return {key: value for key, value in flatten(config).items() if key.startswith(prefixes)}


def as_arguments(values: Mapping[str, Any]) -> ConfigDict:
    """Returns flags or keyword arguments, by dotted key, as a layer of settings."""
    return with_origin(values, Origin.ARGUMENT)


def drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the optional keyword arguments that were given."""
    return {key: value for key, value in values.items() if value is not None}


def added_to(settings: Settings, key: str, more: Sequence[Any]) -> dict[str, Any]:
    """A layer that lengthens a setting which is a list."""
    return (
        {key: (*checked(key, flatten(settings).get(key, SETTINGS[key].default)), *checked(key, more))} if more else {}
    )
