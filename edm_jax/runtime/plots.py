"""Plots, drawn without pyplot so that they need no display and leave a notebook's state alone."""

import io
from typing import Any

import matplotlib
import numpy as np
from etils import epath
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from edm_jax.runtime.files import write_atomically


def save_figure(figure: Figure, path: epath.Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_atomically(path, buffer.getvalue())


def as_pixels(figure: Figure) -> np.ndarray:
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _pooled_by_sigma(records: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The mean loss in each bin of σ over `records`, leaving out bins too thin to mean much."""
    sigmas, losses, counts = np.array([row for r in records for row in r["loss_by_sigma"]]).reshape(-1, 3).T
    levels, bins = np.unique(sigmas, return_inverse=True)
    totals = np.bincount(bins, counts)
    enough = totals >= min(5, totals.max(initial=0))
    return levels[enough], (np.bincount(bins, losses * counts) / totals)[enough]


def plot_loss(records: list[dict[str, Any]], path: epath.Path) -> None:
    """The loss against time, and against σ early and late in the run (as the paper's Figure 5a)."""
    records = [record for record in records if record.get("loss") is not None]
    if not records:
        return
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_time, by_sigma = figure.subplots(1, 2)
    for key, label in (("loss", "training"), ("validation_loss", "held out: EDM's loss, of the averaged weights")):
        if points := [(r["seconds"] / 60, r[key]) for r in records if r.get(key) is not None]:
            by_time.plot(*np.transpose(points), marker=".", markersize=3, label=label)
    by_time.legend()
    by_time.set(xlabel="minutes of training", ylabel="loss", title="Loss against time")
    by_time.set_yscale("log" if all(r["loss"] > 0 for r in records) else "linear")

    tenth = max(1, len(records) // 10)
    for part in [records[:1], records[-tenth:]][: len(records)]:
        by_sigma.plot(*_pooled_by_sigma(part), marker=".", label=f"after {part[-1]['images']:,} images")
    by_sigma.set(xlabel="σ", ylabel="loss", xscale="log", title="Loss against noise level")
    by_sigma.set_ylim(bottom=0)
    by_sigma.legend()
    for axes in (by_time, by_sigma):
        axes.grid(alpha=0.3, which="both")
    save_figure(figure, path)


def plot_curves(panels: dict[str, dict[str, list[tuple[float, float, float]]]], y_name: str, path: epath.Path) -> None:
    """One panel for each x. A curve is a list of (x, y, error bar); only the lowest ten are in the legend."""
    figure = Figure(figsize=(7 * len(panels), 5), layout="constrained")
    for axes, (x_name, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        ranked = sorted(curves, key=lambda label: min(y for _, y, _ in curves[label]))
        styles: list[dict[str, Any]] = [{}] * 10 + [{"color": "0.8", "zorder": 1}] * len(ranked)
        lines = [
            axes.errorbar(*np.transpose(sorted(curves[name])), marker="o", markersize=4, capsize=2, **style)
            for name, style in zip(ranked, styles, strict=False)
        ]
        xs, ys, _ = np.concatenate(list(curves.values())).T
        for values, set_scale, axis in ((xs, axes.set_xscale, axes.xaxis), (ys, axes.set_yscale, axes.yaxis)):
            if values.max() >= 8 * values.min() > 0:
                set_scale("log")
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(NullFormatter())
                axis.set_major_locator(LogLocator(subs=(1, 2, 5) if values.max() < 1000 * values.min() else (1,)))
        axes.set(xlabel=x_name, ylabel=y_name)
        axes.grid(alpha=0.3, which="both")
        if any(ranked):
            for text in axes.legend(lines[:10], ranked[:10], fontsize="small").get_texts():
                text.set_parse_math(False)
    save_figure(figure, path)


def plot_dots(values: dict[str, tuple[float, ...]], x_name: str, path: epath.Path) -> None:
    """One row for each name, with its value and its error bar. Of very many, the lowest sixty."""
    shown = set(sorted(values, key=values.__getitem__)[:60])
    names = [name for name in values if name in shown]
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(names)), layout="constrained")
    axes, (means, errors) = figure.subplots(), np.transpose([values[name] for name in names])
    axes.errorbar(means, range(len(names)), xerr=errors, fmt="o", capsize=3)
    axes.set_yticks(range(len(names)), [name[-60:] for name in names], parse_math=False)
    axes.set_xlabel(x_name, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    save_figure(figure, path)


def _panels(variables: dict[str, dict[str, Any]]) -> tuple[Figure, list[tuple[Any, dict[str, Any]]]]:
    """One for each of the first twelve, under its name."""
    shown = list(variables)[:12]
    columns, rows = min(len(shown), 3), -(-len(shown) // 3)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    return figure, [
        (figure.add_subplot(rows, columns, n + 1, title=name), variables[name]) for n, name in enumerate(shown)
    ]


@matplotlib.rc_context({"text.parse_math": False})
def ensemble_plots(variables: dict[str, dict[str, Any]]) -> dict[str, np.ndarray]:
    """The rank histograms, and any power spectra, as uint8 pictures by name."""
    figure, panels = _panels(variables)
    for axes, scores in panels:
        axes.bar(range(len(scores["ranks"])), scores["ranks"])
        axes.axhline(1 / len(scores["ranks"]), color="black", linestyle="--")
        axes.set(xlabel="members below the truth", ylabel="share of cells")
        axes.locator_params("x", integer=True)
    pictures = {"ranks": as_pixels(figure)}
    if spectra := {name: scores for name, scores in variables.items() if "power" in scores}:
        figure, panels = _panels(spectra)
        for axes, scores in panels:
            axes.loglog(scores["wavenumbers"], scores["true_power"], color="black", label="truth")
            axes.loglog(scores["wavenumbers"], scores["power"], ".-", label="members")
            axes.set(xlabel="cycles a cell", ylabel=f"power in ({scores['units']})²" if scores["units"] else "power")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.legend()
        pictures["spectrum"] = as_pixels(figure)
    return pictures
