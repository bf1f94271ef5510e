"""`distill`: training with the consistency objective, and settings that suit the model."""

import math
from collections.abc import Sequence
from typing import Any

from edm_jax.data.opening import Data
from edm_jax.errors import UserError
from edm_jax.models.model import Model
from edm_jax.runtime.files import PathLike
from edm_jax.runtime.progress import say
from edm_jax.settings.config import Settings, as_arguments, drop_none, make_config, merge_overrides, section
from edm_jax.settings.models import is_distilled, with_ema
from edm_jax.settings.stated import stated
from edm_jax.settings.training import inherited_settings, run_training
from edm_jax.training.events import Callback

_INHERITED = ("seed", "data.", "evaluate.", "train.preview_images", "sampler.sigma_max")
# The demo needs the least, and the most is the published length for ImageNet.
_LEAST_IMAGES, _MOST_IMAGES, _PARAMETERS_AN_IMAGE = 56_000, 12_800_000, 40
_SHORT_TRAINING = 1_000_000


def _suitable_length(model: Model) -> int:
    """By its size, as in the published runs, but half as long again as its own training if that was short."""
    by_training = min(1.6 * model.images_seen, _SHORT_TRAINING)
    images = min(max(model.parameter_count / _PARAMETERS_AN_IMAGE, by_training, _LEAST_IMAGES), _MOST_IMAGES)
    return int(float(f"{images:.2g}"))


def _suitable(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    images = given.get("train.images", _suitable_length(model))
    # The same structure outlasts more noise in a larger picture.
    scale = max(1, math.sqrt(math.prod(model.space.of_crops.size)) / 32)
    return {
        "data.labels": bool(model.space.classes),
        "diffusion": {
            "objective": "consistency",
            "noise": "lognormal",
            "p_mean": round(-0.4 + math.log(scale) / 2, 2),
            "p_std": 1.8,
            "stratified": True,
            # Towards the example, each step is noisy, and a robust distance then favours the likelier modes.
            "follow_teacher": not is_distilled(model),
        },
        "train": {
            "images": images,
            "batch": min(model.config.train.batch, 128),
            "optimiser": "muon",
            "beta2": 0.99,
            "learning_rate": 0,
            "rampup": images // 50,
            "cooldown": 0.5,
            "ema_rampup": 0.025,
            "dropout": model.config.train.dropout,
            "flip": model.config.train.flip,
            "log_every": min(math.ceil(images / 32), 50_000),
            "checkpoint_every": math.ceil(images / 4),
            "preview_every": math.ceil(images / 4),
        },
        "sampler": {"solver": "euler", "grid": "consistency", "steps": 2, "sigma_mid": round(0.4 * scale, 2)},
    }


def distill(
    model: Model,
    workdir: PathLike,
    settings: Settings | None = None,
    *,
    data: Data | None = None,
    callbacks: Sequence[Callback] | None = None,
) -> Model:
    """Consistency tuning in `workdir`, which resumes as `train` does. The result samples with `steps=1` or 2.

    Args:
        settings: over those that suit the model's size and data, such as `preset("distill/cifar")`.
        data, callbacks: as for `train`. By default the data is the model's own `data.source`.

    Example:
        generate(distill(load("runs/demo"), "runs/demo/distilled"), range(64), steps=1)
    """
    overrides = merge_overrides(settings, as_arguments(drop_none({"train.callbacks": callbacks})))
    given = stated(overrides)
    if given.get("diffusion.objective", "consistency") != "consistency":
        raise UserError("Distilling has its own objective, so diffusion.objective cannot be set.")
    inherited = section(inherited_settings(model, given), *_INHERITED)
    inherited.pop("data.validation", None)
    if data is None and not given.get("data.source", model.config.data.source):
        raise UserError(
            "Distilling needs the data that the model learned, and this model does not name it. "
            "Set data.source, or in Python give `data=`."
        )
    if model.config.sampler.guidance != 1:
        say("The model is distilled as it is without guidance.")
    start = with_ema(model, given.pop("sampler.ema", model.config.sampler.ema))
    config = make_config(inherited, _suitable(model, given), given)
    return run_training(config, overrides, workdir, data, None, start)
