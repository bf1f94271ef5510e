"""AFHQv2 at 64×64: the paper's config F.

    python -m edm_jax.main --config=configs/afhqv2.py --config.data.source=FOLDER_OR_ZIP

Cost: 200 million images. Published FID, with Heun's method and 79 evaluations: 1.96 with DDPM++,
and 2.16 with NCSN++ (`--config=afhqv2:ncsnpp`).
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config(architecture="ddpmpp"):
    return make_config(preset("ffhq"), {"network.architecture": architecture, "train.dropout": 0.25})
