"""Configs that record which of their values were set explicitly, and where."""

import enum
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from edm_jax.settings.kinds import as_json
from edm_jax.settings.table import PATHS, SETTINGS, flatten


class Origin(enum.Enum):
    """Where a stated value came from. This decides how it is reported if it has no effect."""

    # A stored model or a shipped preset: not reported.
    INHERITED = enum.auto()
    # The user's config file, ConfigDict or dict: a warning.
    CONFIG = enum.auto()
    # A flag or a keyword argument: an error.
    ARGUMENT = enum.auto()


class Config(ConfigDict):
    """A ConfigDict that records the `Origin` of each value that was stated, at creation or by assignment."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        object.__setattr__(self, "_origins", {})
        super().__init__(*arguments, **options)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._origins[key] = Origin.CONFIG

    def __setstate__(self, state: dict[str, Any]) -> None:
        # ConfigDict restores a copy by assigning every field, which would mark all of them as stated.
        super().__setstate__(state)
        object.__setattr__(self, "_origins", dict(state["_origins"]))

    @classmethod
    def of(cls, values: Mapping[str, Any], origins: Mapping[str, Origin]) -> "Config":
        """Returns a locked, nested config of `values`, by dotted key. Only the keys in `origins` count as stated."""
        # Not type-safe, as an object may take the place of a name.
        config = cls(type_safe=False)
        for key, value in values.items():
            holder, (*sections, name) = config, key.split(".")
            for section in sections:
                if section not in holder.keys():  # noqa: SIM118
                    holder[section] = cls(type_safe=False)
                holder = holder[section]
            holder[name] = value
            del holder._origins[name]
            if key in origins:
                holder._origins[name] = origins[key]
        config.lock()
        return config

    def stored(self, folder: "os.PathLike[str]") -> dict[str, Any]:
        """As a model folder has it. Paths are also given relative to that, to be found again after a move."""
        is_local = "://" not in os.fspath(folder)
        paths = {key: os.path.relpath(self[key], folder) for key in PATHS if is_local and os.path.isabs(self[key])}
        return {"config": stored_values(self), "stated": sorted(stated(self)), "relative_paths": paths}


def stored_values(config: ConfigDict) -> dict[str, Any]:
    """As JSON values, without the many axes of a sweep that are not in use."""
    return {key: as_json(value) for key, value in flatten(config).items() if SETTINGS[key].meaning or value}


def get_origins(config: ConfigDict | Mapping[str, Any]) -> dict[str, Origin]:
    """Returns the origin of each stated setting, by dotted key. Anything but a `Config` states all that it holds."""
    origins: dict[str, Origin] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            origins |= {f"{key}.{name}": origin for name, origin in get_origins(value).items()}
        elif origin := config._origins.get(key) if isinstance(config, Config) else Origin.CONFIG:
            origins[key] = origin
    return origins


def stated(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of the stated settings, by dotted key."""
    values = flatten(config)
    return {key: values[key] for key in get_origins(config)}
