"""A small class-conditional model of 4,000 Fashion-MNIST images, which come with the package.

    python -m edm_jax.main --config=demo

Cost: a few minutes on two CPU cores, with no download. Expect recognisable clothes.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def get_config():
    return make_config(
        preset("fast"),
        {
            "data": {"source": "builtin:fashion-mnist"},
            "network": {"channels": 32, "multipliers": (1, 2, 2), "blocks": 1, "attention": ()},
            "train": {
                "images": 20_000,
                "batch": 32,
                "label_dropout": 0.1,
                "log_every": 640,
                "checkpoint_every": 8_000,
                "snapshot_every": 8_000,
                "preview_every": 10_000,
                "preview_images": 80,
            },
            "sampler": {"solver": "ipndm", "steps": 12},
            "evaluate": {"extractor": "pixels", "samples": 500, "after_training": True},
        },
    )
