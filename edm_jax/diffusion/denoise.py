"""The signature that trained, exact and user-written denoisers share."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Denoise: TypeAlias = Callable[[Array, Array], Array]
"""(x, σ) -> the expected clean x. x has a leading batch axis; σ is a scalar or one per example."""


def per_example(values: ArrayLike, x: Array) -> Array:
    """Shapes a scalar, or one value per example, to broadcast against the batch `x`."""
    return jnp.asarray(values, x.dtype).reshape((-1,) + (1,) * (x.ndim - 1))


def as_pytree(denoise: Denoise) -> Denoise:
    """Lets plain functions enter `jit` as arguments, alone or inside another denoiser."""
    return jax.tree.map(lambda leaf: jax.tree_util.Partial(leaf) if callable(leaf) else leaf, denoise)


def prepared(denoise: Denoise, x: Array) -> Denoise:
    """Before a loop, lets a denoiser do the work that it would otherwise repeat in every call."""
    prepare = getattr(denoise, "prepared_for", None)
    return prepare(x) if prepare else denoise
