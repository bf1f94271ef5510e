"""The statistics that samples are compared with: read from a file, or computed once and cached."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from edm_jax.data.dataset import Dataset
from edm_jax.data.form import Form
from edm_jax.errors import UserError
from edm_jax.evaluation.extractors import PUBLISHED_METRICS, Extractor
from edm_jax.evaluation.statistics import (
    PICKLE_SUFFIXES,
    Moments,
    Statistics,
    in_blocks,
    moment_keys,
    read_statistics,
    write_statistics,
)
from edm_jax.runtime.background import open_task_queue
from edm_jax.runtime.cluster import on_all_processes, together
from edm_jax.runtime.downloads import download, is_url
from edm_jax.runtime.files import as_path, cache_folder, reading
from edm_jax.runtime.progress import progress_bar

# Images whose features are kept whole, for kernel distances, precision and recall.
KEPT = 10_000


def dataset_features(dataset: Dataset, extractor: Extractor, title: str, batch: int = 0) -> Iterator[np.ndarray]:
    with progress_bar(title, len(dataset), delay=2) as bar:
        batches = extractor.spread(len(dataset), batch, bar).stream(len(dataset), lambda at: dataset.take(at)["image"])
        for features in in_blocks(batches):
            bar.update(len(features))
            yield features


def dataset_statistics(dataset: Dataset, extractor: Extractor, batch: int = 0) -> Statistics:
    # A random choice in a random order, as data sets are often sorted by class.
    ranks = np.random.RandomState(0).permutation(len(dataset))
    moments, kept, done = Moments(), [], 0
    with open_task_queue() as submit:
        for features in dataset_features(dataset, extractor, "Reference statistics", batch):
            submit(moments.add, features)
            kept.append(features[ranks[done : done + len(features)] < KEPT])
            done += len(features)
    return dataclasses.replace(moments.statistics(), kept=np.concatenate(kept)[np.argsort(ranks[ranks < KEPT])])


class Reference(NamedTuple):
    name: str
    extractor: Extractor
    statistics: Statistics
    fingerprint: str
    # What samples might be copies of.
    training: Dataset | None = None

    @property
    def features(self) -> np.ndarray | None:
        return self.statistics.kept


def _cached_statistics(dataset: Dataset, extractor: Extractor) -> Statistics:
    path = cache_folder("statistics") / f"{extractor.name}-{extractor.weights}-{dataset.fingerprint}-{KEPT}.npz"
    statistics = None
    # An entry that cannot be read is only computed again, and one that cannot be written is done without.
    with contextlib.suppress(UserError):
        statistics = read_statistics(path)[0].statistics
    if not on_all_processes(statistics is not None) or statistics is None:
        statistics = dataset_statistics(dataset, extractor)
        with contextlib.suppress(OSError):
            write_statistics(path, statistics, extractor.name, extractor.weights, dataset.space.codec)
    return statistics


def is_statistics_file(source: str, extractor: str) -> bool:
    """A .npz file may hold data instead, or as ADM's do, both."""
    if is_url(source) or not source.lower().endswith(".npz"):
        return is_url(source) or source.lower().endswith(PICKLE_SUFFIXES)
    with reading(source, "a NumPy file"), as_path(source).open("rb") as file, np.load(file) as stored:
        return bool(moment_keys(stored)) and (extractor == "inception" or "arr_0" not in stored)


def reference_from_file(
    source: str, kind: str, make_extractor: Callable[[Form], Extractor], samples: Form
) -> Reference:
    """`source` is a file of statistics, or its URL. `kind` is the extractor's name."""
    held = together(lambda: read_statistics(download(source) if is_url(source) else as_path(source)))
    stored = next((each for each in held if each.extractor == kind), held[0])
    units = Form((*samples.size, len(stored.codec.mean)), stored.codec) if stored.codec else samples
    _check_comparable(samples, units, kind)
    extractor = together(lambda: make_extractor(units))
    if extractor.earlier and stored.weights not in (None, extractor.weights):
        extractor = together(extractor.earlier)
    same_weights = (
        extractor.metric in PUBLISHED_METRICS if stored.weights is None else stored.weights == extractor.weights
    )
    if stored.extractor != extractor.name or not same_weights:
        raise UserError(
            f"{source} holds statistics of {' and '.join(each.extractor for each in held)} (weights "
            f"{stored.weights or 'official'}), which cannot be compared with {extractor.name} (weights "
            f"{extractor.weights}). Set evaluate.reference to the images themselves."
        )
    moments = stored.statistics.mean.tobytes() + stored.statistics.covariance.tobytes()
    return Reference(source, extractor, stored.statistics, hashlib.sha256(moments).hexdigest()[:16])


def _check_comparable(samples: Form, reference: Form, extractor: str) -> None:
    if reference.is_pixels != samples.is_pixels:
        raise UserError(
            "Of the samples and the reference, one is uint8 pixels and the other arrays in units of their own."
        )
    # Inception and DINOv2 repeat grey to RGB themselves.
    compared = -1 if extractor in ("inception", "dinov2") else None
    if reference.shape[:compared] != samples.shape[:compared]:
        raise UserError(
            f"The samples have shape {samples.shape} and the reference images {reference.shape}. Set data.resolution "
            "to bring the reference to the same size, or choose another."
        )


def reference_from_data(
    data: Dataset, name: str, kind: str, make_extractor: Callable[[Form], Extractor], samples: Form
) -> Reference:
    """Arrays are compared in the reference's units, so that all candidates are measured alike."""
    _check_comparable(samples, data.space, kind)
    extractor = together(lambda: make_extractor(data.space))
    statistics = (_cached_statistics if extractor.is_cached else dataset_statistics)(data, extractor)
    return Reference(name, extractor, statistics, data.fingerprint)
