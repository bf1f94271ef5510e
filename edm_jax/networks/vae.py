"""The autoencoder of latent diffusion (Rombach et al. 2022), which diffusers calls AutoencoderKL."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from edm_jax.errors import UserError
from edm_jax.limits import MAX_BLOCKS, MAX_LEVELS
from edm_jax.networks.layers import Block, Linear, Norm, convolved_up, strided_down
from edm_jax.networks.styles import DDPM, AttentionKind, Style


class _Half(nn.Module):
    """DDPM's U-Net, without its embedding and its skip connections, cut in two. The defaults are Stable Diffusion's."""

    widths: tuple[int, ...] = (128, 256, 512, 512)
    blocks: int = 2
    latent_channels: int = 4
    pixel_channels: int = 3
    groups: int = 32
    middle_attention: AttentionKind = "normalised"
    # Whether a 1×1 convolution stands between this half and the latents.
    mixes_latents: bool = True

    def __post_init__(self) -> None:
        if len(self.widths) > MAX_LEVELS or self.blocks > MAX_BLOCKS:
            raise UserError(f"The limit for a VAE is {MAX_LEVELS} levels of {MAX_BLOCKS} blocks.")
        super().__post_init__()

    @property
    def factor(self) -> int:
        """The pixels along each side of a latent."""
        return int(2 ** (len(self.widths) - 1))

    @property
    def style(self) -> Style:
        return dataclasses.replace(DDPM, norm_groups=self.groups)

    @nn.nowrap
    def _middle(self, x: Array) -> Array:
        x = Block(self.style, x.shape[-1], attention=self.middle_attention, name="middle0")(x)
        return Block(self.style, x.shape[-1], name="middle1")(x)

    @nn.nowrap
    def _head(self, x: Array, outputs: int) -> Array:
        return Linear(self.style, outputs, taps=3, name="out_conv")(Norm(self.style, name="out_norm")(x))

    @nn.nowrap
    def _mixed(self, x: Array) -> Array:
        return Linear(self.style, x.shape[-1], name="mix")(x) if self.mixes_latents else x


class Encoder(_Half):
    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        """The mean and the deviation of the latents' posterior."""
        x = Linear(self.style, self.widths[0], taps=3, name="in_conv")(x)
        for level, width in enumerate(self.widths):
            if level:
                x = strided_down(self.style, x, f"encoder{level}_down")
            for i in range(self.blocks):
                x = Block(self.style, width, name=f"encoder{level}_block{i}")(x)
        moments = self._mixed(self._head(self._middle(x), 2 * self.latent_channels))
        mean, log_variance = jnp.split(moments, 2, axis=-1)
        return mean, jnp.exp(log_variance.clip(-30, 20) / 2)


class Decoder(_Half):
    @nn.compact
    def __call__(self, latents: Array) -> Array:
        x = self._middle(Linear(self.style, self.widths[-1], taps=3, name="in_conv")(self._mixed(latents)))
        for level, width in reversed(list(enumerate(self.widths))):
            if level < len(self.widths) - 1:
                x = convolved_up(self.style, x, f"decoder{level}_up")
            for i in range(self.blocks + 1):
                x = Block(self.style, width, name=f"decoder{level}_block{i}")(x)
        return self._head(x, self.pixel_channels)
