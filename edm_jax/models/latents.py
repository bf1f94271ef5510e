"""The codec of a latent model: pixels to a VAE's latents and back, on all devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from edm_jax.data.codecs import SIGNAL_DEVIATION, Codec, Pixels
from edm_jax.diffusion.node import Node
from edm_jax.errors import UserError
from edm_jax.models.diffusers.vae import Scaling, Vae, open_vae
from edm_jax.networks import ops
from edm_jax.networks.denoiser import Variables
from edm_jax.networks.parts import sparing_memory
from edm_jax.runtime import platform
from edm_jax.runtime.spread import Spread

MAX_PIXELS = 2048**2
_BYTES_A_PIXEL = 4000

# EDM2's VAE, the checksum of its weights, and what it makes of ImageNet when black is 0.
EDM2_VAE, EDM2_CHECKSUM = "hf:stabilityai/sd-vae-ft-mse", "e61132db"
EDM2_SCALING = Scaling.of(np.array([5.81, 3.25, 0.12, -2.15]), [4.17, 4.62, 3.71, 3.28], SIGNAL_DEVIATION)


class _Coder(Node):
    """Half of the VAE with its weights. Pictures are pixels from −1 to 1."""

    module: nn.Module = struct.field(pytree_node=False)
    variables: Variables
    black: float
    # The VAE's own channels when encoding, and the data's when decoding. Either may be grey.
    channels: int = struct.field(pytree_node=False)

    def _apply(self, x: Array) -> Any:
        # Some VAEs overflow float16, and bfloat16 would cost a grey level or two.
        with ops.computing_in(platform.precision_for("auto", usual="tensorfloat32")):
            return self.module.apply(self.variables, x)


class BoundEncoder(_Coder):
    def __call__(self, pictures: Array) -> Array:
        """The latents' means and deviations, as (batch, height, width, 2, channels), not yet scaled."""
        x = jnp.broadcast_to(pictures, (*pictures.shape[:-1], self.channels))
        return jnp.stack(self._apply(self.black + (1 - self.black) * (x + 1) / 2), axis=-2)


class BoundDecoder(_Coder):
    scale: Array
    bias: Array

    def __call__(self, signals: Array) -> Array:
        pictures = 2 * (self._apply((signals - self.bias) / self.scale) - self.black) / (1 - self.black) - 1
        return pictures.mean(axis=-1, keepdims=True) if self.channels == 1 else pictures


def run_coder(coder: Callable[[Array], Array], x: Array) -> Array:
    with sparing_memory():
        return coder(x)


@functools.lru_cache(maxsize=2)
def _on_device(vae: Vae, half: str) -> Variables:
    with jax.ensure_compile_time_eval():
        placed: Variables = jax.device_put(vae.variables(half))
    return placed


def device_batch(pixels: int) -> int:
    """How many pictures of this area a device takes at once."""
    return platform.batch_that_fits(_BYTES_A_PIXEL * pixels, most=64, bundle=4)


@dataclasses.dataclass(frozen=True)
class Latents(Pixels):
    """The VAE is opened when it is first needed. Model folders store these fields, so their names are permanent."""

    is_latent: ClassVar[bool] = True
    # Where the VAE is, which `data.codec` says, and what its weights must be.
    source: str = dataclasses.field(compare=False)
    checksum: str
    # The pixels along each side of a latent, and their channels.
    factor: int
    channels: int
    scale: tuple[float, ...]
    bias: tuple[float, ...]
    # What the VAE is given for black. White is 1.
    black: float = -1.0

    @classmethod
    def of(cls, vae: Vae, source: str, scaling: Scaling) -> Self:
        return cls(source, vae.checksum, vae.encoder.factor, vae.encoder.pixel_channels, *scaling)

    @property
    def vae(self) -> Vae:
        if (vae := open_vae(self.source)).checksum != self.checksum:
            raise UserError(
                f"{self.source} is not the VAE that this model was trained with: its weights have the checksum "
                f"{vae.checksum}, and not {self.checksum}. Set data.codec to where that one is."
            )
        return vae

    @property
    def encoder(self) -> BoundEncoder:
        module = self.vae.encoder
        return BoundEncoder(module, _on_device(self.vae, "encoder"), self.black, module.pixel_channels)

    @property
    def decoder(self) -> BoundDecoder:
        scale, bias = np.array([self.scale, self.bias], np.float32)
        return BoundDecoder(self.vae.decoder, _on_device(self.vae, "decoder"), self.black, self.channels, scale, bias)

    def signal_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        height, width, _ = shape
        if height % self.factor or width % self.factor or height * width > MAX_PIXELS:
            raise UserError(
                f"This VAE takes pictures whose sides are multiples of {self.factor}, with up to {MAX_PIXELS:,} "
                f"pixels, and not of {width}×{height}. Set data.resolution, or in sampling sampler.size."
            )
        return height // self.factor, width // self.factor, len(self.scale)

    def scaled(self, moments: np.ndarray) -> np.ndarray:
        """What the encoder gives, as the signal's means and after them its deviations."""
        means, deviations = np.moveaxis(moments * np.array(self.scale, np.float32), -2, 0)
        return np.concatenate([means + np.array(self.bias, np.float32), deviations], axis=-1)

    def encoded(self, count: int, load: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The signals of the pictures that `load(indices)` gives."""
        pixels = math.prod(load(np.zeros(1, int)).shape[1:3])
        batches = Spread(run_coder, self.encoder, count, device_batch(pixels), description="the VAE").stream(
            count, load
        )
        return np.concatenate([self.scaled(moments)[..., : len(self.scale)] for moments in batches])

    def _spread_decoder(self, signals: np.ndarray) -> Spread:
        pixels = math.prod(signals.shape[1:3]) * self.factor**2
        return Spread(run_coder, self.decoder, len(signals), device_batch(pixels), description="the VAE")

    def decoded(self, signals: np.ndarray) -> np.ndarray:
        pictures: np.ndarray = self._spread_decoder(signals)(signals)
        return pictures

    def dispatch_decoding(self, signals: np.ndarray) -> Callable[[], np.ndarray]:
        """Enqueues the VAE for one batch. The returned function waits, and gives `from_signal(signals)`."""
        get_images = self._spread_decoder(signals).dispatch(signals)
        return lambda: Pixels().from_signal(get_images())

    def to_signal(self, values: ArrayLike) -> Any:
        values = np.asarray(values)
        pixels, shape = values.reshape(-1, *values.shape[-3:]), self.signal_shape(values.shape[-3:])
        signals = self.encoded(len(pixels), lambda rows: Pixels().to_signal(pixels[rows]))
        return signals.reshape(*values.shape[:-3], *shape)

    def _pictures(self, x: ArrayLike) -> np.ndarray:
        x = np.asarray(x, np.float32)
        pictures = self.decoded(x.reshape(-1, *x.shape[-3:]))
        return pictures.reshape(*x.shape[:-3], *pictures.shape[1:])

    def in_units(self, x: ArrayLike) -> Any:
        return Pixels().in_units(self._pictures(x))

    def from_signal(self, x: ArrayLike) -> Any:
        return Pixels().from_signal(self._pictures(x))

    def agrees_with(self, other: Codec) -> bool:
        if not isinstance(other, Latents) or (self.checksum, self.black) != (other.checksum, other.black):
            return False
        return np.allclose([self.scale, self.bias], [other.scale, other.bias], rtol=1e-2, atol=1e-3)

    def stored(self) -> dict[str, Any]:
        return {"latents": {name: value for name, value in vars(self).items() if name != "source"}}
