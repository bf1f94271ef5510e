"""Data sets that TensorFlow Datasets has prepared as ArrayRecord, read without TensorFlow."""

import bisect
import functools
import itertools
import os
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from tensorflow_datasets.proto import tf_example_pb2

from edm_jax.data import cifar10
from edm_jax.data.source import Options, Record, Source, shuffled_places
from edm_jax.data.splits import for_validation, is_held_out
from edm_jax.errors import UserError
from edm_jax.runtime.downloads import download
from edm_jax.runtime.files import as_path, read_record, reading

# What `prepare` writes beside TFDS's own metadata.
SUMMARY, SUMMARY_VERSION = "edm_jax.json", 2
_IMAGE = "an image that can be used"
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"


def _builder(name: str) -> Any:
    """Never `tfds.builder(name)`: that imports stock builders, which need TensorFlow and the network."""
    root = as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    if name == "cifar10":
        builder = cifar10.EdmJaxCifar10(data_dir=root, file_format="array_record")
        if not builder.is_prepared():
            # Fetched first, so that a failure is not wrapped in TFDS's own messages.
            download(cifar10.URL, cifar10.SHA256)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return builder
    for folder in (root / name, as_path(name)):
        found = [info.parent for depth in ("", "*/", "*/*/") for info in folder.glob(f"{depth}dataset_info.json")]
        found = [path for path in found if "incomplete" not in path.name]
        if len(configs := {path.parent.name for path in found}) > 1:
            raise UserError(f"tfds:{name} has the configs {', '.join(sorted(configs))}. Name one: tfds:{name}/CONFIG.")
        if found:
            newest = max(found, key=lambda path: [int(n) for n in path.name.split(".") if n.isdecimal()])
            with reading(newest, "a prepared TFDS data set"):
                return tfds.builder_from_directory(newest)
    raise UserError(
        f"No prepared data set {name} is in {root} (TFDS_DATA_DIR). Only cifar10 prepares itself; for "
        f"others run `tfds build {name} --file_format=array_record` where TensorFlow is installed."
    )


def _feature(features: Any, preferred: str, kind: Any) -> str | None:
    keys = sorted(key for key in features.keys() if isinstance(features[key], kind))  # noqa: SIM118
    return preferred if preferred in features else next(iter(keys), None)


class TfdsImages(Source):
    """`spec` is NAME[:SPLIT], where NAME is a data set below TFDS_DATA_DIR or the path of one."""

    def __init__(self, spec: str, options: Options) -> None:
        super().__init__()
        name, split = re.fullmatch(r"(.*?)(?::(\w[^/]*))?", spec, re.DOTALL).groups()  # type: ignore[union-attr]
        self._spec, split = f"tfds:{spec}", split or "train"
        builder = _builder(name)
        info = builder.info
        held_out = [other for other in sorted(info.splits) if is_held_out(other)]
        self.account.has_splits = bool(held_out) and not any(other in split for other in [*held_out, "all"])
        if options.held_out and self.account.has_splits:
            split = for_validation(held_out)[0]
        if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
            raise UserError(f"{self._spec} is not stored as ArrayRecord. Build it with --file_format=array_record.")
        self._features = info.features
        self._image = _feature(info.features, "image", tfds.features.Image)
        if self._image is None:
            raise UserError(f"{self._spec} has no image feature, only {', '.join(info.features.keys())}.")
        label = _feature(info.features, "label", tfds.features.ClassLabel) if options.labels else None
        self._label = label if label and isinstance(info.features[label], tfds.features.ClassLabel) else None
        self.class_names = tuple(info.features[self._label].names) if self._label else ()
        try:
            self._shards = info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise UserError(f"{self._spec} has no split {split}. Its splits are {', '.join(info.splits)}.") from error
        self._starts = list(itertools.accumulate((shard.take for shard in self._shards), initial=0))
        self._reader = functools.cache(lambda name: ArrayRecordReader(name, _RANDOM_ACCESS))
        self.account.pass_over("other splits", *(name for name in info.splits if name not in split))
        self.account.pass_over("other features", *sorted(set(info.features.keys()) - {self._image, label, "label"}))
        self.identity = f"{info.full_name} {split} {len(self)} {int(info.dataset_size)}"
        if (path := as_path(builder.data_dir) / SUMMARY).exists():
            summary = read_record(path, "prepared", SUMMARY_VERSION)
            self.identity, self.is_prepared = f"{summary['fingerprint']} {split}", True
            # Version 1 kept the source's order, in which a block may be all of one class.
            self.block_length, self._shape = summary.get("block_length", 0), summary.get("shape", ())
            if self.block_length and split == "train":
                self.earlier_places = shuffled_places(len(self))
            self.class_counts = tuple(summary["class_counts"]) if self._label else ()

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        return f"example {index} of {self._spec}"

    def _contents(self, first: int, end: int) -> list[bytes]:
        """Each chunk of a file is one request, so neighbouring records are asked for together."""
        contents: list[bytes] = []
        while first < end:
            place = bisect.bisect_right(self._starts, first) - 1
            shard, stop = self._shards[place], min(end, self._starts[place + 1])
            offset = shard.skip - self._starts[place]
            contents += self._reader(shard.filename).read(first + offset, stop + offset)
            first = stop
        return contents

    def _decoded(self, index: int, content: bytes) -> Record:
        with reading(self.name(index), _IMAGE):
            if self.block_length:
                # We know what is in it, and TFDS's general decoder takes many times as long.
                stored = tf_example_pb2.Example.FromString(content).features.feature
                image = np.frombuffer(stored["image"].bytes_list.value[0], np.uint8).reshape(*self._shape[:2], -1)
                image = np.broadcast_to(image, self._shape)
                label = stored["label"].int64_list.value[0] if self._label else 0
            else:
                example = self._features.deserialize_example_np(content)
                image, label = np.atleast_3d(example[self._image]), int(example[self._label]) if self._label else 0
            if image.dtype != np.uint8 or image.ndim != 3:
                raise ValueError(f"it is {image.dtype} of shape {image.shape}, not a uint8 image")
        if label < 0:
            raise UserError(f"{self.name(index)} has no class. Set data.labels=false.")
        return Record(image, label, zlib.crc32(content))

    def read_all(self, indices: Sequence[int]) -> list[Record]:
        records: list[Record] = []
        for run in np.split(np.asarray(indices), np.flatnonzero(np.diff(indices) != 1) + 1):
            with reading(self.name(run[0]), _IMAGE):
                contents = self._contents(int(run[0]), int(run[-1]) + 1)
            records += map(self._decoded, run.tolist(), contents)
        return records

    def read(self, index: int) -> Record:
        return self.read_all([index])[0]
