"""Converts a source of images once into a TFDS ArrayRecord data set, which streams at any size."""

import contextlib
import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from edm_jax.data.checking import fits_in_memory, read_checked, read_many
from edm_jax.data.dataset import common_shape
from edm_jax.data.opening import Data, open_source, title_of
from edm_jax.data.source import Options, Record, Reordered, Source, shuffled_places
from edm_jax.data.tfds import SUMMARY, SUMMARY_VERSION
from edm_jax.errors import UserError
from edm_jax.runtime.files import PathLike, as_path, cause_of, is_local, write_record
from edm_jax.runtime.ownership import is_record, list_matches, require_ownership
from edm_jax.runtime.pictures import png_bytes
from edm_jax.runtime.progress import say
from edm_jax.runtime.signals import exit_on_sigterm
from edm_jax.runtime.workdirs import exclusive

_NAME = "edm_jax_prepared"
# Every ArrayRecord file starts with these bytes.
_SHARD_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
SHARD_BYTES, BLOCK_BYTES = 2**29, 2**21


def _write_shard(path: epath.Path, examples: Iterable[bytes], block_length: int) -> None:
    # The writer knows only local files. One without a name vanishes however the process ends.
    folder = os.fspath(path.parent) if is_local(path) else tempfile.gettempdir()
    with tempfile.TemporaryFile(dir=folder) as scratch:
        try:
            # A chunk is read in one request.
            writer = ArrayRecordWriter(f"/dev/fd/{scratch.fileno()}", f"group_size:{block_length},uncompressed")
            for example in examples:
                writer.write(example)
            writer.close()
        except RuntimeError as error:
            raise UserError(
                f"Could not write in {folder}: {cause_of(error)}. Make room, and run this again."
            ) from error
        scratch.seek(0)
        with path.open("wb") as file:
            shutil.copyfileobj(scratch, file, 2**24)


class _Writer:
    """Serialises records, and keeps the little that the metadata needs."""

    def __init__(self, source: Source, shape: tuple[int, ...], block_length: int) -> None:
        """Data that is to be read in blocks, again in every epoch, is stored as plain pixels, which need no decoding."""
        self.source, self.shape, self.block_length = source, shape, block_length
        self.counts, self.digest = [0] * len(source.class_names), hashlib.sha256()
        # The records' checksums are those of the images before resizing.
        self.digest.update(b"adm" * (source.resize_method == "adm"))

    def features(self, channels: int | None) -> Any:
        label = {"label": tfds.features.ClassLabel(names=self.source.class_names)} if self.counts else {}
        image = tfds.features.Image(shape=(*self.shape[:2], channels))
        if self.block_length:
            image = tfds.features.Tensor(shape=(*self.shape[:2], None), dtype=np.uint8, encoding="bytes")
        return tfds.features.FeaturesDict({"image": image, **label})

    def serialised(self, records: Iterable[Record]) -> Iterator[bytes]:
        features = self.features(None)
        for index, record in enumerate(records):
            self.shape = common_shape(self.shape, record.image, self.source, index)
            if record.note:
                self.source.account.note(record.note, self.source.name(index))
            self.digest.update(f"{record.checksum} {record.label} ".encode())
            example = {"image": record.image if self.block_length else png_bytes(record.image)}
            if self.counts:
                self.counts[record.label] += 1
                example["label"] = record.label  # type: ignore[assignment]
            yield features.serialize_example(example)


def write_metadata(folder: epath.Path, writer: _Writer, lengths: list[int], shards: list[epath.Path]) -> None:
    summary: dict[str, Any] = {"fingerprint": writer.digest.hexdigest()[:16], "class_counts": writer.counts}
    summary |= {"shape": writer.shape, "block_length": writer.block_length}
    write_record(folder / SUMMARY, "prepared", SUMMARY_VERSION, summary)
    split = tfds.core.SplitInfo("train", lengths, sum(shard.stat().length for shard in shards))
    features = writer.features(writer.shape[2])
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=[split], version="1.0.0", check_data=False
    )


def _write(out: epath.Path, source: Source, resolution: int, first: np.ndarray) -> None:
    if is_large := not fits_in_memory(len(source), first.shape, first.dtype):
        # It will be read in blocks, each of which must be a fair sample.
        source = Reordered(source, shuffled_places(len(source)).tolist())
    block_length = max(1, BLOCK_BYTES // first.size)
    size = max(1, SHARD_BYTES // first.size)
    size -= size % block_length if size > block_length else 0
    lengths = [min(size, len(source) - start) for start in range(0, len(source), size)]
    shards = [out / f"{_NAME}-train.array_record-{i:05d}-of-{len(lengths):05d}" for i in range(len(lengths))]
    writer = _Writer(source, first.shape, block_length if is_large else 0)
    records = read_many(lambda index: read_checked(source, resolution, index).record, range(len(source)), "Preparing")
    with contextlib.closing(records):
        examples = writer.serialised(records)
        for shard, length in zip(shards, lengths, strict=True):
            _write_shard(shard, itertools.islice(examples, length), block_length)
    write_metadata(out, writer, lengths, shards)


def _require_ownership(out: epath.Path) -> None:
    """Only what a killed preparation left may be replaced: shards, then the summary, then TFDS's first files."""
    has_summary = is_record(out / SUMMARY, "prepared")

    def is_leftover(path: epath.Path) -> bool:
        if path.name.startswith(f"{_NAME}-train."):
            with path.open("rb") as file:
                return _SHARD_SIGNATURE.startswith(file.read(len(_SHARD_SIGNATURE)))
        return has_summary and path.name in (SUMMARY, "features.json", "label.labels.txt")

    remedy = f"{out} is not empty, so choose another --out, or delete it."
    require_ownership(out, ["*"], is_leftover, description="part of an unfinished data set", remedy=remedy)


def _delete_files(out: epath.Path) -> None:
    """The summary goes last, as it marks TFDS's files as ours."""
    for path in sorted(list_matches(out, ["*"]), key=lambda path: path.name == SUMMARY):
        path.unlink()


def prepare(
    source: Data, folder: PathLike, resolution: int = 0, labels: bool = True, axes: str = "", resize: str = "lanczos"
) -> epath.Path:
    """Writes the images of `source`, cropped and resized, to `folder`, which then serves as a `data.source`."""
    out, opened = as_path(folder), open_source(source, Options(labels, axes, resize_method=resize))
    first = read_checked(opened, resolution, 0).record.image
    if first.dtype != np.uint8 or first.shape[-1] not in (1, 3) or opened.conditions:
        raise UserError(
            "Only 8-bit grey and RGB images are prepared. Arrays need no preparing: a .npy file is read as needed."
        )
    with exclusive(out, "preparation", _require_ownership), exit_on_sigterm():
        _delete_files(out)
        try:
            _write(out, opened, resolution, first)
        except BaseException:
            _delete_files(out)
            raise
    classes = len(opened.class_names) or "no"
    say(f"Read {title_of(source)}: {len(opened):,} examples in {classes} classes. {opened.account}".strip())
    return out
