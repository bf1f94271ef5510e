"""Samples that agree with observations. Inpainting and upscaling are cases of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from edm_jax.data.arrays import ArraySource
from edm_jax.data.codecs import SIGNAL_DEVIATION
from edm_jax.data.source import Options
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.posterior import PosteriorDenoiser
from edm_jax.errors import UserError
from edm_jax.inference.generation import Batch, Finish, Job, Results, conditioned, seeded_noise
from edm_jax.inference.inputs import Given, Inputs, align_inputs
from edm_jax.inference.pipeline import Pipeline, Sampling
from edm_jax.models.latents import Latents

Operator: TypeAlias = Callable[[Array], Array]

_PROBES = 256
# Each passes through the decoder twice.
_DECODED_ITERATIONS = 2


@dataclasses.dataclass(frozen=True)
class _DrawGiven:
    """The task. Equal ones share their compiled program."""

    # Of signals.
    operator: Operator
    iterations: int

    def __call__(self, pipeline: Pipeline, batch: Batch) -> Results:
        prior, (noise, keys) = conditioned(pipeline, batch), seeded_noise(batch["seeds"], pipeline.space.shape)
        observations = batch["observed"], batch.get("deviation", 0.0), batch.get("scale", 1.0)
        denoise = PosteriorDenoiser(prior, self.operator, *observations, self.iterations, pipeline.space.is_pixels)
        if decode := pipeline.decoder:
            denoise = denoise.replace(operator=lambda x: self.operator(decode(x)), plain_iterations=_DECODED_ITERATIONS)
        return Results.of(*pipeline.sample(denoise, noise, keys))


def through_any_decoder(sampling: Sampling) -> Sampling:
    """For an operator of pictures, which a latent model must decode at every evaluation."""
    if not isinstance(codec := sampling.model.space.codec, Latents):
        return sampling
    return sampling._replace(pipeline=sampling.pipeline.replace(decoder=codec.decoder), batch=sampling.batch or 1)


def posterior_job(
    sampling: Sampling, iterations: int, inputs: Inputs, operator: Operator, finish: Finish | None = None
) -> Job:
    """`inputs` has "observed", which `operator` predicts from signals."""
    return Job(_DrawGiven(operator, iterations), sampling, inputs, gradients=True, finish=finish)


@dataclasses.dataclass(frozen=True)
class _InUnits:
    """A user's operator, as one of signals."""

    operator: Operator
    space: DataSpace
    takes_batches: bool

    def __call__(self, x: Array) -> Array:
        def observe(sample: Array) -> Array:
            return self.operator(sample[None])[0] if self.takes_batches else self.operator(sample)

        return jax.vmap(observe)(self.space.codec.in_units(x)).astype(x.dtype)


def _fitting_operator(operator: Operator, space: DataSpace, shape: tuple[int, ...]) -> tuple[_InUnits, tuple[int, ...]]:
    """The operator, and the shape of one sample's observations. `shape` is theirs, or a batch's of them.

    It is taken to be written for batches if it treats each sample of one as it does alone.
    """
    x = SIGNAL_DEVIATION * jax.random.normal(jax.random.key(0), (2, *space.shape))
    problems = []
    for takes_batches in (True, False):
        candidate = _InUnits(operator, space, takes_batches)
        # An operator that is written for the other kind of argument can raise anything.
        try:
            apart = candidate(x)
            together = operator(space.codec.in_units(x)) if takes_batches else apart
        except Exception as error:
            problems.append(f"raises {type(error).__name__}: {error}".splitlines()[0][:200])
            continue
        if jnp.iscomplexobj(together):
            raise UserError("The operator gives complex numbers. Stack their real and imaginary parts.")
        close = 1e-2 * float(jnp.nanmax(jnp.abs(apart[0] - apart[1]), initial=0))
        if together.shape != apart.shape or not np.allclose(together, apart, 1e-5, close, equal_nan=True):
            problems.append("mixes the samples")
        elif apart.shape[1:] in (shape, shape[1:]):
            return candidate, apart.shape[1:]
        else:
            problems.append(f"gives {apart.shape[1:]} a sample")
    raise UserError(
        f"The operator must be a JAX function from samples to observations, which have shape {shape}. "
        f"On a batch it {problems[0]}; on one sample it {problems[1]}."
    )


def _sensitivity(operator: Operator, shape: tuple[int, ...]) -> np.ndarray:
    """How far each observation moves when every element of a typical signal moves by ±1."""

    def response(key: Array) -> Array:
        point_key, direction_key = jax.random.split(key)
        point = SIGNAL_DEVIATION * jax.random.normal(point_key, (1, *shape))
        observe = jax.linearize(operator, point)[1]
        return observe(jax.random.rademacher(direction_key, (1, *shape), point.dtype))[0]

    responses = np.abs(jax.lax.map(response, jax.random.split(jax.random.key(0), _PROBES)), dtype=np.float64)
    finite = np.isfinite(responses)
    return np.sqrt(np.sum(np.where(finite, responses, 0) ** 2, axis=0) / np.maximum(1, finite.sum(axis=0)))


def _checked_observations(observed: Any, noise: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Both as (sets of observations, *shape)."""
    if np.isinf(observed).any() or np.isnan(observed).all():
        raise UserError("Observations must be finite numbers, or NaN where one is missing, and not all missing.")
    try:
        deviation = np.broadcast_to(np.asarray(noise, np.float32), observed.shape)
    except ValueError:
        raise UserError(f"The noise must be one deviation, or fit the observations' shape, {observed.shape}.") from None
    deviation = np.where(np.isnan(observed), np.float32(0), deviation)
    if not (np.isfinite(deviation) & (deviation >= 0)).all():
        raise UserError("The noise is a deviation, so it must be finite and not negative.")
    return observed.reshape(-1, *shape), deviation.reshape(-1, *shape)


def observed_job(
    sampling: Sampling, iterations: int, observed: ArrayLike, operator: Operator, noise: ArrayLike, given: Given
) -> Job:
    """All three are in the data's units."""
    space = sampling.model.space.of_pictures
    if space.codec.dtype == np.float64:
        raise UserError("An operator computes in float32, which cannot hold this model's units. Only inpaint can.")
    if np.iscomplexobj(observed):
        raise UserError("The observations are complex. Stack their real and imaginary parts.")
    values = np.ma.asarray(observed, np.float32).filled(np.nan)
    of_signals, shape = _fitting_operator(operator, space, values.shape)
    values, deviation = _checked_observations(values, noise, shape)
    scale = _sensitivity(of_signals, space.shape)
    if not scale.any():
        raise UserError("The operator's gradient is zero, so the observations say nothing about a sample.")
    # As a source, so that the sets are lined up with the conditions as any other input is.
    sets = ArraySource(np.zeros((len(values), 1)), "the observations", Options(axes="nc"))
    columns: Inputs = {
        "observed": values,
        "deviation": deviation,
        "scale": np.where(scale, scale, 1).astype(np.float32)[None],
    }
    inputs = given.inputs(space, align_inputs(space, given.condition, observation=sets), columns)
    return posterior_job(through_any_decoder(sampling), iterations, inputs, of_signals)
