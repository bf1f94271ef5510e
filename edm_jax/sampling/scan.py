"""The one fixed-step driver (EDM, Algorithm 2)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from edm_jax.diffusion.denoise import Denoise, as_pytree, prepared
from edm_jax.errors import UserError
from edm_jax.sampling.grids import Grid
from edm_jax.sampling.solvers import Heun, Solver, Step


def sample(
    denoise: Denoise,
    noise: ArrayLike,
    grid: Grid,
    solver: Solver | None = None,
    *,
    key: Array | None = None,
    trajectory: bool = False,
) -> Array:
    """Turns a batch of unit noise into samples. Pure: it can be jitted, mapped and differentiated.

    Args:
        denoise: any `(x, sigma) -> x0`.
        noise: standard normal, with a leading batch axis. Its type sets the precision.
        grid: the levels, with the schedule, the scaling and the churn.
        solver: Heun's by default.
        key: for a grid that adds noise. One key per example makes each independent of its batch.
        trajectory: return the state at each of `grid.sigmas`, stacked, and not only the last.

    Example:
        x = sample(model.denoiser(), noise, karras_grid(18), Heun())
    """
    solver = Heun() if solver is None else solver
    solver.evaluations(len(grid))
    if key is None and grid.fresh_noise is not None:
        raise UserError("This grid adds noise, so `sample` needs `key=`.")
    return run_steps(as_pytree(denoise), jnp.asarray(noise), grid, solver, key, trajectory=trajectory)


def example_keys(key: Array, count: int) -> Array:
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    return key if key.ndim else jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))


@jax.jit(static_argnames="trajectory")
def run_steps(
    denoise: Denoise,
    noise: Array,
    grid: Grid,
    solver: Solver,
    key: Any,
    steps: ArrayLike | None = None,
    trajectory: bool = False,
) -> Array:
    """With `steps`, only that many of the grid's are taken."""
    noise = noise.astype(jnp.promote_types(noise.dtype, jnp.float32))
    denoise, history = prepared(denoise, noise), jnp.asarray(grid.history)
    levels, solver = jax.tree.map(lambda leaf: jnp.asarray(leaf, noise.dtype), (grid, solver))

    def step_at(i: Array) -> Step:
        times, sigmas = (levels.start_times[i], levels.end_times[i]), (levels.raised[i], levels.sigmas[i + 1])
        return Step(denoise, levels.schedule, grid.scaled, i, history[i], *times, *sigmas)

    def take_step(x: Array, state: Any, i: Array) -> tuple[Array, Any]:
        step = step_at(i)
        x = x * (step.scale(step.sigma) / step.scale(levels.sigmas[i]))
        if levels.fresh_noise is not None:
            draw = jax.vmap(lambda k: jax.random.normal(jax.random.fold_in(k, i), x.shape[1:], x.dtype))
            x += step.scale(step.sigma) * levels.fresh_noise[i] * draw(example_keys(key, len(x)))
        x, state = solver.step(step, x, state)
        return x, state

    def advance(carry: tuple[Array, Any], i: Array) -> tuple[tuple[Array, Any], Array | None]:
        if steps is None:
            x, state = take_step(*carry, i)
        else:
            x, state = lax.cond(i < steps, take_step, lambda x, state, i: (x, state), *carry, i)
        return (x, state), x if trajectory else None

    start = levels.sigmas[0] * step_at(jnp.array(0)).scale(levels.sigmas[0]) * noise
    (x, _), states = lax.scan(advance, (start, solver.init(start)), jnp.arange(len(grid)))
    return x if states is None else jnp.concatenate([start[None], states])
