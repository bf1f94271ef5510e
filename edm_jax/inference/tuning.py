"""Runs a model for the accurate trajectories that a few-step sampler is fitted to, and judges the result."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from edm_jax.data.dataset import Dataset
from edm_jax.diffusion.denoise import prepared
from edm_jax.errors import UserError
from edm_jax.inference.generation import Batch, conditioned, seeded_noise
from edm_jax.inference.inputs import take, typical_inputs
from edm_jax.inference.overflow import OverflowSafeSpread
from edm_jax.inference.pipeline import Pipeline, Sampling
from edm_jax.inference.sampler_file import TunedSampler
from edm_jax.limits import MAX_SEED
from edm_jax.models.model import device_batch
from edm_jax.runtime.progress import progress_bar
from edm_jax.runtime.spread import Layout
from edm_jax.sampling.grids import Grid, grid_from_levels, karras_grid
from edm_jax.sampling.multistep import IPNDM, FittedSolver, UniPC
from edm_jax.sampling.samplers import FixedSampler
from edm_jax.sampling.scan import sample
from edm_jax.sampling.solvers import Heun, Solver

_FITTED, _HELD_OUT = 48, 16
_ACCURATE_STEPS = 48


def _trajectory(pipeline: Pipeline, batch: Batch) -> Array:
    sampler = pipeline.fixed
    noise, _ = seeded_noise(batch["seeds"], pipeline.space.shape)
    denoise = conditioned(pipeline, batch)
    return sample(
        denoise, noise + pipeline.offset(denoise, noise), sampler.grid, sampler.solver, trajectory=True
    ).swapaxes(0, 1)


def _denoise(pipeline: Pipeline, batch: Batch) -> Array:
    return conditioned(pipeline, batch)(batch["x"], batch["sigma"])


class _Trials:
    """Runs the model, guided as the settings say, on one fixed set of seeds."""

    def __init__(self, sampling: Sampling, inputs: dict[str, np.ndarray], bar: Any) -> None:
        self._pipeline, self._most = sampling.pipeline, sampling.batch or device_batch(sampling.model)
        self._inputs, self._size, self._bar = inputs, len(inputs["seeds"]), bar

    def _make_spread(self, function: Callable[[Pipeline, Batch], Array], pipeline: Pipeline) -> OverflowSafeSpread:
        return OverflowSafeSpread(function, pipeline, self._size, self._most, bar=self._bar)

    def states(self, grid: Grid, solver: Solver) -> np.ndarray:
        """(seeds, levels + 1, elements)."""
        pipeline = self._pipeline.replace(sampler=FixedSampler(grid, solver))
        states = self._make_spread(_trajectory, pipeline)(self._inputs)
        if not np.isfinite(states).all():
            raise UserError("This model's samples are not finite, so no sampler can be fitted to them.")
        self._bar.update(self._size * solver.evaluations(len(grid)))
        return states.reshape(*states.shape[:2], -1)

    def evaluator(self) -> Callable[[np.ndarray, float], np.ndarray]:
        shape, rows = self._pipeline.space.shape, np.arange(Layout.of_batches(self._size, self._most).size)
        denoise = prepared(conditioned(self._pipeline, take(self._inputs, rows)), jnp.zeros((len(rows), *shape)))  # type: ignore[arg-type]
        run = self._make_spread(_denoise, self._pipeline.replace(denoise=denoise))  # type: ignore[arg-type]

        def evaluate(x: np.ndarray, sigma: float) -> np.ndarray:
            self._bar.update(len(x))
            point = {"x": x.astype(np.float32).reshape(-1, *shape), "sigma": np.full(len(x), sigma, np.float32)}
            return run(self._inputs | point).reshape(x.shape)

        return evaluate


def tune(sampling: Sampling, evaluations: int, limits: tuple[float, float], data: Dataset | None) -> TunedSampler:
    """`limits` are the lowest and the highest σ. A model of paired data takes its conditions from `data`."""
    from edm_jax.sampling.regression import Trajectories, fit_solver, fitting_cost  # SciPy is slow to import.

    def grid(steps: int) -> Grid:
        return karras_grid(steps, *limits, parameterisation=sampling.model.parameterisation)

    accurate = grid(max(_ACCURATE_STEPS, 3 * evaluations))
    rivals = {"iPNDM": (grid(evaluations), IPNDM()), "Heun": (grid(18), Heun())}
    total = _FITTED * (len(accurate) + fitting_cost(evaluations)) + _HELD_OUT * (len(accurate) + 2 * evaluations + 35)
    # The last seeds there are, which nobody samples: what users draw was never fitted.
    inputs = typical_inputs(sampling.model.space, range(MAX_SEED, MAX_SEED - _FITTED - _HELD_OUT, -1), data)
    with progress_bar("Tuning", total, unit="evaluations") as bar:
        fitted = _Trials(sampling, take(inputs, np.arange(_FITTED)), bar)
        exact = Trajectories(accurate.sigmas[:-1], fitted.states(accurate, UniPC()))
        levels, weights = fit_solver(fitted.evaluator(), exact, evaluations)
        tuned = grid_from_levels(levels), FittedSolver(weights)

        held_out = _Trials(sampling, take(inputs, _FITTED + np.arange(_HELD_OUT)), bar)
        truth, errors = held_out.states(accurate, UniPC())[:, -1], {}
        for name, (levels_of, solver) in {"tuned": tuned, **rivals}.items():
            distances = np.sqrt(np.mean((held_out.states(levels_of, solver)[:, -1] - truth) ** 2, axis=1))
            errors[f"{name}, {solver.evaluations(len(levels_of))} evaluations"] = float(distances.mean())
    return TunedSampler(*tuned, sampling.model.fingerprint, errors)
