"""DDPM++ for images."""

import math

from torch import nn
from torch.nn import functional

from benchmarks.twins.layers import SinusoidalEmbedding, UNetBlocks, apply_attention, apply_to_tokens, resample_by_two

_RESIDUAL_SCALE = math.sqrt(0.5)


def _make_norm(width):
    return nn.GroupNorm(min(32, width // 4), width, eps=1e-6)


class _Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = _make_norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def _attend(self, tokens):
        return self.out(apply_attention(self.qkv(tokens).unflatten(2, (3, 1, -1))))

    def forward(self, x):
        return apply_to_tokens(self._attend, self.norm(x))


class _Block(nn.Module):
    def __init__(self, input_width, width, embedding_width, dropout, has_attention, resample):
        super().__init__()
        self.resample = resample
        self.norm0, self.conv0 = _make_norm(input_width), nn.Conv2d(input_width, width, 3, padding=1)
        self.affine, self.dropout = nn.Linear(embedding_width, width), nn.Dropout(dropout)
        self.norm1, self.conv1 = _make_norm(width), nn.Conv2d(width, width, 3, padding=1)
        self.shortcut = nn.Conv2d(input_width, width, 1) if input_width != width or resample else nn.Identity()
        self.attention = _Attention(width) if has_attention else None

    def forward(self, x, embedding):
        h = self.conv0(resample_by_two(functional.silu(self.norm0(x)), self.resample))
        h = self.conv1(self.dropout(functional.silu(self.norm1(h + self.affine(embedding)[:, :, None, None]))))
        x = (self.shortcut(resample_by_two(x, self.resample)) + h) * _RESIDUAL_SCALE
        return x if self.attention is None else (x + self.attention(x)) * _RESIDUAL_SCALE


class DDPMppTwin(nn.Module):
    def __init__(self, shape, channels, multipliers, blocks, attention_levels, dropout, **_):
        super().__init__()
        widths = [channels * multiplier for multiplier in multipliers]

        def make_block(input_width, width, in_encoder, has_attention, resample):
            return _Block(input_width, width, 4 * channels, dropout, has_attention, resample)

        self.embedding = SinusoidalEmbedding(channels, 4 * channels)
        self.in_conv = nn.Conv2d(shape[-1], channels, 3, padding=1)
        self.blocks = UNetBlocks(
            make_block, channels, widths, blocks, attention_levels, attend_in_every_decoder_block=False
        )
        self.out_norm, self.out_conv = _make_norm(widths[0]), nn.Conv2d(widths[0], shape[-1], 3, padding=1)

    def forward(self, x, c_noise):
        x = self.blocks(self.in_conv(x), self.embedding(c_noise))
        return self.out_conv(functional.silu(self.out_norm(x)))
