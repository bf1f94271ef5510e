"""One U-Net for DDPM++, NCSN++, ADM and DDPM (EDM, Appendix F.3 and Table 8)."""

import math
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from edm_jax.networks.backbone import Embedded
from edm_jax.networks.layers import Block, Embedding, Linear, Norm, convolved_up, strided_down
from edm_jax.networks.skeleton import ApplyBlock, Skeleton
from edm_jax.networks.styles import DDPMPP, Style


class UNet(Skeleton):
    """DDPM++, or with another `style` NCSN++, ADM or DDPM. Level i has `channels * multipliers[i]` channels."""

    style: Style = DDPMPP

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "UNet":
        return cls(**fields).clone(style=Style(**fields["style"]))

    @nn.nowrap
    def class_rows(self, name: str, tensor: np.ndarray, rows: list[int]) -> np.ndarray:
        # The label layer multiplies by the root of the number of classes.
        return tensor[rows] * np.float32(math.sqrt(len(tensor) / len(rows)) if name.endswith("kernel") else 1)

    @nn.nowrap
    def _block_maker(self, embedded: Embedded, dropout_seeds: Array | None) -> ApplyBlock:
        style = self.style
        widths = self.channels * style.features_per_channel, self.channels * style.embedding_per_channel
        embedding = Embedding(style, *widths, name="embedding")(*embedded)

        def block(
            x: Array,
            width: int,
            name: str,
            attention: bool = False,
            resample: Any = None,
            skips: tuple[Array, ...] = (),
        ) -> Array:
            kind = style.middle_attention if name == "middle0" else "normalised"
            layer = Block(style, width, self.dropout, resample, kind if attention else "none", name=name)
            return layer(x, *skips, embedding=embedding, dropout_seeds=dropout_seeds)

        return block

    @nn.nowrap
    def _stem(self, x: Array) -> Array:
        width = self.channels * (self.multipliers[0] if self.style.wide_stem else 1)
        return Linear(self.style, width, taps=3, name="in_conv")(x)

    @nn.nowrap
    def _head(self, x: Array, outputs: int) -> Array:
        return Linear(self.style, outputs, taps=3, role="last", name="out_conv")(Norm(self.style, name="out_norm")(x))

    @nn.nowrap
    def _descend(self, x: Array, side: Array, level: int, block: ApplyBlock) -> tuple[Array, Array]:
        style, width = self.style, x.shape[-1]
        if style.resampling == "block":
            x, _ = super()._descend(x, side, level, block)
        else:
            x = strided_down(style, x, f"encoder{level}_down")
        if style.side_stream:
            conv = Linear(style, width, taps=3, name=f"encoder{level}_side")
            side = conv(side, padding=len(style.resampling_filter) // 2, smooth_down=True)
            x = side = (x + side.astype(x.dtype)) / math.sqrt(2)
        return x, side

    @nn.nowrap
    def _ascend(self, x: Array, level: int, block: ApplyBlock) -> Array:
        if self.style.resampling == "block":
            return super()._ascend(x, level, block)
        return convolved_up(self.style, x, f"decoder{level}_up")

    @nn.nowrap
    def _decoder_attends(self, level: int, block: int) -> bool:
        levels = self.attention_levels if self.style.decoder_attention is None else self.style.decoder_attention
        return level in levels and (block == self.blocks or self.style.attend_in_every_decoder_block)

    @nn.nowrap
    def heads(self, channels: int) -> int:
        return self.style.heads(channels)
