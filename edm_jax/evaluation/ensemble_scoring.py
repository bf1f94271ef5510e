"""A `Score` of ensembles: of a model's for held-out examples, or of any that are at hand."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from jax.typing import ArrayLike

from edm_jax.data.dataset import Dataset
from edm_jax.data.form import Form
from edm_jax.data.labelled import get_grid_form
from edm_jax.errors import UserError
from edm_jax.evaluation.ensembles import EnsembleSums
from edm_jax.evaluation.scoring import ENSEMBLES, Score, fingerprint_labels, scored_samples
from edm_jax.inference.generation import Job, draw
from edm_jax.inference.inputs import checked_seeds, conditions_of
from edm_jax.inference.pipeline import Sampling
from edm_jax.models.model import Model
from edm_jax.runtime.background import open_task_queue

_FIGURES = ("rmse", "spread_over_skill", "rank_unevenness", "spectrum_factor")


def _score(cases: Iterable[tuple[np.ndarray, np.ndarray]], form: Form, reference: str) -> Score:
    from edm_jax.runtime.plots import ensemble_plots  # Slow to import.

    sums, samples = EnsembleSums(form), 0
    with open_task_queue() as submit:
        for members, truth in cases:
            submit(sums.add, members, np.broadcast_to(truth, members.shape[1:]))
            samples += len(members)
    if not (variables := sums.result()):
        raise UserError("The ensembles and the truth have no value in common that is not missing.")
    if len(variables) == 1:
        [only] = variables.values()
        metric, value = f"CRPS in {only['units']}" if only["units"] else "CRPS", only["crps"]
        metrics = {figure: only[figure] for figure in _FIGURES if figure in only}
    else:
        shares = [each["crps"] / each["deviation"] for each in variables.values() if each["deviation"]]
        metric, value = "CRPS over the deviation", float(np.mean(shares or [0]))
        figures = itertools.product(variables.items(), ("crps", *_FIGURES))
        metrics = {f"{figure}_{name}": each[figure] for (name, each), figure in figures if figure in each}
    pictures = ensemble_plots(variables)
    return Score(metric, value, "", None, metrics, pictures, samples, ENSEMBLES, "none", reference, variables=variables)


def score_ensembles(ensembles: ArrayLike, truth: ArrayLike, model: Model | None = None) -> Score:
    """CRPS, spread over skill, the rank histogram and the power spectrum, for each channel in its units.

    Args:
        ensembles: (cases, members, *spatial axes, channels), as `generate` and `inpaint` give with `members=`.
        truth: (cases, *spatial axes, channels). Cells that are NaN in either are left out.
        model: gives the channels' names and units, the latitudes and the periodic axes.

    Example:
        score_ensembles(generate(model, condition=coarse, members=16), fine, model)
    """
    members, values = (np.ma.asarray(each, np.float64).filled(np.nan) for each in (ensembles, truth))
    if (
        members.ndim < 3
        or members.shape[1] < 2
        or (len(members), *members.shape[2:]) != values.shape
        or not values.size
    ):
        raise UserError(
            f"The ensembles have shape {members.shape} and the truth {values.shape}. They must be (cases, members, …, "
            "channels), with at least 2 members, and the same without the members."
        )
    size = values.shape[1:-1]
    form = get_grid_form(ensembles, size) or (model.space.resized(size) if model else Form(values.shape[1:]))
    if form.shape != values.shape[1:]:
        raise UserError(f"The truth has examples of shape {values.shape[1:]}, and the model {form.shape}.")
    return _score(zip(members, values, strict=True), form, "the array")


class _ExampleCache:
    """Stands in for a `Dataset`, and keeps each example from its first member's batch until it is scored."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._examples: dict[int, dict[str, np.ndarray]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        rows = indices.tolist()
        if missing_rows := sorted(set(rows) - self._examples.keys()):
            batch = self._dataset.take(missing_rows)
            for index, row in enumerate(missing_rows):
                self._examples[row] = {name: values[index] for name, values in batch.items()}
        return {name: np.stack([self._examples[row][name] for row in rows]) for name in self._examples[rows[0]]}

    def pop_image(self, row: int) -> np.ndarray:
        return (self._examples.pop(row, None) or self._dataset[row])["image"]


@dataclasses.dataclass(frozen=True)
class EnsembleScorer:
    """Draws an ensemble for each example of `truth`, given its class and its condition."""

    truth: Dataset
    reference: str
    members: int
    kind = ENSEMBLES

    @property
    def identity(self) -> list[Any]:
        return [self.kind, self.members, self.truth.fingerprint]

    @property
    def input_fingerprints(self) -> dict[str, str]:
        """Of the data that a score depends on and `identity` does not cover."""
        return fingerprint_labels(self.truth)

    def used(self, seeds: range) -> range:
        """A whole number of ensembles."""
        return seeds[: self.members * min(len(self.truth), len(seeds) // self.members)]

    def score_model(self, sampling: Sampling, seeds: range, between_batches: Callable[[], None] | None = None) -> Score:
        seeds, sampling = self.used(seeds), sampling.resized(self.truth.space.size)
        rows = np.linspace(0, len(self.truth) - 1, len(seeds) // self.members).round().astype(int)
        examples = _ExampleCache(self.truth)
        inputs = {"seeds": checked_seeds(seeds)} | conditions_of(sampling.model.space, cast(Dataset, examples), rows)

        def score(batches: Iterable[np.ndarray]) -> Score:
            samples = itertools.chain.from_iterable(batches)
            cases = ((np.stack(list(itertools.islice(samples, self.members))), examples.pop_image(row)) for row in rows)
            return _score(cases, self.truth.space, self.reference)

        return scored_samples(score, Job(draw, sampling, inputs), sampling, seeds[0], between_batches)
