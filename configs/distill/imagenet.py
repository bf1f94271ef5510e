"""Easy Consistency Tuning's settings for EDM2-S on ImageNet-64 (Geng et al. 2024).

    python -m edm_jax.main --mode=distill --config=distill/imagenet --model=runs/edm2

Cost: 12.8 million images, the paper's short schedule. The published FID of 4.05 in one step took 153.6 million,
so expect a higher one. The paper applies dropout only at resolutions up to 16; here it applies at all of them.
"""


def get_config():
    return {
        "data": {"resolution": 64, "resize": "adm"},
        "diffusion": {
            "p_mean": -0.8,
            "p_std": 1.6,
            "stratified": False,
            "first_divisor": 4,
            "last_divisor": 256,
            "stages": 4,
            # The paper's c = 0.06, over the root of an image's 12,288 elements.
            "huber": 0.00054,
            "follow_teacher": False,
        },
        "train": {
            "images": 12_800_000,
            "batch": 128,
            "optimiser": "adam",
            "beta2": 0.99,
            "learning_rate": 1e-3,
            "rampup": 0,
            "decay_after": 256_000,
            "cooldown": 0,
            "dropout": 0.4,
            # The length is chosen afterwards, with sweep.ema.
            "ema_length": 0.05,
            "posthoc_ema": True,
            "snapshot_every": 800_000,
        },
        "sampler.sigma_mid": 1.526,
    }
