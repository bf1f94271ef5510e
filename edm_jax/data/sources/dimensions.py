"""Which dimensions of a NetCDF variable count the examples, and which are spatial. The others run through channels."""

from collections.abc import Mapping, Sequence
from typing import Any

from edm_jax.data.account import listed
from edm_jax.data.alignment.grids import match_dims
from edm_jax.data.axes import AXES_HELP
from edm_jax.data.metadata import Metadata, infer_kind
from edm_jax.data.source import Options
from edm_jax.errors import UserError

_SAMPLE_NAMES = ("sample", "example", "member", "realization", "realisation", "number", "ensemble", "input", "case", "run")  # fmt: skip

Roles = tuple[list[str], list[str]]


def _get_dim_kind(dataset: Any, dim: str, kinds: Mapping[str, str]) -> str:
    """Returns "sample", a coordinate type, or "" if the dimension's meaning is uncertain."""
    if dim.lower().removesuffix("s") in _SAMPLE_NAMES:
        return "sample"
    if kind := kinds.get(dim) or infer_kind(dim):
        return kind
    # A curvilinear grid's dimensions have no coordinates of their own.
    if any(kind.endswith("itude") and {dim} < set(dataset[name].dims) for name, kind in kinds.items()):
        return "horizontal"
    return "length" if dataset[dim].attrs.get("units") in ("m", "km", "cm", "mm", "hPa", "Pa") else ""


def _get_varying_dims(variables: Mapping[str, Any], example_dims: Sequence[str]) -> list[str]:
    """Returns the dimensions in all those variables that have more than one value for each example."""
    varying = [
        [dim for dim, n in each.sizes.items() if dim not in example_dims and n > 1] for each in variables.values()
    ]
    varying = list(filter(None, varying))
    return [dim for dim in varying[0] if all(dim in dims for dims in varying)] if varying else []


def _get_roles_from_reference(sizes: Mapping[str, int], kinds: Mapping[str, str], reference: Metadata) -> Roles | None:
    """Returns the roles that the dimensions have in `reference`, or None if that leaves any of them uncertain."""
    levels = [dim for variable in reference.variables for dim, _ in variable.levels]
    matches = match_dims({dim: reference.get_kind(dim) for dim in (*reference.dims, *levels)}, kinds)
    if not matches.keys() >= set(reference.dims):
        return None
    counting = [dim for dim in sizes if dim not in matches.values()]
    if reference.example_dims:
        counting = [dim for dim in counting if kinds[dim] not in ("Z", "channel")]
        if sum(sizes[dim] > 1 for dim in counting) > 1 and any(
            kinds[dim] not in ("sample", "T") and sizes[dim] > 1 for dim in counting
        ):
            return None
    return counting, [matches[dim] for dim in reference.dims]


def _infer_roles(
    variables: Mapping[str, Any], sizes: Mapping[str, int], kinds: Mapping[str, str], options: Options
) -> Roles | str:
    """Returns the roles that `options.axes` gives or that are certain, or else the question to ask."""
    if len(axes := options.axes.lower()) == len(sizes) and set(axes) <= set("ndhwc"):
        letters = dict(zip(sizes, axes, strict=True))
        counting, spatial = ([dim for dim in sizes if letters[dim] in role] for role in ("n", "dhw"))
        return (counting, spatial) if len(spatial) <= 3 else "Which is which?"
    counting, times = ([dim for dim in sizes if kinds[dim] == kind] for kind in ("sample", "T"))
    # Time counts the examples, unless it is all that a sample runs along.
    is_series = counting and sum(kinds[dim] != "channel" for dim in sizes) == len(counting) + 1
    counting += [] if is_series else times[:1]
    spatial = _get_varying_dims(variables, counting)
    # The shape of a resumed run's examples, or of a mask's image, settles the rest.
    if options.like and tuple(sizes[dim] for dim in spatial) == options.like[:-1]:
        return counting, spatial
    spatial = [dim for dim in spatial if kinds[dim] != "channel"]
    if not counting or len(spatial) > 3 or (axes and not options.is_condition):
        return "Which is which?"
    uncertain = [dim for dim in spatial if not kinds[dim] or (kinds[dim] == "T" and not is_series)]
    return f"Is {uncertain[0]} a spatial axis, channels or examples?" if uncertain else (counting, spatial)


def assign_roles(
    dataset: Any, variables: Mapping[str, Any], coordinate_kinds: Mapping[str, str], options: Options, title: str
) -> Roles:
    """Returns the dimensions that count examples and the spatial ones, or raises `UserError` if that is uncertain.

    The spatial ones are in the order of the model's, or of the partner source's.
    """
    name, largest = max(variables.items(), key=lambda item: item[1].ndim)
    sizes = {dim: length for each in (largest, *variables.values()) for dim, length in each.sizes.items()}
    expected, partner = options.expected and options.expected.metadata, options.partner_metadata
    known_example_dims = [dim for each in (expected, partner) if each for dim in each.example_dims]
    kinds = {dim: _get_dim_kind(dataset, dim, coordinate_kinds) for dim in sizes}
    kinds |= {dim: "sample" for dim in known_example_dims if kinds.get(dim, "T") != "T"}
    problem = f"{name} in {title} has the dimensions {', '.join(largest.dims) or 'none'}"
    if partner and options.shares_file:
        # Variables in `data.given` that do not span as many axes as their example form a vector.
        spatial = _get_varying_dims(variables, partner.example_dims)
        roles: Roles | str = list(partner.example_dims), spatial if len(spatial) >= len(partner.dims) > 0 else []
    elif expected:
        if not (expected_roles := _get_roles_from_reference(sizes, kinds, expected)):
            raise UserError(f"{problem}, and needs {listed([*expected.example_dims, *expected.dims], 6)}.")
        return expected_roles
    else:
        partner_roles = _get_roles_from_reference(sizes, kinds, partner) if partner and partner.dims else None
        roles = partner_roles or _infer_roles(variables, largest.sizes, kinds, options)
    if isinstance(roles, str):
        raise UserError(f"{problem}. {roles} Set data.axes to a letter for each: {AXES_HELP}")
    counting, spatial = roles
    if partner and len(spatial) == len(partner.dims):
        matches = match_dims({dim: partner.get_kind(dim) for dim in partner.dims}, {dim: kinds[dim] for dim in spatial})
        unmatched = (dim for dim in spatial if dim not in matches.values())
        return counting, [matches.get(dim) or next(unmatched) for dim in partner.dims]
    return roles
