"""The recipe that learns soonest: EDM2's network and loss, Muon, stratified σ and a cool-down.

    python -m edm_jax.main --config=fast --config.data.source=tfds:cifar10

`demo` and `custom` add a network's size to it. docs/fast-recipe.md has the measurements, which are of small networks.
"""

from edm_jax.config import make_config


def get_config():
    return make_config(
        {
            "network.architecture": "edm2",
            "diffusion": {"p_mean": -0.8, "p_std": 1.6, "loss_weight": "learned", "stratified": True},
            "train": {
                "images": 2_000_000,
                "batch": 64,
                "optimiser": "muon",
                "beta2": 0.99,
                "learning_rate": 0,
                "rampup": 1_600,
                # The rate was tuned on runs of this length. Longer ones need less, as in EDM2.
                "decay_after": 32_000,
                "cooldown": 0.7,
                "dropout": 0,
            },
        }
    )
