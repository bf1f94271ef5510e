"""From `sweep.*` settings to what is compared: runs to train, snapshots and samplers."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from edm_jax.errors import UserError
from edm_jax.models.folder import snapshots_in
from edm_jax.models.model import Model
from edm_jax.settings.kinds import as_json
from edm_jax.settings.table import SAMPLER_AXES, TRAINING_AXES

MAX_POINTS = 100_000


class Combination(NamedTuple):
    # Its value on every axis, as the tables show it, and the settings that those stand for.
    axes: dict[str, Any]
    settings: dict[str, Any]


def check_size(points: int) -> None:
    if points > MAX_POINTS:
        raise UserError(f"This sweep has {points:,} points, and the limit is {MAX_POINTS:,}.")


def told_apart(names: Sequence[Any]) -> list[Any]:
    """Equal ones are numbered, or their scores would be pooled."""
    uses = collections.Counter(names)
    return [name if uses[name] == 1 else f"{name} #{place + 1}" for place, name in enumerate(names)]


def _combinations(
    title: str, variants: Sequence[Mapping[str, Any]], axes: dict[str, Sequence[Any]]
) -> list[Combination]:
    axes = {name: values for name, values in axes.items() if values}
    check_size(max(1, len(variants)) * math.prod(map(len, axes.values())))
    labelled = [zip(told_apart(as_json(values)), values, strict=True) for values in axes.values()]
    combinations = []
    for variant, *pairs in itertools.product(variants or [{}], *labelled):
        fixed = {key: value for key, value in variant.items() if key != "name"}
        if both := axes.keys() & fixed.keys():
            raise UserError(f"{both.pop()} is set by the {title} {variant['name']} and is also an axis. Keep one.")
        shown = {name: text for name, (text, _) in zip(axes, pairs, strict=True)}
        swept = {name: value for name, (_, value) in zip(axes, pairs, strict=True)}
        combinations.append(Combination(({title: variant["name"]} if variant else {}) | shown, fixed | swept))
    return combinations


def planned_samplers(config: ConfigDict) -> list[Combination]:
    """Their settings are without the prefix `sampler.`."""
    return _combinations("variant", config.sweep.variants, {name: config.sweep[name] for name in SAMPLER_AXES})


def planned_runs(config: ConfigDict) -> list[Combination]:
    """Empty unless the sweep is over training settings."""
    runs = _combinations("run", config.sweep.runs, {key: config.sweep[key] for key in TRAINING_AXES})
    return runs if runs[0].axes else []


def planned_snapshots(model: Model, choice: str) -> list[epath.Path | None]:
    """None stands for the model itself."""
    if choice.strip().lower() == "last":
        return [None]
    run = model.folder.parent if model.folder and model.folder.name == "model" else None
    found: dict[str, Any] = {str(images): folder for images, folder in snapshots_in(run).items()} if run else {}
    if not found:
        raise UserError(
            "sweep.snapshots needs a run that has snapshots. train.snapshot_every sets how often it keeps one."
        )
    # The latest model counts too, whether or not a snapshot fell due there.
    found = found | {str(model.images_seen): found.get(str(model.images_seen), model.folder)}
    wanted = (
        list(found)
        if choice.strip().lower() == "all"
        else [item.lstrip("0") for item in choice.replace(",", " ").split()]
    )
    if missing := [images for images in wanted if images not in found]:
        raise UserError(f"The run has no snapshot at {missing[0]} images, only at {', '.join(found)}.")
    return [found[images] for images in wanted]
