"""The kinds of value that a setting can hold, and how each is read from Python or from text."""

import dataclasses
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def is_own(value: Any) -> bool:
    """Whether it is an object of the user's, in place of a name."""
    return not isinstance(value, str | numbers.Number | None)


def is_absent(value: Any) -> bool:
    """Whether it is only the `label` of an object, as a stored config has it. No text ever becomes code."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def label(value: Any) -> str:
    value = getattr(value, "func", value)
    return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"


def as_json(value: Any) -> Any:
    """A setting's value, with each object as its `label`."""
    if type(value) in (tuple, list):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return label(value) if is_own(value) else value


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, str):
        return [item.strip("'\"") for item in value.strip("()[] ").replace(",", " ").split()]
    # An optax transformation is a named tuple.
    return value if isinstance(value, Iterable) and not hasattr(value, "_fields") else [value]


@dataclasses.dataclass(frozen=True)
class Setting:
    """The default gives the type. Bounds on a tuple apply to its items."""

    default: Any
    meaning: str
    choices: tuple[str, ...] = ()
    low: float = 0
    high: float = 1e15
    positive: bool = False

    @property
    def expected(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if isinstance(self.default, bool | str):
            return "true or false" if isinstance(self.default, bool) else "text"
        kind = {int: "a whole number", float: "a number", tuple: "whole numbers"}[type(self.default)]
        start = "above 0" if self.positive else f"from {self.low:.12g}"
        return f"{kind} {start}" + (f" up to {self.high:.12g}" if self.high < 1e15 else "")

    def _number(self, value: Any, whole: bool) -> float:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        number = float(value)
        if not self.low <= number <= self.high or (self.positive and not number) or (whole and number % 1):
            raise ValueError
        return int(number) if whole else number

    def convert(self, value: Any) -> Any:
        """The value in the setting's type, also from command-line text. Raises ValueError if invalid."""
        if isinstance(self.default, bool):
            return ("false", "true", "0", "1", "no", "yes").index(str(value).lower()) % 2 == 1
        if self.choices:
            return self.choices[self.choices.index(str(value).lower().replace("-", "_"))]
        if isinstance(self.default, str):
            return os.fspath(value)
        if isinstance(self.default, tuple):
            return tuple(self._number(item, whole=True) for item in _items(value))
        return self._number(value, whole=isinstance(self.default, int))


@dataclasses.dataclass(frozen=True)
class Choice(Setting):
    """A name from the registry or, from Python or a config file, an object of one's own."""

    # What such an object is, and the test of that.
    own: str = ""
    accepts: Callable[[Any], bool] = callable

    @property
    def expected(self) -> str:
        return f"{super().expected}; or {self.own}" if self.choices else self.own

    def convert(self, value: Any) -> Any:
        if is_absent(value) or (is_own(value) and self.accepts(value)):
            return value
        if is_own(value) or not self.choices:
            raise ValueError
        return super().convert(value)


@dataclasses.dataclass(frozen=True)
class Several(Setting):
    """Any number of values of another setting."""

    of: Setting = Setting(0, "")

    @property
    def expected(self) -> str:
        return f"a list, each {self.of.expected}"

    def convert(self, value: Any) -> Any:
        # Objects need not be hashable.
        values = (self.of.convert(item) for item in _items(value))
        return tuple({id(each) if is_own(each) else each: each for each in values}.values())


@dataclasses.dataclass(frozen=True)
class Names(Setting):
    """Names out of a user's file, which may have spaces in them."""

    @property
    def expected(self) -> str:
        return "a list of names"

    def convert(self, value: Any) -> Any:
        if isinstance(value, str):
            is_bracketed = value[:1] + value[-1:] in ("()", "[]")
            value = [name.strip(" '\"") for name in (value[1:-1] if is_bracketed else value).split(",")]
        return tuple(dict.fromkeys(filter(None, map(os.fspath, value))))


@dataclasses.dataclass(frozen=True)
class Variants(Setting):
    """Named groups of other settings. On the command line they are JSON."""

    example: str = ""
    # From a group as it was given to its checked settings, by their dotted names.
    check: Callable[[Mapping[str, Any]], dict[str, Any]] = dict

    @property
    def expected(self) -> str:
        return f"a list of settings under different names, like [{self.example}]"

    def convert(self, value: Any) -> Any:
        given = json.loads(value.strip("()") or "[]") if isinstance(value, str) else value
        groups = [dict(group) for group in given]
        variants = tuple({"name": os.fspath(group.pop("name"))} | self.check(group) for group in groups)
        if len({variant["name"] for variant in variants}) < len(variants):
            raise ValueError
        return variants
