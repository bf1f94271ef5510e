"""What a model can be given besides the noisy example: a class, a vector or a field."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from edm_jax.data.account import listed
from edm_jax.data.classes import class_key
from edm_jax.data.form import Form
from edm_jax.data.resizing import Taps, cubic_taps, resized
from edm_jax.errors import UserError, suggestion

NO_LABEL = -1


class Condition(Protocol):
    @property
    def null(self) -> Any:
        """The value that says nothing, if the model has learned one, and otherwise None. Guidance needs it."""

    def encoded(self, values: Any, shape: tuple[int, ...]) -> Any:
        """As the backbone takes it, for examples of this shape."""

    def blank(self, shape: tuple[int, ...]) -> np.ndarray:
        """An encoded batch of one, for tracing."""


def _with_flags(signal: Any) -> Any:
    """Missing values as 0, and after the channels as many that are 1 where a value is present."""
    library = jnp if isinstance(signal, jax.Array) else np
    present = ~library.isnan(signal)
    return library.concatenate([library.where(present, signal, 0), present.astype(signal.dtype)], axis=-1)


@dataclasses.dataclass(frozen=True)
class Field(Form):
    """An image or an array that comes with each example. It arrives `packed`, and is brought to the example's size."""

    @property
    def null(self) -> None:
        return None

    def _taps(self, old: tuple[int, ...], new: tuple[int, ...]) -> list[Taps]:
        return [cubic_taps(*lengths, axis in self.periodic) for axis, lengths in enumerate(zip(old, new, strict=True))]

    def _channels_of(self, signal: Any) -> Any:
        # Grey pixels serve as coloured ones.
        signal = signal.repeat(self.shape[-1] // signal.shape[-1], axis=-1)
        return _with_flags(signal) if self.codec.has_gaps else signal

    def encoded(self, values: Any, shape: tuple[int, ...]) -> Any:
        signal, size = self._channels_of(self.codec.unpacked(values)), shape[:-1]
        given = signal.shape[-len(shape) : -1]
        return signal if given == size else resized(signal, self._taps(given, size))

    def encoded_part(self, values: np.ndarray, size: tuple[int, ...], window: Sequence[np.ndarray]) -> np.ndarray:
        """On the host, from one field in its own units: the cells in `window` of what `encoded` gives at `size`."""
        needed, taps = [], []
        for (cells, weights), rows in zip(self._taps(values.shape[:-1], size), window, strict=True):
            unique, places = np.unique(cells[rows], return_inverse=True)
            needed.append(unique)
            taps.append(Taps(places.reshape(len(rows), -1), weights[rows]))
        part = np.ix_(*needed)
        return resized(self._channels_of(self.codec.within(part).to_signal(values[part])), taps)

    def blank(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros((1, *shape[:-1], self.shape[-1] * (2 if self.codec.has_gaps else 1)), np.float32)


@dataclasses.dataclass(frozen=True)
class Vector(Form):
    """Some numbers that come with each example. With all of them missing, it says nothing."""

    has_null: bool = False

    @property
    def null(self) -> int | None:
        return 0 if self.has_null else None

    def encoded(self, values: Any, shape: tuple[int, ...]) -> Any:
        return _with_flags(self.codec.unpacked(values))

    def blank(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros((1, 2 * self.shape[0]), np.float32)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"has_null": self.has_null}

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Self:
        return dataclasses.replace(super().from_stored(fields), has_null=fields["has_null"])


@dataclasses.dataclass(frozen=True)
class Classes:
    """The backbone takes a class as its place among the names."""

    names: tuple[str, ...] = ()
    # Examples of each class in the training data, where that is known.
    counts: tuple[int, ...] = ()
    has_null: bool = False

    def __len__(self) -> int:
        return len(self.names)

    @property
    def null(self) -> int | None:
        return NO_LABEL if self.has_null else None

    def encoded(self, values: Any, shape: tuple[int, ...]) -> Any:
        return values

    def blank(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(1, np.int32)

    @functools.cached_property
    def _numbers(self) -> dict[int | str, int]:
        """By what a class may be called. A number counts the classes, unless some are called by numbers."""
        called = {class_key(name): number for number, name in enumerate(self.names)}
        counted = () if any(isinstance(key, int) for key in called) else range(len(self))
        return {NO_LABEL: NO_LABEL} | {number: number for number in counted} | called

    def _number(self, label: Any) -> int:
        names = self.names
        if not names:
            raise UserError(f"This model is unconditional, so it cannot draw class {label!r}. Leave the class out.")
        if isinstance(label, str) and label in names:
            number: int | None = names.index(label)
        else:
            number = self._numbers.get(class_key(label))
        if number is None:
            raise UserError(
                f"This model has no class {label!r}.{suggestion(str(label), names)} Its classes are {listed(names, 20)}."
            )
        if number != NO_LABEL and self.counts and not self.counts[number]:
            raise UserError(f"The training data had no example of class {label!r}, so this model cannot draw it.")
        return number

    def numbers(self, labels: ArrayLike | str | Sequence[int | str]) -> Any:
        """Checks one class or several, given by name or by number. −1 is "no class", unless one is called that."""
        if isinstance(labels, jax.core.Tracer):
            keys, numbers = np.array([item for item in self._numbers.items() if isinstance(item[0], int)], np.int32).T
            return jnp.asarray(numbers)[jnp.argmax(labels.reshape(-1, 1) == keys, axis=1)]  # type: ignore[attr-defined]
        given = np.asarray(labels, dtype=object).ravel().tolist()
        found = {label: self._number(label) for label in set(given)}
        return np.array([found[label] for label in given], np.int32)
