"""The check that every explicit setting takes effect.

Each component that reads settings declares a `Usage` next to the code that reads them. A public function merges the
usages of its components and calls `report_unused_settings` before its expensive work.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from edm_jax.errors import UserError
from edm_jax.runtime.progress import say
from edm_jax.settings.config import Settings
from edm_jax.settings.kinds import is_own
from edm_jax.settings.stated import Origin, get_origins, stated
from edm_jax.settings.table import SETTINGS, STRUCTURAL, checked, flatten

Usage: TypeAlias = dict[str, str | None]
"""Maps a key to None if it takes effect, and otherwise to the reason why not. An absent key is never read."""

_MODES_WITHOUT_MODEL = ("prepare", "evaluate --images")


class Exclusion(NamedTuple):
    """If `condition` is true, the settings that match `patterns` have no effect."""

    condition: object
    patterns: str
    reason: str


def match_keys(patterns: str) -> list[str]:
    """Returns the keys for space-separated `patterns`. Each is a key, or a prefix followed by `*`."""
    prefixes = tuple(pattern[:-1] for pattern in patterns.split() if pattern.endswith("*"))
    keys = [pattern for pattern in patterns.split() if not pattern.endswith("*")]
    return keys + [key for key in SETTINGS if key.startswith(prefixes)]


def apply_exclusions(usage: Usage, *exclusions: Exclusion) -> Usage:
    """Returns `usage` with the excluded keys marked as unused. A key keeps the first reason that applies."""
    usage = dict(usage)
    for condition, patterns, reason in exclusions:
        if condition:
            usage |= {key: usage[key] or reason for key in match_keys(patterns) if key in usage}
    return usage


def declare_usage(patterns: str, *exclusions: Exclusion) -> Usage:
    """Returns the usage of a component that reads the settings matching `patterns`, except for `exclusions`."""
    return apply_exclusions(dict.fromkeys(match_keys(patterns)), *exclusions)


def merge_usages(*usages: Usage) -> Usage:
    """A setting takes effect if it does so in at least one of `usages`."""
    merged: Usage = {}
    for usage in usages:
        merged |= {key: reason and merged.get(key, reason) for key, reason in usage.items()}
    return merged


def is_disabled(key: str, value: Any) -> bool:
    """Whether `value` leaves an optional feature off, as `sampler.churn=0` does, so that there is nothing to ignore."""
    return not SETTINGS[key].default and bool(value == SETTINGS[key].default)


def _is_recorded(key: str, value: Any, recorded: Mapping[str, Any]) -> bool:
    # A custom backbone or parameterisation is compared with the stored one when the model is loaded.
    if key.startswith(STRUCTURAL) and is_own(value) and not isinstance(value, tuple):
        return is_own(recorded.get(key))
    return key in recorded and bool(recorded[key] == value)


def get_unused_reason(key: str, usage: Usage, mode: str) -> str:
    if key.startswith(STRUCTURAL) and key not in usage and mode not in _MODES_WITHOUT_MODEL:
        return "the model brings its own network and parameterisation"
    return usage.get(key) or f"not read by --mode={mode}"


def describe_unused(keys: Iterable[str], usage: Usage, mode: str) -> str:
    """Returns one sentence for each reason why some of `keys` have no effect."""
    keys_by_reason: dict[str, list[str]] = {}
    for key in keys:
        keys_by_reason.setdefault(get_unused_reason(key, usage, mode), []).append(key)
    return " ".join(
        f"{', '.join(group)} {'has' if len(group) == 1 else 'have'} no effect: {reason}."
        for reason, group in keys_by_reason.items()
    )


def is_used(key: str, usage: Usage) -> bool:
    return key in usage and usage[key] is None


def report_unused_settings(settings: Settings, usage: Usage, mode: str, model_config: Settings | None = None) -> None:
    """Raises `UserError` for unused flags and keyword arguments, and logs one warning for the unused keys of a config.

    Inherited settings are not reported, nor are those of a config that repeat `model_config`: the config that trained
    a model can be given again to use it.
    """
    origins, recorded = get_origins(settings), flatten(model_config or {})
    values = {key: checked(key, value) for key, value in stated(settings).items()}
    unused = [key for key, value in values.items() if not is_used(key, usage) and not is_disabled(key, value)]
    # Where it is read, only the device can make `precision` ineffective, and a command must run on any device.
    errors = [key for key in unused if origins[key] is Origin.ARGUMENT and not (key == "precision" and key in usage)]
    if errors:
        raise UserError(f"{describe_unused(errors, usage, mode)} Remove {'it' if len(errors) == 1 else 'them'}.")
    warnings = [
        key for key in unused if origins[key] is not Origin.INHERITED and not _is_recorded(key, values[key], recorded)
    ]
    if warnings:
        say(f"Warning: {describe_unused(warnings, usage, mode)}")
