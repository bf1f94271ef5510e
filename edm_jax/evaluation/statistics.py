"""The mean and covariance of features, accumulated in float64, and their file."""

import dataclasses
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from edm_jax.data.codecs import Codec, Standardised
from edm_jax.errors import UserError
from edm_jax.runtime.files import check_version, reading, write_atomically
from edm_jax.runtime.pickles import NUMPY_GLOBALS, Call, as_numpy, items_of, read_pickle

VERSION = 2
PICKLE_SUFFIXES = (".pkl", ".pickle")
_DICT_GLOBALS = {"dnnlib.util.EasyDict", "collections.OrderedDict"}
MAX_FEATURES = 8192
_MAX_BYTES = 8 * MAX_FEATURES**2 + 1024
_BLOCK_ROWS, _BLOCK_BYTES = 1000, 2**28
# What other programs call the mean and the covariance.
_NAMES = (("mu", "sigma"), ("mean", "cov"), ("m", "s"))
# Their files do not name the extractor, and its number of features tells.
_EXTRACTORS = {2048: "inception", 1024: "dinov2"}


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    mean: np.ndarray
    # With divisor N − 1.
    covariance: np.ndarray
    # 0 where a file does not say.
    count: int
    # The features of some of the images, in a random order.
    kept: np.ndarray | None = None


def get_block_size(row_bytes: int) -> int:
    return max(2, min(_BLOCK_ROWS, _BLOCK_BYTES // row_bytes))


def in_blocks(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same rows, 1,000 at a time unless they are very large. Products are slow for thin batches."""
    waiting: list[np.ndarray] = []
    for batch in batches:
        waiting.extend(batch)
        size = get_block_size(waiting[0].nbytes)
        # Two rows stay behind, so that the last block has a pair to compare.
        while len(waiting) >= size + 2:
            yield np.stack(waiting[:size])
            del waiting[:size]
    yield np.stack(waiting)


class Moments:
    """Takes features a block at a time, in memory that does not grow with their number."""

    _count = 0

    def add(self, features: np.ndarray) -> None:
        block = features.astype(np.float64)
        if not self._count:
            # Sums around a point near the mean do not cancel.
            self._origin: np.ndarray = block.mean(axis=0)
            self._sum, self._products = np.zeros(block.shape[1]), np.zeros((block.shape[1], block.shape[1]))
        block -= self._origin
        self._count += len(block)
        self._sum += block.sum(axis=0)
        self._products += block.T @ block

    def statistics(self) -> Statistics:
        if self._count < 2:
            raise UserError(f"A score needs at least 2 images, not {self._count}.")
        offset = self._sum / self._count
        covariance = (self._products - self._count * np.outer(offset, offset)) / (self._count - 1)
        return Statistics(self._origin + offset, covariance, self._count)


class Stored(NamedTuple):
    """Statistics as a file has them."""

    statistics: Statistics
    extractor: str
    # None stands for the official ones, which other programs use.
    weights: str | None = None
    # The units of the arrays that they are of, if the file says.
    codec: Standardised | None = None


def write_statistics(path: epath.Path, statistics: Statistics, extractor: str, weights: str, codec: Codec) -> None:
    """`mu` and `sigma` are named as in NVIDIA's files, so that other programs read ours."""
    arrays: dict[str, Any] = {"mu": statistics.mean, "sigma": statistics.covariance, "count": statistics.count}
    arrays |= {} if statistics.kept is None else {"kept": statistics.kept}
    if isinstance(codec, Standardised):
        arrays |= {"data_mean": codec.mean, "data_deviation": codec.deviation, "wide": codec.wide}
    np.savez(buffer := io.BytesIO(), version=VERSION, extractor=extractor, weights=weights, **arrays)
    write_atomically(path, buffer.getvalue())


def moment_keys(stored: Mapping[str, Any]) -> tuple[str, str] | None:
    keys = {key.lower(): key for key in stored}
    return next(
        ((keys[mean], keys[covariance]) for mean, covariance in _NAMES if {mean, covariance} <= keys.keys()), None
    )


def _foreign(mean: np.ndarray, covariance: np.ndarray) -> Stored:
    if covariance.shape != (len(mean), mean.size) or not (np.isfinite(covariance).all() and np.isfinite(mean).all()):
        raise ValueError("mu and sigma do not fit together, or are not finite")
    statistics = Statistics(mean.astype(np.float64), covariance.astype(np.float64), 0)
    return Stored(statistics, _EXTRACTORS.get(len(mean), f"{len(mean)} unknown features"))


def _from_npz(path: epath.Path) -> Stored:
    with path.open("rb") as file, np.load(file) as stored:
        keys = moment_keys(stored) or ("mu", "sigma")
        if any(stored.zip.getinfo(f"{key}.npy").file_size > _MAX_BYTES for key in (*keys, "kept") if key in stored):
            raise ValueError(f"it is past the limit of {MAX_FEATURES} features")
        found = _foreign(stored[keys[0]], stored[keys[1]])
        if "extractor" not in stored:
            return found
        check_version(path, int(stored["version"]), VERSION)
        statistics = dataclasses.replace(found.statistics, count=int(stored["count"]), kept=stored.get("kept"))
        codec = None
        if "data_mean" in stored:
            mean, deviation = (tuple(stored[key].tolist()) for key in ("data_mean", "data_deviation"))
            codec = Standardised(mean, deviation, wide=bool(stored["wide"]))
        return Stored(statistics, str(stored["extractor"]), str(stored["weights"]), codec)


def _from_pickle(path: epath.Path) -> list[Stored]:
    """{mu, sigma}, or as in EDM2 one of those for each metric. Nothing in the pickle is run."""
    if path.stat().length > 2 * _MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_FEATURES} features")
    top = items_of(read_pickle(io.BytesIO(path.read_bytes()), NUMPY_GLOBALS | _DICT_GLOBALS))
    groups = [top, *(items_of(value) for value in top.values() if isinstance(value, dict | Call))]
    found = [_foreign(*(as_numpy(group[key]) for key in keys)) for group in groups if (keys := moment_keys(group))]
    if not found:
        raise ValueError(f"it holds only {', '.join(top)}")
    return found


def read_statistics(path: epath.Path) -> list[Stored]:
    """All that the file holds."""
    with reading(path, "a statistics file with mu and sigma"):
        return _from_pickle(path) if path.suffix.lower() in PICKLE_SUFFIXES else [_from_npz(path)]
