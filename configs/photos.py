"""Your own photographs at 256×256, in the latents of Stable Diffusion's VAE.

    python -m edm_jax.main --config=photos --config.data.source=FOLDER

Cost: a download of 335 MB, one pass to encode the photographs and their mirror images, and then as `custom` at 32×32.
These settings are a starting point, and have not been run to that length.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config():
    return make_config(
        preset("custom"),
        {
            "data": {"resolution": 256, "codec": "hf:stabilityai/sd-vae-ft-mse"},
            # EDM2's, for these latents.
            "diffusion": {"p_mean": -0.4, "p_std": 1.0},
            "train.flip": True,
            "sampler.steps": 32,
        },
    )
