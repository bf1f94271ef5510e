"""What a model knows about its data: the shape, the codec and the conditions."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from edm_jax.data import pixels
from edm_jax.data.codecs import Pixels, Posteriors, Standardised
from edm_jax.data.conditions import Classes, Condition, Field, Vector
from edm_jax.data.form import Form
from edm_jax.data.resizing import area_means
from edm_jax.errors import UserError
from edm_jax.limits import MAX_CELLS


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DataSpace(Form):
    classes: Classes = dataclasses.field(default_factory=Classes)
    condition: Field | Vector | None = None
    # Above 1, the condition is the example itself, this many times smaller.
    upscale: int = 1
    # The size that the network is shown, if it is not shown whole examples.
    tile: tuple[int, ...] = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes.names

    @property
    def conditions(self) -> dict[str, Condition]:
        """Those that the model takes, by the keyword under which the backbone gets each."""
        every: dict[str, Condition | None] = {"labels": self.classes, "condition": self.condition}
        return {keyword: condition for keyword, condition in every.items() if condition}

    @property
    def nulls(self) -> dict[str, Any]:
        return {keyword: each.null for keyword, each in self.conditions.items() if each.null is not None}

    def packed(self, examples: Mapping[str, Any]) -> dict[str, Any]:
        """A data set's examples as they travel to the devices, with each condition under its keyword."""
        packed = {"image": self.codec.packed(examples["image"])}
        if self.classes:
            packed["labels"] = examples["label"]
        if self.condition:
            packed["condition"] = self.condition.codec.packed(examples["condition"])
        return packed

    def encoded(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The backbone's keyword arguments, from whichever conditions are among these inputs.

        A `mask` leaves out only the cells that are always missing. `filled` has that of an example.
        """
        absent = self.codec.absent.values if self.codec.absent else np.zeros((1,) * len(self.shape), bool)
        mask = {"mask": jnp.broadcast_to(~absent, (1, *self.shape))} if self.codec.has_gaps else {}
        return mask | {
            keyword: condition.encoded(given[keyword], self.shape)
            for keyword, condition in self.conditions.items()
            if given.get(keyword) is not None
        }

    def filled(self, signal: Any) -> tuple[Any, dict[str, Any]]:
        """A signal with 0 in its gaps, and the keyword argument that says where those are."""
        return (jnp.nan_to_num(signal), {"mask": ~jnp.isnan(signal)}) if self.codec.has_gaps else (signal, {})

    @property
    def of_signals(self) -> "DataSpace":
        """Of a latent model, the space of its latents. Any other model works in this one."""
        if not self.codec.is_latent:
            return self
        shape = self.codec.signal_shape(self.shape)
        tile = self.tile and self.codec.signal_shape((*self.tile, self.shape[-1]))[:-1]
        return DataSpace(shape, Posteriors.of_signals(shape[-1]), self.classes, self.condition, tile=tile)

    @property
    def of_pictures(self) -> "DataSpace":
        """Without any VAE."""
        return dataclasses.replace(self, codec=Pixels()) if self.codec.is_latent else self

    @property
    def of_crops(self) -> "DataSpace":
        """As the network knows it. Crops are in its units already, and are periodic only where they are whole."""
        if self.codec.is_latent:
            return self.of_signals.of_crops
        if not self.tile:
            return self
        condition = self.condition
        if isinstance(condition, Field):
            channels = condition.blank((*self.tile, 1)).shape[-1]
            condition = Field((*self.tile, channels), Standardised.of_signals(channels))
        codec = self.codec if self.is_pixels else Standardised.of_signals(self.shape[-1], self.codec.has_gaps)
        periodic = tuple(axis for axis in self.periodic if self.tile[axis] == self.size[axis])
        return DataSpace((*self.tile, self.shape[-1]), codec, self.classes, condition, periodic=periodic)

    @property
    def has_places(self) -> bool:
        return self.codec.has_places or bool(self.condition and self.condition.codec.has_places)

    def resized(self, size: tuple[int, ...]) -> "DataSpace":
        """A domain of another size, with cells like this one's. The network sees it in tiles."""
        if size == self.size:
            return self
        if len(size) != len(self.size):
            raise UserError(f"This model has {len(self.size)} spatial axes, so {size} cannot be its samples' size.")
        if self.has_places or any(size[axis] != self.size[axis] for axis in self.of_crops.periodic):
            raise UserError(
                f"This model has learned the means, the gaps or the circumference of a domain of {self.size}, so it "
                f"cannot sample one of {size}."
            )
        if math.prod(size) > MAX_CELLS:
            raise UserError(f"A sample of {size} is beyond the limit of {MAX_CELLS:,} cells. Set a sampler.size.")
        condition, metadata = self.condition, self.metadata and self.metadata.without_places()
        if isinstance(condition, Field):
            scaled = np.maximum(1, np.rint(np.multiply(condition.size, size) / self.size)).astype(int).tolist()
            condition = dataclasses.replace(condition, shape=(*scaled, condition.shape[-1]))
        shape, tile = (*size, self.shape[-1]), tuple(map(min, self.tile or self.size, size))
        return dataclasses.replace(self, shape=shape, metadata=metadata, condition=condition, tile=tile)

    @property
    def is_picture(self) -> bool:
        """Whether it is only a rectangle of values, with no coordinates, gaps or periodic axes."""
        return len(self.size) == 2 and not (
            self.metadata or self.codec.has_gaps or self.codec.has_places or self.periodic
        )

    def shrunk(self, examples: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """Small copies: of pictures by Lanczos's filter, and of anything else the means over areas."""
        if self.is_picture:
            return np.stack([pixels.fit(example, *size) for example in examples])
        return area_means(examples, size)

    def small(self, size: tuple[int, ...]) -> Field:
        """The form of those copies."""
        codec = self.codec.shrunk(size) if isinstance(self.codec, Standardised) else self.codec
        return Field((*size, self.shape[-1]), codec, metadata=self.metadata, periodic=self.periodic)

    def stored(self) -> dict[str, Any]:
        classes, condition = self.classes, self.condition and self.condition.stored()
        named = {"class_names": classes.names, "class_counts": classes.counts, "has_null_class": classes.has_null}
        return super().stored() | named | {"condition": condition, "upscale": self.upscale, "tile": self.tile}

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Self:
        classes = Classes(fields["class_names"], fields["class_counts"], fields["has_null_class"])
        stored = fields["condition"]
        condition = stored and (Field if len(stored["shape"]) > 1 else Vector).from_stored(stored)
        others = {name: fields[name] for name in ("upscale", "tile")}
        return dataclasses.replace(super().from_stored(fields), classes=classes, condition=condition, **others)

    def has_units_of(self, other: "DataSpace") -> bool:
        """Whether a signal, and its conditioning field, mean the same in both."""
        same_field = self.condition.agrees_with(other.condition) if self.condition else not other.condition
        return same_field and self.agrees_with(other)

    def check_conditioned(self, given: bool) -> None:
        if given and not self.condition:
            raise UserError("This model takes no condition. Leave it out.")
        if self.condition and not given:
            raise UserError(
                f"This model needs a condition of shape {self.condition.shape}: --condition, or `condition=`."
            )
