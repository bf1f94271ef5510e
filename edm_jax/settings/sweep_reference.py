"""The checks that make the rows of one sweep comparable: one reference, which no model has trained on if it is held out."""

import hashlib
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from edm_jax.data.dataset import Dataset
from edm_jax.data.validation import require_disjoint
from edm_jax.errors import UserError
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.scoring import Scorer
from edm_jax.runtime.progress import say
from edm_jax.settings.data import training_data


def _hash_targets(dataset: Dataset) -> str:
    digest = hashlib.sha256(repr(dataset.shape).encode())
    for index in range(len(dataset)):
        digest.update(dataset[index]["image"].tobytes())
    return digest.hexdigest()


def has_same_reference(first: Scorer | EnsembleScorer, second: Scorer | EnsembleScorer) -> bool:
    """Compares values, as a data set's fingerprint also covers its conditions, which a sweep may vary."""
    if isinstance(first, EnsembleScorer) and isinstance(second, EnsembleScorer):
        return _hash_targets(first.truth) == _hash_targets(second.truth)
    if isinstance(first, EnsembleScorer) or isinstance(second, EnsembleScorer):
        return False
    expected, actual = first.reference.statistics, second.reference.statistics
    return (
        first.reference.extractor.weights == second.reference.extractor.weights
        and expected.mean.shape == actual.mean.shape
        and np.allclose(expected.mean, actual.mean)
        and np.allclose(expected.covariance, actual.covariance)
    )


def require_held_out(scorer: EnsembleScorer, training_configs: Mapping[str, ConfigDict]) -> None:
    """Raises `UserError` if one of the named models was trained on the examples that all of them are scored against."""
    for name, config in training_configs.items():
        try:
            training = training_data(config)
        except UserError as error:
            say(f"Warning: cannot check that {name} was not trained on {scorer.reference}: {error}")
            continue
        try:
            require_disjoint(scorer.truth, training, scorer.reference)
        except UserError as error:
            raise UserError(
                f"{name} was trained on examples of {scorer.reference}, which all models are scored against. "
                "Set evaluate.reference to data that none of them was trained on."
            ) from error
