"""What all the built-in backbones share: their inputs, and how they are fitted to data and stored."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array


class Embedded(NamedTuple):
    """What reaches the blocks through one vector an example. A part that is not in use has no columns."""

    c_noise: Array
    one_hot: Array
    vector: Array
    augment: Array


def joined_fields(x: Array, *others: Array | None) -> Array:
    """Whatever has the spatial axes of x joins it as further channels."""
    fields = [each.astype(x.dtype) for each in (x, *others) if each is not None and each.ndim == x.ndim]
    return jnp.concatenate(fields, axis=-1)


class Backbone(nn.Module):
    """Each subclass has the fields `classes`, `augment_labels` and `dropout`, after those that give its size."""

    # Whether its stored weights have unit size, many times that of others, and so cannot be zero.
    has_unit_weights: ClassVar[bool] = False

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """From a model folder."""
        return cls(**fields)

    @nn.nowrap
    def stored_fields(self) -> dict[str, Any]:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in ("parent", "name")}
        return {name: vars(value) if dataclasses.is_dataclass(value) else value for name, value in fields.items()}

    @nn.nowrap
    def fit(self, classes: int, augment_labels: int, dropout: float) -> Self:
        """With the inputs and the dropout that a training needs."""
        return self.clone(classes=classes, augment_labels=augment_labels, dropout=dropout)

    @nn.nowrap
    def project(self, params: Any) -> Any:
        """Its weights after an update."""
        return params

    @nn.nowrap
    def class_rows(self, name: str, tensor: np.ndarray, rows: list[int]) -> np.ndarray:
        """What a tensor has learned of some of its classes, in another order."""
        return tensor[rows]

    @nn.nowrap
    def _embedded(
        self, c_noise: Array, labels: Array | None, condition: Array | None, augment: Array | None
    ) -> Embedded:
        batch = len(c_noise)
        return Embedded(
            c_noise,
            nn.one_hot(jnp.full(batch, -1) if labels is None else labels, self.classes, dtype=jnp.float32),
            condition if condition is not None and condition.ndim == 2 else jnp.zeros((batch, 0), jnp.float32),
            jnp.zeros((batch, self.augment_labels), jnp.float32) if augment is None else augment,
        )
