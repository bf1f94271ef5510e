"""What a user's own objective and optimiser compute, in brief, so that a resumed run can tell if that has changed."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from edm_jax.diffusion.objectives import Batch, Objective
from edm_jax.errors import UserError
from edm_jax.models.backbones import training_conditions
from edm_jax.models.descriptions import program_digest
from edm_jax.models.model import Model
from edm_jax.networks.denoiser import BoundDenoiser, Denoiser
from edm_jax.training.step import losses_of

# These reach far into both tails of a distribution of σ.
_SHARES = (1e-5, 1e-3, 0.03, 0.2, 0.4, 0.6, 0.8, 0.97, 1 - 1e-3, 1 - 1e-5)
_PROGRESS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


class _StandIn(nn.Module):
    def __call__(self, x: Array, c_noise: Array, **conditions: Array) -> Array:
        return jnp.tanh(x) / 2


def probed_losses(objective: Objective, model: Model) -> list[float]:
    """Of a fixed batch and a stand-in for the network. An edit that leaves the mathematics alone leaves these alone."""
    if "backbone" in jax.eval_shape(objective.init):
        raise UserError("An objective cannot call a parameter `backbone`, as the network's have that name.")
    shape = (len(_SHARES), *model.space.of_crops.shape)

    def losses(progress: Array) -> Array:
        variables = jax.tree.map(lambda like: jnp.ones(like.shape, like.dtype), model.variables)
        given = training_conditions(model.space)
        conditions = {name: jnp.repeat(value, len(_SHARES), axis=0) for name, value in given.items()}
        denoise = BoundDenoiser(Denoiser(_StandIn()), variables, model.parameterisation, conditions)
        clean, noise = jax.random.normal(jax.random.key(0), (2, *shape), jnp.float32)
        batch = Batch(clean / 2, noise, jnp.array(_SHARES), jax.random.split(jax.random.key(1), len(_SHARES)), progress)
        return losses_of(objective, denoise, batch, objective.init()).values

    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda: jax.lax.map(losses, jnp.array(_PROGRESS)).ravel())().tolist()


def optimiser_identity(optimiser: optax.GradientTransformation, params: optax.Params) -> dict[str, str]:
    """Its state, and its whole program with rates and schedules. That is compared only under the same libraries."""
    state = jax.eval_shape(optimiser.init, params)
    update = functools.partial(optax.with_extra_args_support(optimiser).update, value=1.0)
    versions = f"jax {jax.__version__} and optax {optax.__version__}"
    return {
        "optimiser arrays": str(len(jax.tree.leaves(state))),
        f"the optimiser's program, under {versions},": program_digest(update, params, state, params),
    }
