"""The noise embedding, the attention and the U-Net layout that the twins share."""

import torch
from torch import nn
from torch.nn import functional


class SinusoidalEmbedding(nn.Module):
    def __init__(self, feature_count, width, cosines_first=False):
        super().__init__()
        self.cosines_first = cosines_first
        self.frequencies = nn.Buffer(torch.logspace(0, -4, feature_count // 2), persistent=False)
        self.dense0, self.dense1 = nn.Linear(feature_count, width), nn.Linear(width, width)

    def forward(self, c_noise):
        angles = c_noise[:, None] * self.frequencies
        features = torch.cat([angles.cos(), angles.sin()] if self.cosines_first else [angles.sin(), angles.cos()], 1)
        return functional.silu(self.dense1(functional.silu(self.dense0(features))))


def apply_attention(qkv):
    """Maps (batch, tokens, 3, heads, head width) to (batch, tokens, channels)."""
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def apply_to_tokens(function, x):
    """Applies `function` to `x` as (batch, tokens, channels). For a channels-last `x`, the reshapes are views."""
    pixels = x.movedim(1, -1)
    return function(pixels.flatten(1, -2)).view(pixels.shape).movedim(-1, 1)


class UNetBlocks(nn.ModuleDict):
    """The blocks of a U-Net in execution order, named as in edm_jax, with their skip connections."""

    def __init__(self, make_block, stem_width, widths, block_count, attention_levels, attend_in_every_decoder_block):
        """`make_block(input_width, width, in_encoder, has_attention, resample)`; `resample` is "up", "down" or None."""
        super().__init__()
        current_width, skip_widths = stem_width, [stem_width]

        def add_block(name, width, has_attention=False, resample=None, skip_width=0):
            nonlocal current_width
            in_encoder = name.startswith("encoder")
            self[name] = make_block(current_width + skip_width, width, in_encoder, has_attention, resample)
            current_width = width
            if in_encoder:
                skip_widths.append(width)

        for level, width in enumerate(widths):
            if level:
                add_block(f"encoder{level}_down", current_width, resample="down")
            for index in range(block_count):
                add_block(f"encoder{level}_block{index}", width, level in attention_levels)
        add_block("middle0", current_width, has_attention=True)
        add_block("middle1", current_width)
        for level, width in reversed(list(enumerate(widths))):
            if level < len(widths) - 1:
                add_block(f"decoder{level}_up", current_width, resample="up")
            for index in range(block_count + 1):
                has_attention = level in attention_levels and (attend_in_every_decoder_block or index == block_count)
                add_block(f"decoder{level}_block{index}", width, has_attention, skip_width=skip_widths.pop())

    def forward(self, x, embedding):
        skips = [x]
        for name, block in self.items():
            if name.startswith("decoder") and not name.endswith("_up"):
                x = torch.cat([x, skips.pop()], 1)
            x = block(x, embedding)
            if name.startswith("encoder"):
                skips.append(x)
        return x


def resample_by_two(x, direction, factors=2):
    """Average pooling for "down", nearest neighbours for "up", and `x` itself for None."""
    if direction == "down":
        return (functional.avg_pool3d if x.ndim == 5 else functional.avg_pool2d)(x, factors)
    # CUDA's autocast interpolates in float32, which would widen the residual stream after it.
    return functional.interpolate(x, scale_factor=factors).to(x.dtype) if direction == "up" else x
