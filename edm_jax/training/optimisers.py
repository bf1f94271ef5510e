"""Adam, and for kernels Muon (Jordan et al. 2024), with the schedule and the rates that suit them.

Each also updates weights that are stacked by shape.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from edm_jax.networks.stacking import describe_weights
from edm_jax.training.muon import get_matrix_shape, scale_by_muon

# Narrower matrices, such as the first and the last convolution, gain nothing from orthogonalising.
_MUON_MIN_WIDTH = 16


def _label_weights(params: Any) -> Any:
    def label_weight(weight: Array) -> str:
        return "muon" if weight.ndim > 1 and min(get_matrix_shape(weight)) >= _MUON_MIN_WIDTH else "adam"

    return jax.tree.map(label_weight, describe_weights(params))


def _mask_kernels(params: Any) -> Any:
    return jax.tree.map(lambda weight: weight.ndim > 1, describe_weights(params))


def _adam(beta2: float) -> optax.GradientTransformation:
    return optax.scale_by_adam(b1=0.9, b2=beta2, eps=1e-8)


def _radam(beta2: float) -> optax.GradientTransformation:
    return optax.scale_by_radam(b1=0.9, b2=beta2, eps=1e-8)


def _muon(beta2: float) -> optax.GradientTransformation:
    return optax.partition({"muon": scale_by_muon(), "adam": _adam(beta2)}, _label_weights)


class Method(NamedTuple):
    # From Adam's β₂ to the transformation that gives the direction of an update.
    direction: Callable[[float], optax.GradientTransformation]
    rate: float
    # EDM2 stores weights of unit size, many times those of other networks, so it takes larger steps.
    rate_for_unit_weights: float

    def optimiser(self, beta2: float, rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        """The decay is AdamW's, and spares biases and gains. Checkpoints store the states by their place in the chain."""
        decay = optax.add_decayed_weights(weight_decay, _mask_kernels)
        return optax.chain(
            self.direction(beta2), decay if weight_decay else optax.identity(), optax.scale_by_learning_rate(rate)
        )


ADAM, RADAM, MUON = Method(_adam, 1e-3, 0.01), Method(_radam, 1e-3, 0.01), Method(_muon, 4e-3, 0.07)


def clipped(optimiser: optax.GradientTransformation, norm: float) -> optax.GradientTransformation:
    """With a norm of 0, it does not clip and has the same state."""
    return optax.chain(optax.clip_by_global_norm(norm) if norm else optax.identity(), optimiser)


def rate_schedule(peak: float, rampup: float, decay_after: float, cooldown: float, end: float) -> optax.Schedule:
    """Rises from 0, later falls as 1 / √steps, and cools linearly to 0 at the `end`. All are in steps; 0 leaves one out."""

    def rate(count: Any) -> Array:
        step = jnp.asarray(count, jnp.float32)
        rising = jnp.minimum(step / rampup, 1) if rampup else jnp.ones_like(step)
        falling = jnp.sqrt(jnp.maximum(step / decay_after, 1)) if decay_after else 1
        cooling = jnp.clip((end - step) / cooldown, 0, 1) if cooldown else 1
        return peak * rising / falling * cooling

    return rate
