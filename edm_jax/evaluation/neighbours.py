"""Metrics of nearest neighbours: precision and recall, and whether samples are copies of the training data."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from edm_jax.data.dataset import Dataset
from edm_jax.evaluation.extractors import pixel_extractor
from edm_jax.evaluation.metrics import Metric
from edm_jax.evaluation.reference import KEPT, Reference, dataset_features
from edm_jax.runtime import platform
from edm_jax.runtime.background import start_in_background
from edm_jax.runtime.pictures import image_grid

_ROWS = 256
_NEIGHBOURHOOD = 3
# A copy is this much nearer to one training example than to the median of the next few.
_COPY_RATIO, _NEXT = 1 / 3, 8
_SHOWN_SAMPLES, _SHOWN_NEIGHBOURS = 16, 3


def _squared_distances(a: np.ndarray, b: np.ndarray) -> Iterator[np.ndarray]:
    """From each of `a` to all of `b`, some rows at a time."""
    lengths = np.einsum("nd,nd->n", b, b)
    for start in range(0, len(a), _ROWS):
        rows = a[start : start + _ROWS]
        yield np.maximum(np.einsum("nd,nd->n", rows, rows)[:, None] + lengths - 2 * rows @ b.T, 0)


def _share_covered(points: np.ndarray, centres: np.ndarray) -> float:
    """Of the points: those within some centre's distance to its third nearest other centre."""
    among = _squared_distances(centres, centres)
    radii = np.concatenate([np.partition(rows, _NEIGHBOURHOOD)[:, _NEIGHBOURHOOD].copy() for rows in among])
    return float(np.concatenate([(rows <= radii).any(axis=1) for rows in _squared_distances(points, centres)]).mean())


class PrecisionRecall(Metric):
    """The share of samples among the reference's features, and the reverse (Kynkäänniemi et al. 2019)."""

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._features: list[np.ndarray] = []
        self._get_result: Callable[[], dict[str, Any]] = self._compute_result

    def update(self, samples: np.ndarray, features: np.ndarray) -> None:
        if missing_count := KEPT - len(self._features):
            self._features.extend(features[:missing_count])
            if len(self._features) == KEPT:
                self._get_result = start_in_background(self._compute_result)

    def result(self) -> dict[str, Any]:
        return self._get_result()

    def _compute_result(self) -> dict[str, Any]:
        if self.reference.features is None or min(len(self._features), len(self.reference.features)) <= _NEIGHBOURHOOD:
            return {}
        drawn, real = np.array(self._features, np.float64), self.reference.features.astype(np.float64)
        return {"precision": _share_covered(drawn, real), "recall": _share_covered(real, drawn)}


def _nearest(queries: np.ndarray, blocks: Iterator[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances to each query's nearest examples, rising, and their places. Equal examples count once."""
    # Around their mean, float32 keeps the small distances.
    centre = queries.mean(axis=0)
    queries = queries - centre
    squares, places = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), np.int32)
    first_places: dict[tuple[int, int], int] = {}
    start = 0
    for block in blocks:
        keys = ((zlib.crc32(row.data), zlib.adler32(row.data)) for row in block)
        new = np.array([i for i, key in enumerate(keys) if first_places.setdefault(key, start + i) == start + i], int)
        squares = np.hstack([squares, np.concatenate(list(_squared_distances(queries, block[new] - centre)))])
        places = np.hstack([places, np.broadcast_to((start + new).astype(np.int32), (len(queries), len(new)))])
        kept = np.argpartition(squares, range(min(count, squares.shape[1])))[:, :count]
        squares, places = np.take_along_axis(squares, kept, 1), np.take_along_axis(places, kept, 1)
        start += len(block)
    return np.sqrt(squares), places


def _closeness(distances: np.ndarray) -> np.ndarray:
    return distances[:, 0] / np.maximum(np.median(distances[:, 1 : 1 + _NEXT], axis=1), 1e-30)


def _picture(samples: np.ndarray, neighbours: np.ndarray, data: Dataset) -> np.ndarray:
    """A row of samples, and beneath each its nearest training examples."""
    examples = data.take(neighbours[:, :_SHOWN_NEIGHBOURS].T.ravel())["image"]
    return image_grid(data.space.codec.as_pictures(np.concatenate([samples, examples])), len(samples))


class Copies(Metric):
    """The share of the first samples that copy a training example, by the distance between their pixels.

    In few dimensions, or with near-duplicates in the data, new examples meet the test too. "copies_by_chance" is
    the share of the training examples themselves that do.
    """

    _get_result: Callable[[], dict[str, Any]] | None = None

    def update(self, samples: np.ndarray, features: np.ndarray) -> None:
        if self._get_result is None:
            # The processes of a cluster share the reading, by collectives that only the main thread may dispatch.
            on_host = jax.process_count() == 1 and not platform.is_cpu()
            compute = functools.partial(self._compute_result, samples, on_host)
            self._get_result = start_in_background(compute) if on_host else compute

    def result(self) -> dict[str, Any]:
        return self._get_result() if self._get_result else {}

    def _compute_result(self, samples: np.ndarray, on_host: bool) -> dict[str, Any]:
        data, count = self.reference.training, len(samples)
        if data is None or data.shape != samples.shape[1:]:
            return {}
        extractor = dataclasses.replace(pixel_extractor("", data.space, detail=2), on_host=on_host)
        own = data.take(np.random.RandomState(0).permutation(len(data))[:count])["image"]
        extract = extractor.spread(len(data))
        queries = np.concatenate([extract(samples), extract(own)])
        distances, places = _nearest(queries, dataset_features(data, extractor, "Looking for copies"), _NEXT + 2)
        if distances.shape[1] < 3:
            return {}
        # A training example's nearest is itself.
        of_samples, by_chance = _closeness(distances[:count]), _closeness(distances[count:, 1:])
        closest = np.argsort(of_samples)[:_SHOWN_SAMPLES]
        picture = {"nearest": _picture(samples[closest], places[closest], data)} if samples.ndim == 4 else {}
        return picture | {
            "copies": float(np.mean(of_samples < _COPY_RATIO)),
            "copies_by_chance": float(np.mean(by_chance < _COPY_RATIO)),
        }
