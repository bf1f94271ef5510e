"""What a sweep knows its earlier work by: a key for each score, and a folder's name for each run."""

import functools
import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from ml_collections import ConfigDict

from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.legacy_keys import ScoreKey, adopt_legacy_key
from edm_jax.evaluation.scoring import Scorer
from edm_jax.evaluation.sweep_result import label_of
from edm_jax.models.code_fingerprint import fingerprint_code
from edm_jax.models.descriptions import described
from edm_jax.models.model import Model, get_fallback_precision, list_custom_components
from edm_jax.runtime import platform
from edm_jax.runtime.cluster import on_first_process
from edm_jax.sampling.samplers import PaddedSampler
from edm_jax.settings.config import section
from edm_jax.settings.kinds import as_json, is_own
from edm_jax.settings.sampling import provenance, sampling_from
from edm_jax.settings.table import PATHS, SETTINGS, TRAINING_SECTIONS

_USUAL = {key: as_json(setting.default) for key, setting in SETTINGS.items()} | {"sampler.start": "zero"}
# These change what a run writes, and not its weights. Data may move, and a run refuses other data by itself.
_NOT_SHAPING = (
    *PATHS,
    *(f"train.{name}" for name in ("log", "checkpoint", "keep", "preview", "call", "micro", "valid")),
)


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _without_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """So that a new setting keeps old keys."""
    return {key: value for key, value in as_json(values).items() if value != _USUAL.get(key)}


def _list_custom_objects(*settings: Any) -> list[Any]:
    # An optax transformation is a named tuple, and not a list of values.
    values = [value for setting in settings for value in (setting if type(setting) is tuple else [setting])]
    return list(filter(is_own, values))


def _hash_score(facts: dict[str, Any], scoring: list[Any], seeds: range) -> str:
    return _digest([_without_defaults(facts), scoring, (seeds[0], len(seeds))])


def _get_sampling_facts(model: Model, config: ConfigDict) -> dict[str, Any]:
    facts = {key: value for key, value in provenance(model, config).items() if key != "code"}
    # Keys have always said `auto`, the default, for float32 on a CPU.
    return facts | {"precision": "auto"} if platform.is_cpu() and facts["precision"] == "float32" else facts


def _get_scoring_facts(scorer: Scorer | EnsembleScorer, metrics: list[Any]) -> list[Any]:
    return scorer.identity + ([] if tuple(metrics) == SETTINGS["evaluate.metrics"].default else [metrics])


def _describe_legacy_metric(metric: Any) -> Any:
    if not is_own(metric):
        return metric
    codes = [method.__code__ for _, method in inspect.getmembers(getattr(metric, "func", metric), inspect.isfunction)]
    return described([metric, [(code.co_code.hex(), code.co_names, code.co_consts) for code in codes]])


def _has_declared_nfe(model: Model, config: ConfigDict) -> bool:
    """Returns whether the solver calls a cheap stand-in for the denoiser as often as it declares."""
    sampler = PaddedSampler.of(sampling_from(model, config).pipeline.fixed)
    _, nfe = sampler(jnp.hypot, jnp.zeros((1, *model.space.of_signals.shape)), jax.random.split(jax.random.key(0), 1))
    return int(nfe[0]) == sampler.declared_nfe


def _compute_legacy_keys(
    model: Model, config: ConfigDict, scorer: Scorer | EnsembleScorer, seeds: range, precision: str
) -> Iterator[str]:
    """Yields the keys that versions 1 and 2 of a score gave this point in `precision`."""
    # Those versions stored the declared NFE.
    if is_own(config.sampler.solver) and not _has_declared_nfe(model, config):
        return
    facts = _get_sampling_facts(model, config) | {"precision": precision}
    scoring = _get_scoring_facts(scorer, [_describe_legacy_metric(metric) for metric in config.evaluate.metrics])
    yield _hash_score(facts, scoring, seeds)
    if facts["precision"] == "auto":
        # Version 1 hashed the setting, and not what it resolved to.
        yield _hash_score(facts | {"precision": "float32"}, scoring, seeds)


def score_key(model: Model, config: ConfigDict, scorer: Scorer | EnsembleScorer, seeds: range) -> ScoreKey:
    """Equal for two points only if their scores are."""
    solver, evaluate = config.sampler.solver, config.evaluate
    facts = _get_sampling_facts(model, config) | {"sampler.solver": as_json(solver)} | scorer.input_fingerprints
    if components := [
        *list_custom_components(model),
        *_list_custom_objects(solver, evaluate.extractor, evaluate.metrics),
    ]:
        facts["code"] = fingerprint_code(*components)
    scoring = _get_scoring_facts(scorer, as_json(evaluate.metrics))

    def make_key(precision: str, fallback_key: ScoreKey | None = None) -> ScoreKey:
        get_legacy_keys = functools.partial(_compute_legacy_keys, model, config, scorer, seeds, precision)
        return ScoreKey(_hash_score(facts | {"precision": precision}, scoring, seeds), get_legacy_keys, fallback_key)

    has_fallback = (config.precision, facts["precision"]) == ("auto", "float16")
    return make_key(facts["precision"], make_key(get_fallback_precision()) if has_fallback else None)


def _get_shaping_settings(config: ConfigDict) -> dict[str, Any]:
    settings = section(config, *TRAINING_SECTIONS, "precision")
    return {key: value for key, value in settings.items() if not key.startswith(_NOT_SHAPING)}


def workdir_name(config: ConfigDict, axes: dict[str, Any], start: Model | None) -> str:
    """It changes with every setting that shapes the weights. A custom object counts only by its label."""
    readable = re.sub(r"[^\w.]+", "-", label_of(axes)).strip("-.")[:60]
    facts = [_without_defaults(_get_shaping_settings(config)), axes, start and start.fingerprint]
    return f"{readable}-{_digest(facts)[:8]}"


def get_workdir(directory: epath.Path, config: ConfigDict, axes: dict[str, Any], start: Model | None) -> epath.Path:
    """Returns a run's workdir in the sweep `directory`. Edited custom code gets another, so it is trained again."""
    name, runs = workdir_name(config, axes, start), directory / "runs"
    components = _list_custom_objects(*_get_shaping_settings(config).values())
    if not (components := components + (list_custom_components(start) if start else [])):
        return runs / name
    coded_name = f"{name[:-8]}{_digest([name, fingerprint_code(*components)])[:8]}"
    is_adopted = on_first_process(
        lambda: (runs / name / "run.json").exists() and adopt_legacy_key(directory, name, coded_name)
    )
    return runs / (name if is_adopted else coded_name)
