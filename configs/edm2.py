"""Class-conditional ImageNet at 64×64 with EDM2 (Karras et al. 2024), size S or, as `edm2:xs`, XS.

    python -m edm_jax.main --config=configs/edm2.py --config.data.source=FOLDER_OR_ZIP

Cost: 1,074 million images. Published FID of size S: 1.58, with Heun's method and 63 evaluations.
Afterwards, sweep `ema` to choose the length of the weight average.
"""

from edm_jax.config import make_config
from edm_jax.errors import UserError
from edm_jax.presets import preset

# The base width and the learning rate.
SIZES = {"xs": (128, 0.012), "s": (192, 0.01)}


def get_config(size="s"):
    if size.lower() not in SIZES:
        raise UserError(f"The variants of edm2 are {' and '.join(SIZES)}, not {size}.")
    channels, rate = SIZES[size.lower()]
    return make_config(
        preset("imagenet"),
        {
            "data.resize": "adm",
            "network": {"architecture": "edm2", "channels": channels, "attention": (16, 8)},
            "diffusion": {"p_mean": -0.8, "p_std": 1.6, "loss_weight": "learned"},
            "train": {
                "images": 2**30,
                "batch": 2048,
                "beta2": 0.99,
                "learning_rate": rate,
                "decay_after": 35_000 * 2048,
                "ema_length": 0.075,
                "posthoc_ema": True,
                "dropout": 0,
                "snapshot_every": 2**23,
            },
            "sampler": {"steps": 32, "churn": 0},
        },
    )
