"""From a setting that holds a name, or an object of the user's, to the value that it stands for."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from edm_jax import registry
from edm_jax.errors import UserError
from edm_jax.settings.kinds import is_absent, is_own


def present(key: str, choice: Any) -> Any:
    if is_absent(choice):
        raise UserError(
            f"{key} was {choice}, whose code a model folder does not hold. Give it again, in a --config file "
            "or as a setting in Python, or choose another."
        )
    return choice


def chosen(config: ConfigDict, key: str, kind: str, leaving: tuple[str, ...] = ()) -> Any:
    """A built-in class gets those of its fields that are settings of the same section, as `Heun` gets `alpha`."""
    if is_own(choice := present(key, config[key])):
        return choice
    built_in, beside = registry.lookup(kind, choice), config[key.partition(".")[0]]
    if not (isinstance(built_in, type) and dataclasses.is_dataclass(built_in)):
        return built_in
    fields = [field.name for field in dataclasses.fields(built_in)]
    return built_in(**{name: beside[name] for name in fields if name in beside and name not in leaving})
