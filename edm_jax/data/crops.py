"""Random crops of examples, cut on the host so that a large domain never travels to a device."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from edm_jax.data.conditions import Field
from edm_jax.data.dataset import Dataset
from edm_jax.data.encoded import Encoded
from edm_jax.data.space import DataSpace

# Reading a large example takes far longer than cutting it, so up to this many crops of a batch share one.
_MOST_SHARING = 8


@dataclasses.dataclass(frozen=True)
class Crops:
    """Reads like a data set of `space`. Each crop comes with its part of any conditioning field."""

    dataset: Dataset

    @functools.cached_property
    def space(self) -> DataSpace:
        return self.dataset.space.of_crops

    @property
    def _in_an_example(self) -> int:
        return math.prod(self.dataset.space.size) // math.prod(self.space.size)

    @property
    def sharing(self) -> int:
        """How many crops in a row come from one example."""
        return _MOST_SHARING if self.dataset.is_ragged else min(max(1, self._in_an_example // 16), _MOST_SHARING)

    def __len__(self) -> int:
        return len(self.dataset) * self._in_an_example

    def _cut(self, example: dict[str, Any], key: tuple[int, int]) -> dict[str, Any]:
        space, size = self.dataset.space, example["image"].shape[:-1]
        draws, window = np.random.SeedSequence(key).generate_state(len(size)).tolist(), []
        for axis, (length, side, draw) in enumerate(zip(size, space.tile, draws, strict=True)):
            corners = length if axis in space.periodic else length - side + 1
            window.append((draw % corners * (side < length) + np.arange(side)) % length)
        part = np.ix_(*window)
        values = np.broadcast_to(example["image"][part], self.space.shape)
        crop = example | {"image": space.codec.within(part).packed(values)}
        if isinstance(space.condition, Field):
            crop["condition"] = space.condition.encoded_part(example["condition"], size, window)
        return crop

    def drawn(self, rows: Sequence[int], keys: Sequence[tuple[int, int]]) -> dict[str, np.ndarray]:
        """A crop of each of these examples, at a place that depends only on its key."""
        whole = functools.lru_cache(maxsize=1)(self.dataset.whole)
        crops = [self._cut(whole(row), key) for row, key in zip(rows, keys, strict=True)]
        return {name: np.stack([crop[name] for crop in crops]) for name in crops[0]}

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        """Crops that are the same every time."""
        return self.drawn([index // self._in_an_example for index in indices], [(0, int(index)) for index in indices])


Examples: TypeAlias = Dataset | Crops | Encoded


def as_trained(dataset: Dataset) -> Examples:
    """What the network is shown."""
    return Crops(dataset) if dataset.space.tile else dataset


def largest_distance(data: Examples) -> float:
    """Among some hundred examples and 0, in the network's units.

    Noise of this deviation can turn any of them into any other, so it suits σ_max (Song and Ermon 2020).
    """
    count = min(len(data), max(16, min(512, 2**25 // math.prod(data.space.shape))))
    examples = data.take(np.linspace(0, len(data) - 1, count).astype(int))["image"]
    points = np.pad(np.nan_to_num(data.space.to_signal(examples)).reshape(count, -1), [(0, 1), (0, 0)])
    products = points @ points.T
    return float(np.sqrt(np.max(np.add.outer(products.diagonal(), products.diagonal()) - 2 * products)))
