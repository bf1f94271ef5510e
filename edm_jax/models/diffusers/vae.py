"""`AutoencoderKL` as our encoder and decoder, and back."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from edm_jax.errors import UserError
from edm_jax.models.diffusers.files import CONFIG, Config, Folder
from edm_jax.models.diffusers.layers import Tensors, exported, imported, vae_names
from edm_jax.networks.denoiser import Variables
from edm_jax.networks.vae import Decoder, Encoder
from edm_jax.runtime.files import reading
from edm_jax.runtime.tensors import checked_tensors, checksum

CLASS = "AutoencoderKL"
# Where a pipeline keeps it.
PARTS = ("vae", "vqvae")
_FREE = {
    "in_channels": 3, "block_out_channels": [64], "layers_per_block": 1, "latent_channels": 4, "norm_num_groups": 32,
    "use_quant_conv": True, "use_post_quant_conv": True, "mid_block_add_attention": True, "scaling_factor": 0.18215,
    "shift_factor": None, "latents_mean": None, "latents_std": None,
}  # fmt: skip
_UNUSED = {"sample_size", "force_upcast", "out_channels", "down_block_types", "up_block_types"}


@dataclasses.dataclass(frozen=True, eq=False)
class Vae:
    config: Config
    encoder: Encoder
    decoder: Decoder
    # Named like "encoder/in_conv/kernel".
    tensors: Tensors

    @functools.cached_property
    def checksum(self) -> str:
        return f"{checksum(self.tensors):08x}"

    def variables(self, half: str) -> Variables:
        return {"params": traverse_util.unflatten_dict(self.tensors, sep="/")[half]}


class Scaling(NamedTuple):
    """For each channel, the signal is latent × scale + bias."""

    scale: tuple[float, ...]
    bias: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, deviation: Any, wanted_deviation: float) -> "Scaling":
        scale = wanted_deviation / np.asarray(deviation, np.float64)
        return cls(tuple(scale.tolist()), tuple((0 - scale * mean).tolist()))


def stated_scaling(vae: Vae) -> Scaling:
    """That of its configuration."""
    config, channels = vae.config, vae.decoder.latent_channels
    mean, deviation = config["latents_mean"] or config["shift_factor"] or 0, config["latents_std"] or [1] * channels
    return Scaling.of(np.array(mean), deviation, config["scaling_factor"])


def _halves(config: Config) -> tuple[Encoder, Decoder]:
    widths = tuple(config["block_out_channels"])
    config.require("down_block_types", ["DownEncoderBlock2D"] * len(widths))
    config.require("up_block_types", ["UpDecoderBlock2D"] * len(widths))
    config.require("out_channels", config["in_channels"])
    fields: dict[str, Any] = {
        "widths": widths,
        "blocks": config["layers_per_block"],
        "latent_channels": config["latent_channels"],
        "pixel_channels": config["in_channels"],
        "groups": config["norm_num_groups"],
        "middle_attention": "normalised" if config["mid_block_add_attention"] else "none",
    }
    return Encoder(**fields, mixes_latents=config["use_quant_conv"]), Decoder(
        **fields, mixes_latents=config["use_post_quant_conv"]
    )


def shapes_of(encoder: Encoder, decoder: Decoder) -> Variables:
    pixels = np.zeros((1, encoder.factor, encoder.factor, encoder.pixel_channels), np.float32)
    halves = {
        "encoder": (encoder, pixels),
        "decoder": (decoder, np.zeros((1, 1, 1, decoder.latent_channels), np.float32)),
    }
    return {name: jax.eval_shape(half.init, jax.random.key(0), x)["params"] for name, (half, x) in halves.items()}


@functools.lru_cache(maxsize=1)
def open_vae(source: str) -> Vae:
    """`source` is a folder or hf:OWNER/NAME, of a VAE or of a pipeline that has one."""
    folder = Folder.open(source)
    if (part := folder.first_of(*PARTS, "")) is None:
        raise UserError(
            f"{source} has no {CONFIG}, so it is no VAE. Set data.codec to a VAE's folder, or to hf:OWNER/NAME."
        )
    config = folder.config(part)
    config.require("_class_name", CLASS)
    with reading(config.path, f"an {CLASS}'s configuration"):
        config = config.checked(_FREE, {"act_fn": ("silu", "swish")}, _UNUSED)
        encoder, decoder = _halves(config)
        shapes = shapes_of(encoder, decoder)
    with reading(folder.path / part, f"an {CLASS} with its weights"):
        tensors = imported(folder.tensors(part), shapes, functools.partial(vae_names, len(encoder.widths)))
        return Vae(config, encoder, decoder, checked_tensors(tensors, traverse_util.flatten_dict(shapes, sep="/")))


def _with_scaling_inside(vae: Vae, scale: np.ndarray, bias: np.ndarray) -> Tensors:
    """The layers next to the latents then give and take the signal itself."""
    tensors, count = dict(vae.tensors), len(scale)
    for half, width in (("encoder", 2 * count), ("decoder", count)):
        tensors = {f"{half}/mix/kernel": np.eye(width), f"{half}/mix/bias": np.zeros(width)} | tensors
    # The encoder gives means, and then logarithms of variances.
    gain, shift = np.append(scale, np.ones(count)), np.append(bias, 2 * np.log(scale))
    return tensors | {
        "encoder/mix/kernel": tensors["encoder/mix/kernel"] * gain,
        "encoder/mix/bias": tensors["encoder/mix/bias"] * gain + shift,
        "decoder/mix/kernel": tensors["decoder/mix/kernel"] / scale[:, None],
        "decoder/mix/bias": tensors["decoder/mix/bias"] - bias / scale @ tensors["decoder/mix/kernel"],
    }


def export(vae: Vae, scale: np.ndarray, bias: np.ndarray) -> tuple[dict[str, Any], Tensors]:
    """Its configuration and its weights. diffusers' pipelines know only one factor for all channels."""
    config = {key: value for key, value in vae.config.values.items() if not key.startswith("_")}
    config |= {"_class_name": CLASS, "scaling_factor": scale[0]}
    config |= dict.fromkeys(("shift_factor", "latents_mean", "latents_std"))
    tensors = vae.tensors
    if bias.any() or np.ptp(scale):
        tensors = _with_scaling_inside(vae, scale, bias)
        config |= {"scaling_factor": 1.0, "use_quant_conv": True, "use_post_quant_conv": True}
    return config, exported(tensors, functools.partial(vae_names, len(vae.encoder.widths)))
