"""Power-function weight averages, and mixing stored ones into any other (Karras et al. 2024, Section 3).

The average at time t weighs the weights of time τ by (γ + 1) τ^γ / t^(γ+1). Its length is that
profile's deviation relative to t, σ_rel.
"""

import numpy as np
from numpy.typing import ArrayLike

# The lengths that a run tracks for later mixing.
TRACKED_LENGTHS = (0.05, 0.1)


def exponent(length: float) -> float:
    """The γ with σ_rel² = (γ + 1) / ((γ + 2)² (γ + 3)): the cubic's largest root."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


def _overlap(t_a: np.ndarray, gamma_a: np.ndarray, t_b: np.ndarray, gamma_b: np.ndarray) -> np.ndarray:
    """The inner product of two profiles."""
    earlier, later = np.minimum(t_a, t_b), np.maximum(t_a, t_b)
    fade = (earlier / later) ** np.where(t_a < t_b, gamma_b, gamma_a)
    return (gamma_a + 1) * (gamma_b + 1) * fade / ((gamma_a + gamma_b + 1) * later)


def mixing_weights(times: ArrayLike, lengths: ArrayLike, time: float, length: float) -> np.ndarray:
    """The least-squares mix of averages at `times` and `lengths` for the one wanted. It sums to 1."""
    t, gamma = np.asarray(times, np.float64) / time, np.array([exponent(each) for each in np.ravel(lengths)])
    gram = _overlap(t[:, None], gamma[:, None], t, gamma)
    weights = np.linalg.lstsq(gram, _overlap(t, gamma, np.ones(1), np.array([exponent(length)])))[0]
    return weights / weights.sum()
