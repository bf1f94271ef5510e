"""Scores of ensembles against what really happened, for each channel in its units."""

from typing import Any

import numpy as np

from edm_jax.data.form import Form
from edm_jax.evaluation.spectra import Rings


def fair_crps(members: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """mean_i |x_i − o| − Σ_ij |x_i − x_j| / (2 m (m − 1)), whose expectation is the same for any m (Ferro 2014)."""
    m, errors = len(members), np.sort(members - truth, axis=0)
    return np.abs(errors).mean(axis=0) - np.tensordot(2 * np.arange(m) + 1 - m, errors, 1) / (m * (m - 1))


def _rank_weights(members: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(channels, m + 1): the weight of the cells with so many members below the truth. Ties share their ranks."""
    below, ties = (members < truth).sum(axis=0), (members == truth).sum(axis=0)
    channels, length = truth.shape[-1], len(members) + 2
    first, shares = below + length * np.arange(channels), (weights / (ties + 1)).ravel()
    rises, falls = (np.bincount(at.ravel(), shares, channels * length) for at in (first, first + ties + 1))
    return (rises - falls).reshape(channels, length).cumsum(axis=1)[:, :-1]


class EnsembleSums:
    """Over cases and cells. Missing cells are left out, and the others count by the cosine of their latitude."""

    def __init__(self, form: Form) -> None:
        self._form, self._areas = form, (form.metadata.areas() if form.metadata else np.ones(()))[..., None]
        self._rings = Rings(form.size, form.periodic) if max(form.size, default=0) > 1 else None
        self._sums: dict[str, Any] = {}
        self._origin: np.ndarray | None = None

    def add(self, members: np.ndarray, truth: np.ndarray) -> None:
        members, truth = members.astype(np.float64), truth.astype(np.float64)
        valid = ~(np.isnan(truth) | np.isnan(members).any(axis=0))
        members, truth, weights = np.where(valid, members, 0), np.where(valid, truth, 0), self._areas * valid

        def total(values: Any) -> np.ndarray:
            return (weights * values).reshape(-1, truth.shape[-1]).sum(axis=0)

        # Squares around a value of the data's own do not cancel.
        self._origin = total(truth) / np.maximum(total(1), 1e-30) if self._origin is None else self._origin
        sums = {
            "weight": total(1),
            "truth": total(truth - self._origin),
            "truth²": total((truth - self._origin) ** 2),
            "crps": total(fair_crps(members, truth)),
            "error²": total((members.mean(axis=0) - truth) ** 2),
            # The mean of m members has an error of its own, which this allows for.
            "spread²": total(members.var(axis=0, ddof=1)) * (1 + 1 / len(members)),
            "ranks": _rank_weights(members, truth, weights),
        }
        if self._rings:
            sums |= {"power": self._rings.power(members, valid), "true_power": self._rings.power(truth[None], valid)}
        self._sums = {name: self._sums.get(name, 0) + value for name, value in (sums | {"cases": 1}).items()}

    def _of_channel(self, channel: int) -> dict[str, Any]:
        sums = {name: value[channel] for name, value in self._sums.items() if name != "cases"}
        mean = {name: value / sums["weight"] for name, value in sums.items()}
        scores = {
            "deviation": np.sqrt(max(mean["truth²"] - mean["truth"] ** 2, 0)),
            "crps": mean["crps"],
            "rmse": np.sqrt(mean["error²"]),
            "spread_over_skill": np.sqrt(mean["spread²"] / mean["error²"]) if mean["error²"] else 1.0,
            "ranks": mean["ranks"],
            "rank_unevenness": np.abs(mean["ranks"] - 1 / len(mean["ranks"])).sum() / 2,
        }
        if self._rings and sums["true_power"].all() and sums["power"].all():
            scores |= {name: sums[name] / self._sums["cases"] for name in ("power", "true_power")}
            factor = np.exp(np.abs(np.log(sums["power"] / sums["true_power"])).max())
            scores |= {"wavenumbers": self._rings.wavenumbers, "spectrum_factor": factor}
        return {name: np.asarray(value).tolist() for name, value in scores.items()}

    def result(self) -> dict[str, dict[str, Any]]:
        """By the name of each channel that had a value to compare."""
        return {
            name: {"units": units} | self._of_channel(channel)
            for channel, (name, units) in enumerate(self._form.channels)
            if self._sums["weight"][channel]
        }
