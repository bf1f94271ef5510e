"""Easy Consistency Tuning's settings for CIFAR-10 (Geng et al. 2024).

    python -m edm_jax.main --mode=distill --config=distill/cifar --model=runs/cifar_uncond

Cost: 25.6 million images. Published FID, unconditional: 3.86 in one step and 2.15 in two.
"""


def get_config():
    return {
        "data": {"source": "tfds:cifar10", "resolution": 32},
        "diffusion": {
            "p_mean": -1.1,
            "p_std": 2.0,
            "stratified": False,
            "first_divisor": 2,
            "last_divisor": 256,
            "stages": 8,
            "huber": 0,
            "per_gap": True,
            "follow_teacher": False,
        },
        "train": {
            "images": 25_600_000,
            "batch": 128,
            "optimiser": "radam",
            "beta2": 0.999,
            "learning_rate": 1e-4,
            "rampup": 0,
            "cooldown": 0,
            "dropout": 0.2,
            # 0.9999 a step.
            "ema_halflife": 887_000,
            "ema_rampup": 0,
        },
        "sampler.sigma_mid": 0.821,
    }
