"""What any trained model can do with given images: inpaint, upscale, edit, invert, and tell how likely they are."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from edm_jax.data.alignment.grids import PermutedSource
from edm_jax.data.checking import read_many
from edm_jax.data.form import Form
from edm_jax.data.masks import Masks
from edm_jax.data.opening import open_source
from edm_jax.data.source import Options, Source
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.inference.canvas import Editing, Inpainting, mask_for
from edm_jax.inference.columns import Column, check_kind, check_whole, fitted_column, remark_on
from edm_jax.inference.coordinates import locate_results
from edm_jax.inference.encoding import as_pictures, as_signals
from edm_jax.inference.generation import Batch, Finish, Job, Results, conditioned, seeded_noise
from edm_jax.inference.inputs import Given, Images, Inputs, align_inputs, open_input, rows_for
from edm_jax.inference.observations import posterior_job, through_any_decoder
from edm_jax.inference.pipeline import Pipeline, Sampling
from edm_jax.runtime.files import is_path
from edm_jax.sampling.grids import rising
from edm_jax.sampling.inversion import encode, log_likelihood


class Task(NamedTuple):
    """What is worked on, and how."""

    sampling: Sampling
    given: Given
    images: Images
    mask: Images | None
    # The most backward passes in one evaluation, given observations.
    iterations: int
    # Whether arrays may be resized, as the model's own data was. Otherwise another grid is another quantity.
    resizes: bool

    @property
    def space(self) -> DataSpace:
        """In which pictures are read and put together, whether or not the model encodes them."""
        return self.sampling.model.space.of_pictures

    def sources(self) -> dict[str, Source]:
        opened = {"image": open_input(self.images, self.space, "images")}
        if self.mask is not None:
            like = (*opened["image"].read(0).image.shape[:-1], self.space.shape[-1])
            options = Options(like=like, title="the mask").with_partner(opened["image"])
            opened["mask"] = Masks(open_source(self.mask, options))
        return align_inputs(self.space, self.given.condition, **opened)

    def picture(self, source: Source, index: int) -> np.ndarray:
        """At its own size, with the model's channels."""
        space, picture, name = self.space, source.read(index).image, source.name(index)
        check_kind(picture, space, name)
        if picture.shape[:-1] != space.size and not (space.is_pixels or self.resizes):
            raise UserError(f"{name} has shape {picture.shape}, and the model needs {space.shape}.")
        return np.broadcast_to(picture, (*picture.shape[:-1], space.shape[-1]))


def _on_canvases(
    task: Task, sources: dict[str, Source], canvas: Callable[[int], Inpainting | Editing], name: str
) -> tuple[Inputs, Finish]:
    """Inputs that hold what the model is shown under `name`, and the way back from its results."""
    own = [sources[what] for what in ("image", "mask") if what in sources]
    count, checksum = max(map(len, own)), 0
    # Now, so that a bad file is named before any work.
    for shown in read_many(lambda index: canvas(index).shown(), range(count)):
        checksum = zlib.crc32(shown.tobytes(), checksum)
    for source, what in zip(own, ("images", "masks"), strict=False):
        remark_on(source, what)
    canvas = functools.lru_cache(maxsize=1)(canvas)
    stems = next((source.stems for source in own if source.stems), None)
    # Results return to the order in which their input was stored.
    images = own[0] if isinstance(own[0], PermutedSource) else PermutedSource(own[0], {})
    column = Column(
        count,
        lambda rows: np.stack([canvas(row).shown() for row in rows.tolist()]),
        f"{checksum:08x}",
        stems,
        own[0].index if len(own[0]) == count else None,
        own[0].table if len(own[0]) == count else None,
        functools.partial(locate_results, source=images.stored_metadata),
    )
    space = task.sampling.model.space
    inputs = task.given.inputs(task.space, sources, {name: as_signals(column, space)})

    def finish(places: np.ndarray, signals: np.ndarray) -> list[np.ndarray]:
        rows = rows_for(places, count, len(inputs["seeds"]))
        signals = as_pictures(signals, lambda index: canvas(int(rows[index])).shown(), space)
        return [images.restore_order(canvas(row).result(x)) for row, x in zip(rows.tolist(), signals, strict=True)]

    return inputs, finish


def _identity(x: Array) -> Array:
    return x


def _inpaint_job(task: Task) -> Job:
    sources = task.sources()
    images, masks = sources["image"], sources.get("mask")
    if masks is None and task.space.is_pixels:
        raise UserError("Inpainting pixels needs a mask: --mask, or `mask=`.")
    if masks and not any(masks.read(index).image.any() for index in range(len(masks))):
        raise UserError(f"The mask must be white or true somewhere, and {masks.name(0)} is not.")

    def canvas(index: int) -> Inpainting:
        picture, name = task.picture(images, index % len(images)), images.name(index % len(images))
        mask = np.isnan(picture)
        if masks:
            at = index % len(masks)
            mask = mask_for(masks.read(at).image, picture.shape, (masks.name(at), name))
        check_whole(np.where(mask, 0, picture), task.space, name, "The mask must cover it.")
        return Inpainting(task.space, picture, mask)

    inputs, finish = _on_canvases(task, sources, canvas, "observed")
    return posterior_job(task.sampling, task.iterations, inputs, _identity, finish)


@dataclasses.dataclass(frozen=True)
class _BlockMeans:
    size: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        blocks = [n for small, large in zip(self.size, x.shape[1:-1], strict=True) for n in (small, large // small)]
        return x.reshape(len(x), *blocks, x.shape[-1]).mean(axis=tuple(range(2, len(blocks) + 1, 2)))


def _upscale_job(task: Task) -> Job:
    space, sources = task.space, task.sources()
    size = sources["image"].read(0).image.shape[:-1]
    if np.remainder(space.size, size).any() or size == space.size:
        ours, theirs = ("×".join(map(str, each[::-1])) for each in (size, space.size))
        raise UserError(
            f"{sources['image'].name(0)} is {ours}. To be upscaled, it must be smaller than the "
            f"model's {theirs} by a whole factor."
        )
    small = space.small(size)
    column = fitted_column(sources["image"], small, "images", is_file=False)
    # A block's mean is over the cells that exist, and the signal is 0 in the others.
    present = 1 - _BlockMeans(size)(space.codec.absent.values[None]) if space.codec.absent else 1  # type: ignore[arg-type]
    observed = dataclasses.replace(column, read=lambda rows: np.asarray(_signal(small, column[rows]) * present))
    inputs = task.given.inputs(space, sources, {"observed": observed})
    return posterior_job(through_any_decoder(task.sampling), task.iterations, inputs, _BlockMeans(size))


def _edit(pipeline: Pipeline, batch: Batch) -> Results:
    noise, keys = seeded_noise(batch["seeds"], pipeline.space.shape)
    start = noise + batch["images"] / pipeline.sampler.sigma_max
    return Results.of(*pipeline.sampler(conditioned(pipeline, batch), start, keys))


def _edit_job(task: Task) -> Job:
    sources = task.sources()

    def canvas(index: int) -> Editing:
        check_whole(picture := task.picture(sources["image"], index), task.space, sources["image"].name(index))
        return Editing(task.space, picture)

    inputs, finish = _on_canvases(task, sources, canvas, "images")
    return Job(_edit, task.sampling, inputs, finish=finish)


def _signal(form: Form, packed: Any) -> Array:
    return jnp.broadcast_to(jnp.nan_to_num(form.codec.unpacked(packed)), (len(packed), *form.shape))


def _invert(pipeline: Pipeline, batch: Batch) -> Results:
    sampler = pipeline.fixed
    denoise, x = conditioned(pipeline, batch), _signal(pipeline.space, batch["images"])
    noise = encode(denoise, x, sampler.grid, sampler.solver) - pipeline.offset(denoise, x)
    return Results.of(noise, sampler.solver.evaluations(len(sampler.grid)) - 1)


def _likelihood(pipeline: Pipeline, batch: Batch) -> Results:
    sampler = pipeline.fixed
    space, (noise, keys) = pipeline.space, seeded_noise(batch["seeds"], pipeline.space.shape)
    denoise, x = conditioned(pipeline, batch), _signal(space, batch["images"])
    if space.is_pixels:
        # A pixel stands for a bin one level wide, and is spread evenly over it.
        x += (jax.scipy.stats.norm.cdf(noise) - 0.5) * space.codec.unit
    mean = sampler.sigma_max * pipeline.offset(denoise, x)
    nats = log_likelihood(denoise, x, sampler.grid, sampler.solver, key=keys, mean=mean) / x[0].size
    bits = -nats / math.log(2) - float(np.log2(space.codec.unit).mean())
    return Results.of(bits, sampler.solver.evaluations(len(sampler.grid)) - 1)


def _rising_job(work: Callable[[Pipeline, Batch], Results], task: Task) -> Job:
    """For work that runs the ODE from the images to noise."""
    space = task.sampling.model.space
    rising(task.sampling.pipeline.fixed.grid)
    if work is _likelihood and not np.isfinite(task.space.codec.unit).all():
        raise UserError("A channel of this model's data is constant, so the data has no density.")
    if work is _likelihood and task.space.codec.absent:
        raise UserError("Some of this model's cells are always missing, so its samples have no density.")
    if work is _likelihood and space.codec.is_latent:
        raise UserError("A latent model has a density of latents and none of pixels, so it gives no likelihood.")
    sources = task.sources()
    images = pixels = fitted_column(sources["image"], task.space, "images", is_path(task.images))
    if space.codec.is_latent:
        images = as_signals(dataclasses.replace(pixels, read=lambda rows: task.space.to_signal(pixels[rows])), space)
    inputs = task.given.inputs(task.space, sources, {"images": images})
    return Job(
        work, task.sampling, inputs, gradients=work is _likelihood, finish=lambda _, values: values, reads_grid=True
    )


JOBS: dict[str, Callable[[Task], Job]] = {
    "inpaint": _inpaint_job,
    "upscale": _upscale_job,
    "edit": _edit_job,
    "invert": functools.partial(_rising_job, _invert),
    "likelihood": functools.partial(_rising_job, _likelihood),
}
