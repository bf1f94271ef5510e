"""Which settings take effect in a training run."""

from ml_collections import ConfigDict

from edm_jax.data.dataset import Dataset
from edm_jax.data.files import EncodedImages
from edm_jax.data.space import DataSpace
from edm_jax.models.model import Model
from edm_jax.networks.backbone import Backbone
from edm_jax.settings.choices import chosen
from edm_jax.settings.config import Settings
from edm_jax.settings.data import exclude_unused_resize, keeps_teacher_space, named_validation
from edm_jax.settings.kinds import as_json, is_own
from edm_jax.settings.models import BACKBONE, PARAMETERISATION, get_structure_usage
from edm_jax.settings.recipe import get_recipe_usage
from edm_jax.settings.scoring import get_scoring_usage
from edm_jax.settings.stated import Config, Origin, get_origins, stated
from edm_jax.settings.usage import (
    Exclusion,
    Usage,
    apply_exclusions,
    declare_usage,
    merge_usages,
    report_unused_settings,
)
from edm_jax.training.records import RunRecord


def _get_loop_usage(config: ConfigDict, dataset: Dataset, is_fine_tuning: bool, has_validation: bool) -> Usage:
    has_split = dataset.source.account.has_splits and not config.data.validation
    has_held_out = has_validation or has_split or named_validation(config.data)
    return declare_usage(
        "data.* train.max_skipped train.log_every train.validation_images train.callbacks train.checkpoint_* "
        "train.keep_checkpoints train.snapshot_every train.preview_* evaluate.every evaluate.after_training",
        exclude_unused_resize(config),
        Exclusion(not config.data.codec, "data.latent_scaling", "data.codec is not set"),
        Exclusion(is_fine_tuning, "data.latent_scaling", "the model keeps its own latent scaling"),
        Exclusion(config.diffusion.objective == "consistency", "data.validation train.validation_images", "a distilled model has no validation loss"),
        Exclusion(not has_held_out, "train.validation_images", "no data is held out"),
        Exclusion(not config.train.preview_images, "train.preview_every", "train.preview_images is 0"),
    )  # fmt: skip


def get_training_usage(
    config: ConfigDict, dataset: Dataset, space: DataSpace, start: Model | None, has_validation: bool
) -> Usage:
    """Declares the settings that a run reads, and the `sampler.*` and `evaluate.*` settings that its model stores.

    Args:
        space: that of `dataset`, with the VAE of a latent model.
        start: the model that is fine-tuned or distilled, if any.
        has_validation: whether held-out data is passed as an argument.
    """
    backbone = start.backbone if start else config[BACKBONE]
    parameterisation = start.parameterisation if start else chosen(config, PARAMETERISATION, "parameterisation")
    has_dropout_field = not start and isinstance(backbone, Backbone) and backbone.dropout
    recipe_usage = apply_exclusions(
        get_recipe_usage(config, space, backbone, parameterisation),
        Exclusion(has_dropout_field, "train.dropout", "the given backbone has its own dropout rate"),
    )
    usage = merge_usages(
        _get_loop_usage(config, dataset, bool(start), has_validation),
        recipe_usage,
        {} if start else get_structure_usage(config, space),
        get_scoring_usage(config, space),
    )
    has_other_sources = (
        has_validation or named_validation(config.data) or dataset.conditions or config.evaluate.reference
    )
    has_only_images = (dataset.is_ragged or isinstance(dataset.source, EncodedImages)) and not has_other_sources
    return apply_exclusions(
        usage,
        Exclusion(has_only_images, "data.axes", "the data is image files, whose axes are known"),
        Exclusion(config.data.crop and not dataset.space.tile, "data.crop", "the examples are no larger than that"),
        Exclusion(
            start and keeps_teacher_space(config, start.space),
            "data.periodic data.anomalies",
            "distilling keeps the teacher's periodic axes and normalization",
        ),
    )


def report_training_settings(
    overrides: Settings, usage: Usage, start: Model | None, previous_run: RunRecord | None
) -> None:
    """Reports unused settings, without raising for those that must be repeated to resume or to load a model."""
    values, origins = stated(overrides), get_origins(overrides)
    for key, value in values.items():
        is_recorded = previous_run and previous_run.config.get(key) == as_json(value)
        is_model_object = start and key in (BACKBONE, PARAMETERISATION) and is_own(value)
        if is_model_object:
            origins[key] = Origin.INHERITED
        elif is_recorded and origins[key] is Origin.ARGUMENT:
            origins[key] = Origin.CONFIG
    report_unused_settings(Config.of(values, origins), usage, "train", start and start.config)
