"""What EDM2's 512×512 snapshots need besides their network: a VAE, and the guides that they were published with."""

import os
from typing import Any

from edm_jax.models.latents import EDM2_CHECKSUM, EDM2_VAE, Latents
from edm_jax.runtime.downloads import is_url
from edm_jax.runtime.pickles import as_numpy, items_of

_PUBLISHED_AT = "https://nvlabs-fi-cdn.nvidia.com/edm2/posthoc-reconstructions"
_PREFIX, _UNCONDITIONAL = "edm2-img512-", "xs-uncond-2147483"
# Each average was chosen for one guide and one weight. The other files are meant to be unguided.
_GUIDED = {
    "xs-2147483-0.045": (f"{_UNCONDITIONAL}-0.045", 1.4),
    "s-2147483-0.025": (f"{_UNCONDITIONAL}-0.025", 1.4),
    "m-2147483-0.030": (f"{_UNCONDITIONAL}-0.030", 1.2),
    "l-1879048-0.015": (f"{_UNCONDITIONAL}-0.015", 1.2),
    "xl-1342177-0.020": (f"{_UNCONDITIONAL}-0.020", 1.2),
    "xxl-0939524-0.015": (f"{_UNCONDITIONAL}-0.015", 1.2),
    "s-2147483-0.070": ("xs-0134217-0.125", 2.10),
    "xxl-0939524-0.075": ("m-0268435-0.155", 2.05),
}


def published_guidance(source: str) -> dict[str, Any]:
    """By the file's name. The guide is taken from beside it, or else from NVIDIA."""
    place, _, name = source.rpartition("/")
    if not name.startswith(_PREFIX) or not (found := _GUIDED.get(name.removeprefix(_PREFIX).removesuffix(".pkl"))):
        return {}
    guide, weight = f"{_PREFIX}{found[0]}.pkl", found[1]
    place = place if is_url(source) or os.path.exists(f"{place}/{guide}") else _PUBLISHED_AT
    return {"sampler.guide": f"{place}/{guide}", "sampler.guidance": weight}


def latents_of(encoder: dict[str, Any]) -> Latents | None:
    """From a snapshot's persistent object of that name, which holds no weights."""
    if encoder["class_name"] == "StandardRGBEncoder":
        return None
    state = items_of(encoder["state"])
    if (encoder["class_name"], f"hf:{state.get('vae_name')!s:.100}") != ("StabilityVAEEncoder", EDM2_VAE):
        raise NotImplementedError(f"its encoder is neither that of pixels nor {EDM2_VAE}")
    scale, bias = (tuple(as_numpy(state[name]).reshape(4).tolist()) for name in ("scale", "bias"))
    return Latents(EDM2_VAE, EDM2_CHECKSUM, factor=8, channels=3, scale=scale, bias=bias, black=0.0)
