"""A tiny U-Net to train, or with the variant `dit` a transformer, which compiles faster on a CPU."""

from edm_jax.config import make_config

_NETWORKS = {
    "unet": {"channels": 8, "multipliers": (1,), "blocks": 1, "attention": ()},
    "dit": {"architecture": "dit", "width": 32, "depth": 1, "heads": 2, "patch": 2},
}


def get_config(variant="unet"):
    return make_config(
        {
            "data": {"source": "builtin:fashion-mnist", "resolution": 8},
            "network": _NETWORKS[variant],
            "train": {"images": 3200, "batch": 16, "learning_rate": 0.01, "rampup": 320, "log_every": 160},
            "train.preview_images": 16,
            "sampler.steps": 4,
            "evaluate": {"extractor": "pixels", "samples": 16, "after_training": True, "metrics": ()},
        }
    )
