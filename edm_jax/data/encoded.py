"""A data set's latents: the files that keep them, and training examples from those."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from edm_jax.data.dataset import Dataset
from edm_jax.data.space import DataSpace


@dataclasses.dataclass(frozen=True)
class LatentFile:
    """Records of one size, each with its checksum. So the file itself shows how far the work has come."""

    path: str
    count: int
    shape: tuple[int, ...]

    @property
    def _record(self) -> np.dtype[np.void]:
        return np.dtype([("checksum", "<u4"), ("label", "<i4"), ("moments", "<f4", self.shape)])

    def sound_records(self) -> int:
        """How many there are before the first that is missing or damaged."""
        if not os.path.exists(self.path):
            return 0
        with open(self.path, "rb") as file:
            for index in range(self.count):
                record = file.read(self._record.itemsize)
                if len(record) < self._record.itemsize or zlib.crc32(record[4:]).to_bytes(4, "little") != record[:4]:
                    return index
        return self.count

    def write(self, first: int, moments: np.ndarray, labels: np.ndarray) -> None:
        """Jobs that write at the same time put the same records in the same places, and none shortens the file."""
        records = np.zeros(len(moments), self._record)
        records["moments"], records["label"] = moments, labels
        records["checksum"] = [zlib.crc32(record.tobytes()[4:]) for record in records]
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            file.seek(first * self._record.itemsize)
            file.write(records.tobytes())

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self._record, "r", shape=self.count)


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Reads like a data set of `space`. Any mirror images come after all the others."""

    dataset: Dataset
    # The records of each `LatentFile`.
    files: Sequence[np.ndarray]
    # That of a latent model.
    codec: Any

    @functools.cached_property
    def space(self) -> DataSpace:
        return dataclasses.replace(self.dataset.space, codec=self.codec).of_signals

    def __len__(self) -> int:
        return len(self.files) * len(self.dataset)

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        files, rows = np.divmod(indices, len(self.dataset))
        records = np.stack([self.files[file][row] for file, row in zip(files, rows, strict=True)])
        examples = {"image": self.codec.scaled(records["moments"])}
        if self.dataset.class_names:
            examples["label"] = records["label"] if self.dataset.labels is None else self.dataset.labels[rows]
        if self.dataset.conditions:
            examples["condition"] = self.dataset.conditions.take(rows)["image"]
        return examples
