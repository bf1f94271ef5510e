"""Fits a `FittedSolver` and its levels to accurate trajectories, in NumPy and without gradients.

Each step's weights are a regression onto the trajectories. The levels are searched twice: widely on
a stand-in for the denoiser that costs nothing, and then locally on the denoiser itself.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import interpolate, optimize, special

# D(x; σ) for one x on each trajectory, as (trajectories, elements).
Evaluate: TypeAlias = Callable[[np.ndarray, float], np.ndarray]

# Evaluations on each trajectory that the local search may spend.
_SEARCH_BUDGET = 250
_MAX_ROUNDS = 2
# Trial moves in ln σ: of a level, and of the σ that the denoiser is told, away from that level.
_PROBES = (0.08, 0.01)
# Penalties on a move of one probe's length, in squared errors. Each gives one candidate.
_DAMPINGS = (1e-2, 1e-3)


@dataclasses.dataclass(frozen=True)
class Trajectories:
    """`states[n, k]` is trajectory n at the falling `levels[k]`. One more state is its sample."""

    levels: np.ndarray
    states: np.ndarray

    @functools.cached_property
    def _spline(self) -> interpolate.CubicSpline:
        return interpolate.CubicSpline(self.levels[::-1], np.eye(len(self.levels))[::-1])

    def at(self, sigma: float, derivative: int = 0) -> np.ndarray:
        return self._spline(sigma, derivative).astype(self.states.dtype) @ self.states[:, :-1]

    def compressed(self) -> "Trajectories":
        """Each in a basis of its own states, which keeps all distances in far fewer numbers."""
        states = [np.transpose(np.linalg.qr(one.T.astype(np.float64), mode="r")) for one in self.states]
        return Trajectories(self.levels, np.stack(states))


def _regress(terms: np.ndarray, targets: np.ndarray, penalty: float = 0, rounds: int = 4) -> np.ndarray:
    """The w that minimises the mean distance from w · terms[n] to targets[n], by reweighted least squares.

    Plain least squares would serve only the few trajectories that pass near a fork.
    """
    terms, targets = terms.astype(np.float64), targets.astype(np.float64)
    gram, moments = terms @ terms.swapaxes(1, 2), (terms @ targets[..., None])[..., 0]
    scale = np.sqrt(np.einsum("nii->i", gram) / len(terms) + penalty) + 1e-30
    importance = np.full(len(terms), 1 / len(terms))
    for _ in range(rounds):
        system = (np.tensordot(importance, gram, 1) + penalty * np.eye(len(scale))) / np.outer(scale, scale)
        # Directions weaker than the cut-off would amplify float32's rounding.
        weights = np.linalg.lstsq(system, importance @ moments / scale, rcond=1e-11)[0] / scale
        importance = 1 / (np.linalg.norm(weights @ terms - targets, axis=1) + 1e-30)
        importance /= importance.sum()
    return weights


class _Fit(NamedTuple):
    # (steps, 2): ln σ of each level, and what is added to it for the denoiser.
    plan: np.ndarray
    weights: np.ndarray
    # The starting point, then each output of the denoiser.
    terms: list[np.ndarray]
    residuals: np.ndarray

    @property
    def error(self) -> float:
        return float(np.linalg.norm(self.residuals, axis=1).mean())


def _fit(evaluate: Evaluate, exact: Trajectories, plan: np.ndarray, known: list[np.ndarray], rounds: int = 3) -> _Fit:
    """Takes the steps of `plan`, fitting each on the way. `known` holds terms that need no evaluation."""
    terms, steps = list(known), len(plan)
    x, weights = terms[0], np.zeros((steps, steps + 1))
    for i in range(steps):
        if len(terms) == i + 1:
            terms.append(evaluate(x, float(np.exp(plan[i].sum()))))
        target = exact.at(np.exp(plan[i + 1, 0])) if i + 1 < steps else exact.states[:, -1]
        so_far = np.stack(terms[: i + 2], axis=1)
        weights[i, : i + 2] = _regress(so_far, target, rounds=rounds)
        x = weights[i, : i + 2] @ so_far
    return _Fit(plan, weights, terms, target - x)


def _wide_search(exact: Trajectories, steps: int) -> np.ndarray:
    exact = exact.compressed()
    high, low = np.log(exact.levels[[0, -1]])

    def stand_in(x: np.ndarray, sigma: float) -> np.ndarray:
        # On a trajectory, D = x − σ dx/dσ. Off it, D is taken to pass the whole deviation on.
        return x - sigma * exact.at(sigma, derivative=1)

    def plan(gaps: np.ndarray) -> np.ndarray:
        # Some of each gap is fixed, so that no two levels can meet.
        shares = 0.9 * special.softmax(gaps) + 0.1 / steps
        return np.outer(high + (low - high) * (np.cumsum(shares) - shares), [1, 0])

    def objective(gaps: np.ndarray) -> float:
        return float(np.log(_fit(stand_in, exact, plan(gaps), [exact.states[:, 0]], rounds=1).error + 1e-30))

    # From gaps that are narrowest in the middle, where trajectories bend most.
    start = np.linspace(-0.8, 0.8, steps) ** 2
    return plan(optimize.minimize(objective, start, method="L-BFGS-B", options={"maxiter": 20, "eps": 1e-3}).x)


def _improve(evaluate: Evaluate, exact: Trajectories, fit: _Fit) -> _Fit:
    """One Gauss-Newton step on the plan, from finite differences."""
    moves, effects = [], []
    for i in range(1, len(fit.plan)):
        for column, probe in enumerate(_PROBES):
            moves.append(move := np.zeros_like(fit.plan))
            move[i, column] = probe
            effects.append(fit.residuals - _fit(evaluate, exact, fit.plan + move, fit.terms[: i + 1]).residuals)
    candidates = [fit]
    for damping in _DAMPINGS:
        amounts = _regress(np.stack(effects, axis=1), fit.residuals, damping * fit.error**2, rounds=5)
        plan = fit.plan + np.tensordot(amounts, moves, 1)
        if all((np.diff(logs) < 0).all() and logs[-1] >= np.log(exact.levels[-1]) for logs in plan.cumsum(axis=1).T):
            candidates.append(_fit(evaluate, exact, plan, fit.terms[:2]))
    return min(candidates, key=lambda candidate: candidate.error)


def _search_cost(steps: int) -> tuple[int, int]:
    """The rounds of local search that the budget allows, and the evaluations in each."""
    cost = len(_PROBES) * steps * (steps - 1) // 2 + len(_DAMPINGS) * (steps - 1)
    return (min(_MAX_ROUNDS, _SEARCH_BUDGET // cost) if cost else 0), cost


def fitting_cost(steps: int) -> int:
    """The most calls that `fit_solver` makes."""
    rounds, cost = _search_cost(steps)
    return steps + rounds * cost


def fit_solver(evaluate: Evaluate, exact: Trajectories, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The levels, and the weights of a `FittedSolver`, for `steps` evaluations."""
    fit = _fit(evaluate, exact, _wide_search(exact, steps), [exact.states[:, 0]])
    for _ in range(_search_cost(steps)[0]):
        fit, before = _improve(evaluate, exact, fit), fit
        if fit is before:
            break
    return np.exp(fit.plan.sum(axis=1)), fit.weights
