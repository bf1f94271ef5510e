"""What tells DDPM++, NCSN++, ADM and the original DDPM apart. They share one U-Net."""

import dataclasses
import math
from typing import Literal, TypeAlias

from edm_jax.networks.ops import heads_of

# "plain" has no norm before it.
AttentionKind: TypeAlias = Literal["normalised", "plain", "none"]


@dataclasses.dataclass(frozen=True)
class Style:
    """The defaults are DDPM++. Model folders store these fields, so their names are permanent."""

    # Features of the noise level: sines and cosines at falling or at random frequencies.
    features: Literal["positional", "fourier"] = "positional"
    features_per_channel: int = 1
    cosines_first: bool = False
    frequency_shift: int = 1
    embedding_per_channel: int = 4
    # Whether the class joins the embedding after its two layers, or the features before them.
    late_label: bool = False
    # Whether the embedding scales and shifts a block's second norm, or is added before it.
    scale_and_shift: bool = False
    residual_scale: float = math.sqrt(0.5)
    norm_epsilon: float = 1e-6
    # 0 means min(32, channels / 4).
    norm_groups: int = 0
    # Channels in an attention head. 0 means one head.
    head_width: int = 0
    attend_in_every_decoder_block: bool = False
    # The decoder's attending levels, if they are not the encoder's.
    decoder_attention: tuple[int, ...] | None = None
    middle_attention: AttentionKind = "normalised"
    # Whether the first convolution already has the first level's width.
    wide_stem: bool = False
    # "block" resamples inside a residual block; "conv" uses a strided or an upsampled convolution.
    resampling: Literal["block", "conv"] = "block"
    resampling_filter: tuple[int, ...] = (1, 1)
    # Whether a resampling block passes its shortcut through a 1×1 convolution at equal widths.
    project_resampled: bool = True
    # Whether a strided convolution is padded on both sides, or only at the bottom and right.
    symmetric_stride: bool = False
    # NCSN++'s second path from the input to each lower level.
    side_stream: bool = False
    initialisation: Literal["xavier", "fan_in"] = "xavier"

    def groups(self, channels: int) -> int:
        """The number of GroupNorm groups: the most, up to the usual count, that divide the width."""
        usual = self.norm_groups or max(1, min(32, channels // 4))
        return next(count for count in range(usual, 0, -1) if channels % count == 0)

    def as_in_diffusers(self, narrowest: int) -> "Style":
        """With a late label, and one number of groups in all layers. Usual widths all have 32 already."""
        groups = self.groups(narrowest)
        return dataclasses.replace(self, late_label=True, norm_groups=groups if groups < 32 else 0)

    def heads(self, channels: int) -> int:
        """0 where a layer is narrower than one head, which leaves it without attention."""
        return heads_of(channels, self.head_width) if self.head_width else 1


DDPMPP = Style()
NCSNPP = Style(features="fourier", features_per_channel=2, resampling_filter=(1, 3, 3, 1), side_stream=True)
ADM = Style(
    cosines_first=True,
    frequency_shift=0,
    late_label=True,
    scale_and_shift=True,
    residual_scale=1.0,
    norm_epsilon=1e-5,
    head_width=64,
    attend_in_every_decoder_block=True,
    wide_stem=True,
    project_resampled=False,
    initialisation="fan_in",
)
DDPM = Style(residual_scale=1.0, attend_in_every_decoder_block=True, wide_stem=True, resampling="conv")
