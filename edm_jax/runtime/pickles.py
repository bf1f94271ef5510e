"""Reads a pickle as plain data: nothing that it names is imported, and nothing is called.

`pickle.Unpickler` with an allow-list runs no foreign code either, but a damaged file can still make
it allocate gigabytes, or hash without end. Here, time and memory are bounded by the file's size.
"""

import dataclasses
import io
import pickletools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

# The largest published snapshot has under a million.
_MAX_OPERATIONS = 5_000_000

NUMPY_GLOBALS = {
    "numpy.dtype",
    "numpy.ndarray",
    "_codecs.encode",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")),
}

_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BINSTRING", "SHORT_BINSTRING", "BYTEARRAY8",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Global:
    name: str


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """What the pickle wanted called, and the state and items that it then gave the result."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = dataclasses.field(default_factory=dict)


def items_of(value: Any) -> dict[Any, Any]:
    """The entries of a dict, or of a stand-in for one."""
    if not isinstance(value, dict | Call):
        raise ValueError(f"a dict was expected, not {type(value).__name__}")
    return value.items if isinstance(value, Call) else value


def as_str(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else _as_bytes(value).decode("latin-1")


def _as_bytes(value: Any) -> bytes:
    """Python 2's strings, and Python 3's bytes in an old protocol, arrive as text."""
    value = value.arguments[0] if isinstance(value, Call) and value.name == "_codecs.encode" else value
    return value.encode("latin-1") if isinstance(value, str) else _typed(value, bytes | bytearray)


def as_numpy(value: Any) -> np.ndarray:
    """The array of numbers that a pickled NumPy array, or a flat list, stands for."""
    if isinstance(value, list):
        return np.array([_typed(item, int | float) for item in value])
    if _typed(value, Call).name.endswith("_frombuffer"):
        content, kind, shape, order = value.arguments[:4]
    else:
        _, shape, kind, is_fortran, content = value.state
        order = "F" if is_fortran else "C"
    dtype = np.dtype(_typed(kind.arguments[0], str)).newbyteorder(kind.state[1])
    if dtype.kind not in "biuf":
        raise ValueError("an array does not hold numbers")
    return np.frombuffer(_as_bytes(content), dtype).reshape(shape, order=order)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"an unexpected {type(value).__name__} is in it")
    return value


class _Machine:
    def __init__(self, allowed: Collection[str], persistent: Callable[[Any], Any] | None) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._allowed, self._persistent = allowed, persistent

    def _pop(self, count: int | None = None) -> list[Any]:
        """The top `count` values, or those above the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its stack runs empty")
        values, self.stack[start:] = self.stack[start:], []
        return values

    def _global(self, module: Any, name: Any) -> Global:
        full = f"{_typed(module, str)}.{_typed(name, str)}"
        if full not in self._allowed:
            raise NotImplementedError(f"it names {full[:80]!r}, which is not on the allow-list; nothing was run")
        return Global(full)

    def _value(self, name: str, argument: Any) -> Any:
        """What an operation that makes a value pushes."""
        match name:
            case _ if name in _VALUES:
                return argument
            case _ if name in _LITERALS:
                return _LITERALS[name]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[5:]) if name[5:] else None))
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._pop(2)
                return Call(_typed(function, Global).name, _typed(arguments, tuple))
            case "BINPERSID" if self._persistent:
                return self._persistent(self.stack.pop())
        raise ValueError(f"it uses the pickle operation {name}")

    def run(self, name: str, argument: Any) -> None:
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1 if name == "APPEND" else None)
                _typed(self.stack[-1], list).extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2 if name == "SETITEM" else None)
                # Only flat keys: hashing a nest of shared tuples can take for ever.
                keys = [as_str(key) for key in values[::2]]
                items_of(self.stack[-1]).update(zip(keys, values[1::2], strict=True))
            case "BUILD":
                state = self.stack.pop()
                _typed(self.stack[-1], Call).state = state
            case _:
                value = self._value(name, argument)
                self.stack.append(value)


def read_pickle(file: io.BytesIO, allowed: Collection[str] = (), persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in `file`, with a `Call` wherever it would have made an object."""
    machine = _Machine(allowed, persistent)
    for count, (operation, argument, _) in enumerate(pickletools.genops(file)):
        if count > _MAX_OPERATIONS:
            raise ValueError(f"it has more than {_MAX_OPERATIONS:,} pickle operations")
        machine.run(operation.name, argument)
    return machine.stack.pop()
