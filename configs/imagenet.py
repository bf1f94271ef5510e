"""Class-conditional ImageNet at 64×64 with ADM.

    python -m edm_jax.main --config=configs/imagenet.py --config.data.source=FOLDER_OR_ZIP

Cost: 2500 million images. Published FID: 1.36, with the stochastic sampler and 511 evaluations.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config():
    return make_config(
        preset("cifar"),
        {
            "data": {"source": "", "resolution": 64},
            "network": {
                "architecture": "adm",
                "channels": 192,
                "multipliers": (1, 2, 3, 4),
                "blocks": 3,
                "attention": (32, 16, 8),
            },
            "train": {
                "images": 2_500_000_000,
                "batch": 4096,
                "learning_rate": 1e-4,
                "ema_halflife": 50_000_000,
                "dropout": 0.1,
                "augment": 0,
                "snapshot_every": 100_000_000,
                "preview_every": 100_000_000,
                "checkpoint_every": 25_000_000,
            },
            "sampler": {"steps": 256, "churn": 40, "churn_min": 0.05, "churn_max": 50, "churn_noise": 1.003},
        },
    )
