"""A hash of custom code, for cache keys: its bytecode, and the values and other custom code that it refers to.

Library code counts by name, so an upgrade of JAX keeps a fingerprint. Comments, docstrings and file paths do not count.
Another minor version of Python has other bytecode.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import json
import numbers
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_FRAMEWORKS = {"edm_jax", "jax", "jaxlib", "flax", "optax", "numpy", "scipy"} | sys.stdlib_module_names
_LITERALS = (types.NoneType, numbers.Number, str, bytes, range, slice, enum.Enum, os.PathLike, np.dtype, np.generic)
_ARRAYS = (np.ndarray, jax.Array)
# What Flax, `abc` and `Node` add to each subclass or instance.
_GENERATED_ATTRIBUTES = {"parent", "name", "scope", "replace", "_state", "_parent_ref", "_abc_impl", "_class"}
_GENERATED_ATTRIBUTES |= {"_compact_name_scope_methods", "_flax_dataclass"}
_DATACLASS_METHODS = {"__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}


def _get_package(value: Any) -> str:
    """Returns the top-level package that defines a function, a class, or an instance's class."""
    # `functools.wraps` overwrites `__module__`.
    is_function = isinstance(value, types.FunctionType)
    module = value.__globals__.get("__name__") if is_function else getattr(value, "__module__", "builtins")
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    # A script, a notebook or a config file.
    except (ImportError, ValueError):
        return False
    locations = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(name in location for location in locations for name in ("site-packages", "dist-packages"))


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code(constant)


def _get_closure(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return values


class _Describer:
    """Converts objects to JSON values. `root_package` counts as custom code even if it is installed."""

    def __init__(self, root_package: str) -> None:
        self._is_custom = functools.cache(
            lambda package: package not in _FRAMEWORKS and (package == root_package or not _is_installed(package))
        )
        # By id. The objects are kept, so that no id is reused.
        self._visited: dict[int, tuple[int, Any]] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return repr(value)
        if isinstance(value, _ARRAYS):
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
            content = self.describe(array.tolist()) if array.dtype.hasobject else _hash_bytes(array.tobytes())
            return [array.shape, str(array.dtype), content]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.describe(item)) for item in value)
        if isinstance(value, tuple):
            # A named tuple's class may have methods.
            return [self.describe(item) for item in (type(value), *value)]
        if id(value) in self._visited:
            return ["visited", self._visited[id(value)][0]]
        self._visited[id(value)] = len(self._visited), value
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        if isinstance(value, Mapping):
            return [self.describe(item) for item in value.items()]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            return self._describe_code(value)
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, types.FunctionType) and self._is_custom(_get_package(value)):
            return self._describe_function(value)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if dataclasses.is_dataclass(value):
            return self.describe((type(value), get_field_values(value)))
        if self._is_custom(_get_package(type(value))):
            return self.describe((type(value), object.__getstate__(value)))
        return self._describe_library_object(value)

    def _describe_library_object(self, value: Any) -> Any:
        if isinstance(value, jax.custom_jvp | jax.custom_vjp):
            return self.describe([getattr(value, name, None) for name in ("fun", "jvp", "fwd", "bwd")])
        # Decorators such as `jax.jit` and `nn.compact`, and Flax's wrapper of a property.
        for attribute in ("__wrapped__", "wrapped"):
            if (wrapped := getattr(value, attribute, None)) is not None:
                return self.describe(wrapped)
        if isinstance(value, types.FunctionType):
            # A factory's arguments, such as an optimizer's learning rate, are in the closure of what it returns.
            return [value.__name__, self.describe(_get_closure(value))]
        if hasattr(value, "__name__"):
            return str(value.__name__)
        attributes = getattr(value, "__dict__", {}).items()
        # Other attributes can lead to global state, as a logger's do.
        data = {name: item for name, item in attributes if name[0] != "_" and isinstance(item, _LITERALS + _ARRAYS)}
        return self.describe((type(value), data))

    def _describe_class(self, cls: type) -> Any:
        generated = _GENERATED_ATTRIBUTES | (_DATACLASS_METHODS if dataclasses.is_dataclass(cls) else set())
        members = [
            (name, member)
            for base in cls.__mro__
            if self._is_custom(_get_package(base))
            for name, member in sorted(vars(base).items())
            if name not in generated and (callable(member) or not name.startswith("__"))
        ]
        return [cls.__name__, self.describe(members)]

    def _describe_code(self, code: types.CodeType) -> Any:
        # A docstring is a constant that no instruction loads.
        instructions = [(each.opname, self.describe(each.argval)) for each in dis.get_instructions(code)]
        return [code.co_varnames, instructions]

    def _describe_function(self, function: types.FunctionType) -> Any:
        codes = list(_walk_code(function.__code__))
        instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
        global_names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = {name: function.__globals__[name] for name in sorted(global_names & function.__globals__.keys())}
        variables |= _get_closure(function) | dict(self._import_modules(instructions, function))
        names = sorted({name for code in codes for name in code.co_names})
        referenced = {name: self._select_attributes(value, names, ()) for name, value in variables.items()}
        return self.describe((function.__code__, function.__defaults__, function.__kwdefaults__, referenced))

    def _import_modules(
        self, instructions: list[dis.Instruction], function: types.FunctionType
    ) -> Iterator[tuple[str, types.ModuleType]]:
        """Yields the custom modules that `function` imports in its body."""
        operations = [each for each in instructions if each.opname != "EXTENDED_ARG"]
        for level, instruction in zip(operations, operations[2:], strict=False):
            if instruction.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    relative_name = "." * level.argval + instruction.argval
                    name = importlib.util.resolve_name(relative_name, function.__globals__.get("__package__"))
                    if self._is_custom(name.partition(".")[0]):
                        yield f"import {name}", importlib.import_module(name)

    def _select_attributes(self, value: Any, names: list[str], parents: tuple[Any, ...]) -> Any:
        """Replaces a custom module by those of its attributes that are in `names`."""
        is_module = isinstance(value, types.ModuleType)
        if not is_module or value in parents or not self._is_custom(value.__name__.partition(".")[0]):
            return value
        members = vars(value)
        return {n: self._select_attributes(members[n], names, (*parents, value)) for n in names if n in members}


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def get_field_values(instance: Any) -> dict[str, Any]:
    """Returns a dataclass's fields, without those that Flax and `Node` add."""
    names = [field.name for field in dataclasses.fields(instance) if field.name not in ("parent", "name", "_class")]
    return {name: getattr(instance, name, None) for name in names}


def fingerprint_code(*components: Any) -> str:
    """Returns a hash of functions, classes or instances that is the same in every process. None of them is called."""
    descriptions = [_Describer(_get_package(getattr(each, "func", each))).describe(each) for each in components]
    return _hash_bytes(json.dumps(descriptions).encode())
