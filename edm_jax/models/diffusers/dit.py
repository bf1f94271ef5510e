"""`DiTTransformer2DModel` as our DiT, and back."""

import re
from typing import Any

import numpy as np

from edm_jax.errors import UserError
from edm_jax.models.diffusers.files import Config
from edm_jax.models.diffusers.layers import Tensors, dit_names, exported, imported
from edm_jax.networks.dit import DiT

# The second is what the published pipelines call it.
CLASS, EARLIER_CLASS = "DiTTransformer2DModel", "Transformer2DModel"
_FREE = {
    "num_attention_heads": 16, "attention_head_dim": 72, "in_channels": 4, "out_channels": None, "num_layers": 28,
    "sample_size": 32, "patch_size": 2, "norm_eps": 1e-5, "dropout": 0.0,
}  # fmt: skip
_LIMITED = {
    "norm_type": ("ada_norm_zero",), "activation_fn": ("gelu-approximate",), "attention_bias": (True,),
    "norm_elementwise_affine": (False,), "cross_attention_dim": (None,), "caption_channels": (None,),
    "interpolation_scale": (None, 1), "only_cross_attention": (False,), "double_self_attention": (False,),
    "attention_type": ("default",), "num_vector_embeds": (None,),
}  # fmt: skip
# With the norm type above, these do not change the output.
_UNUSED = {
    "num_embeds_ada_norm",
    "norm_num_groups",
    "upcast_attention",
    "use_linear_projection",
    "use_additional_conditions",
}
# diffusers' pipeline takes this row of the class table for "no class".
_NULL_ROW = 1000


def _embedding(block: int) -> str:
    return f"transformer_blocks.{block}.norm1.emb."


_TABLE, _LAST_BIAS = "class_embedder.embedding_table.weight", "timestep_embedder.linear_2.bias"


def checked(config: Config) -> Config:
    return config.checked(_FREE, _LIMITED, _UNUSED)


def network(config: Config, published: Tensors) -> DiT:
    def first_of(name: str) -> str:
        return re.sub(r"\d+", "0", name, count=1)

    heads, table = config["num_attention_heads"], published[_embedding(0) + _TABLE]
    # Rows at the end that equal the last, which is "no class", are no classes either.
    classes = int(np.flatnonzero((table != table[-1]).any(axis=1)).max(initial=-1)) + 1
    return DiT(
        width=heads * config["attention_head_dim"],
        depth=config["num_layers"],
        heads=heads,
        patch=config["patch_size"],
        classes=classes,
        mlp_epsilon=config["norm_eps"],
        shares_embedding=all(np.array_equal(t, published[first_of(n)]) for n, t in published.items() if ".emb." in n),
    )


def weights(config: Config, backbone: DiT, published: Tensors, shapes: Any) -> Tensors:
    """Without any learned variance. "No class" adds nothing here, so its row moves into the bias."""
    spare = tuple(map(_embedding, range(1, backbone.depth))) if backbone.shares_embedding else ()
    published = {name: t for name, t in published.items() if not name.startswith((*spare, "pos_embed.pos_embed"))}
    for prefix in map(_embedding, range(backbone.depth - len(spare))):
        table = published.pop(prefix + _TABLE)
        published[prefix + _LAST_BIAS] = published[prefix + _LAST_BIAS] + table[-1]
        if backbone.classes:
            published[prefix + _TABLE] = table[: backbone.classes] - table[-1]
    for name in ("proj_out_2.weight", "proj_out_2.bias"):
        rest = published[name].shape[1:]
        by_cell = published[name].reshape(backbone.patch**2, -1, *rest)
        published[name] = by_cell[:, : config["in_channels"]].reshape(-1, *rest)
    tensors = imported(published, shapes, dit_names)
    return tensors | {"in_dense/kernel": tensors["in_dense/kernel"].reshape(-1, backbone.width)}


def export(backbone: DiT, tensors: Tensors, shape: tuple[int, ...]) -> tuple[dict[str, Any], Tensors]:
    """Its configuration and its weights."""
    height, width, channels = shape
    if height != width or height % backbone.patch or backbone.width % 4 or backbone.classes > _NULL_ROW:
        raise UserError(
            f"diffusers' DiT needs a square of whole patches, a width that 4 divides, and at most {_NULL_ROW:,} classes."
        )
    patches = tensors["in_dense/kernel"].reshape(backbone.patch, backbone.patch, channels, -1)
    published = exported(tensors | {"in_dense/kernel": patches}, dit_names)
    first = {name.removeprefix(_embedding(0)): t for name, t in published.items() if name.startswith(_embedding(0))}
    for prefix in map(_embedding, range(backbone.depth)):
        published = {prefix + name: tensor for name, tensor in first.items()} | published
        table = published.get(prefix + _TABLE, np.zeros((0, backbone.width), np.float32))
        published[prefix + _TABLE] = np.pad(table, [(0, _NULL_ROW + 1 - len(table)), (0, 0)])
    config = {
        "_class_name": CLASS,
        "num_attention_heads": backbone.heads,
        "attention_head_dim": backbone.width // backbone.heads,
        "in_channels": channels,
        "out_channels": channels,
        "num_layers": backbone.depth,
        "sample_size": height,
        "patch_size": backbone.patch,
        "num_embeds_ada_norm": _NULL_ROW,
        "norm_eps": backbone.mlp_epsilon,
    }
    return config, published
