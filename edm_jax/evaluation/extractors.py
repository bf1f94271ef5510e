"""Feature extractors, with their weights and the name that their score deserves."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import struct
from jax import Array

from edm_jax.data.codecs import Codec, Standardised
from edm_jax.data.form import Form
from edm_jax.diffusion.node import Node
from edm_jax.errors import UserError
from edm_jax.evaluation.dinov2 import dinov2_network
from edm_jax.evaluation.inception import FEATURES, Inception, inception_variables
from edm_jax.evaluation.statistics import MAX_FEATURES
from edm_jax.models.descriptions import program_digest
from edm_jax.networks import ops
from edm_jax.runtime import platform
from edm_jax.runtime.downloads import download, download_from_hub
from edm_jax.runtime.files import as_path, reading
from edm_jax.runtime.spread import Spread
from edm_jax.runtime.torch_files import read_state_dict

INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
DINOV2_WEIGHTS = "hf:facebook/dinov2-large"
# The names that only the official weights earn.
PUBLISHED_METRICS = ("FID", "FD-DINOv2")

_IMAGE_BYTES = 100 * 2**20
_CPU_BATCH, _CPU_PART = 32, 4


class _Pixels(nn.Module):
    """The image itself in the network's units, shrunk to at most 256 cells and about 2048 numbers, or `detail` times that side."""

    codec: Codec
    detail: int = 1

    def __call__(self, images: Array) -> Array:
        batch, *size, channels = images.shape
        side = self.detail * max(1, int(min(256, FEATURES // channels) ** (1 / max(1, len(size)))))
        shape = (batch, *(min(side, length) for length in size), channels)
        return jax.image.resize(jnp.nan_to_num(self.codec.unpacked(images)), shape, "linear").reshape(batch, -1)


class _Own(nn.Module):
    function: Callable[[Array], Array]

    def __call__(self, samples: Array) -> Array:
        return jnp.asarray(self.function(samples.astype(jnp.float32)), jnp.float32).reshape(len(samples), -1)


class Network(Node):
    module: nn.Module = struct.field(pytree_node=False)
    variables: dict[str, Any]


@ops.computing_in("float32")
def _extract(network: Network, images: Array) -> Any:
    apply = functools.partial(network.module.apply, network.variables)
    if not platform.is_cpu() or len(images) <= _CPU_PART:
        return apply(images)
    # One call for many small parts, which share their scratch memory and their transformed kernels.
    padded = jnp.pad(images, [(0, -len(images) % _CPU_PART), *[(0, 0)] * (images.ndim - 1)])
    features = jax.lax.map(apply, padded.reshape(-1, _CPU_PART, *images.shape[1:]))
    return features.reshape(len(padded), -1)[: len(images)]


@dataclasses.dataclass(frozen=True)
class Extractor:
    name: str
    # Tells apart features that must not be compared: a hash of the weights, or of the data's units.
    weights: str
    # What the Fréchet and the kernel distance between such features are called.
    metric: str
    kernel_metric: str
    network: Network = dataclasses.field(repr=False)
    # What is done to the images on the host.
    pack: Callable[[np.ndarray], np.ndarray] = np.asarray
    # Whether its name and weights say all about it, so that its statistics can be kept for other runs.
    is_cached: bool = True
    # Makes it as an earlier release did, to match statistics that were stored then.
    earlier: Callable[[], "Extractor"] | None = None
    # Whether it runs on the host's CPU, beside an accelerator that is busy.
    on_host: bool = False

    def spread(self, expected: int, most: int = 0, bar: Any = None) -> Spread:
        """A function from images to features, on all devices."""
        of_network = _CPU_BATCH if platform.is_cpu() else platform.batch_that_fits(_IMAGE_BYTES)
        most = most or (256 if self.name == "pixels" else of_network)
        description = f"the extractor `{self.name}`"
        return Spread(
            _extract, self.network, expected, most, self.pack, description=description, bar=bar, on_host=self.on_host
        )


def _check_takes(name: str, form: Form) -> None:
    if form.shape[-1] not in (1, 3) or not form.is_pixels:
        raise UserError(
            f"{name} takes grey or RGB pixels, and this data has {form.shape[-1]} channels"
            f"{'' if form.is_pixels else ' in units of its own'}. Set evaluate.extractor=pixels, which takes any."
        )


def inception_extractor(weights: str, form: Form) -> Extractor:
    """Here and below, `weights` is a path or empty for the official ones, and `form` is the reference's."""
    _check_takes("inception", form)
    path = as_path(weights) if weights else download(INCEPTION_URL, INCEPTION_SHA256)
    with reading(path, "Inception v3's weights in PyTorch's format"):
        content = path.read_bytes()
        variables = inception_variables(read_state_dict(content))
    digest = hashlib.sha256(content).hexdigest()
    names = (
        ("FID", "KID")
        if digest == INCEPTION_SHA256
        else ("FD-Inception (other weights)", "KD-Inception (other weights)")
    )
    return Extractor("inception", digest[:16], *names, Network(Inception(), variables))


def dinov2_extractor(weights: str, form: Form, offset: float = 0.1) -> Extractor:
    _check_takes("dinov2", form)
    weights, files = weights or DINOV2_WEIGHTS, ["config.json", "model.safetensors"]
    folder = download_from_hub(weights.removeprefix("hf:"), files) if weights.startswith("hf:") else as_path(weights)
    with reading(folder, f"a folder with DINOv2's {' and '.join(files)}"):
        config, content = ((folder / name).read_bytes() for name in files)
        module, variables = dinov2_network(json.loads(config), safetensors.numpy.load(content), offset)
    # Published FD-DINOv2 scores are those of the large model.
    size = {384: "-small", 768: "-base", 1024: ""}.get(module.width, f"-{module.width}")
    digest = hashlib.sha256(content).hexdigest()[:16] + (f"+{offset}" if offset else "")
    earlier = functools.partial(dinov2_extractor, weights, form, 0) if offset else None
    return Extractor(
        "dinov2", digest, f"FD-DINOv2{size}", f"KD-DINOv2{size}", Network(module, variables), earlier=earlier
    )


def pixel_extractor(weights: str, form: Form, detail: int = 1) -> Extractor:
    codec, units = form.codec, "none"
    if isinstance(codec, Standardised):
        units = hashlib.sha256(repr((codec.mean, codec.deviation)).encode()).hexdigest()[:16]
        # A channel that is constant in the reference must not hide what the samples have there.
        spreads = (spread or abs(mean) or 1.0 for mean, spread in zip(codec.mean, codec.deviation, strict=True))
        codec = dataclasses.replace(codec, deviation=tuple(spreads), pattern=None)
    names = "pixel Fréchet distance", "pixel kernel distance"
    return Extractor("pixels", units, *names, Network(_Pixels(codec, detail), {}), codec.packed)


def own_extractor(function: Callable[[Array], Array], name: str, form: Form) -> Extractor:
    """`function` takes a batch in the data's units. Pixels reach it as floats from 0 to 255."""
    if form.codec.dtype == np.float64:
        raise UserError("An extractor computes in float32, which cannot hold this data's units. Only pixels can.")
    batch = jax.ShapeDtypeStruct((2, *form.shape), jnp.float32)
    shape = getattr(jax.eval_shape(function, batch), "shape", ())
    if shape[:1] != (2,) or not 0 < math.prod(shape[1:]) <= MAX_FEATURES:
        raise UserError(f"An extractor must give 1 to {MAX_FEATURES} features a sample. For 2, {name} gives {shape}.")
    names = f"Fréchet distance in {name}", f"kernel distance in {name}"
    # Wrapped, as a user's callable need not be hashable.
    network = Network(_Own(functools.partial(function)), {})
    return Extractor(name, program_digest(function, batch), *names, network, is_cached=False)
