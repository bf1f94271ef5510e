"""Class-conditional CIFAR-10 with DDPM++: the paper's config F.

    python -m edm_jax.main --config=configs/cifar.py

Cost: 200 million images. Published FID: 1.79, with Heun's method and 35 evaluations.
"""

from edm_jax.config import make_config


def get_config():
    return make_config(
        {
            "data": {"source": "tfds:cifar10", "resolution": 32, "labels": True},
            "network": {
                "architecture": "ddpmpp",
                "channels": 128,
                "multipliers": (2, 2, 2),
                "blocks": 4,
                "attention": (16,),
            },
            "diffusion": {
                "parameterisation": "edm",
                "sigma_data": 0.5,
                "noise": "lognormal",
                "p_mean": -1.2,
                "p_std": 1.2,
            },
            "train": {
                "images": 200_000_000,
                "batch": 512,
                "learning_rate": 1e-3,
                "rampup": 10_000_000,
                "ema_halflife": 500_000,
                "dropout": 0.13,
                "augment": 0.12,
            },
            "sampler": {"solver": "heun", "steps": 18},
        }
    )
