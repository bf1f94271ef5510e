"""The loss on held-out data. It is EDM's whatever a run minimises, so that any two runs can be compared by it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from edm_jax.data.crops import Examples
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.noise import LogNormal
from edm_jax.diffusion.objectives import denoising_loss, over_present
from edm_jax.diffusion.parameterisations import EDM
from edm_jax.inference.overflow import OverflowSafeSpread
from edm_jax.models.model import Model, bound, device_batch, sampling_precision
from edm_jax.networks.denoiser import BoundDenoiser


def _losses(shared: tuple[BoundDenoiser, DataSpace], batch: dict[str, Array]) -> Array:
    denoise, space = shared
    noise = jax.vmap(lambda seed: jax.random.normal(jax.random.key(seed), space.shape, jnp.float32))(batch["seeds"])
    clean, mask = space.filled(jnp.broadcast_to(space.codec.unpacked(batch["image"]), noise.shape))
    sigma = LogNormal().quantile(batch["share"])
    losses = denoising_loss(denoise.given(**space.encoded(batch) | mask), EDM(), clean, sigma, noise)
    return over_present(losses, mask.get("mask"))


def held_out_loss(data: Examples, count: int, model: Model) -> float:
    """The mean over `count` fixed noises, at σ spread evenly over EDM's distribution. Fewer examples take turns."""
    # Shuffled, as data is often sorted by class.
    rows = np.resize(np.random.RandomState(0).permutation(len(data)), count)

    def load(places: np.ndarray) -> dict[str, np.ndarray]:
        fixed = {"seeds": places.astype(np.uint32), "share": ((places + 0.5) / count).astype(np.float32)}
        return model.space.of_crops.packed(data.take(rows[places])) | fixed

    space = model.space.of_crops
    denoise = bound(model, sampling_precision(model, model.precision))
    spread = OverflowSafeSpread(_losses, (denoise, space), count, device_batch(model), description="the held-out loss")
    return float(np.concatenate(list(spread.stream(count, load))).mean())
