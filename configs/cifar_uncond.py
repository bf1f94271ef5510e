"""Unconditional CIFAR-10 with DDPM++: the paper's config F.

    python -m edm_jax.main --config=configs/cifar_uncond.py

Cost: 200 million images. Published FID: 1.97, with Heun's method and 35 evaluations.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config():
    return make_config(preset("cifar"), {"data.labels": False})
