"""What a sweep's results come to: a row for each score, one for each setting, and the best of those."""

import collections
import dataclasses
import statistics
from typing import Any, NamedTuple

from edm_jax.evaluation.scoring import ENSEMBLES, PUBLISHED_SAMPLES, is_copying

_COLUMNS = (
    "first_seed", "evaluations", "metric", "value", "kernel_metric", "kernel_value", "samples", "extractor", "weights",
    "computed_in", "key",
)  # fmt: skip


def label_of(axes: dict[str, Any]) -> str:
    return ", ".join(str(value) if name in ("variant", "run") else f"{name} {value}" for name, value in axes.items())


class Point(NamedTuple):
    axes: dict[str, Any]
    # Equal for two points only if their scores are. Empty while another job has yet to train the model.
    key: str
    # Of the model, if its run measured one.
    validation_loss: float | None = None

    def __str__(self) -> str:
        return label_of(self.axes) or "the model's own sampler"


def _mean(rows: list[dict[str, Any]], name: str) -> float | None:
    values = [row[name] for row in rows if row[name] is not None]
    return statistics.fmean(values) if values else None


def _summary(rows: list[dict[str, Any]], metrics: tuple[str, ...]) -> dict[str, Any]:
    values, means = [row["value"] for row in rows], {name: _mean(rows, name) for name in ("kernel_value", *metrics)}
    figures = {
        "evaluations": _mean(rows, "evaluations"),
        "mean": statistics.fmean(values),
        "deviation": statistics.stdev(values) if len(values) > 1 else None,
        "minimum": min(values),
        "seed_ranges": len(values),
    }
    return figures | means | {"is_copying": is_copying(means)}


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What `sweep` gives. Printing it gives the best setting.

    Attributes:
        axes, metrics: the names of what was varied, and of the figures besides the two distances.
        rows: a dict for each score, as in results.csv.
        summary: a dict for each setting, over its ranges of seeds and its training seeds, as in summary.csv.
        missing: the points that other jobs have yet to score.
    """

    axes: tuple[str, ...]
    metrics: tuple[str, ...]
    rows: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    missing: int

    @classmethod
    def of(cls, points: list[Point], records: dict[str, dict[str, Any]]) -> "SweepResult":
        scored = [(point, records[point.key]) for point in points if point.key in records]
        figures = [record["metrics"] | {"validation_loss": point.validation_loss} for point, record in scored]
        metrics = tuple(dict.fromkeys(name for each in figures for name in each if each[name] is not None))
        rows = [
            point.axes | {name: record[name] for name in _COLUMNS} | {name: each.get(name) for name in metrics}
            for (point, record), each in zip(scored, figures, strict=True)
        ]
        # Training seeds are repeats, as ranges of sampling seeds are.
        axes = tuple(axis for axis in (scored[0][0] if scored else points[0]).axes if axis != "seed")
        groups = collections.defaultdict(list)
        for row in rows:
            groups[tuple(row[axis] for axis in axes)].append(row)
        summary = [dict(zip(axes, values, strict=True)) | _summary(group, metrics) for values, group in groups.items()]
        return cls(axes, metrics, rows, summary, len(points) - len(rows))

    @property
    def best(self) -> dict[str, Any]:
        """The setting with the lowest mean. One that copies the training data wins only if all do."""
        return min(self.summary, key=lambda row: (row["is_copying"], row["mean"]))

    @property
    def score_name(self) -> str:
        samples = self.rows[0]["samples"]
        is_comparable = samples == PUBLISHED_SAMPLES or self.rows[0]["extractor"] == ENSEMBLES
        caveat = "" if is_comparable else "; not comparable with published scores"
        return f"{self.rows[0]['metric']} ({samples:,} samples{caveat})"

    def __str__(self) -> str:
        if not self.rows:
            return "No point has been scored yet."
        best = self.best
        spread = f" ± {best['deviation']:.4f}, minimum {best['minimum']:.4f}" if best["seed_ranges"] > 1 else ""
        title = f"Best so far, with {self.missing} points left to other jobs" if self.missing else "Best"
        setting = Point({axis: best[axis] for axis in self.axes}, "")
        copying = sum(row["is_copying"] for row in self.summary)
        caveat = f"\n{copying} of {len(self.summary)} settings copy the training data, and rank last." * bool(copying)
        return f"{title}: {setting}\n{self.score_name}: {best['mean']:.4f}{spread}{caveat}"


def folder_result(points: list[Point], records: dict[str, dict[str, Any]]) -> SweepResult:
    """These points, and then those of earlier sweeps into the folder. What tells them apart becomes further axes."""
    own = {point.key for point in points}
    others = [
        Point(record["axes"], key, record.get("validation_loss")) for key, record in records.items() if key not in own
    ]
    scored = [point for point in points if point.key in records] + others
    if not others:
        return SweepResult.of(points, records)

    def traits(point: Point) -> dict[str, Any]:
        record = records[point.key]
        named = {name: record[name] for name in ("model", "images", "reference", "metric", "samples", "computed_in")}
        sampler = {name: str(value) if isinstance(value, list) else value for name, value in record["sampler"].items()}
        return sampler | named | point.axes

    described = [traits(point) for point in scored]
    differing = [
        name for name in described[0] if len({each[name] for each in described if each.get(name) is not None}) > 1
    ]
    axes = list(dict.fromkeys([*(name for point in scored for name in point.axes), *differing]))
    widened = [
        point._replace(axes={axis: each.get(axis) for axis in axes})
        for point, each in zip(scored, described, strict=True)
    ]
    return SweepResult.of(widened, records)
