"""From the data's units to the signal that the network sees, and back."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from edm_jax.data.cells import Cells
from edm_jax.data.resizing import area_means

# The deviation that arrays are scaled to, which is about that of photographs.
SIGNAL_DEVIATION = 0.5


class Codec(abc.ABC):
    # The cells that are always missing, and whether any others are. That is NaN in the data and in its signal.
    absent: Cells | None = None
    has_varying_gaps: bool = False
    # The columns of a table that hold only integers. Samples are rounded in them.
    integer_channels: tuple[int, ...] = ()
    # Whether the signal is a VAE's latents, which have a shape of their own.
    is_latent: ClassVar[bool] = False

    @property
    def has_gaps(self) -> bool:
        return bool(self.absent or self.has_varying_gaps)

    @property
    def has_places(self) -> bool:
        """Whether it treats each cell in a way of its own, and so serves one domain only."""
        return False

    def signal_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def stored(self) -> dict[str, Any]:
        """As a model folder has it."""
        return vars(self)

    def within(self, part: tuple[np.ndarray, ...]) -> Self:
        """For a part of the domain."""
        return self

    @property
    @abc.abstractmethod
    def dtype(self) -> type[np.generic]:
        """The type of the data, and of samples."""

    @property
    @abc.abstractmethod
    def unit(self) -> np.ndarray:
        """One of the data's units in the network's, for each channel. Infinite for a constant one."""

    @abc.abstractmethod
    def to_signal(self, values: ArrayLike) -> Any: ...

    @abc.abstractmethod
    def in_units(self, x: ArrayLike) -> Any:
        """The inverse of `to_signal`, neither rounded nor limited."""

    @abc.abstractmethod
    def from_signal(self, x: ArrayLike) -> Any:
        """Back to the data's units, type and limits."""

    def packed(self, values: ArrayLike) -> Any:
        """The part of `to_signal` that is done on the host, before values travel to a device."""
        return self.to_signal(values)

    def unpacked(self, packed: ArrayLike) -> Array:
        """The rest of it."""
        return jnp.asarray(packed)

    def drawn(self, packed: ArrayLike, key: Array) -> Array:
        """The signal for one use in training."""
        return self.unpacked(packed)

    def as_pictures(self, values: np.ndarray) -> np.ndarray:
        """uint8 pixels to look at, from black to white over ±3 deviations."""
        return Pixels().from_signal(np.nan_to_num(self.to_signal(values)) / (3 * SIGNAL_DEVIATION))

    def agrees_with(self, other: "Codec") -> bool:
        """Whether a signal means the same in both."""
        return self == other

    def _library(self, values: Any) -> Any:
        """JAX arrays are answered in kind, unless float32 would lose the values."""
        return jnp if isinstance(values, jax.Array) and self.dtype != np.float64 else np


@dataclasses.dataclass(frozen=True)
class Pixels(Codec):
    """uint8 pixels as [−1, 1]. They travel as they are, and are rounded as in the paper."""

    @property
    def dtype(self) -> type[np.generic]:
        return np.uint8

    @property
    def unit(self) -> np.ndarray:
        return np.asarray(1 / 127.5, np.float32)

    def to_signal(self, values: ArrayLike) -> Any:
        return self._library(values).asarray(values, np.float32) / 127.5 - 1

    def in_units(self, x: ArrayLike) -> Any:
        return 127.5 * self._library(x).asarray(x) + 127.5

    def from_signal(self, x: ArrayLike) -> Any:
        return (127.5 * self._library(x).asarray(x) + 128).clip(0, 255).astype(np.uint8)

    def packed(self, values: ArrayLike) -> Any:
        return values

    def unpacked(self, packed: ArrayLike) -> Array:
        return self.to_signal(jnp.asarray(packed))

    def as_pictures(self, values: np.ndarray) -> np.ndarray:
        return values


@dataclasses.dataclass(frozen=True)
class Standardised(Codec):
    """Each channel at mean 0 and deviation 0.5. Model folders store these fields, so their names are permanent."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    # The limits that each channel keeps to, or None where it has none. Empty if unknown.
    lowest: tuple[float | None, ...] = ()
    highest: tuple[float | None, ...] = ()
    # Whether the values need float64, which only the host has.
    wide: bool = False
    absent: Cells | None = None
    has_varying_gaps: bool = False
    # What each cell's own mean adds to its channel's. The deviation is then that of the anomalies.
    pattern: Cells | None = None
    integer_channels: tuple[int, ...] = ()

    @classmethod
    def of_signals(cls, channels: int, has_gaps: bool = False) -> Self:
        """Changes nothing."""
        return cls((0.0,) * channels, (SIGNAL_DEVIATION,) * channels, has_varying_gaps=has_gaps)

    @property
    def has_places(self) -> bool:
        return bool(self.absent or self.pattern)

    def stored(self) -> dict[str, Any]:
        # Without the empty field, models that predate it keep their fingerprints.
        return {name: value for name, value in vars(self).items() if value or name != "integer_channels"}

    def within(self, part: tuple[np.ndarray, ...]) -> Self:
        absent, pattern = (cells and Cells(cells.values[part]) for cells in (self.absent, self.pattern))
        return dataclasses.replace(self, absent=absent, pattern=pattern)

    def shrunk(self, size: tuple[int, ...]) -> Self:
        """For `area_means` of the data."""
        absent = self.absent and Cells(area_means(self.absent.values.astype(np.float64), size) > 1 - 1e-9)
        pattern = self.pattern and Cells(np.nan_to_num(area_means(self._blanked(self.pattern.values), size)))
        return dataclasses.replace(self, absent=absent, pattern=pattern)

    def _blanked(self, values: Any) -> Any:
        return self._library(values).where(self.absent.values, np.nan, values) if self.absent else values

    @property
    def _centre(self) -> np.ndarray:
        return np.array(self.mean, self.dtype) + (self.pattern.values if self.pattern else 0)

    @property
    def dtype(self) -> type[np.generic]:
        return np.float64 if self.wide else np.float32

    @property
    def unit(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.asarray(SIGNAL_DEVIATION / np.array(self.deviation), self.dtype)

    def to_signal(self, values: ArrayLike) -> Any:
        offsets = self._library(values).asarray(values, self.dtype) - self._centre
        return self._blanked((offsets * np.nan_to_num(self.unit, posinf=0)).astype(np.float32))

    def in_units(self, x: ArrayLike) -> Any:
        return self._library(x).asarray(x) / self.unit + self._centre

    def from_signal(self, x: ArrayLike) -> Any:
        lowest = np.array([-np.inf if limit is None else limit for limit in self.lowest or [None]], self.dtype)
        highest = np.array([np.inf if limit is None else limit for limit in self.highest or [None]], self.dtype)
        values = self.in_units(x).clip(lowest, highest)
        if self.integer_channels:
            is_integer = np.isin(range(len(self.mean)), self.integer_channels)
            values = self._library(values).where(is_integer, values.round(), values)
        return self._blanked(values)

    def agrees_with(self, other: Codec) -> bool:
        if not isinstance(other, Standardised) or (self.has_gaps, self.pattern) != (other.has_gaps, other.pattern):
            return False
        differences = np.subtract([self.mean, self.deviation], [other.mean, other.deviation])
        return bool((np.abs(differences) <= 1e-3 * np.array(self.deviation)).all())


class Posteriors(Standardised):
    """Latents that are in the network's units already. Their channels are followed by as many deviations."""

    def packed(self, values: ArrayLike) -> Any:
        return values

    def unpacked(self, packed: ArrayLike) -> Array:
        return jnp.asarray(packed)[..., : len(self.mean)]

    def drawn(self, packed: ArrayLike, key: Array) -> Array:
        means, deviations = jnp.split(packed, 2, axis=-1)
        return means + deviations * jax.random.normal(key, means.shape, means.dtype)
