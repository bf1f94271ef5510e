"""`read_dataset`: from a source to a checked data set, with its conditions, crops and periodic axes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edm_jax.data.alignment import align_source
from edm_jax.data.alignment.grids import align_to_model, align_to_pretrained
from edm_jax.data.arrays import ArraySource
from edm_jax.data.axes import periodic_axes
from edm_jax.data.checking import checked_dataset, fingerprint_of
from edm_jax.data.conditions import Field, Vector
from edm_jax.data.dataset import Dataset
from edm_jax.data.files import EncodedImages
from edm_jax.data.form import Form
from edm_jax.data.opening import Data, open_source, title_of
from edm_jax.data.source import Centres, Options, Reordered, Source
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.runtime.cluster import together
from edm_jax.runtime.progress import say

# Up to this size, data that would be read as needed is kept instead, as each crop would read a whole example.
_KEPT_FOR_CROPS = 2**28
_MAX_STRETCH = 1.5


def _paired(dataset: Dataset, conditions: Dataset, has_implicit_channel: bool) -> Dataset:
    space, found = dataset.space, conditions.space
    if found.size and len(found.size) != len(space.size):
        raise UserError(
            f"The examples have shape {space.shape}, and their conditions {found.shape}. "
            "A condition is a vector, or has as many axes as its example."
        )
    proportions = np.divide(found.size, space.size) if len(found.size) == 2 else np.ones(1)
    # Such an array is more likely a sequence of vectors, such as token embeddings, than a stretched picture.
    if has_implicit_channel and proportions.max() > _MAX_STRETCH * proportions.min():
        raise UserError(
            f"The conditions have shape {found.size}, which is neither a vector nor a field in the proportions of the "
            f"examples, {space.size}. Flatten or pool each to a vector, or give a field a last axis of channels."
        )
    condition: Field | Vector = Vector(found.shape, found.codec, metadata=found.metadata)
    if found.size:
        condition = Field(found.shape, found.codec, metadata=found.metadata, periodic=space.periodic)
    fingerprint = fingerprint_of((dataset.fingerprint + conditions.fingerprint).encode(), dataset.shape)
    space = dataclasses.replace(space, condition=condition)
    return dataclasses.replace(dataset, space=space, fingerprint=fingerprint, conditions=conditions)


def _with_small_copies(dataset: Dataset, factor: int) -> Dataset:
    space = dataset.space
    if not space.size:
        raise UserError("A table has no spatial axes, so data.upscale cannot be set.")
    if space.is_picture and any(length % factor for length in space.size):
        raise UserError(f"data.upscale ({factor}) must divide the images' size, {space.size[1]}×{space.size[0]}.")
    small = space.small(tuple(math.ceil(length / factor) for length in space.size))
    return dataclasses.replace(dataset, space=dataclasses.replace(space, condition=small, upscale=factor))


class Reader(NamedTuple):
    """How a source becomes a data set. The fields are the `data.*` settings of those names."""

    resolution: int
    options: Options
    condition: Data | None = None
    upscale: int = 1
    crop: int = 0
    periodic: tuple[str, ...] = ()
    anomalies: bool | None = None
    # The space of a model that is fine-tuned, whose channel order the data takes.
    pretrained: DataSpace | None = None

    @property
    def model_space(self) -> DataSpace | None:
        """The space of the model whose layout the data must have, if any."""
        return self.options.expected if isinstance(self.options.expected, DataSpace) else None

    def with_expected(self, space: DataSpace) -> "Reader":
        return self._replace(options=self.options.expecting(space))

    def _align_to_model(self, source: Source, is_condition: bool = False) -> Source:
        space = self.model_space or self.pretrained
        form: Form | None = space.condition if space and is_condition else space
        if self.model_space:
            return align_to_model(source, form, self.model_space.has_places)
        return align_to_pretrained(source, form)

    def _open(self, data: Data) -> Source:
        """With a second source of conditions, `given` names the variables in that."""
        return open_source(data, self.options if self.condition is None else self.options._replace(given=()))

    def _has_any_sizes(self, source: Source) -> bool:
        """Photographs that are to be cropped need no common size."""
        is_free = self.crop and not (self.resolution or self.periodic or self.condition is not None)
        return bool(is_free) and isinstance(source, EncodedImages) and source.read(0).image.dtype == np.uint8

    def _checked(self, source: Source, is_condition: bool = False) -> Dataset:
        first = together(lambda: source.read(0).image)
        if self.crop and len(source) * first.nbytes <= _KEPT_FOR_CROPS:
            source.streams = False
        is_vector = is_condition and first.ndim == 1
        return checked_dataset(source, 0 if is_vector else self.resolution or 0, self.anomalies)

    def _shaped(self, dataset: Dataset) -> Dataset:
        """With its crops and its periodic axes."""
        size = dataset.space.size
        if (self.crop and not size) or (self.anomalies and (dataset.space.is_pixels or not size)):
            raise UserError("data.crop needs spatial axes, and data.anomalies needs arrays that have them.")
        tile = tuple(min(self.crop, length) for length in size) if self.crop else size
        periodic = periodic_axes(self.periodic, len(size), dataset.space.metadata)
        space = dataclasses.replace(
            dataset.space, periodic=periodic, tile=tile if tile != size or dataset.is_ragged else ()
        )
        return dataclasses.replace(dataset, space=space)

    def _conditions(self, source: Source, title: str) -> Source | None:
        conditions = source.conditions
        if self.condition is not None and conditions:
            raise UserError(f"{title} holds conditions, and data.condition gives others. Keep one.")
        if self.condition is not None:
            own = Options(axes=self.options.axes, title="the conditions", held_out=self.options.held_out)
            options = own._replace(variables=self.options.given, is_condition=True)
            expected = self.model_space.condition if self.model_space else None
            options = options._replace(expected=expected, resize_method=self.options.resize_method)
            conditions = open_source(self.condition, options.with_partner(source))
        if conditions and self.upscale > 1:
            raise UserError("data.upscale makes conditions of its own, so the data cannot also be paired. Keep one.")
        return conditions

    def read(self, data: Data, classes: tuple[str, ...] | None = None, most: int = 0) -> Dataset:
        """The examples are numbered among `classes`, those of a model or an earlier run, if they all belong to them.

        Of more than `most`, a fixed random choice is read.
        """
        source = self._open(data)
        if classes is not None:
            source.adopt_classes(classes)
        source = self._align_to_model(source)
        conditions = self._conditions(source, title_of(data))
        has_implicit_channel = isinstance(conditions, ArraySource) and conditions.has_implicit_channel
        if conditions:
            conditions = align_source(self._align_to_model(conditions, is_condition=True), source, "conditions")
        has_any_sizes = self._has_any_sizes(source)
        if 0 < most < len(source):
            chosen = np.sort(np.random.RandomState(0).permutation(len(source))[:most]).tolist()
            source, conditions = Reordered(source, chosen), conditions and Reordered(conditions, chosen)
        dataset = self._shaped(self._checked(Centres(source, self.crop) if has_any_sizes else source))
        if conditions:
            return _paired(dataset, self._checked(conditions, is_condition=True), has_implicit_channel)
        return _with_small_copies(dataset, self.upscale) if self.upscale > 1 else dataset

    def read_and_log_remarks(self, data: Data) -> Dataset:
        """Reads `data`, and logs one line if anything was skipped or converted."""
        dataset = self.read(data)
        if dataset.remarks:
            say(f"Read {title_of(data)}: {dataset}")
        return dataset


def read_dataset(
    source: Data,
    resolution: int = 0,
    labels: bool = True,
    *,
    axes: str = "",
    variables: Sequence[str] = (),
    condition: Data | None = None,
    upscale: int = 1,
    like: tuple[int, ...] = (),
) -> Dataset:
    """Opens a data set and checks every example. In a cluster, all processes call this and each checks a share.

    If anything is passed over or converted, one line says so.

    Args:
        source: anything that `data.source` takes, an array, xarray's data, or a dict of "images", "labels" and "conditions".
        resolution: centre-crop and resize to this square; 0 keeps the size.
        labels: whether to read the classes, if there are any.
        axes: the order of an array's axes, such as "nchw", where its shape leaves that open.
        variables: the variables or columns to read, of a source that names them.
        condition: a second source, whose examples condition those of the same name or number.
        upscale: condition each example on a copy of itself that is this many times smaller.
        like: the shape that is expected, which can settle the order of axes.
    """
    options = Options(labels, axes, like, variables=tuple(variables))
    return Reader(resolution, options, condition, upscale).read_and_log_remarks(source)
