"""Class-conditional ImageNet at 512×512 with EDM2 (Karras et al. 2024), in a VAE's latents. Size S, or as in `edm2_512:xl`.

    python -m edm_jax.main --config=configs/edm2_512.py --config.data.source=FOLDER_OR_ZIP

Cost: 168 GB of latents in the cache, and 2,147 million images. Published FID of size S: 2.56, with 63 evaluations.
Afterwards, sweep `ema` to choose the length of the weight average.
"""

from edm_jax.config import make_config
from edm_jax.errors import UserError
from edm_jax.presets import preset

# The base width, the learning rate, the dropout, the length in 2²⁰ images, and the best average without guidance.
SIZES = {
    "xs": (128, 0.012, 0, 2048, 0.135),
    "s": (192, 0.01, 0, 2048, 0.13),
    "m": (256, 0.009, 0.1, 2048, 0.1),
    "l": (320, 0.008, 0.1, 1792, 0.085),
    "xl": (384, 0.007, 0.1, 1280, 0.085),
    "xxl": (448, 0.0065, 0.1, 896, 0.07),
}


def get_config(size="s"):
    if size.lower() not in SIZES:
        raise UserError(f"The variants of edm2_512 are {', '.join(SIZES)}, not {size}.")
    channels, rate, dropout, length, average = SIZES[size.lower()]
    return make_config(
        preset("edm2"),
        {
            "data": {"resolution": 512, "codec": "hf:stabilityai/sd-vae-ft-mse", "latent_scaling": "edm2"},
            "network.channels": channels,
            "diffusion": {"p_mean": -0.4, "p_std": 1.0},
            "train": {
                "images": length * 2**20,
                "learning_rate": rate,
                "decay_after": 70_000 * 2048,
                "ema_length": average,
                "dropout": dropout,
            },
        },
    )
