"""A checked data set of one shape, whatever its source."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from edm_jax.data import pixels
from edm_jax.data.account import listed
from edm_jax.data.resizing import resize_to_square
from edm_jax.data.source import Centres, Record, Source
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """`dataset[i]` is {"image": (*spatial axes, channels)}, with "label" and "condition" if it has them."""

    source: Source
    resolution: int
    space: DataSpace
    # Changes whenever an image, a condition or the resolution does.
    fingerprint: str
    # All labels and all images, unless they are read from the source as needed.
    labels: np.ndarray | None
    images: np.ndarray | None
    # Each example's when it was checked. One that is read again must still have it.
    checksums: np.ndarray | None = None
    # Paired examples. Without them, a `space.condition` is the image itself, shrunk.
    conditions: "Dataset | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.space.class_names

    @property
    def remarks(self) -> str:
        """What was passed over or changed on the way in."""
        paired = self.conditions and self.conditions.remarks
        return f"{self.source.account} {f'Of the conditions: {paired}' if paired else ''}".strip()

    def __str__(self) -> str:
        names = self.class_names
        classes = f"{len(names):,} classes ({listed(names, 10)})" if names else "no classes"
        kind = ("rows", "series", "examples", "volumes")[len(self.space.size)]
        summary = f"{len(self):,} {kind} of {'×'.join(map(str, self.shape))} in {classes}"
        if condition := self.space.condition:
            summary += f", each conditioned on a {'field' if condition.size else 'vector'} of "
            summary += "×".join(map(str, condition.shape))
            summary += f" ({listed([name for name, _ in condition.channels], 6)})" * bool(condition.metadata)
        return f"{summary}. {self.remarks}".strip()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: values[0] for key, values in self.take([range(len(self))[index]]).items()}

    def _unchanged(self, index: int, record: Record) -> Record:
        if self.checksums is not None and record.checksum != self.checksums[index]:
            raise UserError(
                f"{self.source.name(index)} has changed since it was checked. Put the earlier data back to go on."
            )
        return record

    def _fitted(self, index: int, record: Record) -> tuple[np.ndarray, int]:
        image = resize_to_square(self._unchanged(index, record).image, self.resolution, self.source.resize_method)
        common_shape(self.shape, image, self.source, index)
        return image if image.shape == self.shape else np.broadcast_to(image, self.shape), record.label

    def take(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        """The examples at `indices`, stacked."""
        if self.images is not None and self.labels is not None:
            images, labels = self.images[indices], self.labels[indices]
        else:
            places = [int(index) for index in indices]
            read = list(map(self._fitted, places, self.source.read_all(places)))
            images, labels = np.stack([image for image, _ in read]), np.array([label for _, label in read], np.int32)
        images = images.astype(self.space.codec.dtype, copy=False)
        examples = {"image": images, "label": labels} if self.class_names else {"image": images}
        if self.conditions:
            examples["condition"] = self.conditions.take(indices)["image"]
        elif self.space.condition:
            examples["condition"] = self.space.shrunk(images, self.space.condition.size)
        return examples

    @functools.cached_property
    def _small_copies(self) -> dict[int, np.ndarray]:
        """Of the examples in memory that have been cropped so far."""
        return {}

    @property
    def is_ragged(self) -> bool:
        """Whether its examples are only the centres of photographs that differ in size."""
        return isinstance(self.source, Centres)

    def whole(self, index: int) -> dict[str, Any]:
        """An example at its full size, to be cropped. What is in memory is not copied."""
        label = {"label": self.labels[index]} if self.class_names and self.labels is not None else {}
        if isinstance(self.source, Centres):
            image, factor = self._unchanged(index, self.source.whole.read(index)).image, self.space.upscale
            height, width = (length // factor for length in image.shape[:2])
            example = {"image": image[: factor * height, : factor * width]} | label
            return example | ({"condition": pixels.fit(example["image"], height, width)} if factor > 1 else {})
        if self.images is None:
            return self[index]
        example = {"image": self.images[index]} | label
        if self.conditions:
            example["condition"] = self.conditions.whole(index)["image"]
        elif self.space.condition:
            if index not in self._small_copies:
                self._small_copies[index] = self[index]["condition"]
            example["condition"] = self._small_copies[index]
        return example


def common_shape(shape: tuple[int, ...], image: np.ndarray, source: Source, index: int) -> tuple[int, ...]:
    """The shape that holds both. Grey images join coloured ones."""
    if image.shape == shape:
        return shape
    if image.ndim != 3 or len(shape) != 3:
        raise UserError(f"{source.name(index)} has shape {image.shape}, but {source.name(0)} has {shape}.")
    height, width, channels = image.shape
    if (height, width) != shape[:2]:
        raise UserError(
            f"{source.name(index)} is {width}×{height}, but {source.name(0)} is {shape[1]}×{shape[0]}. "
            "Set data.resolution to crop and resize them all."
        )
    if channels != shape[2] and not (image.dtype == np.uint8 and {channels, shape[2]} == {1, 3}):
        raise UserError(f"{source.name(index)} has {channels} channels, but {source.name(0)} has {shape[2]}.")
    return height, width, max(channels, shape[2])
