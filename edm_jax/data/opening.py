"""From any name of a data source to the reader of its kind."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from edm_jax.data import arrays, classic
from edm_jax.data.files import ArrayFiles, ImageFiles
from edm_jax.data.labelled import is_labelled
from edm_jax.data.source import Options, Source
from edm_jax.data.sources import netcdf, tables
from edm_jax.data.survey import survey_of
from edm_jax.errors import UserError
from edm_jax.runtime.cluster import first_then_all, share
from edm_jax.runtime.files import PathLike, as_path, is_local, is_path

Data: TypeAlias = PathLike | np.ndarray | Mapping[str, Any]


def absolute_source(source: str) -> str:
    """The same source, named so that it is found from any working directory."""
    is_file = source and is_local(source) and not source.startswith(("tfds:", "builtin:", "hf:"))
    return os.fspath(as_path(source)) if is_file else source


def title_of(data: Data) -> str:
    return os.fspath(data) if is_path(data) else "the array"


def _open_path(path: Path, options: Options) -> Source:
    if not path.is_dir() and path.suffix.lower() in arrays.SUFFIXES:
        return arrays.open_array_file(path, options)
    if not path.is_dir() and path.name.lower().endswith(classic.TAR_SUFFIXES):
        return classic.open_cifar_archive(path, options)
    if not path.is_dir() and path.suffix.lower() in tables.SUFFIXES:
        return tables.open_table(path, options)
    if any((path / name).is_file() for name in ("zarr.json", ".zgroup")):
        return netcdf.open_files([path], options)
    survey = survey_of(path, options.held_out)
    if survey.kind == "netcdf":
        return netcdf.open_files([Path(survey.place(name)) for name in survey.names], options, survey.account)
    if survey.kind == "parquet":
        from edm_jax.data.parquet import ParquetImages  # Slow to import.

        return ParquetImages(survey, options)
    readers = {"images": ImageFiles, "arrays": ArrayFiles, "cifar": classic.open_cifar, "idx": classic.open_idx}
    return readers[survey.kind](survey, options)  # type: ignore[operator]


def _open(data: Data, options: Options) -> Source:
    if is_labelled(data):
        return netcdf.open_xarray(data, options)
    if not is_path(data):
        return arrays.open_arrays(data if isinstance(data, Mapping) else {"images": data}, options.title, options)
    if not (name := os.fspath(data)):
        raise UserError("No data is set. Give data.source a folder or ZIP file of images, a NumPy file, or tfds:NAME.")
    if name.startswith("builtin:"):
        return arrays.open_builtin(name.removeprefix("builtin:"), options)
    # Hugging Face's data sets have a dataset_info.json too.
    if name.startswith("tfds:") or all((as_path(name) / f).exists() for f in ("dataset_info.json", "features.json")):
        from edm_jax.data.tfds import TfdsImages  # Slow to import.

        return TfdsImages(name.removeprefix("tfds:") if name.startswith("tfds:") else absolute_source(name), options)
    if not is_local(name):
        raise UserError(f"Only a prepared data set can be read from {name}. Make one with --mode=prepare.")
    return _open_path(Path(name).expanduser(), options)


def open_source(data: Data, options: Options) -> Source:
    """Lists the examples. None is checked yet."""
    source = first_then_all(lambda: _open(data, options))
    if len(counts := set(share(len(source)))) > 1:
        found = " or ".join(map(str, sorted(counts)))
        raise UserError(f"{title_of(data)} differs between the hosts: they find {found} examples.")
    if (options.variables or options.given) and not source.metadata:
        raise UserError(f"{title_of(data)} has no named variables, so data.variables and data.given cannot be set.")
    if not len(source):
        raise UserError(f"{title_of(data)} holds no examples.")
    source.resize_method = options.resize_method
    return source
