"""The train step, sharded with `pmap`.

Every example's σ, noise, dropout and augmentation come from (seed, step, its place in the batch),
so neither the number of devices nor the micro-batch changes the update.
"""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from edm_jax.data.space import DataSpace
from edm_jax.diffusion.objectives import Batch, Losses, Objective, over_present
from edm_jax.errors import UserError
from edm_jax.models.model import Model, module_of
from edm_jax.networks.denoiser import BoundDenoiser, Variables
from edm_jax.networks.stacking import StackedTree, unstack_trees
from edm_jax.runtime.spread import AXIS
from edm_jax.training.recipe import Recipe
from edm_jax.training.state import TrainState

Examples: TypeAlias = dict[str, Any]


class Outcome(NamedTuple):
    """What a step reports. It is the same on all devices."""

    # For each example in the batch. An objective need not say at which σ it looked.
    sigmas: Array | None
    losses: Array
    gradient_norm: Array
    learning_rate: Array | None
    skipped: Array
    skipped_in_a_row: Array
    # The largest of each of the processes' requests, which is how they agree to stop or to save.
    requests: Array


def draw_batch(
    space: DataSpace, recipe: Recipe, step: Array, places: Array, examples: Examples
) -> tuple[Batch, dict[str, Any]]:
    """All that is random about the examples at these places: what the objective gets, and what the backbone does."""
    step_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(np.uint32(recipe.seed)), 1), step)

    def draw(place: Array, example: Examples) -> Any:
        keys = jax.random.split(jax.random.fold_in(step_key, place), 7)
        share_key, noise_key, transform_keys, spare_key = keys[0], keys[1], keys[2:6], keys[6]
        clean, conditions = recipe.transforms(space, example, transform_keys)
        noise = jax.random.normal(noise_key, (clean.size,), jnp.float32).reshape(clean.shape)
        share = jax.random.uniform(share_key, (), jnp.float32)
        # Stratified, each place in the batch draws from its own slice of the distribution.
        share = (place + share) / recipe.batch if recipe.stratified else share
        return (clean, noise, jnp.clip(share, 2**-24, 1 - 2**-24), conditions), spare_key

    drawn, keys = jax.vmap(draw)(places, examples)
    clean, noise, share, conditions = lax.optimization_barrier(drawn)
    return Batch(clean, noise, share, keys, progress=step / np.float32(recipe.steps)), conditions


def losses_of(objective: Objective, denoise: BoundDenoiser, batch: Batch, params: Variables) -> Losses:
    """Whichever form the objective gives them in."""
    result = objective(denoise, batch, params)
    losses = result if isinstance(result, Losses) else Losses(result)
    if (shapes := {jnp.shape(each) for each in jax.tree.leaves(losses)}) != {batch.share.shape}:
        raise UserError(f"An objective must give one loss for each example, {batch.share.shape}, not {shapes}.")
    return losses._replace(logged=losses.values if losses.logged is None else losses.logged)


def _gradients(model: Model, recipe: Recipe, state: TrainState, examples: Examples, places: Array) -> tuple[Any, Any]:
    """This device's share of the gradient, and the losses of its examples. Leading axes are (rounds, size)."""
    module, space, size = module_of(model, recipe.precision), model.space.of_crops, recipe.batch

    def micro_batch(examples: Examples, places: Array) -> tuple[Any, Losses]:
        # Places past the batch are padding: repeats of its first examples, with no weight.
        batch, conditions = draw_batch(space, recipe, state.step, places % size, examples)

        def total(params: Variables) -> tuple[Array, Losses]:
            own = dict(unstack_trees(params))
            variables = {"params": {"backbone": own.pop("backbone")}, **state.frozen}
            denoise = BoundDenoiser(module, variables, model.parameterisation, conditions)
            losses = losses_of(recipe.objective, denoise, batch, own)
            losses = losses._replace(logged=over_present(losses.logged, conditions.get("mask")))  # type: ignore[arg-type]
            # As in the paper: summed over an image's elements, averaged over the batch.
            return jnp.sum((places < size) * losses.values) * (math.prod(space.shape) / size), losses

        return jax.grad(total, has_aux=True)(state.params)

    def accumulate(so_far: Any, inputs: tuple[Examples, Array]) -> tuple[Any, Losses]:
        gradients, losses = micro_batch(*inputs)
        return optax.tree.add(so_far, gradients), losses

    if len(places) == 1:
        return micro_batch(*jax.tree.map(lambda x: x[0], (examples, places)))
    return lax.scan(accumulate, optax.tree.zeros_like(state.params), (examples, places))


def _projected(recipe: Recipe, params: Any, path: tuple[str, ...] = ()) -> Any:
    if isinstance(params, StackedTree):
        return params.restack(_projected(recipe, params.unstack(), path))
    if path in recipe.projecting:
        return recipe.projecting[path].project(params)
    if not isinstance(params, dict):
        return params
    return {name: _projected(recipe, inner, (*path, name)) for name, inner in params.items()}


def _updated(recipe: Recipe, state: TrainState, gradients: Any, loss: Array) -> TrainState:
    # Some optimisers, such as those that wait for a plateau, also ask for the loss.
    update = optax.with_extra_args_support(recipe.optimiser).update
    updates, optimiser = update(gradients, state.optimiser, state.params, value=loss)
    params = _projected(recipe, optax.apply_updates(state.params, updates))
    network = {"backbone": params["backbone"]}
    averages = {
        name: optax.tree.add_scale(
            state.averages[name], gain(state.step), optax.tree.sub(network, state.averages[name])
        )
        for name, gain in recipe.averages.items()
    }
    return state.replace(params=params, optimiser=optimiser, averages=averages)


def train_step(
    model: Model, recipe: Recipe, state: TrainState, examples: Examples, places: Array, requests: Array
) -> tuple[TrainState, Outcome]:
    """One update, on one device. `state` may be stacked."""
    gradients, own_losses = _gradients(model, recipe, state, examples, places)
    gradients = lax.psum(gradients, AXIS)
    losses = jax.tree.map(lambda x: x.reshape(-1)[: recipe.batch], lax.all_gather(own_losses, AXIS))
    norm, loss = optax.tree.norm(gradients), losses.values.mean()
    # The optimiser counts only the steps that it took.
    rate = recipe.learning_rate and recipe.learning_rate(state.step - state.skipped)
    # optax's own check would guard the weights, but not their averages.
    finite = jnp.isfinite(norm) & jnp.isfinite(loss)
    kept = jax.tree.map(functools.partial(jnp.where, finite), _updated(recipe, state, gradients, loss), state)
    skipped, in_a_row = state.skipped + ~finite, jnp.where(finite, 0, state.skipped_in_a_row + 1)
    state = kept.replace(step=state.step + 1, skipped=skipped, skipped_in_a_row=in_a_row)
    return state, Outcome(losses.sigma, losses.logged, norm, rate, skipped, in_a_row, lax.pmax(requests, AXIS))
