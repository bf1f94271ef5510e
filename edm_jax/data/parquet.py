"""Parquet shards of encoded images, as the Hugging Face hub has them."""

import json
import posixpath
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from edm_jax.data.account import listed
from edm_jax.data.files import EncodedImages
from edm_jax.data.label_files import LABEL_COLUMNS, column
from edm_jax.data.source import Options
from edm_jax.data.splits import files_of_split
from edm_jax.data.survey import Survey
from edm_jax.errors import UserError
from edm_jax.runtime.files import reading


def _image_column(schema: Any, place: str) -> str:
    def holds_bytes(kind: Any) -> bool:
        is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        return is_binary or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)

    found = [field.name for field in schema if holds_bytes(field.type)]
    if name := found[0] if len(found) == 1 else column(found, ("image", "img")):
        return name
    raise UserError(
        f"{place} has the columns {listed(schema.names, 12)}. It needs one of encoded images, called image."
    )


def _class_names(schema: Any, label: str) -> list[str]:
    """The hub stores labels as numbers, and their names in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {}).get(label, {}).get("names") or []


def _rows(survey: Survey, name: str, schema: Any, image: str, label: str | None) -> Iterator[tuple[bytes, Any]]:
    place = survey.place(name)
    with reading(place, f"a Parquet file with the columns {listed(schema.names, 12)}"), survey.open(name) as file:
        for batch in parquet.ParquetFile(file).iter_batches(256, columns=[image, label] if label else [image]):
            for row in batch.to_pylist():
                if not (content := row[image]["bytes"] if isinstance(row[image], dict) else row[image]):
                    raise UserError(f"A row of {place} holds no image, or only the path of one.")
                yield content, row[label] if label else None


class ParquetImages(EncodedImages):
    """Parquet gives rows only in large groups, so the images are copied to a nameless file, which gives any one."""

    def __init__(self, survey: Survey, options: Options) -> None:
        super().__init__(survey.account)
        shards = files_of_split(survey.names, options.held_out, survey.account)
        if len(folders := sorted({posixpath.dirname(name) for name in shards})) > 1:
            raise UserError(f"{survey.path} has Parquet files in {listed(folders)}. Give the folder to read.")
        with reading(survey.place(shards[0]), "a Parquet file"), survey.open(shards[0]) as file:
            schema = parquet.read_schema(file)
        image, label = _image_column(schema, survey.place(shards[0])), column(schema.names, LABEL_COLUMNS)
        self.account.pass_over("other columns", *(name for name in schema.names if name not in (image, label)))

        self._path, self._ends, labels = survey.path, [0], []
        with tempfile.TemporaryFile() as copy:
            for name in shards:
                for content, given in _rows(survey, name, schema, image, label):
                    self._ends.append(self._ends[-1] + copy.write(content))
                    labels.append(given)
            if not labels:
                raise UserError(f"{survey.path} holds no examples.")
            copy.flush()
            self._images = np.memmap(copy, mode="r")
        if label and options.labels:
            self.labelled(labels, _class_names(schema, label), str(survey.path))
        self.settle_depth(options.pixels)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def name(self, index: int) -> str:
        return f"example {index} of {self._path}"

    def content(self, index: int) -> bytes:
        return self._images[self._ends[index] : self._ends[index + 1]].tobytes()
