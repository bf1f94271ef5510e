"""`UNet2DModel` as one of our U-Nets, and back."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from edm_jax.errors import UserError
from edm_jax.models.diffusers.files import Config
from edm_jax.models.diffusers.layers import Tensors, exported, imported, unet_names
from edm_jax.networks import styles
from edm_jax.networks.layers import sinusoids
from edm_jax.networks.unet import UNet

CLASS = "UNet2DModel"
_FREE = {
    "sample_size": None, "in_channels": 3, "out_channels": 3, "block_out_channels": [224, 448, 672, 896],
    "down_block_types": ["DownBlock2D", *["AttnDownBlock2D"] * 3], "up_block_types": [*["AttnUpBlock2D"] * 3, "UpBlock2D"],
    "layers_per_block": 2, "attention_head_dim": 8, "norm_num_groups": 32, "norm_eps": 1e-5, "freq_shift": 0,
    "flip_sin_to_cos": True, "time_embedding_dim": None, "add_attention": True, "num_class_embeds": None,
    "attn_norm_num_groups": None, "dropout": 0.0,
}  # fmt: skip
_LIMITED = {
    "time_embedding_type": ("positional",), "act_fn": ("silu", "swish"), "center_input_sample": (False,),
    "mid_block_type": ("UNetMidBlock2D",), "mid_block_scale_factor": (1,), "downsample_padding": (1, 0),
    "downsample_type": ("conv", "resnet"), "upsample_type": ("conv", "resnet"),
    "resnet_time_scale_shift": ("default", "scale_shift"), "class_embed_type": (None, "timestep"),
}  # fmt: skip
# All but the first are the state of the training script's weight average.
_UNUSED = {
    "num_train_timesteps", "decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup", "inv_gamma",
    "power",
}  # fmt: skip
# By the way of resampling: the types of level without attention, and with it.
_DOWN = {"conv": ("DownBlock2D", "AttnDownBlock2D"), "block": ("ResnetDownsampleBlock2D", "AttnDownBlock2D")}
_UP = {"conv": ("UpBlock2D", "AttnUpBlock2D"), "block": ("ResnetUpsampleBlock2D", "AttnUpBlock2D")}


def _resampling(config: Config) -> Any:
    """The last level on each way does not resample."""
    found = set()
    for side, types in (("down", _DOWN), ("up", _UP)):
        if unknown := set(config[f"{side}_block_types"]) - {*types["conv"], *types["block"]}:
            raise UserError(f"{config.path} has blocks of the type {min(unknown)}, which is not implemented.")
        for kind in config[f"{side}_block_types"][:-1]:
            in_a_block = config[f"{side}sample_type"] == "resnet" if "Attn" in kind else "Resnet" in kind
            found.add("block" if in_a_block else "conv")
    if len(found) > 1:
        raise UserError(
            f"{config.path} resamples both in convolutions and in residual blocks, which is not implemented."
        )
    return found.pop() if found else "conv"


def _middle_attention(config: Config) -> styles.AttentionKind:
    config.require("attn_norm_num_groups", None, config["norm_num_groups"])
    has_norm = config["attn_norm_num_groups"] or config["resnet_time_scale_shift"] == "default"
    return ("normalised" if has_norm else "plain") if config["add_attention"] else "none"


def _attending(types: list[str]) -> tuple[int, ...]:
    return tuple(level for level, kind in enumerate(types) if "Attn" in kind)


def checked(config: Config) -> Config:
    config = config.checked(_FREE, _LIMITED, _UNUSED)
    if config["class_embed_type"] and not config["num_class_embeds"]:
        raise UserError(f"{config.path} does not say how many classes there are. Add that as num_class_embeds.")
    return config


def network(config: Config, published: Tensors) -> UNet:
    widths = config["block_out_channels"]
    embedding = config["time_embedding_dim"] or 4 * widths[0]
    channels, attending = math.gcd(*widths, embedding), _attending(config["down_block_types"])
    in_the_decoder = _attending(config["up_block_types"][::-1])
    style = dataclasses.replace(
        styles.DDPM,
        features_per_channel=widths[0] // channels,
        embedding_per_channel=embedding // channels,
        cosines_first=config["flip_sin_to_cos"],
        frequency_shift=config["freq_shift"],
        late_label=True,
        project_resampled=_resampling(config) == "conv",
        scale_and_shift=config["resnet_time_scale_shift"] == "scale_shift",
        norm_epsilon=config["norm_eps"],
        norm_groups=config["norm_num_groups"],
        head_width=config["attention_head_dim"] or 0,
        decoder_attention=None if in_the_decoder == attending else in_the_decoder,
        middle_attention=_middle_attention(config),
        resampling=_resampling(config),
        symmetric_stride=bool(config["downsample_padding"]),
    )
    multipliers = tuple(width // channels for width in widths)
    layout = channels, multipliers, config["layers_per_block"], attending, config["num_class_embeds"] or 0
    return UNet(*layout, style=style)


def _class_table(backbone: UNet, published: Tensors) -> np.ndarray:
    """Of a network that embeds a class's number as it does a timestep."""
    first, second = (f"class_embedding.linear_{number}" for number in (1, 2))
    features = published[f"{first}.weight"].shape[1]
    h = np.asarray(sinusoids(jnp.arange(backbone.classes, dtype=jnp.float32), features, backbone.style))
    h = np.asarray(nn.silu(h @ published.pop(f"{first}.weight").T + published.pop(f"{first}.bias")))
    return h @ published.pop(f"{second}.weight").T + published.pop(f"{second}.bias")


def weights(config: Config, backbone: UNet, published: Tensors, shapes: Any) -> Tensors:
    """Without any learned variance, which follows the prediction's channels."""
    published = published | {
        name: published[name][: config["in_channels"]] for name in ("conv_out.weight", "conv_out.bias")
    }
    if config["class_embed_type"]:
        published["class_embedding.weight"] = _class_table(backbone, published)
    return imported(published, shapes, functools.partial(unet_names, len(backbone.multipliers)))


def has_style(style: styles.Style) -> bool:
    """Whether diffusers has U-Nets of this kind."""
    fixed = (
        "features",
        "residual_scale",
        "attend_in_every_decoder_block",
        "wide_stem",
        "resampling_filter",
        "side_stream",
    )
    has_plain_shortcuts = style.resampling == "conv" or not style.project_resampled
    return has_plain_shortcuts and all(getattr(style, name) == getattr(styles.DDPM, name) for name in fixed)


def _head_width(backbone: UNet, widths: set[int]) -> int | None:
    """Of the layers that attend, which have these widths."""
    if all(backbone.heads(width) == 1 for width in widths):
        return None
    if len(found := {width // backbone.heads(width) for width in widths}) > 1:
        raise UserError(f"This network's attention heads have {sorted(found)} channels, and diffusers' have one width.")
    return found.pop()


def _check_has_twin(backbone: UNet, tensors: Tensors, size: tuple[int, ...]) -> None:
    style, stride = backbone.style, 2 ** (len(backbone.multipliers) - 1)
    widths = {len(tensor) for name, tensor in tensors.items() if name.endswith("scale")}
    if len(groups := set(map(style.groups, widths))) > 1:
        raise UserError(f"This network's norms have {sorted(groups)} groups, and diffusers' have one number of them.")
    if "embedding/label/kernel" in tensors:
        raise UserError("This network's class joins the noise level before their layers, and diffusers' after them.")
    if any(length % stride for length in size):
        raise UserError(f"diffusers' U-Net of this depth needs a size that {stride} divides, and not {size}.")


def export(backbone: UNet, tensors: Tensors, shape: tuple[int, ...]) -> tuple[dict[str, Any], Tensors]:
    """Its configuration and its weights."""
    *size, channels = shape
    _check_has_twin(backbone, tensors, tuple(size))
    style, widths = backbone.style, [backbone.channels * multiplier for multiplier in backbone.multipliers]
    attends = {name.partition("/")[0]: len(tensor) for name, tensor in tensors.items() if name.endswith("qkv/kernel")}
    down, up = ([f"{side}{level}_block0" in attends for level in range(len(widths))] for side in ("encoder", "decoder"))
    # There, the first level's width is also the number of features. Those beyond ours get no weight.
    waves = tensors["embedding/dense0/kernel"].reshape(2, backbone.channels * style.features_per_channel // 2, -1)
    spare = widths[0] // 2 - waves.shape[1]
    tensors = tensors | {"embedding/dense0/kernel": np.pad(waves, [(0, 0), (0, spare), (0, 0)]).reshape(widths[0], -1)}
    sampler = "resnet" if style.resampling == "block" else "conv"
    config = {
        "_class_name": CLASS,
        "sample_size": size[0] if size[0] == size[1] else size,
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": backbone.blocks,
        "down_block_types": [_DOWN[style.resampling][attend] for attend in down],
        "up_block_types": [_UP[style.resampling][attend] for attend in reversed(up)],
        "downsample_type": sampler,
        "upsample_type": sampler,
        "downsample_padding": int(style.symmetric_stride),
        "add_attention": "middle0" in attends,
        "attention_head_dim": _head_width(backbone, set(attends.values())),
        "norm_num_groups": style.groups(widths[0]),
        "attn_norm_num_groups": style.groups(widths[0]) if style.middle_attention == "normalised" else None,
        "norm_eps": style.norm_epsilon,
        "resnet_time_scale_shift": "scale_shift" if style.scale_and_shift else "default",
        "time_embedding_dim": backbone.channels * style.embedding_per_channel,
        "flip_sin_to_cos": style.cosines_first,
        "freq_shift": style.frequency_shift + spare,
        "num_class_embeds": backbone.classes or None,
    }
    return config, exported(tensors, functools.partial(unet_names, len(widths)))
