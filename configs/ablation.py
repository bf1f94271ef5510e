"""The paper's training ablation on CIFAR-10 (Table 2): configs A to F, from VP or from VE.

    python -m edm_jax.main --config=ablation:C-ve
    python -m edm_jax.main --config=ablation:A-vp --config.data.labels=false

Cost: 200 million images each. Published FID (VP / VE), with Heun's method and 35 evaluations:

    config  adds                                      conditional   unconditional
    A       nothing: VP or VE as published            2.48 / 3.11   3.01 / 3.77
    B       larger batch and rate, no clipping        2.18 / 2.48   2.51 / 2.94
    C       capacity moved to the higher resolutions  2.08 / 2.52   2.31 / 2.83
    D       EDM's preconditioning                     2.09 / 2.64   2.29 / 3.10
    E       EDM's σ distribution and loss weight      1.88 / 1.86   2.05 / 1.99
    F       non-leaking augmentation                  1.79 / 1.79   1.97 / 1.98
"""

from edm_jax.config import make_config
from edm_jax.errors import UserError
from edm_jax.presets import preset


def get_config(variant="F-vp"):
    letter, _, family = variant.lower().partition("-")
    if letter not in list("abcdef") or family not in ("vp", "ve"):
        raise UserError(f"The variants of ablation run from A-vp to F-vp and from A-ve to F-ve, not {variant}.")
    # Each config is the one after it, with that one's change undone.
    undone = {
        "e": {"train.augment": 0},
        "d": {"diffusion.noise": family, "diffusion.loss_weight": "sigma"},
        "c": {"diffusion.parameterisation": family},
        "b": {"network.multipliers": (1, 2, 2, 2)},
        "a": {
            "train.batch": 128,
            "train.learning_rate": 2e-4,
            "train.rampup": 640_000,
            "train.ema_halflife": 890_000 if family == "vp" else 900_000,
            "train.dropout": 0.1,
            "train.clip_norm": 1,
            "train.flip": True,
        },
    }
    final = preset("cifar" if family == "vp" else "cifar_ncsnpp")
    return make_config(final, *(change for config, change in undone.items() if config >= letter))
