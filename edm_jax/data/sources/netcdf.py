"""NetCDF files, Zarr stores and xarray's own objects, whose variables become channels."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from edm_jax.data.account import Account, listed
from edm_jax.data.alignment.grids import Match, align_grid
from edm_jax.data.arrays import array_record
from edm_jax.data.form import Form
from edm_jax.data.labelled import decode_time, has_time_units, xarray
from edm_jax.data.metadata import Metadata
from edm_jax.data.source import Options, Record, Source
from edm_jax.data.sources import cf, chunks
from edm_jax.data.sources.dimensions import assign_roles
from edm_jax.errors import UserError, suggestion
from edm_jax.runtime.files import reading

_FORMATS = "NetCDF or Zarr data"
# Up to this size, the variables are read at once and kept.
MAX_IN_MEMORY_BYTES = 2**26


def _select_groups(groups: Mapping[str, Any], names: Sequence[str], title: str) -> Any:
    """Returns the root group, to which the groups in `names`, such as output/t2m, add their variables by path."""
    root, paths = groups["/"], {f"{path[1:]}/{name}": path for path in groups if path != "/" for name in groups[path]}
    max_rank = max((each.ndim for each in root.data_vars.values()), default=0)
    if not names and (
        hidden := [name for name, path in paths.items() if groups[path][Path(name).name].ndim >= max_rank]
    ):
        raise UserError(
            f"{title} has groups, with the variables {listed([*hidden, *root], 12)}. Choose with data.variables."
        )
    selected = {paths[name] for name in names if name in paths}
    ancestors = {str(parent) for path in selected for parent in PurePosixPath(path).parents}
    for path in sorted((selected | ancestors) - {"/"}):
        group = groups[path].rename_vars({name: f"{path[1:]}/{name}" for name in groups[path]})
        with reading(title, "data whose groups share their dimensions"):
            root = root.merge(group, join="exact", compat="override")
    return root.assign_attrs(variable_paths=[*root, *paths])


def _get_variable(dataset: Any, name: str, title: str) -> Any:
    """Returns the variable `name`, which may be one that xarray derives, such as time.month."""
    try:
        # samples.nc has no groups.
        variable = dataset.get(name.replace("/", "_"), None)
        variable = (dataset[name] if variable is None else variable).variable
    except (KeyError, AttributeError):
        known = list(dict.fromkeys(dataset.attrs["variable_paths"]))
        raise UserError(
            f"{title} has no variable {name!r}.{suggestion(name, known)} It has {listed(known, 12)}."
        ) from None
    if variable.dtype.kind not in "biuf":
        raise UserError(f"{name} in {title} holds {variable.dtype}, and not numbers. Of a date, take {name}.month.")
    return variable


def _choose_variables(dataset: Any, options: Options, title: str, account: Account) -> Sequence[str]:
    bounds = {each.attrs.get("bounds") for each in dataset.variables.values()}
    unused = [
        name for name in dataset if name not in (*options.given, *bounds) and not name.endswith(("_bnds", "_bounds"))
    ]
    # One of lower rank describes the grid, or has one number for each example.
    max_rank = max((dataset[name].ndim for name in unused), default=0)
    names = [name for name in unused if dataset[name].ndim == max_rank]
    if requested := options.variables_among(names):
        return requested
    others = [name for name in unused if name not in names and dataset[name].ndim]
    if len(names) != 1:
        raise UserError(
            f"{title} has the variables {listed([*names, *others], 12) or 'none'}. Choose with data.variables."
        )
    account.pass_over("not in data.variables", *others)
    return names


class _FileExamples(Source):
    """The examples of one data set. A variable that lacks a dimension is the same all along it."""

    metadata: Metadata

    def __init__(self, stored: Any, title: str, options: Options, account: Account) -> None:
        super().__init__(account)
        dataset = stored.assign(
            {name: decode_time(each) for name, each in stored.variables.items() if has_time_units(each)}
        )
        names, kinds = _choose_variables(dataset, options, title, account), cf.get_coordinate_kinds(dataset)
        self.title, self.variables = title, {name: _get_variable(dataset, name, title) for name in names}
        example_dims, spatial_dims = assign_roles(dataset, self.variables, kinds, options, title)
        flat = [name for name, each in self.variables.items() if not set(spatial_dims) <= set(each.dims)]
        if flat and not options.is_condition:
            raise UserError(
                f"{flat[0]} in {title} does not run along {listed(spatial_dims)}. It can be one of data.given."
            )
        self.metadata = cf.make_metadata(stored, self.variables, kinds, example_dims, spatial_dims)
        self.size = tuple(dataset.sizes[dim] for dim in spatial_dims)
        self._example_sizes = {dim: dataset.sizes[dim] for dim in example_dims}
        self._validity = {name: cf.get_validity(each) for name, each in self.variables.items()}
        if len(example_dims) == 1 and example_dims[0] in stored.coords:
            self.index = stored[example_dims[0]].reset_coords(drop=True)
        self.keys = self._read_keys(dataset, kinds)

    def _read_keys(self, dataset: Any, kinds: Mapping[str, str]) -> dict[str, np.ndarray]:
        """Returns one coordinate for each dimension that counts examples: dates, or else its index, or else text."""
        keys = {}
        key_dims: list[tuple[str, ...]] = [(dim,) for dim in self._example_sizes]
        for dims in key_dims or [()]:
            candidates = [each for each in dataset.coords.values() if each.dims == dims]
            dates = [each for each in candidates if cf.holds_dates(each) and "reference" not in each.name]
            dates.sort(key=lambda each: (each.name not in dims, each.name != "time"))
            others = [each for each in candidates if each.name in dims or (dims and each.dtype.kind in "OSU")]
            # A stacked dimension has a key for each of its levels.
            levels = dataset.get_index(dims[0]).names if dims else ()
            best = [*dates, *sorted(others, key=lambda each: each.name not in dims)][:1]
            for each in [dataset[level] for level in levels] if len(levels) > 1 else best:
                name = "time" if cf.holds_dates(each) and "time" not in keys else each.name
                values = each.variable.set_dims(self._example_sizes).values.ravel()
                # Nanoseconds would become integers.
                keys[name] = (values.astype("M8[us]") if values.dtype.kind == "M" else values).astype(object)
        return keys

    def __len__(self) -> int:
        return math.prod(self._example_sizes.values())

    def name(self, index: int) -> str:
        return f"example {index} of {self.title}"

    def read(self, index: int) -> Record:
        position = map(int, np.unravel_index(index, tuple(self._example_sizes.values())))
        selection, spatial_dims = dict(zip(self._example_sizes, position, strict=True)), self.metadata.dims
        channels, note = [], ""
        for described in self.metadata.variables:
            with reading(self.title, _FORMATS):
                example = self.variables[described.name].isel(selection, missing_dims="ignore")
                values = example.values
            low, high, unwritten = self._validity[described.name]
            is_invalid = (values < low) | (values > high) | (values == unwritten)
            if is_invalid.any():
                note = "Values outside the valid range, and unwritten ones, are missing"
            order = [dim for dim in (*spatial_dims, *dict(described.levels)) if dim in example.dims]
            values = np.where(is_invalid, np.float32("nan"), values).transpose(example.get_axis_num(order))
            values = values.reshape(*(example.sizes.get(dim, 1) for dim in spatial_dims), -1)
            channels.append(np.broadcast_to(values, (*self.size, described.channels)))
        return array_record(np.concatenate(channels, axis=-1), 0)._replace(note=note)


def _cache_variables(files: Sequence[_FileExamples]) -> bool:
    """Loads small data, and decompresses large data whose chunks span examples. Returns whether the data is large."""
    is_large = sum(each.nbytes for file in files for each in file.variables.values()) > MAX_IN_MEMORY_BYTES
    cached = [
        (file, name, variable)
        for file in files
        for name, variable in file.variables.items()
        if not is_large or chunks.has_shared_chunks(variable, file.metadata.example_dims)
    ]
    # Each variable starts at a multiple of 8 bytes.
    offsets = [0, *itertools.accumulate(8 * math.ceil(variable.nbytes / 8) for _, _, variable in cached)]
    scratch = chunks.allocate_scratch(offsets[-1], files[0].title) if is_large and offsets[-1] else None
    for (file, name, variable), offset in zip(cached, offsets, strict=False):
        with reading(file.title, _FORMATS):
            file.variables[name] = (
                variable.compute() if scratch is None else chunks.copy_by_chunks(variable, scratch[offset:])
            )
    return is_large


class NetcdfExamples(Source):
    """The examples of one or more data sets in turn, all on the grid of the first."""

    def __init__(self, datasets: Mapping[str, Any], options: Options, account: Account) -> None:
        super().__init__(account)
        (title, dataset), *others = datasets.items()
        first = _FileExamples(dataset, title, options, account)
        form = Form((*first.size, len(first.metadata.channels)), metadata=first.metadata)
        options = options._replace(variables=tuple(first.variables), expected=form)
        files = [first, *(_FileExamples(dataset, title, options, account) for title, dataset in others)]
        for file in files:
            if file.size != first.size:
                raise UserError(
                    f"{file.title} has {file.size} cells along {listed(first.metadata.dims)}, and {title} {first.size}."
                )
        self.streams = _cache_variables(files)
        self._parts = [first, *(align_grid(file, first.metadata, Match.SAME_GRID) for file in files[1:])]
        self._starts = [0, *itertools.accumulate(map(len, files))]
        # A scalar that differs between the files, such as a date, describes their examples and not the variable.
        varying = {
            each.name
            for file in files
            for each in {*file.metadata.coordinates} ^ {*first.metadata.coordinates}
            if not each.dims
        }
        coordinates = tuple(
            each
            for each in first.metadata.coordinates
            if each.name not in varying or each.kind in ("Z", "grid_mapping")
        )
        self.metadata = dataclasses.replace(first.metadata, coordinates=coordinates)
        shared_names = [name for name in first.keys if all(name in file.keys for file in files)]
        self.keys = {name: np.concatenate([file.keys[name] for file in files]) for name in shared_names}
        self.index = None if others else first.index
        if others and len(self) == len(files):
            self.stems = [Path(file.title).stem for file in files]
            self.keys = {name: values for name, values in self.keys.items() if len(set(values)) > 1}

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[Source, int]:
        part_index = bisect.bisect(self._starts, index) - 1
        return self._parts[part_index], index - self._starts[part_index]

    def name(self, index: int) -> str:
        part, row = self._locate(index)
        return part.name(row)

    def read(self, index: int) -> Record:
        part, row = self._locate(index)
        return part.read(row)


def _open_groups(groups_by_title: Mapping[str, Mapping[str, Any]], options: Options, account: Account) -> Source:
    names = [*options.variables_among(()), *options.given]
    datasets = {title: _select_groups(groups, names, title) for title, groups in groups_by_title.items()}
    source = NetcdfExamples(datasets, options, account)
    if (metadata := source.metadata) and not options.expected:
        along = (
            f"Examples run along {' and '.join(metadata.example_dims)}, and each has"
            if metadata.example_dims
            else "The example has"
        )
        variable_names = listed([variable.name for variable in metadata.variables], 12)
        account.note(f"{along} {variable_names}" + f" over {', '.join(metadata.dims)}" * bool(metadata.dims))
    if options.given:
        condition_options = Options(
            variables=options.given, is_condition=True, partner_metadata=metadata, shares_file=True
        )
        source.conditions = NetcdfExamples(datasets, condition_options, Account())
    return source


def open_xarray(data: Any, options: Options) -> Source:
    """Opens an xarray DataArray, Dataset or DataTree."""
    if hasattr(data, "subtree"):
        groups = {node.path: node.to_dataset() for node in data.copy().subtree}
    else:
        groups = {"/": data if hasattr(data, "data_vars") else data.to_dataset(name=data.name or "data")}
    return _open_groups({options.title: groups}, options, Account())


def open_files(paths: Sequence[Path], options: Options, account: Account | None = None) -> Source:
    """Opens NetCDF files or a Zarr store. Packed values are unpacked, and missing ones become NaN."""
    groups = {}
    try:
        for path in paths:
            engine = "zarr" if path.is_dir() else "netcdf4"
            library = xarray(str(path), {"zarr": "zarr", "netcdf4": "netCDF4"}[engine])
            with reading(path, _FORMATS):
                groups[str(path)] = library.open_groups(
                    path, engine=engine, cache=False, decode_times=False, decode_timedelta=False
                )
        return _open_groups(groups, options, account or Account())
    finally:
        # An open file could not be written again. xarray reopens one when it is read.
        for dataset in itertools.chain.from_iterable(each.values() for each in groups.values()):
            dataset.close()
