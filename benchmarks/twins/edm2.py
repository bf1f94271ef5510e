"""EDM2's U-Net for series, images and volumes. It omits weight normalization and constant gains, which favours PyTorch."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.twins.layers import UNetBlocks, apply_attention, apply_to_tokens, resample_by_two


def _normalize(x, axis):
    # CUDA's autocast computes the RMS in float32, which would widen the residual stream.
    return (x / (1e-4 + x.square().mean(axis, keepdim=True).sqrt())).to(x.dtype)


def _add_residual(x, residual):
    return x.lerp(residual.to(x.dtype), 0.3) / math.hypot(0.7, 0.3)


def _expand_size(size, rank):
    """A kernel size or a stride for `rank` spatial axes. A series is an image of one row, to be channels-last."""
    return (1, size) if rank == 1 else (size,) * rank


def _make_conv(rank, input_width, width, kernel_size):
    conv_class = nn.Conv3d if rank == 3 else nn.Conv2d
    window = _expand_size(kernel_size, rank)
    return conv_class(input_width, width, window, padding=tuple(size // 2 for size in window), bias=False)


class _Block(nn.Module):
    def __init__(self, rank, embedding_width, dropout, input_width, width, in_encoder, has_attention, resample):
        super().__init__()
        self.in_encoder, self.head_count = in_encoder, width // 64 if has_attention else 0
        self.resample, self.resampling_factors = resample, _expand_size(2, rank)
        self.shortcut = _make_conv(rank, input_width, width, 1) if input_width != width else nn.Identity()
        self.conv0 = _make_conv(rank, width if in_encoder else input_width, width, 3)
        self.conv1 = _make_conv(rank, width, width, 3)
        self.affine, self.dropout = nn.Linear(embedding_width, width, bias=False), nn.Dropout(dropout)
        if self.head_count:
            self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)

    def _attend(self, tokens):
        return self.out(apply_attention(_normalize(self.qkv(tokens).unflatten(2, (3, self.head_count, -1)), -1)))

    def forward(self, x, embedding):
        x = resample_by_two(x, self.resample, self.resampling_factors)
        x = _normalize(self.shortcut(x), 1) if self.in_encoder else x
        scale = (1 + self.affine(embedding)).view(len(x), -1, *[1] * (x.ndim - 2))
        h = self.conv1(self.dropout(functional.silu(self.conv0(functional.silu(x)) * scale)))
        x = _add_residual(x if self.in_encoder else self.shortcut(x), h)
        return (_add_residual(x, apply_to_tokens(self._attend, x)) if self.head_count else x).clamp(-256, 256)


class EDM2Twin(nn.Module):
    def __init__(self, shape, channels, multipliers, blocks, attention_levels, dropout, **_):
        super().__init__()
        rank, widths = len(shape) - 1, [channels * multiplier for multiplier in multipliers]

        def make_block(*arguments):
            return _Block(rank, max(widths), dropout, *arguments)

        self.frequencies = nn.Buffer(torch.randn(widths[0]))
        self.embedding = nn.Linear(widths[0], max(widths), bias=False)
        self.in_conv = _make_conv(rank, shape[-1], widths[0], 3)
        self.blocks = UNetBlocks(
            make_block, widths[0], widths, blocks, attention_levels, attend_in_every_decoder_block=True
        )
        self.out_conv = _make_conv(rank, widths[0], shape[-1], 3)

    def forward(self, x, c_noise):
        embedding = functional.silu(self.embedding((c_noise[:, None] * self.frequencies).cos()))
        return self.out_conv(self.blocks(self.in_conv(x), embedding))
