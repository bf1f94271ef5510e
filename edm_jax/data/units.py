"""Measuring the units of arrays: each channel's mean, deviation and limits, the gaps, and the precision needed."""

import math
from typing import Any

import numpy as np

from edm_jax.data.cells import Cells
from edm_jax.data.codecs import Standardised
from edm_jax.errors import UserError

# A pattern is taken out if it explains this much more of a channel's variance than it would by chance.
_LEAST_EXPLAINED = 0.25
_ROUNDING = 1e-9
# Values may pass a limit by this fraction of their range, as rounding in float32 and packing in int16 make them.
_LIMIT_TOLERANCE = 2e-5


class Measurement:
    """Sums over the values that are not missing, in a form that processes can share."""

    def __init__(self, first: np.ndarray, by_cell: bool) -> None:
        self._shape, self._is_float64 = first.shape, first.dtype == np.float64
        cells = first.reshape(-1, channels := first.shape[-1])
        # Sums around a value of the data's own do not cancel.
        self._origin = np.nan_to_num(cells[np.isnan(cells).argmin(axis=0), range(channels)].astype(np.float64))
        # The values, their squares and their number, each in units of an example's cells.
        self._sums = np.zeros((3, channels))
        self._extremes = np.array([[np.inf], [-np.inf]]).repeat(channels, axis=1)
        self._absent = np.flatnonzero(np.isnan(first))
        # Each cell's sum and count.
        self._cells = np.zeros((2, *cells.shape) if by_cell and first.ndim > 1 else 0)
        # Only a table's columns are rounded. In a field, integers are usually a quantized continuous value.
        self._is_integer = np.full(channels, first.ndim == 1)

    def add(self, examples: np.ndarray, extremes: np.ndarray) -> None:
        """`extremes` are the examples' before any resizing, which overshoots."""
        offsets = examples.reshape(len(examples), -1, len(self._origin)) - self._origin
        missing, cells = np.isnan(offsets), offsets.shape[1]
        offsets[missing] = 0
        self._sums[0] += np.einsum("npc->c", offsets) / cells
        self._sums[1] += np.einsum("npc,npc->c", offsets, offsets) / cells
        self._sums[2] += len(examples) - (missing.sum(axis=(0, 1)) / cells if missing.any() else 0)
        self._extremes = np.array([np.fmin(self._extremes[0], extremes[0]), np.fmax(self._extremes[1], extremes[1])])
        self._absent = self._absent[missing.reshape(len(examples), -1)[:, self._absent].all(axis=0)]
        if self._is_integer.any():
            self._is_integer &= ~(examples % 1 > 0).any(axis=0)
        if self._cells.size:
            self._cells += [offsets.sum(axis=0), len(examples) - missing.sum(axis=0)]

    def part(self) -> dict[str, Any]:
        sums = {"sums": self._sums, "cells": self._cells}
        return sums | {"extremes": self._extremes, "absent": self._absent, "is_integer": self._is_integer}

    def _always_missing(self, parts: list[dict[str, Any]]) -> Cells | None:
        votes = np.bincount(
            np.concatenate([np.array(part["absent"], int) for part in parts]), minlength=math.prod(self._shape)
        )
        absent = votes.reshape(self._shape) == len(parts)
        return Cells(absent) if absent.any() else None

    def _pattern(
        self, parts: list[dict[str, Any]], offset: np.ndarray, variance: np.ndarray, least: float
    ) -> tuple[Cells | None, np.ndarray]:
        """Each cell's mean, in the channels where that explains the `least` share, and the variance that is left."""
        totals, counts = np.sum([part["cells"] for part in parts], axis=0)
        pattern = np.where(counts, totals / np.maximum(counts, 1) - offset, 0)
        explained = (counts * pattern**2).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        # A channel that never changes, such as the height of the ground, would have nothing left.
        used = (explained > least * variance) & (explained < (1 - _ROUNDING) * variance)
        return Cells((used * pattern).reshape(self._shape)) if used.any() else None, variance - used * explained

    def codec(self, parts: list[dict[str, Any]], count: int, any_pattern: bool) -> Standardised:
        """From every process's `part`. Unless it takes `any_pattern`, only a strong one is taken out."""
        total, squares, present = np.sum([part["sums"] for part in parts], axis=0)
        if not present.any():
            raise UserError("Every value of the data is missing.")
        offset, square = np.array([total, squares]) / np.where(present, present, 1)
        if not np.isfinite(square).all():
            raise UserError("The data's values differ by more than 1e150, which is the limit. Scale them down.")
        pattern, variance = None, np.maximum(square - offset**2, 0)
        if self._cells.size:
            pattern, variance = self._pattern(
                parts, offset, variance, 0 if any_pattern else _LEAST_EXPLAINED + 1 / count
            )
        mean, deviation = self._origin + offset, np.sqrt(variance)
        sizes = np.abs([mean, deviation])
        out_of_range = (sizes > 1e30).any() or ((sizes.max(axis=0) > 0) & (sizes.max(axis=0) < 1e-30)).any()
        # float32 keeps 7 digits, of which the variation should have 4.
        too_fine = self._is_float64 and ((deviation > 0) & (deviation < 1e-3 * np.abs(mean))).any()
        wide = bool(out_of_range or too_fine)
        dtype, extremes = np.float64 if wide else np.float32, np.array([part["extremes"] for part in parts])
        lowest, highest = zip(*map(_limits, extremes[:, 0].min(axis=0), extremes[:, 1].max(axis=0)), strict=True)
        is_integer = np.all([part["is_integer"] for part in parts], axis=0)
        # One example cannot tell a coast from a gap.
        absent = self._always_missing(parts) if count > 1 else None
        cells = math.prod(self._shape[:-1])
        missing = round((count - present).sum() * cells)
        return Standardised(
            mean=tuple(mean.astype(dtype).tolist()),
            deviation=tuple(deviation.astype(dtype).tolist()),
            lowest=lowest,
            highest=highest,
            wide=wide,
            absent=absent,
            has_varying_gaps=missing > (count * int(absent.values.sum()) if absent else 0),
            pattern=pattern and Cells(pattern.values.astype(dtype)),
            integer_channels=tuple(np.flatnonzero(is_integer).tolist()),
        )


def _limits(least: float, most: float) -> tuple[float | None, float | None]:
    """The usual range that the values keep to. Their own extremes are no limit: new ones may pass them."""
    tolerance = _LIMIT_TOLERANCE * max(most - least, 0)
    if least >= -tolerance:
        upper = next((limit for limit in (100.0, 255.0) if abs(most - limit) <= tolerance), None)
        return 0.0, 1.0 if most <= 1 + tolerance else upper
    if most <= tolerance:
        return None, 0.0
    return (-1.0, 1.0) if max(-least, most) <= 1 + tolerance else (None, None)
