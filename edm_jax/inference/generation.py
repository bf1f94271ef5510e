"""Samples from seeds, on all devices. An image depends on its seed, never on its batch."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from edm_jax.data.alignment.grids import Match, align_grid
from edm_jax.data.checking import checked_dataset
from edm_jax.data.labelled import GriddedArray
from edm_jax.data.opening import open_source
from edm_jax.data.source import Options, Source
from edm_jax.diffusion.denoise import Denoise
from edm_jax.errors import UserError
from edm_jax.inference.columns import Column, remark_on, whole_conditions
from edm_jax.inference.inputs import Given, Images, Inputs, align_inputs, take
from edm_jax.inference.overflow import OverflowSafeSpread
from edm_jax.inference.pipeline import Pipeline, Sampling
from edm_jax.models.latents import Latents
from edm_jax.models.model import over_the_domain
from edm_jax.runtime import platform
from edm_jax.runtime.background import start_in_background
from edm_jax.runtime.cluster import first_then_all
from edm_jax.runtime.progress import progress_bar, say

Batch: TypeAlias = dict[str, Array]
# From the places of some results among all, and the values that the devices gave, to what the user gets.
Finish: TypeAlias = Callable[[np.ndarray, np.ndarray], Any]

# The progress bar counts whole samples, so it would seem stuck.
_MANY_TILES = 100
# Each size is a program of its own. JAX keeps them for ever, and too many crash the process.
_KEPT_PROGRAMS = 16


class Results(NamedTuple):
    """One of each for every input."""

    values: Any
    evaluations: Any

    @classmethod
    def of(cls, values: Array, evaluations: Array | int) -> "Results":
        return cls(values, jnp.broadcast_to(evaluations, len(values)))


def seeded_noise(seeds: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Each seed's starting noise, and its key for any noise added later."""
    keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed)))(seeds)
    return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(keys[:, 0]), keys[:, 1]


def conditioned(pipeline: Pipeline, batch: Batch) -> Denoise:
    denoise = over_the_domain(pipeline.denoise, pipeline.space, pipeline.at_once, pipeline.overlap)
    return denoise.given(**pipeline.space.encoded(batch))


def draw(pipeline: Pipeline, batch: Batch) -> Results:
    noise, keys = seeded_noise(batch["seeds"], pipeline.space.shape)
    return Results.of(*pipeline.sample(conditioned(pipeline, batch), batch.get("noise", noise), keys))


class Job:
    """A task such as `draw`, with the model, the sampler and the inputs that it runs on.

    Unless `finish` says otherwise, the task gives signals, and the job gives them in the data's units.
    """

    def __init__(
        self,
        task: Callable[[Pipeline, Batch], Results],
        sampling: Sampling,
        inputs: Inputs,
        gradients: bool = False,
        finish: Finish | None = None,
        reads_grid: bool = False,
        sizes: Sequence[tuple[int, ...]] = (),
    ) -> None:
        """`sizes` are those of the samples, for each row of the conditions, where they are not the model's."""
        self.inputs, self.count = inputs, len(inputs["seeds"])
        sizes = sizes or [sampling.model.space.size]
        self._task, self._gradients, self._reads_grid = task, gradients, reads_grid
        # Each run of samples of one size, with its length.
        self._parts = [
            (sampling.resized(size), len(list(rows)) * self.count // len(sizes))
            for size, rows in itertools.groupby(sizes)
        ]
        self.space = self._model_space = self._parts[0][0].model.space
        # The first input that has coordinates gives them: an image comes before its condition.
        for column in reversed(inputs.values()):
            if isinstance(column, Column) and column.locate:
                self.space = column.locate(self.space)
        if isinstance(codec := self.space.codec, Latents):
            # Now, so that a missing or wrong VAE does not wait for the first samples.
            first_then_all(lambda: codec.vae)
        self._finish = finish

    def _batches(self, bar: Any) -> Iterator[Results]:
        start = 0
        for number, (part, count) in enumerate(self._parts, 1):
            if part.tiles >= _MANY_TILES:
                say(f"A sample of {part.model.space.size} takes {part.tiles:,} tiles in each evaluation.")
            pipeline = part.pipeline if self._reads_grid else part.pipeline.padded()
            batch_size = part.device_batch(self._gradients)
            spread = OverflowSafeSpread(self._task, pipeline, count, batch_size, description="the sampler", bar=bar)
            yield from spread.stream(count, functools.partial(self._take, start))
            start += count
            if number % _KEPT_PROGRAMS == 0:
                jax.clear_caches()

    def _take(self, start: int, indices: np.ndarray) -> dict[str, np.ndarray]:
        return take(self.inputs, start + indices)

    def _start_decoding(self, first_index: int, values: np.ndarray) -> Callable[[], Any]:
        """Returns a function that waits for the batch in the data's units."""
        if self._finish:
            # It may run a VAE, whose collectives only the main thread may dispatch.
            return functools.partial(self._finish, first_index + np.arange(len(values)), values)
        if isinstance(codec := self.space.codec, Latents):
            return start_in_background(codec.dispatch_decoding(values))
        return start_in_background(functools.partial(codec.from_signal, values))

    def _decode_batches(self, bar: Any) -> Iterator[Results]:
        """An accelerator samples the next batch while the host decodes this one."""
        pending: collections.deque[Results] = collections.deque()
        first_index, max_pending = 0, 0 if platform.is_cpu() else 1
        for values, evaluations in self._batches(bar):
            if not np.isfinite(values).all():
                raise UserError(
                    "A result is not finite. Check the inputs and the weights, or take gentler sampler settings."
                )
            bar.update(len(values))
            pending.append(Results(self._start_decoding(first_index, values), evaluations))
            first_index += len(values)
            while len(pending) > (max_pending if first_index < self.count else 0):
                get_values, evaluations = pending.popleft()
                yield Results(get_values(), evaluations)

    def stream(self, title: str = "Sampling", between_batches: Callable[[], None] | None = None) -> Iterator[Results]:
        """The results in order, a batch at a time. `between_batches` may end the job by raising."""
        done = 0
        with progress_bar(title, self.count, delay=2) as bar:
            for results in self._decode_batches(bar):
                yield results
                done += len(results.evaluations)
                if between_batches and done < self.count:
                    between_batches()

    def values(self, between_batches: Callable[[], None] | None = None) -> Any:
        """One array, or a list of them if their sizes differ."""
        values = [value for results in self.stream(between_batches=between_batches) for value in results.values]
        if len({value.shape for value in values}) > 1:
            return values
        if self.space.metadata == self._model_space.metadata or values[0].shape != self.space.shape:
            return np.stack(values)
        gridded = np.stack(values).view(GriddedArray)
        gridded.form = self.space
        return gridded


def _noise_column(source: Source, shape: tuple[int, ...]) -> Column:
    noise = checked_dataset(source, 0)
    if noise.space.codec.has_gaps:
        raise UserError("The noise has missing values.")
    if noise.shape != shape or noise.space.is_pixels:
        raise UserError(
            f"The noise is {noise.space.codec.dtype.__name__} of shape {noise.shape}, not floats of shape {shape}."
        )
    remark_on(source, "noise")
    return Column(
        len(noise), lambda rows: noise.take(rows)["image"].astype(np.float32), noise.fingerprint, source.stems
    )


def sampling_job(sampling: Sampling, given: Given, noise: Images | None = None) -> Job:
    space, shape = sampling.model.space, sampling.pipeline.space.shape
    opened = {}
    if noise is not None:
        source = open_source(noise, Options(like=shape, title="the noise", partner_metadata=space.metadata))
        opened["noise"] = align_grid(source, space.metadata, Match.SAME_REGION)
    sources = align_inputs(space, given.condition, **opened)
    columns: Inputs = {name: _noise_column(sources[name], shape) for name in opened}
    sizes: list[tuple[int, ...]] = []
    if sampling.follows_condition and noise is None:
        columns, sizes = whole_conditions(sources["condition"], space)
    return Job(draw, sampling, given.inputs(space, sources, columns, draws_classes=noise is None), sizes=sizes)
