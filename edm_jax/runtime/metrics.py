"""A run's log: metrics.jsonl."""

import json
import math
from typing import Any

import numpy as np
from etils import epath

from edm_jax.runtime.files import append_line, is_local, read_lines, write_atomically

# Edges of the bins in which the loss is recorded against σ: four to a decade.
SIGMA_EDGES = 10 ** (np.arange(-12, 11) / 4)
_LATEST = 10


def loss_by_sigma(sigmas: np.ndarray, losses: np.ndarray) -> list[list[float]]:
    """[σ at the bin's centre, mean loss, examples] for each bin that has any."""
    counts, _ = np.histogram(sigmas, SIGMA_EDGES)
    sums = np.bincount(np.digitize(sigmas, SIGMA_EDGES), losses, len(SIGMA_EDGES) + 1)[1:-1]
    centres = np.sqrt(SIGMA_EDGES[1:] * SIGMA_EDGES[:-1])
    return [
        [float(f"{c:.4g}"), float(f"{s / n:.5g}"), int(n)] for c, s, n in zip(centres, sums, counts, strict=True) if n
    ]


def _as_lines(records: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class MetricsLog:
    """Entries past `images` belong to steps that will be taken again, and go.

    A bucket's objects cannot grow. There the whole file is written only to `keep` it, and a second has the latest lines.
    """

    def __init__(self, workdir: epath.Path, images: int) -> None:
        self._path = workdir / "metrics.jsonl"
        self.records = [record for record in read_lines(self._path) if record["images"] <= images]
        write_atomically(self._path, _as_lines(self.records))
        self._written = len(self.records)

    def write(self, record: dict[str, Any]) -> None:
        """A line that cannot be written now is written before the next."""
        # JSON has no NaN.
        self.records.append(
            {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        )
        if not is_local(self._path):
            write_atomically(self._path.with_name("metrics-latest.jsonl"), _as_lines(self.records[-_LATEST:]))
            return
        for waiting in self.records[self._written :]:
            append_line(self._path, waiting)
            self._written += 1

    def keep(self) -> None:
        """Before a checkpoint, whose lines will not be made again."""
        if not is_local(self._path) and len(records := list(self.records)) > self._written:
            write_atomically(self._path, _as_lines(records))
            self._written = len(records)
