"""FFHQ at 64×64: the paper's config F.

    python -m edm_jax.main --config=configs/ffhq.py --config.data.source=FOLDER_OR_ZIP

Cost: 200 million images. Published FID, with Heun's method and 79 evaluations: 2.39 with DDPM++,
and 2.53 with NCSN++ (`--config=ffhq:ncsnpp`).
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config(architecture="ddpmpp"):
    return make_config(
        preset("cifar"),
        {
            "data": {"source": "", "resolution": 64, "labels": False},
            "network": {"architecture": architecture, "multipliers": (1, 2, 2, 2)},
            "train": {"batch": 256, "learning_rate": 2e-4, "dropout": 0.05, "augment": 0.15},
            "sampler": {"steps": 40},
        },
    )
