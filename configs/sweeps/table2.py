"""The paper's Table 2: configs A to F, from VP and from VE, with and without classes, on CIFAR-10.

    python -m edm_jax.main --mode=sweep --config=sweeps/table2

Cost: 24 runs of 200 million images, so split it with sweep.jobs. configs/ablation.py has the published FID, which
is the least of three: compare it with `minimum` in summary.csv. The paper also takes each run's best snapshot,
which sweep.snapshots=all lists.
"""

from edm_jax.config import make_config
from edm_jax.presets import preset


def _changes(config, base):
    sections = ("network", "diffusion", "train")
    return {s: {key: value for key, value in config[s].items() if value != base[s][key]} for s in sections}


def get_config():
    base, names = preset("cifar"), [f"{letter}-{family}" for letter in "ABCDEF" for family in ("vp", "ve")]
    runs = [{"name": name, **_changes(preset(f"ablation:{name}"), base)} for name in names]
    return make_config(base, {"sweep": {"runs": runs, "data.labels": (True, False), "repeats": 3}})
