"""Given images and conditions, checked against a model and read as they are needed."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from edm_jax.data.checking import check_finite, checked_dataset, read_many
from edm_jax.data.conditions import Field
from edm_jax.data.files import EncodedImages
from edm_jax.data.form import Form
from edm_jax.data.source import Source
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.inference.coordinates import locate_results
from edm_jax.runtime.progress import say


@dataclasses.dataclass(frozen=True)
class Column:
    """Reads like an array without being held in memory."""

    count: int
    read: Callable[[np.ndarray], np.ndarray]
    fingerprint: str = ""
    # The names of the files that the rows came from, if those were in a folder.
    stems: Sequence[str] | None = None
    # xarray's coordinate along the rows, if they have one.
    index: Any = None
    # The `Source.table` whose rows these are, in the same order.
    table: Any = None
    # Returns the results' space with the coordinates that follow from this input's.
    locate: Callable[[DataSpace], DataSpace] | None = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.read(indices)


def remark_on(source: Source, what: str) -> None:
    if remarks := str(source.account):
        say(f"Read the {what}: {len(source):,}. {remarks}")


def check_kind(example: np.ndarray, space: Form, name: str) -> None:
    """Refuses other channels, and pixels for arrays or the reverse. Grey pixels serve as coloured ones."""
    if example.shape[-1] not in (space.shape[-1], 1 if space.is_pixels else None):
        raise UserError(f"{name} has shape {example.shape}, and the model needs {space.shape}.")
    if space.is_pixels and example.dtype != np.uint8:
        raise UserError(f"{name} is {example.dtype}, and this model takes uint8 pixels from 0 to 255.")
    if not space.is_pixels and example.dtype == np.uint8:
        raise UserError(f"{name} is uint8 pixels, and this model takes floats in the units of its data.")


def check_whole(example: np.ndarray, form: Form, name: str, remedy: str = "Fill such gaps first.") -> None:
    """Only the cells that are always missing may be."""
    check_finite(np.where(form.codec.absent.values, 0, example) if form.codec.absent else example, name, remedy)


def fitted_column(source: Source, form: Form, what: str, is_file: bool, takes_gaps: bool = False) -> Column:
    """The examples, `packed`. Pictures from files are cropped and resized to the model's size, if that is square."""
    stored = source.read(0).image
    check_kind(stored, form, source.name(0))
    is_square = len(form.size) == 2 and form.size[0] == form.size[1]
    dataset = checked_dataset(source, form.size[0] if is_file and is_square and not source.metadata else 0)
    check_kind(first := dataset[0]["image"], form, source.name(0))
    if first.shape[:-1] != form.size:
        raise UserError(f"{source.name(0)} has shape {first.shape}, and the model needs {form.shape}.")
    if stored.shape[:-1] != form.size:
        source.account.note(f"Cropped and resized to {form.size[1]}×{form.size[0]}")
    if dataset.space.codec.has_gaps and not takes_gaps:
        for index in range(len(dataset)):
            check_whole(dataset[index]["image"], form, source.name(index))
    remark_on(source, what)
    # Whether these few need float64 says nothing of the model's own units.
    dataset = dataclasses.replace(dataset, space=dataclasses.replace(dataset.space, codec=form.codec))

    def read(rows: np.ndarray) -> np.ndarray:
        return form.codec.packed(dataset.take(rows)["image"])

    locate = functools.partial(locate_results, source=source.metadata, training_source=form.metadata)
    return Column(len(source), read, dataset.fingerprint, source.stems, source.index, source.table, locate)


def condition_column(source: Source, space: DataSpace, form: Form, is_file: bool) -> Column:
    """A model that enlarges a fixed domain also takes the whole field, and shrinks it as in training."""
    if space.upscale == 1 or space.is_picture or source.read(0).image.shape != space.shape:
        return fitted_column(source, form, "conditions", is_file, form.codec.has_varying_gaps)
    source.account.note(f"Averaged from {space.size} to {form.size} cells")
    whole = fitted_column(source, space, "conditions", is_file, form.codec.has_varying_gaps)
    return dataclasses.replace(whole, read=lambda rows: space.shrunk(whole[rows], form.size))


def whole_conditions(source: Source, space: DataSpace) -> tuple[dict[str, Any], list[tuple[int, ...]]]:
    """Conditioning fields at their own sizes, as inputs, and the size of each one's samples."""
    field = space.condition
    assert isinstance(field, Field)

    def enlarged(size: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(round(n * large / small) for n, large, small in zip(size, space.size, field.size, strict=True))

    def inspect(index: int) -> tuple[tuple[int, ...], int]:
        record = source.read(index)
        check_kind(record.image, field, source.name(index))
        return record.image.shape[:-1], record.checksum

    def read(rows: np.ndarray) -> np.ndarray:
        images = [source.read(row).image for row in rows.tolist()]
        return np.stack([np.broadcast_to(image, (*image.shape[:2], field.shape[2])) for image in images])

    are_photographs = field.is_pixels and isinstance(source, EncodedImages)
    sizes, checksums = zip(*read_many(inspect, range(len(source) if are_photographs else 1)), strict=True)
    if len(set(sizes)) == 1:
        found = dataclasses.replace(field, shape=(*sizes[0], field.shape[-1]))
        column = fitted_column(source, found, "conditions", is_file=False, takes_gaps=field.codec.has_varying_gaps)
    else:
        remark_on(source, "conditions")
        column = Column(len(source), read, f"{zlib.crc32(np.array(checksums).tobytes()):08x}", source.stems)
    return {"condition": column}, list(map(enlarged, sizes))
