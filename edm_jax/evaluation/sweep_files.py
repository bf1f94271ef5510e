"""A sweep's tables, its figure and its best setting, as files. Names in them stay text."""

import collections
import csv
import io
import re
from typing import Any

from etils import epath

from edm_jax.evaluation.score_files import is_score_log, is_tagged_image, read_scores
from edm_jax.evaluation.sweep_result import SweepResult, label_of
from edm_jax.runtime.files import inert, write_atomically, write_record
from edm_jax.runtime.ownership import is_record, list_matches, require_ownership
from edm_jax.runtime.workdirs import require_run_ownership

VERSION = 1
SCORE_LOGS = "results-*.jsonl"
_REPORTS = ("results.csv", "summary.csv", "summary.md", "summary.tex", "best.json", "sweep.png")
_HEX_DIGIT = "[0-9a-f]"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "σ": r"$\sigma$"}
_LATEX |= {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"${c}$" for c in "<>|"} | {"±": r"$\pm$", "[": "{[}", "*": "{*}"}


def _csv(rows: list[dict[str, Any]]) -> bytes:
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text := io.StringIO()).writerows(map(inert, line) for line in lines)
    return text.getvalue().encode()


def _cells(result: SweepResult) -> list[list[str]]:
    """The summary as a paper would print it, under a row of headings."""

    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.4g}"

    def cells(row: dict[str, Any]) -> list[str]:
        axes = ["" if row[axis] is None else str(row[axis]) for axis in result.axes]
        spread = "" if row["deviation"] is None else f" ± {row['deviation']:.2g}"
        score = figure(row["mean"]) + spread + " (copying)" * row["is_copying"]
        return [*axes, figure(row["evaluations"]), score, *(figure(row[name]) for name in others)]

    others = [name for name in ("kernel_value", *result.metrics) if name != "copies_by_chance"]
    others = others if result.rows[0]["kernel_metric"] else others[1:]
    names = [result.rows[0]["kernel_metric"] if name == "kernel_value" else name.replace("_", " ") for name in others]
    lines = [[*result.axes, "evaluations", result.score_name, *names], *map(cells, result.summary)]
    return [[" ".join(cell.split()) for cell in line] for line in lines]


def _markdown(lines: list[list[str]]) -> bytes:
    headings, *rows = ([re.sub(r"([\\`*_\[\]<>|&$~!])", r"\\\1", cell) for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in (headings, ["---"] * len(headings), *rows)).encode()


def _latex(lines: list[list[str]], axes: int) -> bytes:
    headings, *rows = (" & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in line) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{{'l' * axes}{'r' * (len(lines[0]) - axes)}}}"
    return "\n".join([begin, r"\hline", headings, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]).encode()


def _curves(result: SweepResult, x: str, along: tuple[str, ...]) -> dict[str, list[tuple[float, float, float]]]:
    """(x, mean, deviation) for each combination of the axes that do not run `along` the curve."""
    curves = collections.defaultdict(list)
    for row in result.summary:
        label = label_of({axis: row[axis] for axis in result.axes if axis not in along})
        curves[label].append((row[x], row["mean"], row["deviation"] or 0))
    return curves


def _draw(result: SweepResult, path: epath.Path) -> None:
    from edm_jax.runtime.plots import plot_curves, plot_dots  # Slow to import.

    costs, name = ("steps", "tolerance"), result.score_name.replace(" (", "\n(", 1)
    # Snapshots, churn and training settings do not change the evaluations, so the first such axis gets a panel.
    numeric = [a for a in result.axes if a not in costs and all(type(r[a]) in (int, float) for r in result.summary)]
    by_cost = _curves(result, "evaluations", (*costs, "tuned"))
    if not numeric and all(len(curve) == 1 for curve in by_cost.values()):
        return plot_dots({label: curve[0][1:] for label, curve in by_cost.items()}, name, path)
    plot_curves({"evaluations": by_cost} | {axis: _curves(result, axis, (axis,)) for axis in numeric[:1]}, name, path)


def require_sweep_ownership(directory: epath.Path) -> None:
    """Reports are written only after a score is logged. `pictures` and `runs` may also hold files of other names."""
    require_ownership(directory, [SCORE_LOGS], is_score_log, description="a score log")
    logs = list_matches(directory, [SCORE_LOGS])
    is_sweep = is_record(directory / "best.json", "sweep_best") or any(map(read_scores, logs))
    require_ownership(directory, _REPORTS, lambda path: is_sweep, description="a sweep's report")
    images = [f"*-{_HEX_DIGIT * 16}.png"]
    require_ownership(directory / "pictures", images, lambda path: is_sweep or is_tagged_image(path))
    require_ownership(directory / "runs", [])
    for workdir in list_matches(directory / "runs", [f"*-{_HEX_DIGIT * 8}"]):
        require_run_ownership(workdir)


def write_report(result: SweepResult, whole: SweepResult, folder: epath.Path) -> None:
    """The CSV files hold the `whole` folder. The others are this sweep's."""
    if not result.rows:
        return
    write_atomically(folder / "results.csv", _csv(whole.rows))
    write_atomically(folder / "summary.csv", _csv(whole.summary))
    write_atomically(folder / "summary.md", _markdown(cells := _cells(result)))
    write_atomically(folder / "summary.tex", _latex(cells, len(result.axes)))
    best = {"metric": result.score_name, "missing": result.missing, **result.best}
    write_record(folder / "best.json", "sweep_best", VERSION, best)
    _draw(result, folder / "sweep.png")
