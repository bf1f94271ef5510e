"""Examples that are already in an array: in memory, in .npy and .npz files, or in the package."""

import contextlib
import os
import zlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from edm_jax.data.account import Account
from edm_jax.data.axes import as_examples
from edm_jax.data.source import Options, Record, Source
from edm_jax.errors import UserError
from edm_jax.runtime.files import reading

SUFFIXES = (".npy", ".npz")
_KEYS = {
    "images": ("images", "image", "data", "x", "arr_0", "x_train", "train_images"),
    "labels": ("labels", "label", "classes", "y", "arr_1", "y_train", "train_labels"),
    "conditions": ("conditions", "condition"),
    "class_names": ("class_names",),
}
# The held-out examples of a file that has splits, and their classes.
_HELD_OUT_KEYS = [
    (pattern.format(split), labels.format(split))
    for split in ("val", "valid", "validation", "test")
    for pattern, labels in (("x_{}", "y_{}"), ("{}_images", "{}_labels"))
]
_MAX_NPZ_BYTES = 32 * 2**30


def array_record(example: np.ndarray, label: int) -> Record:
    """uint8 of two spatial axes is pixels. All else is in units of its own, as floats that lose nothing. A masked value is NaN."""
    if example.dtype == np.uint8 and example.ndim == 3 and not np.ma.is_masked(example):
        values = np.array(example, order="C")
    else:
        values = np.array(example, np.float32 if np.can_cast(example.dtype, np.float32) else np.float64, order="C")
        if np.ma.is_masked(example):
            values[np.ma.getmaskarray(example)] = np.nan
    return Record(values, label, zlib.crc32(values.data))


class ArraySource(Source):
    def __init__(self, array: np.ndarray, name: str, options: Options, account: Account | None = None) -> None:
        super().__init__(account)
        are_vectors = options.is_condition and not options.like and array.ndim <= 2
        # `data.axes` describes the examples, and their conditions only if those have as many axes.
        axes = "" if options.is_condition and len(options.axes) != array.ndim else options.axes
        axes = "nc"[: array.ndim] if are_vectors else axes
        # Pairing compares such a field's proportions with its example's, which settles what its shape does not.
        if options.is_condition and not (axes or options.like) and array.ndim == 3 and array.shape[2] > 4:
            axes = "nhw"
        self._array, self._name = as_examples(array, axes, name, options.like), name
        self.has_implicit_channel = self._array.ndim > array.ndim
        self._file = array.filename if isinstance(array, np.memmap) else None
        # A plain view of a mapped file is far quicker to index.
        self._array = np.asarray(self._array) if self._file else self._array
        self.streams = self._file is not None
        self._file_bytes = os.path.getsize(self._file) if self._file and os.path.exists(self._file) else 0

    def _has_shrunk(self) -> bool:
        """A mapped file that was deleted or moved is still whole."""
        with contextlib.suppress(FileNotFoundError):
            return self._file is not None and os.path.getsize(self._file) < self._file_bytes
        return False

    def __len__(self) -> int:
        return len(self._array)

    def name(self, index: int) -> str:
        return f"example {index} of {self._name}"

    def read(self, index: int) -> Record:
        # Reading a mapped file past its end would kill the process.
        if self._has_shrunk():
            raise UserError(f"{self._name} has changed since it was checked. Put the earlier data back to go on.")
        return array_record(self._array[index], self.label(index))

    def read_block(self, rows: range) -> np.ndarray:
        """Returns consecutive rows of a table, as `read` gives each."""
        return array_record(self._array[rows.start : rows.stop], 0).image


def _roles(arrays: Mapping[str, Any], name: str) -> dict[str, str]:
    """The key of each array that has a use."""
    if len(arrays) == 1:
        return {"images": next(iter(arrays))}
    keys = {str(key).lower(): key for key in arrays}
    roles = {role: found[0] for role, known in _KEYS.items() if (found := [keys[k] for k in known if k in keys])}
    if "images" not in roles:
        held = ", ".join(map(str, arrays)) or "nothing"
        raise UserError(f"{name} holds {held}. Call the data `images`, and any classes `labels`.")
    return roles


def _as_array(values: Any, name: str) -> np.ndarray:
    with reading(name, "an array of one shape"):
        # Stacking a list in the usual way would drop its masks.
        has_masks = isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values))
        return np.ma.stack(values) if has_masks else np.asanyarray(values)


def open_arrays(arrays: Mapping[str, Any], name: str, options: Options) -> Source:
    roles = _roles(arrays, name)
    unknown = [str(key) for key in arrays if key not in roles.values()]
    # A file may hold what other programs need. A dict was made for this call.
    if unknown and not isinstance(arrays, np.lib.npyio.NpzFile):
        raise UserError(f"The data has the key {unknown[0]!r}, which has no use. The keys are {', '.join(_KEYS)}.")
    keys = {key.lower(): key for key in unknown}
    held_out = [(keys[images], keys.get(labels, "")) for images, labels in _HELD_OUT_KEYS if images in keys]
    if options.held_out and held_out:
        images, labels = held_out[0]
        kept = {"images": images, "labels": labels, "class_names": roles.get("class_names", "")}
        roles = {role: key for role, key in kept.items() if key}
    source = ArraySource(_as_array(arrays[roles["images"]], name), name, options)
    source.account.has_splits = bool(held_out)
    of_splits = [key for pair in held_out for key in pair if key]
    source.account.pass_over("held out", *of_splits)
    source.account.pass_over(f"not called {', '.join(_KEYS)}", *(key for key in unknown if key not in of_splits))
    if options.labels and "labels" in roles:
        source.labelled(arrays[roles["labels"]], arrays[roles["class_names"]] if "class_names" in roles else (), name)
    if "conditions" in roles:
        title = f"the conditions of {name}"
        source.conditions = ArraySource(
            _as_array(arrays[roles["conditions"]], title), title, Options(axes=options.axes, is_condition=True)
        )
    return source


def open_array_file(path: Path, options: Options) -> Source:
    """A .npy file is mapped, not loaded. Its classes may lie beside it, in NAME.labels.npy."""
    with reading(path, "a NumPy file of numbers"):
        stored = np.load(path, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            beside = path.with_suffix(".labels.npy")
            arrays = {"images": stored} | ({"labels": np.load(beside)} if beside.exists() else {})
            return open_arrays(arrays, str(path), options)
        with stored:
            if sum(member.file_size for member in stored.zip.infolist()) > _MAX_NPZ_BYTES:
                raise UserError(f"{path} unpacks to more than 32 GiB. Save it as .npy, which is read as needed.")
            return open_arrays(stored, str(path), options)


def open_builtin(name: str, options: Options) -> Source:
    if name != "fashion-mnist":
        raise UserError(f"There is no built-in data set {name}. The only one is builtin:fashion-mnist.")
    with resources.as_file(resources.files("edm_jax.data") / "fashion_mnist.npz") as path:
        return open_array_file(path, options)
