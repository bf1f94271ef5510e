"""The score of each of a run's snapshots, on three ranges of seeds. The paper reports the least of three.

    python -m edm_jax.main --mode=sweep --config=sweeps/snapshots --model=runs/cifar

Cost: three scores for each snapshot.
"""


def get_config():
    return {"sweep": {"snapshots": "all", "repeats": 3}}
