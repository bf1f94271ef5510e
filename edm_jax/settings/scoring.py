"""From `evaluate.*` settings to scores."""

import functools
from collections.abc import Callable, Sequence

from jax import Array
from ml_collections import ConfigDict

from edm_jax import registry
from edm_jax.data.dataset import Dataset
from edm_jax.data.opening import Data, title_of
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.extractors import own_extractor
from edm_jax.evaluation.metrics import Metric
from edm_jax.evaluation.reference import Reference, is_statistics_file, reference_from_data, reference_from_file
from edm_jax.evaluation.scoring import Score, Scorer
from edm_jax.inference.sampler_file import TunedSampler
from edm_jax.models.model import Model
from edm_jax.runtime.progress import say
from edm_jax.sampling.samplers import FixedSampler
from edm_jax.sampling.solvers import Solver
from edm_jax.settings.choices import present
from edm_jax.settings.config import Settings, added_to, as_arguments, drop_none, make_config, merge_overrides
from edm_jax.settings.data import (
    exclude_unused_resize,
    named_validation,
    paired_data,
    plain_data,
    read_model_data,
    read_scored_images,
    truth_data,
)
from edm_jax.settings.kinds import is_own, label
from edm_jax.settings.models import configured
from edm_jax.settings.sampling import PAIRED_DATA_KEYS, get_sampling_usage, sampling_from
from edm_jax.settings.stated import stated
from edm_jax.settings.usage import (
    Exclusion,
    Usage,
    apply_exclusions,
    declare_usage,
    merge_usages,
    report_unused_settings,
)

_USUAL_MEMBERS = 16


def seeds_from(config: ConfigDict, repeat: int = 0) -> range:
    first = config.evaluate.first_seed + repeat * config.evaluate.samples
    return range(first, first + config.evaluate.samples)


def _reference(config: ConfigDict, space: DataSpace, data: Dataset | None, data_name: str) -> Reference:
    settings, name = config.evaluate, config.evaluate.reference or data_name
    if is_own(kind := present("evaluate.extractor", settings.extractor)):
        kind = label(kind).strip("<>")
        make = functools.partial(own_extractor, settings.extractor, kind)
    else:
        make = functools.partial(registry.lookup("extractor", kind), settings.weights)
    if settings.reference or not data:
        if not name:
            raise UserError(
                "Nothing says what to compare with. Set evaluate.reference to a folder or ZIP file of "
                "images, tfds:NAME, or a statistics file."
            )
        if is_statistics_file(name, kind):
            return reference_from_file(name, kind, make, space)
        data = plain_data(config, name, space)
    if data.space.codec.has_varying_gaps:
        raise UserError(
            f"{name} has gaps, which features cannot leave out. Set evaluate.members=16 for ensemble scores."
        )
    return reference_from_data(data, name, kind, make, space)._replace(training=data)


def _training_data(config: ConfigDict, space: DataSpace, stand_in: Dataset | None) -> Dataset | None:
    try:
        return plain_data(config, config.data.source, space)
    except UserError as error:
        instead = "Copies are looked for in the data at hand" if stand_in else "Samples are not checked for copies"
        say(f"{instead}, as data.source cannot be read: {error}")
        return stand_in


def _feature_scorer(
    config: ConfigDict, space: DataSpace, data: Data | None = None, training: Dataset | None = None
) -> Scorer:
    # Given the same conditions, samples are meant to be near the training examples.
    choices = [each for each in config.evaluate.metrics if not (each == "copies" and space.condition)]
    metrics = [present("evaluate.metrics", each) for each in choices]
    metrics = [each if is_own(each) else registry.lookup("metric", each) for each in metrics]
    if data is None:
        dataset, name = training or paired_data(config, space), config.data.source
    else:
        dataset, name = read_model_data(config, space, data), title_of(data)
    reference = _reference(config, space, dataset, name)
    # Held-out data would hide copies. It stands in only where no training data is named.
    at_hand = training or dataset or reference.training
    if "copies" in choices and not training and config.data.source not in ("", reference.name):
        at_hand = _training_data(config, space, at_hand)
    return Scorer(reference._replace(training=at_hand), metrics, dataset if space.condition else None)


def scores_ensembles(config: ConfigDict, space: DataSpace) -> bool:
    return bool(config.evaluate.members) or not (space.is_pixels or "evaluate.extractor" in stated(config))


def _get_feature_usage(config: ConfigDict, reads_pairs: bool) -> Usage:
    evaluate = config.evaluate
    reads_source = reads_pairs or not evaluate.reference or "copies" in evaluate.metrics
    return declare_usage(
        f"evaluate.extractor evaluate.metrics evaluate.weights evaluate.reference {PAIRED_DATA_KEYS}",
        exclude_unused_resize(config),
        Exclusion(evaluate.extractor not in ("inception", "dinov2"), "evaluate.weights", "evaluate.extractor is neither `inception` nor `dinov2`"),
        Exclusion(not reads_source, "data.source", "evaluate.reference is set, and copies are not looked for"),
        Exclusion(not reads_pairs, "data.labels data.variables data.given data.periodic data.anomalies data.condition data.upscale", "the reference is read in the model's own layout"),
    )  # fmt: skip


def _get_ensemble_usage(config: ConfigDict) -> Usage:
    reference = config.evaluate.reference
    return declare_usage(
        f"evaluate.extractor evaluate.metrics evaluate.weights evaluate.reference data.validation {PAIRED_DATA_KEYS}",
        exclude_unused_resize(config),
        Exclusion(True, "evaluate.extractor evaluate.metrics evaluate.weights", "ensembles are scored by their values, without features"),
        Exclusion(True, "data.labels data.anomalies data.periodic", "held-out examples are read in the model's own classes, units and axes"),
        Exclusion(reference, "data.validation", "evaluate.reference is set"),
        Exclusion(reference or named_validation(config.data), "data.source data.condition", "ensembles are scored against the held-out source"),
    )  # fmt: skip


def get_scoring_usage(config: ConfigDict, space: DataSpace, has_data: bool = False) -> Usage:
    """Declares the settings that scoring a model reads, the sampler's included. `has_data`: `data=` is given."""
    is_ensemble = scores_ensembles(config, space.of_pictures)
    return merge_usages(
        declare_usage("evaluate.samples evaluate.first_seed evaluate.members"),
        _get_ensemble_usage(config) if is_ensemble else _get_feature_usage(config, has_data or bool(space.condition)),
        apply_exclusions(
            get_sampling_usage(config, space),
            Exclusion(is_ensemble, "sampler.size", "ensembles have the size of the held-out examples"),
        ),
    )


def scorer_from(
    config: ConfigDict,
    space: DataSpace,
    data: Data | None = None,
    training: Dataset | None = None,
    *,
    held_out: Data | None = None,
    source: Data | None = None,
) -> Scorer | EnsembleScorer:
    """For samples of `space`. `data` is compared with in place of `data.source`, and `training` is that, already read.

    For ensembles, `held_out` stands in for `data.validation`, and `source` for `data.source`.
    """
    settings, space = config.evaluate, space.of_pictures
    if not scores_ensembles(config, space):
        return _feature_scorer(config, space, data, training)
    members = settings.members or min(_USUAL_MEMBERS, settings.samples)
    if members > settings.samples:
        raise UserError(f"evaluate.members ({members}) must not exceed evaluate.samples ({settings.samples}).")
    return EnsembleScorer(*truth_data(config, space, settings.samples // members, held_out, source), members)


def evaluate(
    model: Model,
    settings: Settings | None = None,
    data: Data | None = None,
    *,
    sampler: TunedSampler | FixedSampler | Solver | None = None,
    extractor: Callable[[Array], Array] | None = None,
    metrics: Sequence[type[Metric]] = (),
) -> Score:
    """Scores a model's samples. Unless an extractor is set, arrays are scored as ensembles against held-out examples.

    Args:
        settings: over the model's own.
        data: what samples are compared with in place of `data.source`, unless `evaluate.reference` is set. Copies are
            looked for in it only if the model names no source. For ensembles, the held-out examples with their conditions.
        sampler: `sampler.solver`: as for `generate`.
        extractor: `evaluate.extractor`: a JAX function from a batch of samples, as floats in the data's units
            (0 to 255 for pixels), to their features.
        metrics: classes to add to `evaluate.metrics`.

    Example:
        evaluate(model, {"evaluate.samples": 10_000, "sampler.steps": 32})
    """
    arguments = drop_none({"sampler.solver": sampler, "evaluate.extractor": extractor})
    arguments |= added_to(configured(model, settings), "evaluate.metrics", metrics)
    overrides = merge_overrides(settings, as_arguments(arguments))
    config = configured(model, overrides)
    report_unused_settings(
        overrides, get_scoring_usage(config, model.space, data is not None), "evaluate", model.config
    )
    sampling = sampling_from(model, config)
    return scorer_from(config, model.space, data, held_out=data).score_model(sampling, seeds_from(config))


def evaluate_images(images: Data, settings: Settings) -> Score:
    """Scores a folder or ZIP file of images against `evaluate.reference`, with no model."""
    config = make_config(settings)
    usage = merge_usages(_get_feature_usage(config, reads_pairs=False), declare_usage("data.variables"))
    report_unused_settings(settings, usage, "evaluate --images")
    dataset = read_scored_images(config, images)
    return _feature_scorer(config, dataset.space).score_images(dataset)
