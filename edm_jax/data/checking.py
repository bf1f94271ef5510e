"""The one pass over a source that finds bad examples and measures the good ones, before any training."""

import collections
import dataclasses
import hashlib
import math
import os
import zlib
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from edm_jax.data.arrays import ArraySource
from edm_jax.data.codecs import Codec, Pixels
from edm_jax.data.conditions import Classes
from edm_jax.data.dataset import Dataset, common_shape
from edm_jax.data.resizing import resize_to_square
from edm_jax.data.source import Record, Source
from edm_jax.data.space import DataSpace
from edm_jax.data.units import Measurement
from edm_jax.errors import UserError
from edm_jax.runtime.cluster import share, together
from edm_jax.runtime.progress import progress_bar

Result = TypeVar("Result")

# A data set up to this size is decoded once and kept in memory. A larger one is read as needed.
MEMORY_BYTES = 2 * 2**30
_READ_BYTES, _BLOCK_BYTES = 2**23, 2**17


def read_many(read: Callable[[int], Result], indices: range, title: str = "Reading") -> Generator[Result, None, None]:
    """Decoders release the interpreter lock, so threads help with large images."""
    chunk, threads = 16, min(32, os.cpu_count() or 1)

    def read_chunk(start: int) -> list[Result]:
        return [read(index) for index in indices[start : start + chunk]]

    with ThreadPoolExecutor(threads) as pool, progress_bar(title, len(indices), delay=2) as bar:
        window = 4 * threads * chunk
        for first in range(0, len(indices), window):
            for results in pool.map(read_chunk, range(first, min(first + window, len(indices)), chunk)):
                bar.update(len(results))
                yield from results


def check_finite(example: np.ndarray, name: str, remedy: str = "Fill such gaps first.") -> None:
    if example.dtype != np.uint8 and not np.isfinite(example).all():
        place = np.argwhere(~np.isfinite(example))[0]
        value, axes = example[*place], ("layer", "row", "column", "channel")[-example.ndim :]
        raise UserError(
            f"{name} has {value} at {', '.join(f'{axis} {at}' for axis, at in zip(axes, place, strict=True))}"
            f"{' (a masked value counts as nan)' * bool(np.isnan(value))}. {remedy}"
        )


def _extremes(values: np.ndarray) -> np.ndarray:
    """Each channel's least and greatest value that is not missing."""
    # NumPy is quick only along the last axis.
    channels = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
    return np.array([np.fmin.reduce(channels, axis=1), np.fmax.reduce(channels, axis=1)])


class Checked(NamedTuple):
    """A record at the wanted resolution, and what is known of an array before that."""

    record: Record
    # Of an array that was resized.
    extremes: np.ndarray | None
    # The checksum in float32. Unless they need more, arrays are the same data in whichever type they are stored.
    narrow_checksum: int


def read_checked(source: Source, resolution: int, index: int) -> Checked:
    record = source.read(index)
    image, narrow_checksum = record.image, record.checksum
    if image.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow_checksum = zlib.crc32(image.astype(np.float32).data)
    if not resolution or image.shape[:-1] == (resolution, resolution):
        return Checked(record, None, narrow_checksum)
    if image.ndim != 3 or source.metadata:
        raise UserError(f"data.resolution resizes pictures, and not {source.name(index)}. Set it to 0.")
    check_finite(image, source.name(index), "Data with gaps is not resized, so set data.resolution=0.")
    extremes = None if image.dtype == np.uint8 else _extremes(image)
    return Checked(
        record._replace(image=resize_to_square(image, resolution, source.resize_method)), extremes, narrow_checksum
    )


def _measure(measurement: Measurement, block: dict[int, Checked], source: Source) -> None:
    """Many small examples at once, as a table's rows would each cost far more than their numbers."""
    bounding = [each.record.image if each.extremes is None else each.extremes for each in block.values()]
    extremes = _extremes(np.concatenate([each.reshape(-1, each.shape[-1]) for each in bounding]))
    if np.isinf(extremes).any():
        for index, checked in block.items():
            present = np.where(np.isnan(checked.record.image), 0, checked.record.image)
            check_finite(present, source.name(index), "Make it nan if it is missing.")
    measurement.add(np.array([each.record.image for each in block.values()]), extremes)


def fits_in_memory(count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return count * math.prod(shape) * dtype.itemsize <= MEMORY_BYTES


def _is_kept(source: Source, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return not source.streams and fits_in_memory(len(source), shape, dtype)


def _read_rows(
    source: ArraySource, indices: range, block_length: int, images: np.ndarray | None, measurement: Measurement
) -> np.ndarray:
    """Returns each row's label and checksums. A `Record` for each would cost far more than its few numbers."""
    numbers = np.empty((len(indices), 3), np.uint32)
    for start in indices[::block_length]:
        rows = range(start, min(start + block_length, indices.stop))
        values = source.read_block(rows)
        if np.isinf(values).any():
            _measure(measurement, {row: read_checked(source, 0, row) for row in rows}, source)
        measurement.add(values, _extremes(values))
        with np.errstate(over="ignore"):
            checksums = [list(map(zlib.crc32, each)) for each in (values, values.astype(np.float32))]
        numbers[start - indices.start :][: len(rows)] = np.transpose([list(map(source.label, rows)), *checksums])
        if images is not None:
            images[start : rows.stop] = values
    return numbers


def _read_share(
    source: Source, resolution: int, first: np.ndarray, measurement: Measurement
) -> tuple[dict[str, Any], np.ndarray | None]:
    """This process's part of the pass. If the images are kept, that is all of them, as any may be in its batches."""
    keep = _is_kept(source, first.shape, first.dtype)
    ends = (len(source) * (jax.process_index() + i) // jax.process_count() for i in (0, 1))
    start, end = (0, len(source)) if keep else ends
    shape, numbers = first.shape, []
    notes: dict[str, list[str]] = collections.defaultdict(list)
    images = np.empty((len(source), *shape), first.dtype) if keep else None
    examples = read_many(lambda index: read_checked(source, resolution, index), range(start, end))
    block, block_length = {}, min(_BLOCK_BYTES // first.nbytes + 1, 1024)
    if isinstance(source, ArraySource) and first.ndim == 1:
        rows = _read_rows(source, range(start, end), block_length, images, measurement)
        return {"shape": shape, "numbers": rows, "notes": notes} | measurement.part(), images
    for index, checked in enumerate(examples, start):
        record, _, narrow_checksum = block[index] = checked
        if record.image.dtype != first.dtype:
            raise UserError(f"{source.name(index)} is {record.image.dtype}, but {source.name(0)} is {first.dtype}.")
        shape = common_shape(shape, record.image, source, index)
        if images is not None and images.shape[1:] != shape:
            images = np.repeat(images, shape[2], axis=-1) if _is_kept(source, shape, first.dtype) else None
        if images is not None:
            images[index] = record.image
        if len(block) == block_length or index == end - 1:
            if first.dtype != np.uint8:
                _measure(measurement, block, source)
            block.clear()
        if record.note:
            notes[record.note].append(source.name(index))
        numbers.append((record.label, record.checksum, narrow_checksum))
    return {"shape": shape, "numbers": numbers, "notes": notes} | measurement.part(), images


def fingerprint_of(content: bytes, shape: tuple[int, ...]) -> str:
    return hashlib.sha256(content + repr(shape).encode()).hexdigest()[:16]


def _in_memory(dataset: Dataset) -> Dataset:
    images, labels = np.empty((len(dataset), *dataset.shape), np.uint8), np.zeros(len(dataset), np.int32)
    length = max(1, _READ_BYTES // images[0].nbytes)

    def read(start: int) -> int:
        places = np.arange(start, min(start + length, len(dataset)))
        examples = dataset.take(places)
        images[places], labels[places] = examples["image"], examples.get("label", 0)
        return len(places)

    with ThreadPoolExecutor(8) as pool, progress_bar("Reading", len(dataset), delay=2) as bar:
        for count in pool.map(read, range(0, len(dataset), length)):
            bar.update(count)
    return dataclasses.replace(dataset, images=images, labels=labels)


def checked_dataset(source: Source, resolution: int, anomalies: bool | None = False) -> Dataset:
    """With `anomalies`, the network sees each cell less its own mean. None does so where a file's cells differ much."""
    first = together(lambda: read_checked(source, resolution, 0)).record.image
    is_kept = _is_kept(source, first.shape, first.dtype)
    # Checksums are of the stored bytes, but statistics and latents are cached by the resized images.
    method = b"adm" * bool(resolution and source.resize_method == "adm")
    if source.identity and (source.is_prepared or not is_kept):
        space = DataSpace(first.shape, classes=Classes(source.class_names, source.class_counts))
        dataset = Dataset(
            source, resolution, space, fingerprint_of(source.identity.encode() + method, first.shape), None, None
        )
        return together(lambda: _in_memory(dataset)) if is_kept else dataset
    by_cell = first.dtype != np.uint8 and (bool(source.metadata) if anomalies is None else anomalies)
    measurement = Measurement(first, by_cell)
    own, images = together(lambda: _read_share(source, resolution, first, measurement))
    parts = [own] if is_kept else [part for part in share(own) if len(part["numbers"])]
    labels, checksums, narrow_checksums = np.concatenate([part["numbers"] for part in parts]).T.astype("<u4")
    for part in parts:
        for note, names in part["notes"].items():
            source.account.note(note, *names)
    shape, classes = tuple(max(part["shape"] for part in parts)), len(source.class_names)
    codec: Codec = Pixels()
    if first.dtype != np.uint8:
        codec = measurement.codec(parts, len(source), any_pattern=bool(anomalies))
    counts = np.bincount(labels, minlength=classes)[:classes].tolist()
    space = DataSpace(shape, codec, Classes(source.class_names, tuple(counts)), metadata=source.metadata)
    if is_wide := codec.dtype == np.float64:
        source.account.note("Kept in float64, as float32 cannot hold these values")
    fingerprint = fingerprint_of((checksums if is_wide else narrow_checksums).tobytes() + method, shape)
    if len(set(share(fingerprint))) > 1:
        raise UserError(f"The data with {source.name(0)} differs between the hosts.")
    return Dataset(source, resolution, space, fingerprint, labels.astype(np.int32), images, checksums)
