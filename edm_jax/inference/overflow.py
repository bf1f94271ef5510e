"""Recomputes the examples that overflow float16 in a precision with float32's range."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from edm_jax.models.model import get_fallback_precision
from edm_jax.networks.denoiser import BoundDenoiser
from edm_jax.runtime.progress import say
from edm_jax.runtime.spread import Load, Spread

# Few examples of a batch usually overflow, and each takes twice the memory in float32.
_FALLBACK_BATCH_DIVISOR = 4


def _is_float16_denoiser(node: Any) -> bool:
    return isinstance(node, BoundDenoiser) and node.module.precision == "float16"


def _widen_denoiser(node: Any) -> Any:
    if not _is_float16_denoiser(node):
        return node
    return node.replace(module=node.module.clone(precision=get_fallback_precision()))


def _find_non_finite_rows(results: Any) -> np.ndarray:
    is_finite = [np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in jax.tree.leaves(results)]
    return np.flatnonzero(~np.all(is_finite, axis=0))


def _replace_rows(rows: np.ndarray, original: np.ndarray, *batches: np.ndarray) -> np.ndarray:
    result = original.copy()
    result[rows] = np.concatenate(batches)
    return result


@functools.cache
def report_overflow(precision: str) -> None:
    """Cached, so that a process logs it once and not for every batch, preview or score."""
    say(
        f"Some results are not finite in float16, so those examples are recomputed in {precision}. "
        f"If many are, precision={precision} is faster."
    )


class OverflowSafeSpread(Spread):
    """A `Spread` that recomputes non-finite results, with each float16 denoiser in `shared` at the fallback precision.

    Only those examples are replaced, so no result depends on the rest of its batch. All processes receive all
    results, so they agree on what to recompute. The second program is compiled at the first overflow.
    """

    def __init__(self, function: Callable[[Any, Any], Any], shared: Any, expected: int, most: int, **options: Any):
        super().__init__(function, shared, expected, most, **options)
        self._function, self._options = function, options
        self._can_overflow = any(map(_is_float16_denoiser, jax.tree.leaves(shared, is_leaf=_is_float16_denoiser)))

    @functools.cached_property
    def _fallback(self) -> Spread:
        report_overflow(precision := get_fallback_precision())
        shared = jax.tree.map(_widen_denoiser, self._shared, is_leaf=_is_float16_denoiser)
        size = math.ceil(self.layout.size / _FALLBACK_BATCH_DIVISOR)
        options: dict[str, Any] = self._options | {"description": f"{self._description} in {precision}"}
        return Spread(self._function, shared, size * len(self.layout.devices), size, **options)

    def _recompute_rows(self, results: Any, rows: np.ndarray, first_index: int, load: Load) -> Any:
        batches = self._fallback.stream(len(rows), lambda indices: load(first_index + rows[indices]))
        return jax.tree.map(functools.partial(_replace_rows, rows), results, *batches)

    def stream(self, count: int, load: Load) -> Iterator[Any]:
        for batch_index, results in enumerate(super().stream(count, load)):
            if self._can_overflow and len(rows := _find_non_finite_rows(results)):
                yield self._recompute_rows(results, rows, batch_index * self.layout.count, load)
            else:
                yield results
