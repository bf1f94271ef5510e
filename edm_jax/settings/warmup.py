"""The length of the learning-rate warmup, `train.rampup`."""

from ml_collections import ConfigDict

from edm_jax.runtime.progress import say
from edm_jax.settings.config import filled_in
from edm_jax.settings.kinds import is_own
from edm_jax.settings.stated import stated
from edm_jax.training.records import RunRecord

# The paper warms up for 10 million of its 200 million images.
_RUN_TO_WARMUP_RATIO = 20


def resolve_warmup(config: ConfigDict, previous_run: RunRecord | None) -> ConfigDict:
    """Returns `config` with a default warmup that fits the run, and warns of a warmup that outlasts it.

    A resumed run keeps the warmup that it recorded, even if `train.images` has changed.
    """
    if "train.rampup" not in stated(config):
        fitted = min(config.train.rampup, config.train.images // _RUN_TO_WARMUP_RATIO)
        config = filled_in(config, {"train.rampup": previous_run.config["train.rampup"] if previous_run else fitted})
    train = config.train
    # Not an error: a run can be extended later by raising train.images.
    if train.rampup > train.images and not is_own(train.optimiser):
        say(
            f"Warning: train.rampup ({train.rampup:,}) exceeds train.images ({train.images:,}), so the learning rate "
            f"reaches only {100 * train.images / train.rampup:.2g}% of its peak. Lower train.rampup."
        )
    return config
