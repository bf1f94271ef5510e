"""What runs on the devices to sample: the weights, the guidance and the sampler."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from edm_jax.data.space import DataSpace
from edm_jax.diffusion.denoise import Denoise
from edm_jax.diffusion.guidance import GuidedDenoiser
from edm_jax.diffusion.node import Node
from edm_jax.diffusion.tiles import tile_count
from edm_jax.errors import UserError
from edm_jax.models.latents import BoundDecoder
from edm_jax.models.model import Model, bound, device_batch
from edm_jax.networks.denoiser import BoundDenoiser
from edm_jax.sampling.samplers import AdaptiveSampler, FixedSampler, PaddedSampler, Sampler


class Pipeline(Node):
    denoise: BoundDenoiser | GuidedDenoiser
    sampler: Sampler
    # That of the signal, which for a latent model is not the data's.
    space: DataSpace
    # Whether sampling starts around the data's mean, or around 0.
    centred: bool = struct.field(pytree_node=False)
    # Of tiles: the share that neighbours have in common, and how many a device takes at once.
    overlap: float = struct.field(pytree_node=False)
    at_once: int = struct.field(pytree_node=False)
    # Of a latent model whose pixels are observed.
    decoder: BoundDecoder | None = None

    @property
    def fixed(self) -> FixedSampler:
        """The sampler, for work that needs its grid and its solver."""
        if not isinstance(self.sampler, FixedSampler):
            raise UserError("Running from data to noise needs a solver with fixed steps, not rk45.")
        return self.sampler

    def padded(self) -> "Pipeline":
        """For work that needs only samples."""
        return self.replace(sampler=PaddedSampler.of(self.sampler)) if isinstance(self.sampler, FixedSampler) else self

    def offset(self, denoise: Denoise, like: Array) -> Array:
        """What is added to unit noise to start from it.

        At σ_max, x has the data's mean μ. Noise around 0 leaves samples off by μ s / σ_max along each direction
        in which the data has the deviation s. D(0; σ_max) is μ, for this class and condition, to within s² / σ_max².
        """
        zero, sigma = jnp.zeros_like(like), jnp.asarray(self.sampler.sigma_max, like.dtype)
        return denoise(zero, sigma) / sigma if self.centred else zero

    def sample(self, denoise: Denoise, noise: Array, keys: Array) -> tuple[Array, Array]:
        """The samples from unit noise, and how many evaluations each took, with the start's."""
        x, evaluations = self.sampler(denoise, noise + self.offset(denoise, noise), keys)
        return x, evaluations + self.centred


class Sampling(NamedTuple):
    """A model, and all that was chosen about sampling from it."""

    model: Model
    pipeline: Pipeline
    # The most images that a device takes at once. 0 picks a size that fits.
    batch: int
    # What the network really computes in.
    precision: str
    # The sampler's settings, as results record them.
    described: dict[str, Any]
    # Whether a conditioning field is taken whole, and so decides its sample's size.
    follows_condition: bool = False

    def resized(self, size: tuple[int, ...]) -> "Sampling":
        if size == self.model.space.size:
            return self
        space = self.model.space.resized(size)
        return self._replace(
            model=dataclasses.replace(self.model, space=space), pipeline=self.pipeline.replace(space=space.of_signals)
        )

    @property
    def tiles(self) -> int:
        """In one sample."""
        space = self.pipeline.space
        return tile_count(space.size, space.of_crops.size, self.pipeline.overlap, space.periodic)

    def device_batch(self, with_gradients: bool = False) -> int:
        is_adaptive = isinstance(self.pipeline.sampler, AdaptiveSampler)
        return 1 if is_adaptive else self.batch or max(1, device_batch(self.model, with_gradients) // self.tiles)


def guided(
    model: Model, guide: Model | None, weight: float, interval: tuple[float, float], precision: str
) -> GuidedDenoiser:
    """The model's denoiser, guided by another's, or else by itself with its conditions at their null values."""
    main, space = bound(model, precision), model.space
    if guide is None:
        if not space.nulls:
            raise UserError(
                "Guidance needs a guide: set sampler.guide to a weaker model, such as an early snapshot, or "
                "train a model of classes or vectors with train.label_dropout=0.1."
            )
        nulls = {
            name: np.full_like(space.conditions[name].blank(space.shape), null) for name, null in space.nulls.items()
        }
        return GuidedDenoiser(main, main.given(**nulls), weight, *interval, tuple(nulls))
    if len(guide.space.classes) not in (0, len(space.classes)):
        raise UserError(f"The guide has {len(guide.space.classes)} classes and the model {len(space.classes)}.")
    if not space.has_units_of(guide.space):
        raise UserError(
            f"The guide's data, of shape {guide.space.shape}, differs from the model's in shape, units, VAE or conditioning."
        )
    withheld = tuple(space.conditions.keys() - guide.space.conditions.keys())
    return GuidedDenoiser(main, bound(guide, precision), weight, *interval, withheld)
