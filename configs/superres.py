"""Super-resolution from 8×8 to 32×32 on your own images. data.resolution and data.upscale change the sizes.

    python -m edm_jax.main --config=superres --config.data.source=FOLDER_OR_ZIP

Cost: 2 million images. Samples follow their input long before that.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config():
    return make_config(preset("custom"), {"data": {"resolution": 32, "upscale": 4, "labels": False}})
