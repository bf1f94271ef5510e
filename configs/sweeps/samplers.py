"""The paper's sampler ablation (Figure 2): each original sampler, then Heun's method, the grid, and σ(t) = t.

    python -m edm_jax.main --mode=sweep --config=sweeps/samplers --model=runs/cifar

`sweeps/samplers:ve` and `sweeps/samplers:ddim` start from those samplers in place of VP's.
Cost: 24 scores, which take 1,746 evaluations for each sample in all.
"""

from edm_jax.errors import UserError

ORIGINALS = {
    "vp": {"solver": "euler", "grid": "vp", "schedule": "vp", "scaling": "vp"},
    "ve": {"solver": "euler", "grid": "ve", "schedule": "ve", "scaling": "none"},
    "ddim": {"solver": "euler", "grid": "iddpm", "schedule": "linear", "scaling": "none"},
}


def get_config(original="vp"):
    if original not in ORIGINALS:
        raise UserError(f"The variants of sweeps/samplers are {', '.join(ORIGINALS)}, not {original}.")
    start = ORIGINALS[original]
    variants = [
        {"name": f"{original.upper()} as published", **start},
        {"name": "+ Heun's method", **start, "solver": "heun"},
        {"name": "+ the Karras grid", **start, "solver": "heun", "grid": "karras"},
        {"name": "+ σ(t) = t, unscaled", "solver": "heun", "grid": "karras", "schedule": "linear", "scaling": "none"},
    ]
    return {"sampler.churn": 0, "sweep": {"variants": variants, "steps": (4, 8, 16, 32, 64, 128)}}
