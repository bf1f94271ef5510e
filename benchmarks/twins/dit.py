"""DiT for images. Under autocast, the float32 position table keeps the residual stream in float32."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.twins.layers import SinusoidalEmbedding, apply_attention


def _compute_position_table(row_count, column_count, width):
    frequencies = 1e-4 ** (torch.arange(width // 4) / (width // 4))
    rows, columns = torch.meshgrid(torch.arange(row_count), torch.arange(column_count), indexing="ij")
    angles = [indices.reshape(-1, 1) * frequencies for indices in (columns, rows)]
    return torch.cat([wave(axis_angles) for axis_angles in angles for wave in (torch.sin, torch.cos)], 1)


def _modulate(x, shift, scale):
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class _Block(nn.Module):
    def __init__(self, width, head_count, dropout):
        super().__init__()
        self.head_count, self.dropout = head_count, nn.Dropout(dropout)
        self.affine = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.dense0, self.dense1 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, embedding):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.affine(embedding)[:, None].chunk(6, -1)
        qkv = self.qkv(_modulate(x, shift, scale)).unflatten(2, (3, self.head_count, -1))
        x = x + gate * self.out(apply_attention(qkv))
        h = functional.gelu(self.dense0(_modulate(x, mlp_shift, mlp_scale)), approximate="tanh")
        return x + mlp_gate * self.dense1(self.dropout(h))


class DiTTwin(nn.Module):
    def __init__(self, shape, width, depth, heads, patch, dropout, **_):
        super().__init__()
        self.patch, self.grid = patch, (shape[0] // patch, shape[1] // patch)
        patch_width = patch**2 * shape[2]
        self.positions = nn.Buffer(_compute_position_table(*self.grid, width), persistent=False)
        self.embedding = SinusoidalEmbedding(256, width, cosines_first=True)
        self.in_dense = nn.Linear(patch_width, width)
        self.blocks = nn.ModuleDict({f"block{index}": _Block(width, heads, dropout) for index in range(depth)})
        self.out_affine, self.out_dense = nn.Linear(width, 2 * width), nn.Linear(width, patch_width)

    def forward(self, x, c_noise):
        (row_count, column_count), patch, embedding = self.grid, self.patch, self.embedding(c_noise)
        patches = x.movedim(1, -1).reshape(len(x), row_count, patch, column_count, -1).transpose(2, 3)
        tokens = self.in_dense(patches.flatten(3).flatten(1, 2)) + self.positions
        for block in self.blocks.values():
            tokens = block(tokens, embedding)
        tokens = self.out_dense(_modulate(tokens, *self.out_affine(embedding)[:, None].chunk(2, -1)))
        return tokens.view(patches.shape).transpose(2, 3).reshape(len(x), *x.shape[2:], -1).movedim(-1, 1)
