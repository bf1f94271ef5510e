"""Samples in the kind of file that their data came in: PNG or .npy for each, or one NetCDF or CSV file for all."""

import io
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from edm_jax.cli.table_file import format_table
from edm_jax.data import pixels
from edm_jax.data.labelled import make_xarray_dataset, xarray
from edm_jax.data.space import DataSpace
from edm_jax.inference.columns import Column
from edm_jax.inference.inputs import Inputs, rows_for
from edm_jax.inference.pictures import picture_of
from edm_jax.runtime.background import open_task_queue
from edm_jax.runtime.cluster import is_first_process
from edm_jax.runtime.files import write_atomically
from edm_jax.runtime.pictures import save_png

GRID, NETCDF, TABLE = "grid.png", "samples.nc", "samples.csv"
_GRID_IMAGES, _GRID_SIDE, _PLOTTED = 256, 256, 16


def one_file_for(space: DataSpace) -> str | None:
    if space.metadata and space.metadata.format == "netcdf":
        xarray(NETCDF, "netCDF4")
        return NETCDF
    return None if space.size else TABLE


def _save(folder: epath.Path, name: str, sample: np.ndarray) -> None:
    if sample.dtype == np.uint8 and sample.shape[-1] in (1, 3):
        save_png(folder / f"{name}.png", sample, durable=False)
    else:
        np.save(buffer := io.BytesIO(), sample)
        write_atomically(folder / f"{name}.npy", buffer.getvalue(), durable=False)


def _for_the_grid(sample: np.ndarray, shown: list[np.ndarray], space: DataSpace) -> list[np.ndarray]:
    """Photographs at their own size are shrunk, and all get the size of the first."""
    if not space.is_pixels:
        return [sample] * (len(shown) < _PLOTTED and (not shown or sample.shape == shown[0].shape))
    shrink = max(1, max(sample.shape[:2]) / max(_GRID_SIDE, *(space.tile or space.size)))
    height, width = shown[0].shape[:2] if shown else (max(1, round(side / shrink)) for side in sample.shape[:2])
    return [pixels.fit(sample, height, width)]


def write_each(folder: epath.Path, names: Iterable[str], batches: Iterable[Any], space: DataSpace | None) -> None:
    """In a cluster, the processes take turns. With a `space` to picture them in, the first also draws a grid."""
    indexed_names = enumerate(names)
    shown: list[np.ndarray] = []

    def write_batch(batch: Any) -> None:
        for sample in batch:
            index, name = next(indexed_names)
            if index % jax.process_count() == jax.process_index():
                _save(folder, name, sample)
            if space and index < _GRID_IMAGES:
                shown.extend(_for_the_grid(sample, shown, space))

    with open_task_queue() as submit:
        for batch in batches:
            submit(write_batch, batch)
    if space and is_first_process():
        save_png(folder / GRID, picture_of(np.stack(shown), space))


def _classes(inputs: Inputs, space: DataSpace) -> np.ndarray | None:
    if not space.classes:
        return None
    count, labels = len(inputs["seeds"]), inputs["labels"]
    # The last name is that of the label −1.
    return np.array([*space.class_names, ""])[labels[rows_for(np.arange(count), len(labels), count)]]


def _netcdf(samples: np.ndarray, inputs: Inputs, space: DataSpace) -> bytes:
    """Along `sample`, or for several inputs along theirs and `member`."""
    column = next((each for each in inputs.values() if isinstance(each, Column) and len(each) > 1), None)
    index = column.index if column else None
    own = "input" if index is None else index.name
    leading = {own: len(column), "member" if own != "member" else "draw": -1} if column else {"sample": -1}
    dataset = make_xarray_dataset(samples.reshape(*leading.values(), *samples.shape[1:]), space, list(leading))
    for name, values in {"seed": np.asarray(inputs["seeds"]), "label": _classes(inputs, space)}.items():
        if values is not None:
            dataset.coords[name] = list(leading), values.reshape(*leading.values())
    if index is not None:
        dataset.coords[own] = index.variable
        dataset[own].attrs.pop("bounds", None)
    with tempfile.TemporaryDirectory() as folder:
        dataset.to_netcdf(path := Path(folder, NETCDF), engine="netcdf4")
        return path.read_bytes()


def write_all(path: epath.Path, inputs: Inputs, batches: Iterable[Any], space: DataSpace) -> None:
    samples = np.concatenate(list(batches))
    if is_first_process():
        write_atomically(
            path,
            _netcdf(samples, inputs, space)
            if path.name == NETCDF
            else format_table(samples, inputs, space, _classes(inputs, space)),
        )
        save_png(path.parent / GRID, picture_of(samples, space))
