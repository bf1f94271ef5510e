"""A whole way from noise to samples, as one pytree."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from edm_jax.diffusion.denoise import Denoise, as_pytree
from edm_jax.diffusion.node import Node
from edm_jax.sampling.adaptive import sample_adaptive
from edm_jax.sampling.counting import count_evaluations
from edm_jax.sampling.grids import Grid
from edm_jax.sampling.scan import run_steps, sample
from edm_jax.sampling.solvers import Solver


class FixedSampler(Node):
    """A `grid` and the `solver` that crosses it."""

    grid: Grid
    solver: Solver

    @property
    def sigma_max(self) -> Any:
        return self.grid.sigmas[0]

    def __call__(self, denoise: Denoise, noise: Array, keys: Array) -> tuple[Array, Array]:
        """The samples, and for each the NFE that `solver.evaluations` declares. Scores count the calls instead."""
        x = sample(denoise, noise, self.grid, self.solver, key=keys)
        return x, jnp.full(len(x), self.solver.evaluations(len(self.grid)))


class PaddedSampler(Node):
    """A fixed sampler whose grid has spare steps, so that another number of steps is the same program.

    Scores use this one, so it counts the denoiser's calls. `FixedSampler` does not, as JAX cannot apply `grad` or `vmap`
    to the counter.
    """

    grid: Grid
    solver: Solver
    steps: int
    declared_nfe: int

    @classmethod
    def of(cls, sampler: FixedSampler) -> "PaddedSampler":
        steps = len(sampler.grid)
        spare = next(length for length in (64 * 4**k for k in itertools.count()) if length >= steps) - steps
        grid = jax.tree.map(lambda leaf: np.pad(leaf, (0, spare), "edge") if np.ndim(leaf) else leaf, sampler.grid)
        return cls(grid, sampler.solver, steps, sampler.solver.evaluations(steps))

    @property
    def sigma_max(self) -> Any:
        return self.grid.sigmas[0]

    def __call__(self, denoise: Denoise, noise: Array, keys: Array) -> tuple[Array, Array]:
        def run(denoise: Denoise) -> Array:
            return run_steps(as_pytree(denoise), noise, self.grid, self.solver, keys, self.steps)

        return count_evaluations(run, denoise, self.declared_nfe)


class AdaptiveSampler(Node):
    """Its step sizes depend on the whole batch, so a reproducible image needs a batch of one."""

    sigma_min: float
    sigma_max: float
    tolerance: float

    def __call__(self, denoise: Denoise, noise: Array, keys: Array) -> tuple[Array, Array]:
        x, evaluations = sample_adaptive(denoise, noise, self.sigma_min, self.sigma_max, self.tolerance)
        return x, jnp.full(len(x), evaluations)


Sampler = FixedSampler | PaddedSampler | AdaptiveSampler
