"""A grid search over the stochastic sampler's four settings, as in the paper's Appendix E.2.

    python -m edm_jax.main --mode=sweep --config=sweeps/churn --model=runs/cifar

The grid holds every optimum that the paper reports. Cost: 108 scores of 511 evaluations a sample, so
split it with sweep.jobs. Compare the best with a score at sampler.churn=0.
"""


def get_config():
    return {
        "sampler": {"solver": "heun", "steps": 256},
        "sweep": {
            "churn": (10, 30, 40, 80),
            "churn_min": (0.01, 0.05, 0.2),
            "churn_max": (1, 10, 50),
            "churn_noise": (1.0, 1.003, 1.007),
        },
    }
