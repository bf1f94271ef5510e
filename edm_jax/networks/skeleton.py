"""What all the U-Nets share: their shape, and the walk down the levels and up again."""

import abc
import math
from typing import Literal, Protocol

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from edm_jax.errors import UserError
from edm_jax.limits import MAX_BLOCKS, MAX_LEVELS
from edm_jax.networks import ops
from edm_jax.networks.backbone import Backbone, Embedded, joined_fields
from edm_jax.networks.padding import padded, wraps


class ApplyBlock(Protocol):
    def __call__(
        self,
        x: Array,
        width: int,
        name: str,
        attention: bool = False,
        resample: Literal["up", "down"] | None = None,
        skips: tuple[Array, ...] = (),
    ) -> Array: ...


class Skeleton(Backbone, abc.ABC):
    """F(x; c_noise), for up to three spatial axes. Level i has `channels * multipliers[i]` channels at 1 / 2^i of the size."""

    channels: int = 128
    multipliers: tuple[int, ...] = (2, 2, 2)
    blocks: int = 4
    attention_levels: tuple[int, ...] = (1,)
    classes: int = 0
    augment_labels: int = 0
    dropout: float = 0.0

    def __post_init__(self) -> None:
        # A stored description could otherwise make tracing take for ever.
        if len(self.multipliers) > MAX_LEVELS or self.blocks > MAX_BLOCKS:
            raise UserError(f"The limit for a U-Net is {MAX_LEVELS} levels of {MAX_BLOCKS} blocks.")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch *size channels"],
        c_noise: Float[Array, " batch"],
        labels: Int[Array, " batch"] | None = None,
        augment: Float[Array, "batch augment_labels"] | None = None,
        dropout_seeds: UInt32[Array, " batch"] | None = None,
        condition: Float[Array, "batch *size condition_channels"] | Float[Array, "batch entries"] | None = None,
        mask: Float[Array, "batch *size channels"] | None = None,
    ) -> Float[Array, "batch *size channels"]:
        """Dropout applies only when `dropout_seeds` are given. Label −1, like None, is "no label".

        What has the spatial axes of x joins it as further channels, and a vector joins the embedding. A table has
        no such axes, so its layers are dense and its condition does both.
        """
        _, *size, outputs = x.shape
        margins = [self._margins(axis, length) for axis, length in enumerate(size)]
        x = padded(joined_fields(x, condition, mask), margins)
        block = self._block_maker(self._embedded(c_noise, labels, condition, augment), dropout_seeds)
        x = self._decode(self._encode(x, block), block)
        inside = (slice(before, before + length) for (before, _), length in zip(margins, size, strict=True))
        with ops.computing_in("float32"):
            return self._head(x.astype(jnp.float32), outputs)[:, *inside]

    @nn.nowrap
    def _margins(self, axis: int, length: int) -> tuple[int, int]:
        """Up to a length that every level can halve. A longer ring has a false joint, which is kept out of sight."""
        stride = 2 ** (len(self.multipliers) - 1)
        spare = 2 * stride if wraps(axis) and length % stride else 0
        return spare, spare + -length % stride

    @nn.nowrap
    def _encode(self, image: Array, block: ApplyBlock) -> list[Array]:
        # In 16 bits, the rounding of the input would be a good part of the noise at low σ.
        with ops.computing_in("float32"):
            x = self._stem(image)
        x, side = ops.narrowed(x), image
        skips = [x]
        for level, multiplier in enumerate(self.multipliers):
            if level:
                x, side = self._descend(x, side, level, block)
                skips.append(x)
            for i in range(self.blocks):
                x = block(x, self.channels * multiplier, f"encoder{level}_block{i}", level in self.attention_levels)
                skips.append(x)
        return skips

    @nn.nowrap
    def _decode(self, skips: list[Array], block: ApplyBlock) -> Array:
        x, width = skips[-1], skips[-1].shape[-1]
        x = block(block(x, width, "middle0", attention=x.ndim > 2), width, "middle1")
        for level, multiplier in reversed(list(enumerate(self.multipliers))):
            if level < len(self.multipliers) - 1:
                x = self._ascend(x, level, block)
            for i in range(self.blocks + 1):
                name, attention = f"decoder{level}_block{i}", self._decoder_attends(level, i)
                x = block(x, self.channels * multiplier, name, attention, skips=(skips.pop(),))
        return x

    @abc.abstractmethod
    def _block_maker(self, embedded: Embedded, dropout_seeds: Array | None) -> ApplyBlock:
        """Embeds the conditioning, and returns the function that makes and applies a block."""

    @abc.abstractmethod
    def _stem(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _head(self, x: Array, outputs: int) -> Array: ...

    @abc.abstractmethod
    def heads(self, channels: int) -> int:
        """Attention heads in a layer of this width."""

    @nn.nowrap
    def _descend(self, x: Array, side: Array, level: int, block: ApplyBlock) -> tuple[Array, Array]:
        """`side` starts as the input, for networks that carry a second stream down."""
        return block(x, x.shape[-1], f"encoder{level}_down", resample="down"), side

    @nn.nowrap
    def _ascend(self, x: Array, level: int, block: ApplyBlock) -> Array:
        return block(x, x.shape[-1], f"decoder{level}_up", resample="up")

    @nn.nowrap
    def _decoder_attends(self, level: int, block: int) -> bool:
        return level in self.attention_levels

    @nn.nowrap
    def activation_bytes(self, *size: int) -> int:
        """Roughly what one example needs in a float32 training step, for choosing batch sizes."""
        total = 0
        for level, multiplier in enumerate(self.multipliers):
            pixels, channels = math.prod(size) // 2 ** (len(size) * level) + 1, self.channels * multiplier
            attends = level in self.attention_levels or level == len(self.multipliers) - 1
            total += (2 * self.blocks + 2) * pixels * (60 * channels + attends * 8 * self.heads(channels) * pixels)
        return total
