"""What a metric is, and the two distances that every score has."""

import abc
import functools
from typing import Any

import numpy as np

from edm_jax.errors import UserError
from edm_jax.evaluation.reference import Reference
from edm_jax.evaluation.statistics import Moments, Statistics
from edm_jax.runtime.background import start_in_background

# Of the reference's features.
_COMPARED_BY_KERNEL = 3000


class Metric(abc.ABC):
    """A figure of a set of samples. Give the class itself: each score makes a new one from its reference.

    `self.reference.features` are those of up to 10,000 reference examples, or None for a file of moments.
    `self.reference.training` is the training data, if it is at hand.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    @abc.abstractmethod
    def update(self, samples: np.ndarray, features: np.ndarray) -> None:
        """Takes the next block of samples, as `generate` gives them, and the extractor's features of those.

        With an accelerator it is called on a background thread, one block after another.
        """

    @abc.abstractmethod
    def result(self) -> dict[str, Any]:
        """Numbers, or uint8 pictures, by name."""


def _factorize_covariance(covariance: np.ndarray) -> np.ndarray:
    """Returns R such that R Rᵀ is `covariance`, which may be singular."""
    values, vectors = np.linalg.eigh(covariance)
    root: np.ndarray = vectors * np.sqrt(_without_rounding(values))
    return root


def frechet_distance(a: Statistics, b: Statistics, root: np.ndarray | None = None) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½)  (Heusel et al. 2017).

    With Σ_a = R Rᵀ, the symmetric Rᵀ Σ_b R has the eigenvalues of Σ_a Σ_b, so nothing turns complex.
    `root` is R, if it is already computed.
    """
    root = _factorize_covariance(a.covariance) if root is None else root
    cross = np.sqrt(_without_rounding(np.linalg.eigvalsh(root.T @ b.covariance @ root))).sum()
    distance = np.sum((a.mean - b.mean) ** 2) + np.trace(a.covariance) + np.trace(b.covariance) - 2 * cross
    return max(0.0, float(distance))


def _without_rounding(eigenvalues: np.ndarray) -> np.ndarray:
    """Few samples leave most eigenvalues at zero, and the roots of their rounding errors would add up."""
    return np.where(eigenvalues > eigenvalues.max() * np.finfo(np.float64).eps, eigenvalues, 0)


class FrechetDistance(Metric):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._moments = Moments()
        self._get_root = start_in_background(functools.partial(_factorize_covariance, reference.statistics.covariance))

    def update(self, samples: np.ndarray, features: np.ndarray) -> None:
        if features.shape[1] != (wanted := len(self.reference.statistics.mean)):
            raise UserError(f"{self.reference.name} has {wanted} features, not {features.shape[1]}.")
        self._moments.add(features)

    def result(self) -> dict[str, Any]:
        distance = frechet_distance(self.reference.statistics, self._moments.statistics(), self._get_root())
        return {self.reference.extractor.metric: distance}


def _kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    similarity: np.ndarray = a @ b.T / a.shape[1] + 1
    return similarity * similarity * similarity


def _mean_between_others(features: np.ndarray) -> float:
    kernel = _kernel(features, features)
    return float(kernel.sum() - kernel.trace()) / (len(features) * (len(features) - 1))


class KernelDistance(Metric):
    """KID (Bińkowski et al. 2018): the unbiased MMD² under the kernel (a·b / d + 1)³.

    Unlike the Fréchet distance, its expected value does not depend on the sample count. Samples are
    compared with each other in blocks, so that memory does not either.
    """

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        kept = reference.features
        self._real = None if kept is None else kept[:_COMPARED_BY_KERNEL].astype(np.float64)
        self._sizes: list[int] = []
        self._estimates: list[float] = []

    def update(self, samples: np.ndarray, features: np.ndarray) -> None:
        if self._real is not None and len(block := features.astype(np.float64)) > 1:
            self._sizes.append(len(block))
            self._estimates.append(_mean_between_others(block) - 2 * float(_kernel(block, self._real).mean()))

    def result(self) -> dict[str, Any]:
        if self._real is None:
            return {}
        distance = np.average(self._estimates, weights=self._sizes) + _mean_between_others(self._real)
        return {self.reference.extractor.kernel_metric: distance}
