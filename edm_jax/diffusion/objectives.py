"""What training minimises: the denoising loss (EDM, Eq. 8) and its weights, or an objective of one's own."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from edm_jax.diffusion.denoise import Denoise, per_example
from edm_jax.diffusion.node import Node
from edm_jax.diffusion.noise import NoiseDistribution, usual_noise
from edm_jax.diffusion.parameterisations import Parameterisation

LossWeight: TypeAlias = Callable[[Parameterisation, Array], Array]


def unit_target_weight(parameterisation: Parameterisation, sigma: Array) -> Array:
    """λ = 1 / c_out², which weighs the network's own output equally at every σ."""
    _, c_out, _, _ = parameterisation.coefficients(sigma)
    return 1 / c_out**2


def inverse_variance_weight(parameterisation: Parameterisation, sigma: Array) -> Array:
    """λ = 1 / σ², the older weight, which the paper's config D pairs with EDM's coefficients."""
    return 1 / sigma**2


class MinSNR(Node):
    """The loss weight λ = min(1 / σ², γ)  (Hang et al. 2023)."""

    gamma: float = 5.0

    def __call__(self, parameterisation: Parameterisation, sigma: Array) -> Array:
        return jnp.minimum(1 / sigma**2, self.gamma)


# u(σ) is a linear function of these fixed random features of ln σ / 4.
_FEATURES = 128
_FREQUENCIES = 2 * np.pi * np.random.RandomState(0).standard_normal(_FEATURES).astype(np.float32)
_PHASES = 2 * np.pi * np.random.RandomState(1).random_sample(_FEATURES).astype(np.float32)


class LearnedWeight(Node):
    """λ = 1 / c_out², with which training minimises loss · e^−u(σ) + u(σ)  (Karras et al. 2024, Eq. 21).

    The best u is ln of the expected loss, at which every σ contributes alike to the gradient.
    """

    def __call__(self, parameterisation: Parameterisation, sigma: Array) -> Array:
        return unit_target_weight(parameterisation, sigma)

    def init(self) -> dict[str, Array]:
        return {"uncertainty": jnp.zeros(_FEATURES, jnp.float32)}

    def levelled(self, losses: Array, sigma: Array, params: dict[str, Array]) -> Array:
        features = jnp.sqrt(2) * jnp.cos(jnp.log(sigma)[:, None] / 4 * _FREQUENCIES + _PHASES)
        u = jnp.sum(features * params["uncertainty"], axis=1) / _FEATURES**0.5
        return losses * jnp.exp(-u) + u


def denoising_loss(
    denoise: Denoise,
    parameterisation: Parameterisation,
    clean: Float[Array, "batch *shape"],
    sigma: Float[Array, " batch"],
    noise: Float[Array, "batch *shape"],
    weight: LossWeight = unit_target_weight,
) -> Float[Array, " batch"]:
    """λ(σ) ‖D(y + σ n; σ) − y‖² for each example, as a mean over its elements."""
    error = denoise(clean + per_example(sigma, clean) * noise, sigma) - clean
    return weight(parameterisation, sigma) * jnp.mean(error.reshape(len(clean), -1) ** 2, axis=1)


def over_present(losses: Array, mask: Array | None) -> Array:
    """From means over all elements, of which the missing ones have no error, to means over the others."""
    return losses if mask is None else losses / jnp.maximum(mask.reshape(len(losses), -1).mean(axis=1), 1e-30)


class Batch(NamedTuple):
    """What an objective gets. Each example's draws depend only on the seed, the step and its place in the batch.

    Attributes:
        clean: the examples, in the network's units. A missing value is 0, and so is the denoiser's answer there.
        noise: standard normal, of the same shape.
        share: for each example a uniform number in (0, 1), stratified if the settings say so.
            `distribution.quantile(share)` makes it a σ.
        keys: for each example a key, for any further draws.
        progress: the share of the run that is done, from 0 to 1.
    """

    clean: Array
    noise: Array
    share: Array
    keys: Array
    progress: Array


class Losses(NamedTuple):
    """What an objective gives. Each has one number an example.

    Attributes:
        values: what is minimised.
        sigma: the noise levels, against which the loss is then recorded and plotted.
        logged: what is recorded as the loss, if not the values.
    """

    values: Array
    sigma: Array | None = None
    logged: Array | None = None


class Objective(Node, abc.ABC):
    """What training minimises. A subclass declares its fields as a dataclass does, and defines `__call__`."""

    # What `precision=auto` trains in, where the device is fast in it.
    usual_precision: ClassVar[str] = "bfloat16"

    def init(self) -> dict[str, Any]:
        """Its own parameters by name, which are trained and checkpointed with the network's."""
        return {}

    @abc.abstractmethod
    def __call__(self, denoise: Any, batch: Batch, params: dict[str, Any]) -> Losses | Array:
        """Each example's loss, as a mean over its elements.

        `denoise(x, sigma)` is the model in training, given the batch's classes and conditions. It has the
        attribute `parameterisation`.
        """


class Denoising(Objective):
    """The default objective, λ(σ) ‖D(y + σ n; σ) − y‖²  (EDM, Eq. 8). `train` fills in a None from its settings.

    Attributes:
        noise: the distribution of σ: anything with a method `quantile(share)`.
        weight: λ, as a function of (parameterisation, sigma).
    """

    noise: NoiseDistribution | None = None
    weight: LossWeight | None = None

    def init(self) -> dict[str, Any]:
        return self.weight.init() if isinstance(self.weight, LearnedWeight) else {}

    def weighted_losses(self, denoise: Any, batch: Batch, sigma: Array, weight: LossWeight) -> Array:
        return denoising_loss(denoise, denoise.parameterisation, batch.clean, sigma, batch.noise, weight)

    def __call__(self, denoise: Any, batch: Batch, params: dict[str, Any]) -> Losses:
        weight = self.weight or unit_target_weight
        sigma = (self.noise or usual_noise(denoise.parameterisation)).quantile(batch.share).astype(jnp.float32)
        losses = self.weighted_losses(denoise, batch, sigma, weight)
        values = weight.levelled(losses, sigma, params) if isinstance(weight, LearnedWeight) else losses
        return Losses(values, sigma, losses)
