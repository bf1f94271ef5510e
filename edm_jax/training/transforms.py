"""What happens to an example on its way to the objective: flips, augmentation, and the loss of its conditions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from edm_jax.data import augment
from edm_jax.data.conditions import Field
from edm_jax.data.space import DataSpace


class Transforms(NamedTuple):
    # Whether the network gets a seed for its dropout.
    dropout: bool = False
    flip: bool = False
    # The probability of each non-leaking augmentation, and that of a condition becoming its null value.
    augment: float = 0.0
    null: float = 0.0

    def __call__(self, space: DataSpace, example: dict[str, Any], keys: Array) -> tuple[Array, dict[str, Any]]:
        """One `packed` example as a signal, and the backbone's keyword arguments for it. It takes four keys."""
        dropout_key, augment_key, flip_key, null_key = keys
        conditions = space.encoded(example)
        if self.dropout:
            conditions["dropout_seeds"] = jax.random.bits(dropout_key, (), jnp.uint32)
        for keyword, null in space.nulls.items():
            conditions[keyword] = jnp.where(jax.random.bernoulli(null_key, self.null), null, conditions[keyword])
        # A conditioning field moves with its example.
        fields = {"clean": space.codec.drawn(example["image"], jax.random.fold_in(flip_key, 1))}
        if isinstance(space.condition, Field):
            fields["condition"] = conditions["condition"]
        if self.flip:
            fields = jax.tree.map(lambda x: jnp.where(jax.random.bernoulli(flip_key), x[..., ::-1, :], x), fields)
        if self.augment:
            transform = augment.draw_transform(augment_key, self.augment)
            fields = jax.tree.map(lambda x: augment.apply_transform(x, transform), fields)
            conditions["augment"] = transform.labels()
        clean, mask = space.filled(fields.pop("clean"))
        return clean, conditions | fields | mask
