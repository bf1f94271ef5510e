"""Consistency tuning (Geng et al. 2024), which turns a denoiser into a map from any σ to the end of its trajectory."""

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax, nn

from edm_jax.diffusion.denoise import per_example
from edm_jax.diffusion.objectives import Batch, Denoising, LossWeight
from edm_jax.diffusion.parameterisations import Parameterisation

# The root has no gradient at 0.
_LEAST_HUBER = 1e-8


class Consistency(Denoising):
    """λ(t) (√(Δ² + c²) − c), with Δ² the mean square of f(x; t) − sg f(x′; r) and c = `huber`.

    x′ lies on the line from x = y + t n to y or, to `follow_teacher`, to the starting model's estimate of y.
    At first r is mostly 0, where f is x′ and this is denoising. It closes in on t as the divisor rises
    geometrically: in `stages`, or with none at every step. With `per_gap`, λ is 1 / (t − r).
    """

    first_divisor: float = 2.0
    last_divisor: float = 64.0
    stages: int = struct.field(pytree_node=False, default=0)
    huber: float = 0.00054
    per_gap: bool = struct.field(pytree_node=False, default=False)
    follow_teacher: bool = struct.field(pytree_node=False, default=False)
    # By default the student's.
    teacher_parameterisation: Parameterisation | None = None
    # Δ is a hundredth of the signal. In bfloat16 the gradient's error nearly equals its mini-batch noise.
    usual_precision: ClassVar[str] = "tensorfloat32"

    def divisor(self, progress: Array) -> Array:
        if self.stages:
            progress = jnp.floor(progress * self.stages) / max(self.stages - 1, 1)
        return self.first_divisor * (self.last_divisor / self.first_divisor) ** jnp.minimum(progress, 1)

    def weighted_losses(self, denoise: Any, batch: Batch, sigma: Array, weight: LossWeight) -> Array:
        lowest, highest = denoise.parameterisation.sigma_range
        t = jnp.clip(sigma, lowest, highest)
        r = t * jnp.maximum(0, 1 - (1 + 8 * nn.sigmoid(-t)) / self.divisor(batch.progress))

        x, fixed = batch.clean + per_example(t, batch.clean) * batch.noise, lax.stop_gradient(denoise)
        end = batch.clean
        if self.follow_teacher:
            end = fixed.teacher(self.teacher_parameterisation or denoise.parameterisation)(x, t)
        # Where r is out of range, the network is asked at t and its answer dropped: ln 0 would spoil the choice.
        in_range = r > lowest
        lower = fixed(end + per_example(r / t, x) * (x - end), jnp.where(in_range, r, t))
        target = jnp.where(per_example(in_range, x), lower, end)
        square = jnp.mean((denoise(x, t) - target).reshape(len(t), -1) ** 2, axis=1)
        c = jnp.maximum(self.huber, _LEAST_HUBER)
        # √(Δ² + c²) − c, in a form that does not cancel where c is the larger.
        distance = square / (jnp.sqrt(square + c**2) + c)
        return distance / (t - r) if self.per_gap else distance * weight(denoise.parameterisation, t)
