"""Telling one of a user's own values from another, in later runs and without storing any code."""

import dataclasses
import functools
import hashlib
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax.extend.core import ClosedJaxpr

from edm_jax import registry
from edm_jax.diffusion.parameterisations import Bounded, Parameterisation
from edm_jax.models.code_fingerprint import get_field_values

CUSTOM = "custom"
_MAX_DEPTH = 8
_PROBED_SIGMAS = np.geomspace(0.002, 200, 11, dtype=np.float32)


def _described_function(function: Any, depth: int) -> Any:
    """By name, which outlasts a library's versions. A user's nameless or nested function also by what it holds."""
    name, module = function.__name__, getattr(function, "__module__", None) or ""
    if not isinstance(function, types.FunctionType) or module.partition(".")[0] in ("jax", "flax"):
        return name
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    if name == "<lambda>":
        held += [
            *function.__code__.co_names,
            *filter(None, function.__code__.co_consts),
            *(function.__defaults__ or ()),
        ]
    return [name, *described(held, depth)] if held else name


def described(value: Any, depth: int = 0) -> Any:
    """As JSON values that are the same in every process."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.generic | np.dtype):
        return str(value)
    if isinstance(value, np.ndarray | jax.Array):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    if depth > _MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): described(value[key], depth + 1) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [described(item, depth + 1) for item in value]
    if isinstance(value, functools.partial):
        return described([value.func, value.args, value.keywords], depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {"class": type(value).__name__} | described_fields(value, depth=depth + 1)
    return _described_function(value, depth + 1) if hasattr(value, "__name__") else type(value).__name__


def described_fields(module: Any, left_out: tuple[str, ...] = (), depth: int = 0) -> dict[str, Any]:
    return {name: described(value, depth) for name, value in get_field_values(module).items() if name not in left_out}


def described_parameterisation(parameterisation: Parameterisation) -> dict[str, Any]:
    """Its name and fields, as JSON values."""
    if isinstance(parameterisation, Bounded):
        return described_parameterisation(parameterisation.original) | {"bounded": True}
    if (kind := registry.name_of("parameterisation", parameterisation)) is None:
        return {"kind": CUSTOM, "class": type(parameterisation).__name__}
    fields = serialization.to_state_dict(parameterisation)
    return {"kind": kind} | {key: np.asarray(value).tolist() for key, value in fields.items()}


def probed_coefficients(parameterisation: Parameterisation) -> list[float]:
    """Its values at some σ. Unlike its fields, they also show a change in its code."""
    coefficients = parameterisation.coefficients(jnp.asarray(_PROBED_SIGMAS))
    return np.concatenate([np.broadcast_to(c, _PROBED_SIGMAS.shape) for c in coefficients]).tolist()


def probes_agree(first: list[float], second: list[float]) -> bool:
    """To the rounding that differs between devices and versions."""
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)


def _constants(program: ClosedJaxpr) -> Iterator[Any]:
    yield from program.consts
    for equation in program.eqns:
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, ClosedJaxpr):
                yield from _constants(inner)


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """A hash of what a JAX function computes, which holds for one version of JAX. Nothing is compiled or run."""
    program = jax.make_jaxpr(function)(*arguments)
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(program)).encode())
    for constant in _constants(program):
        is_key = jnp.issubdtype(jnp.result_type(constant), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()[:16]
