"""Your own photographs, fields, volumes, series or tables. The network and the batch are picked for the data.

    python -m edm_jax.main --config=custom --config.data.source=photos --config.data.resolution=64

Cost: 2 million images, with the `fast` recipe. These settings are a starting point, and have not been run to that length.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config():
    return make_config(
        preset("fast"),
        {
            "network": {"channels": 0, "multipliers": (), "blocks": 2},
            "train": {
                "batch": 0,
                # Small data sets are seen many times over.
                "dropout": 0.1,
                "label_dropout": 0.1,
                "log_every": 2_000,
                "validation_images": 256,
                "checkpoint_every": 50_000,
                "snapshot_every": 200_000,
                "preview_every": 50_000,
                "preview_images": 16,
            },
            "evaluate.samples": 5_000,
        },
    )
