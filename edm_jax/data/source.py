"""What every kind of data source provides."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from edm_jax.data.account import Account, listed
from edm_jax.data.classes import as_text, label_texts, numbered, numbered_as
from edm_jax.data.form import Form
from edm_jax.data.metadata import Metadata
from edm_jax.errors import UserError


class Options(NamedTuple):
    """How a source is to be read."""

    labels: bool = False
    # The order of an array's axes, where its shape leaves that open.
    axes: str = ""
    # The shape that is expected, which can settle that order.
    like: tuple[int, ...] = ()
    # Whether 16-bit images become 8-bit pixels or keep their counts. By default their range decides.
    pixels: bool | None = None
    # What messages call an array that was given in memory.
    title: str = "the array"
    # Whether to read the validation or test split, if there is one, in place of the training split.
    held_out: bool = False
    # Whether a table's column of splits selects rows, which it does not for a model's inputs.
    selects_split: bool = True
    # `data.resize`.
    resize_method: str = "lanczos"
    # The variables or columns to read, and those that condition them.
    variables: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    # Whether these are conditions, of which an array of one or two axes holds vectors.
    is_condition: bool = False
    # What a model takes, whose names, units and coordinates a file must have.
    expected: Form | None = None
    # The names of the `keys`, and the metadata, of the source that this one will be aligned with.
    key_names: tuple[str, ...] = ()
    partner_metadata: Metadata | None = None
    # Whether this source is other variables of that source's own file.
    shares_file: bool = False

    def expecting(self, form: Form) -> Self:
        return self._replace(like=form.shape, pixels=form.is_pixels, expected=form)

    def with_partner(self, partner: "Source") -> Self:
        selects_split = self.selects_split and partner.account.has_splits
        return self._replace(
            key_names=tuple(partner.keys), partner_metadata=partner.metadata, selects_split=selects_split
        )

    def variables_among(self, present: Sequence[str]) -> Sequence[str]:
        """Those that were asked for, or else the model's. A file's only one may stand in for the model's only one."""
        metadata = self.expected and self.expected.metadata
        known = [variable.name for variable in metadata.variables] if metadata else []
        is_field = self.is_condition and len(self.like) > 1
        return self.variables or (present if len(known) == len(present) == 1 and is_field else known)


class Record(NamedTuple):
    # (*spatial axes, channels) at the stored size: uint8 pixels, or floats in any units, with NaN for gaps.
    image: np.ndarray
    # 0 in a source without classes.
    label: int
    # Of the stored bytes and not the pixels, which may differ between versions of a decoder.
    checksum: int
    # What was done to it that its owner should know.
    note: str = ""


class Source(abc.ABC):
    class_names: tuple[str, ...] = ()
    # What identifies its content without a pass over it, if anything does.
    identity: str | None = None
    # Whether it was checked when it was prepared, and then its classes' sizes.
    is_prepared = False
    class_counts: tuple[int, ...] = ()
    # Above 0, it is stored in a random order, to be read this many records at a time.
    block_length = 0
    # For each of its examples then, the place that it had before. Unknown for only a part of such a source.
    earlier_places: np.ndarray | None = None
    # Whether it is meant to be read as needed, however small it is.
    streams = False
    # How its images are brought to a resolution.
    resize_method = "lanczos"
    # In a folder, each example's path without its suffix. It finds the example's partners and names its results.
    stems: Sequence[str] | None = None
    # The conditions that are stored with the examples.
    conditions: "Source | None" = None
    # What a NetCDF, Zarr or CSV file says about them, and xarray's coordinate along them, such as their dates.
    metadata: Metadata | None = None
    index: Any = None
    # Of a CSV file: its cells as they were written, and those of its class column, where one may be empty.
    table: Any = None
    label_cells: Sequence[str] | None = None

    def __init__(self, account: Account | None = None) -> None:
        self.account = account or Account()
        # By name, the columns or coordinates that may identify the examples. Each has one value for each example.
        self.keys: Mapping[str, np.ndarray] = {}
        self._labellings: Sequence[Sequence[str]] = ()
        self._labels: Sequence[int] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def name(self, index: int) -> str:
        """How a message refers to an example."""

    @abc.abstractmethod
    def read(self, index: int) -> Record: ...

    def read_all(self, indices: Sequence[int]) -> list[Record]:
        """Some sources read neighbouring records far sooner together."""
        return [self.read(index) for index in indices]

    def label(self, index: int) -> int:
        return self._labels[index] if self.class_names else 0

    def label_with(self, *labellings: Sequence[str]) -> None:
        """Each labelling gives every example's class as written. The first is used."""
        self._labellings = labellings
        if labellings:
            self._labels, self.class_names = numbered(labellings[0], self.account)

    def labelled(self, labels: Any, names: Any, place: str) -> Self:
        """From an array of labels. If there are `names`, labels that are numbers count them from 0."""
        given, names = np.asanyarray(labels), [as_text(name) for name in np.asarray(names).tolist()]
        if given.shape not in ((len(self),), (len(self), 1)):
            raise UserError(
                f"{place} has {len(self)} examples, and labels of shape {given.shape}. Give one class for each."
            )
        texts = label_texts(given.ravel().tolist(), place)
        self.label_with(texts)
        if names:
            numbers = numbered_as(texts, list(map(str, range(len(names))))) or numbered_as(texts, names)
            if numbers is None:
                raise UserError(
                    f"{place} names {len(names)} classes, so its labels must be those names, or from 0 to "
                    f"{len(names) - 1}. They are {listed(self.class_names, 12)}."
                )
            self._labels, self.class_names = numbers, tuple(names)
            self._labellings = [[names[number] for number in numbers], texts]
        return self

    def adopt_classes(self, names: tuple[str, ...]) -> None:
        """Numbers the examples as an earlier run or a model did, if all of them belong to its classes."""
        if names == self.class_names or not self._labellings:
            return
        for texts in self._labellings:
            if (labels := numbered_as(texts, names) if names else []) is not None:
                self._labels, self.class_names = labels, names
                self.account.note("Kept the model's own classes", *names or ["none"])
                return


def shuffled_places(count: int) -> np.ndarray:
    """The order in which large data is prepared. It is not stored, so it is permanent."""
    return np.random.RandomState(0).permutation(count)


class Reordered(Source):
    """Example i is example `order[i]` of another source."""

    def __init__(self, source: Source, order: Sequence[int]) -> None:
        super().__init__(source.account)
        self._source, self._order, self.streams = source, order, source.streams
        self.class_names, self.metadata, self.resize_method = source.class_names, source.metadata, source.resize_method
        self.stems = source.stems and [source.stems[index] for index in order]
        self.index = None if source.index is None else source.index[np.asarray(order)]
        self.label_cells = source.label_cells and [source.label_cells[index] for index in order]

    def __len__(self) -> int:
        return len(self._order)

    def name(self, index: int) -> str:
        return self._source.name(self._order[index])

    def read(self, index: int) -> Record:
        return self._source.read(self._order[index])


class Centres(Reordered):
    """Photographs of any sizes, each as the square in its centre. Training crops the `whole` ones."""

    def __init__(self, whole: Source, side: int) -> None:
        super().__init__(whole, range(len(whole)))
        self.whole, self._side = whole, side

    def read(self, index: int) -> Record:
        record, side = self.whole.read(index), self._side
        height, width, _ = record.image.shape
        if min(height, width) < side:
            raise UserError(f"{self.name(index)} is {width}×{height}, which is less than data.crop ({side}).")
        top, left = (height - side) // 2, (width - side) // 2
        return record._replace(image=record.image[top : top + side, left : left + side].copy())
