"""Samples as a picture that suits them: scatter plots of tables, lines of series, maps of fields, slices of volumes."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from edm_jax.data.form import Form
from edm_jax.runtime.plots import as_pixels

_WIDTH = 11
_MOST_COLUMNS, _MOST_CHANNELS, _MOST_PANELS = 5, 4, 16


def _labels(form: Form) -> list[str]:
    return [f"{name} ({units})" if units else name for name, units in form.channels]


def _axis(form: Form, axis: int, length: int) -> tuple[str, np.ndarray | None]:
    """Its name, and its coordinate if that is known."""
    if not form.metadata:
        return "", None
    coordinate = form.metadata.along(name := form.metadata.dims[axis])
    is_usable = coordinate and coordinate.array.dtype.kind in "iuf" and len(coordinate.array) == length > 1
    return name, coordinate.array if coordinate and is_usable else None


def _scatter_plots(samples: np.ndarray, form: Form, data: np.ndarray | None) -> Figure:
    labels = _labels(form)[:_MOST_COLUMNS]
    figure = Figure(figsize=(2 + 1.7 * len(labels),) * 2, layout="constrained")
    grid = figure.subplots(len(labels), len(labels), squeeze=False, sharex="col")
    sets = ([] if data is None else [("data", "0.6", data)]) + [("samples", "C0", samples)]
    for (row, column), axes in np.ndenumerate(grid):
        axes.set_visible(column <= row)
        axes.locator_params(nbins=3)
        axes.set(xlabel=labels[column] * (row == len(labels) - 1), ylabel=labels[row] * (column == 0 < row))
        for name, colour, rows in sets:
            if row != column:
                axes.plot(rows[:, column], rows[:, row], ".", color=colour, markersize=2, alpha=0.6)
            elif len(present := rows[:, column][~np.isnan(rows[:, column])]):
                axes.hist(np.float64(present), 30, density=True, color=colour, alpha=0.6, label=name)
                axes.set_yticks([])
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right")
    return figure


def _lines(samples: np.ndarray, form: Form) -> Figure:
    samples, labels = samples[:8], _labels(form)[:_MOST_CHANNELS]
    name, places = _axis(form, 0, samples.shape[1])
    figure = Figure(figsize=(_WIDTH, 1 + 1.1 * len(samples)), layout="constrained")
    grid = figure.subplots(len(samples), len(labels), squeeze=False, sharex=True, sharey="col")
    for (row, channel), axes in np.ndenumerate(grid):
        axes.plot(np.arange(samples.shape[1]) if places is None else places, samples[row, :, channel], linewidth=0.8)
        axes.set(title=labels[channel] * (row == 0), xlabel=name * (row == len(samples) - 1))
    return figure


def _planes(samples: np.ndarray, form: Form) -> list[tuple[np.ndarray, tuple[int, int]]]:
    """Fields, or the three middle slices of volumes, each with the axes that it runs along."""
    if samples.ndim == 4:
        return [(sample, (0, 1)) for sample in samples]
    cuts = enumerate([(1, 2), (0, 2), (0, 1)] * len(samples))
    return [(samples[n // 3].take(samples.shape[n % 3 + 1] // 2, axis=n % 3), kept) for n, kept in cuts]


def _show(axes: Any, plane: np.ndarray, kept: tuple[int, int], form: Form, **colours: Any) -> Any:
    (y_name, y), (x_name, x) = (_axis(form, axis, length) for axis, length in zip(kept, plane.shape, strict=True))
    axes.set(facecolor="0.8", box_aspect=np.clip(plane.shape[0] / plane.shape[1], 1 / 16, 4))
    if x is None or y is None:
        axes.set(xticks=[], yticks=[])
        return axes.imshow(plane, aspect="auto", interpolation="nearest", **colours)
    axes.set(xlabel=x_name, ylabel=y_name)
    axes.tick_params(labelsize="x-small")
    if len(form.size) == 2:
        axes.label_outer()
    # Longitudes may jump by 360 on the way.
    return axes.pcolormesh(np.unwrap(x, period=360) if "lon" in x_name else x, y, plane, **colours)


def _maps(samples: np.ndarray, form: Form) -> Figure:
    labels, is_volume = _labels(form)[:_MOST_CHANNELS], samples.ndim == 5
    aspect = np.clip(samples.shape[-2] / samples.shape[-3], 1 / 4, 16)
    columns = 6 if is_volume else int(np.clip(round(4 / math.sqrt(aspect)), 1, 8))
    rows = max(1, min(_MOST_PANELS // columns, 6) // len(labels))
    planes = _planes(samples[:_MOST_PANELS], form)[: rows * columns]
    columns, rows = min(columns, len(planes)), math.ceil(len(planes) / columns)
    height = rows * (min(0.85 * _WIDTH / columns / aspect, 5) + 0.15) + 0.7
    figure = Figure(figsize=(_WIDTH, height * len(labels)), layout="constrained")
    for channel, part in enumerate(figure.subfigures(len(labels), squeeze=False).flat):
        grid, values = part.subplots(rows, columns, squeeze=False), np.float64(samples[:_MOST_PANELS, ..., channel])
        low, high = np.nanpercentile(values, [0.2, 99.8]) if np.isfinite(values).any() else (0, 1)
        for axes, (plane, kept) in zip(grid.flat, planes, strict=False):
            shown = _show(axes, plane[..., channel], kept, form, vmin=low, vmax=high)
        for axes in grid.flat[len(planes) :]:
            axes.set_visible(False)
        part.colorbar(shown, ax=grid, label=labels[channel], pad=0.01, aspect=30)
    return figure


@matplotlib.rc_context({"text.parse_math": False})
def plotted(samples: np.ndarray, form: Form, data: np.ndarray | None = None) -> np.ndarray:
    """uint8 pixels, of the first samples and their first channels. A table's are shown over rows of its `data`."""
    if samples.ndim == 2:
        return as_pixels(_scatter_plots(samples, form, data))
    return as_pixels(_lines(samples, form) if samples.ndim == 3 else _maps(samples, form))
