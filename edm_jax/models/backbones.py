"""What is asked of a backbone besides its call. Each of the methods `fit`, `project` and `describe` is optional."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.interpreters import partial_eval

from edm_jax import registry
from edm_jax.data import augment
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import EDM
from edm_jax.errors import UserError
from edm_jax.models.code_fingerprint import fingerprint_code, get_field_values
from edm_jax.models.descriptions import CUSTOM, described, described_fields, program_digest
from edm_jax.networks.denoiser import Denoiser, Variables
from edm_jax.runtime.progress import say

_ARGUMENTS = {"fit": ("classes", "augment_labels", "dropout"), "project": ("params",), "describe": ()}
_REMEDIES = {
    "labels": "set data.labels=false",
    "condition": "train without conditions",
    "mask": "fill the data's gaps",
    "augment": "set train.augment=0",
    "dropout_seeds": "set train.dropout=0",
}


def offers(module: nn.Module, method: str) -> bool:
    """Whether it has one of the optional methods. One of that name with other arguments is for something else."""
    function = getattr(type(module), method, None)
    return inspect.isfunction(function) and tuple(inspect.signature(function).parameters)[1:] == _ARGUMENTS[method]


class Needs(NamedTuple):
    """The arguments of a backbone's `fit`: what the data and the training ask of it."""

    classes: int
    augment_labels: int
    dropout: float

    def fit(self, backbone: nn.Module) -> nn.Module:
        return backbone.fit(**self._asdict()) if offers(backbone, "fit") else backbone


def own_fields(backbone: nn.Module) -> dict[str, Any]:
    """Those that its owner chose."""
    if offers(backbone, "describe"):
        return described(backbone.describe())
    return described_fields(backbone, Needs._fields if offers(backbone, "fit") else ())


def described_backbone(backbone: nn.Module, needs: Needs | None, knows_fields: bool) -> dict[str, Any]:
    if kind := registry.name_of("backbone", backbone):
        return backbone.stored_fields() | {"kind": kind}
    description = {"kind": CUSTOM, "class": type(backbone).__qualname__, "fitted": needs._asdict() if needs else {}}
    return description | ({"fields": own_fields(backbone)} if knows_fields else {})


def training_conditions(space: DataSpace, augments: bool = False, drops_out: bool = False) -> dict[str, Any]:
    """An example of all that training passes to the backbone."""
    space = space.of_crops
    conditions = {keyword: condition.blank(space.shape) for keyword, condition in space.conditions.items()}
    if space.codec.has_gaps:
        conditions["mask"] = np.ones((1, *space.shape), bool)
    if augments:
        conditions["augment"] = np.zeros((1, augment.LABELS), np.float32)
    if drops_out:
        conditions["dropout_seeds"] = np.zeros(1, np.uint32)
    return conditions


def fingerprint_backbone(backbone: nn.Module, space: DataSpace, variables: Variables, augments: bool) -> dict[str, str]:
    """Returns what `is_backbone_edited` compares, or nothing for a built-in backbone. Nothing is compiled."""
    if registry.name_of("backbone", backbone):
        return {}

    def apply(variables: Variables, x: jax.Array, conditions: dict[str, Any]) -> Any:
        projected = backbone.project(variables["params"]["backbone"]) if offers(backbone, "project") else None
        return Denoiser(backbone).apply(variables, x, 1.0, EDM(), **conditions), projected

    fields = {} if offers(backbone, "describe") else get_field_values(backbone)
    x = jax.ShapeDtypeStruct((1, *space.of_crops.shape), np.float32)
    return {
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "code": fingerprint_code(
            type(backbone), *(value for name, value in fields.items() if name not in Needs._fields)
        ),
        "program": program_digest(apply, variables, x, training_conditions(space, augments)),
    }


def is_backbone_edited(previous: dict[str, str], current: dict[str, str]) -> bool:
    """An upgrade of JAX changes only the program, and a refactoring only the code. Neither is an edit."""
    is_comparable = bool(previous and current) and previous["python"] == current["python"]
    return is_comparable and all(previous[name] != current[name] for name in ("code", "program"))


def fresh_variables(backbone: nn.Module, space: DataSpace, seed: int = 0) -> Variables:
    key = jax.random.key(np.uint32(seed))
    return Denoiser(backbone).initial_variables(key, space.of_crops.shape, **training_conditions(space))


def projecting_parts(backbone: nn.Module, space: DataSpace) -> dict[tuple[str, ...], nn.Module]:
    """The outermost modules that have a method `project`, by the path of their weights.

    So a network inside a user's own module trains as it does alone.
    """
    if offers(backbone, "project"):
        return {("backbone",): backbone}
    parts: dict[tuple[str, ...], nn.Module] = {}

    def notice(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        module = context.module
        if offers(module, "project") and not any(module.path[: len(path)] == path for path in parts):
            parts[module.path] = module.clone(parent=None)
        return call(*arguments, **options)

    with nn.intercept_methods(notice):
        jax.eval_shape(lambda: fresh_variables(backbone, space))
    return parts


def check_takes_conditions(backbone: nn.Module, space: DataSpace, augments: bool, drops_out: bool) -> None:
    """Refuses a backbone that cannot be called with one of them, or whose output does not depend on it."""
    conditions = training_conditions(space, augments, drops_out)
    kind = type(backbone).__name__

    def output(conditions: dict[str, Any]) -> Any:
        x = np.zeros((1, *space.of_crops.shape), np.float32)
        return Denoiser(backbone).init_with_output(jax.random.key(0), x, 1.0, EDM(), **conditions)[0]

    try:
        _, used = partial_eval.dce_jaxpr(jax.make_jaxpr(output)(conditions).jaxpr, [True])
    except TypeError as error:
        if not (unused := [name for name in conditions if f"keyword argument '{name}'" in str(error)]):
            raise
    else:
        unused = [name for name, is_used in zip(sorted(conditions), used, strict=True) if not is_used]
        # A network without dropout is still the model that was asked for.
        if "dropout_seeds" in unused:
            unused.remove("dropout_seeds")
            say(f"{kind} does not use `dropout_seeds`, so train.dropout has no effect.")
    if unused:
        raise UserError(
            f"The backbone {kind} does not take `{unused[0]}`. Make it use that, or {_REMEDIES[unused[0]]}."
        )
