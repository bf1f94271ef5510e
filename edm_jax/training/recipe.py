"""The choices that make a training run (EDM, Section 5 and Table 7)."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

from edm_jax.diffusion.consistency import Consistency
from edm_jax.diffusion.objectives import Objective
from edm_jax.diffusion.power_ema import exponent
from edm_jax.training.transforms import Transforms

Gain: TypeAlias = Callable[[Array], Array]
"""From the step to 1 − decay, for a weight average. Near 1, the decay itself would round."""


def exponential_average(halflife: float, rampup: float) -> Gain:
    """`halflife` is in steps, and is at most the share `rampup` of those taken, unless that is 0."""

    def gain(step: Array) -> Array:
        steps = jnp.minimum(halflife, rampup * step.astype(jnp.float32)) if rampup else jnp.float32(halflife)
        return -jnp.expm1(-math.log(2) / jnp.maximum(steps, 1e-8))

    return gain


def power_average(length: float) -> Gain:
    """With the relative deviation σ_rel = `length`."""
    return lambda step: -jnp.expm1((exponent(length) + 1) * jnp.log1p(-1 / (step.astype(jnp.float32) + 1)))


@dataclasses.dataclass(frozen=True)
class Recipe:
    objective: Objective
    # What the network really computes in.
    precision: str
    # From the gradient to the whole update.
    optimiser: optax.GradientTransformation
    # Whether it can update weights that are stacked by shape. A custom one may depend on their names and norms.
    supports_stacking: bool
    # The rate inside that, for the log, if it is known.
    learning_rate: optax.Schedule | None
    # The modules that project their weights after each update, by the path of those.
    projecting: dict[tuple[str, ...], nn.Module]
    # Models are made from "ema". The others are named by their σ_rel.
    averages: dict[str, Gain]
    transforms: Transforms
    stratified: bool
    seed: int
    images: int
    batch: int
    # 0 picks a size that fits.
    micro_batch: int
    # Whether a GPU must give the same update in every run.
    deterministic: bool

    @property
    def has_teacher(self) -> bool:
        return isinstance(self.objective, Consistency) and self.objective.follow_teacher

    @property
    def steps(self) -> int:
        return math.ceil(self.images / self.batch)
