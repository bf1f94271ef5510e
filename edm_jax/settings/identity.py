"""What a run must keep to be the same run."""

import hashlib
import json
from typing import Any

import jax

from edm_jax.data.dataset import Dataset
from edm_jax.models.backbones import fingerprint_backbone, own_fields
from edm_jax.models.descriptions import probed_coefficients
from edm_jax.models.model import Model
from edm_jax.settings.config import section
from edm_jax.settings.kinds import as_json, is_own
from edm_jax.settings.models import BACKBONE, PARAMETERISATION
from edm_jax.settings.stated import stored_values
from edm_jax.training.probes import optimiser_identity, probed_losses
from edm_jax.training.recipe import Recipe
from edm_jax.training.records import RunRecord

# With another value of one of these, a checkpoint's weights or its step count would mean something else.
_FIXED = (
    "seed",
    "network.",
    "diffusion.",
    "train.batch",
    "train.optimiser",
    "train.posthoc_ema",
    "data.upscale",
    "data.crop",
    "data.latent_scaling",
)
_OF_THE_OBJECTIVE = ("diffusion.objective", "diffusion.noise", "diffusion.loss_weight")


def _plain_fields(value: Any) -> dict[str, Any]:
    return {name: field for name, field in vars(value).items() if isinstance(field, bool | int | float | str)}


def record_of(model: Model, recipe: Recipe, dataset: Dataset, start: Model | None) -> RunRecord:
    """A user's own objects count by what they compute, and their names may change."""
    config, probes = model.config, {}
    fixed = section(config, *_FIXED)
    own = [key for key in (PARAMETERISATION, *_OF_THE_OBJECTIVE, "train.optimiser") if is_own(fixed[key])]
    identity = as_json(fixed) | dict.fromkeys(own, "of your own")
    if is_own(fixed[BACKBONE]):
        del identity[BACKBONE]
    if PARAMETERISATION in own:
        probes["parameterisation"] = probed_coefficients(model.parameterisation)
    if any(key in own for key in _OF_THE_OBJECTIVE):
        probes["objective"] = probed_losses(recipe.objective, model)
        identity |= {f"the objective's {name}": value for name, value in _plain_fields(recipe.objective).items()}
    if "train.optimiser" in own:
        params = {**model.variables["params"], **jax.eval_shape(recipe.objective.init)}
        identity |= optimiser_identity(config.train.optimiser, params)

    # A prepared source's fingerprint covers its labels.
    has_own_labels = dataset.class_names and not dataset.source.is_prepared
    labels = dataset.labels.astype("<i4").tobytes() if has_own_labels and dataset.labels is not None else b""
    forms = filter(None, (model.space, model.space.condition))
    identity |= {
        "augmentation (train.augment)": bool(config.train.augment),
        "network class": type(model.backbone).__qualname__,
        **{f"the backbone's {name}": value for name, value in own_fields(model.backbone).items()},
        "image shape": dataset.shape,
        "periodic axes (data.periodic)": model.space.periodic,
        "means of cells (data.anomalies)": any(getattr(form.codec, "pattern", None) for form in forms),
        "VAE (data.codec)": getattr(model.space.codec, "checksum", None),
        "number of images": len(dataset),
        "number of classes": len(dataset.class_names),
        "data with fingerprint": dataset.fingerprint,
        "labels with fingerprint": hashlib.sha256(labels).hexdigest()[:16],
        "starting model (--model)": start.fingerprint if start else None,
    }
    backbone_code = fingerprint_backbone(model.backbone, model.space, model.variables, bool(config.train.augment))
    identity, classes = json.loads(json.dumps(identity)), list(dataset.class_names)
    return RunRecord(identity, stored_values(config), [], classes, probes, backbone_code=backbone_code)
