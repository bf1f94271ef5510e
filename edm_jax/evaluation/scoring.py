"""Scores of a model's samples, or of a folder of images."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from edm_jax.data.dataset import Dataset
from edm_jax.data.form import Form
from edm_jax.errors import UserError
from edm_jax.evaluation.metrics import FrechetDistance, KernelDistance, Metric
from edm_jax.evaluation.reference import Reference
from edm_jax.evaluation.score_files import write_images
from edm_jax.evaluation.statistics import get_block_size, in_blocks
from edm_jax.inference.generation import Job, draw
from edm_jax.inference.inputs import typical_inputs
from edm_jax.inference.pipeline import Sampling
from edm_jax.runtime.background import open_task_queue, start_in_background
from edm_jax.runtime.files import PathLike, as_path
from edm_jax.runtime.progress import progress_bar
from edm_jax.runtime.spread import Spread

VERSION = 3
PUBLISHED_SAMPLES = 50_000
# In place of an extractor's name, for scores that compare the values themselves.
ENSEMBLES = "ensembles"


def is_copying(metrics: dict[str, Any]) -> bool:
    """Whether clearly more samples are copies than chance would give."""
    chance = metrics.get("copies_by_chance") or 0
    return bool((metrics.get("copies") or 0) > chance + max(0.05, chance * (1 - chance)))


@dataclasses.dataclass(frozen=True)
class Score:
    """What `evaluate` gives. Printing it gives one line.

    Attributes:
        metric, value: the Fréchet distance's name, such as "FID", and its value. Of ensembles, the CRPS.
        kernel_metric, kernel_value: the same of the kernel distance. None if the reference holds only moments.
        metrics: "precision", "recall", "copies" and "copies_by_chance" where they apply, and those of your own.
            Ensembles have "rmse", "spread_over_skill", "rank_unevenness" and "spectrum_factor". With several
            channels, these and "crps" end in each one's name.
        variables: of ensembles, by channel: those figures, "units", "ranks", "wavenumbers", "power" and "true_power".
        pictures: uint8 images by name. "nearest" has the samples that come closest to training examples, above those.
        samples, extractor, weights, reference: what was compared, and how.
        model, sampler, first_seed, evaluations: the model's fingerprint, its sampler's settings, the first seed and
            the mean evaluations an image.
        computed_in: the precision that the model really computed in.
    """

    metric: str
    value: float
    kernel_metric: str
    kernel_value: float | None
    metrics: dict[str, float]
    pictures: dict[str, np.ndarray] = dataclasses.field(repr=False, compare=False)
    samples: int
    extractor: str
    weights: str
    reference: str
    model: str | None = None
    sampler: dict[str, Any] | None = None
    first_seed: int | None = None
    evaluations: float | None = None
    computed_in: str | None = None
    variables: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def comparable(self) -> bool:
        """Whether it has the sample count of published scores. Fewer samples raise a Fréchet distance."""
        return self.samples == PUBLISHED_SAMPLES or self.extractor == ENSEMBLES

    @property
    def is_copying(self) -> bool:
        """Whether clearly more samples copy the training data than chance would give."""
        return is_copying(self.metrics)

    def record(self) -> dict[str, Any]:
        """As a line of scores.jsonl."""
        fields = {name: value for name, value in vars(self).items() if name != "pictures"}
        return {"version": VERSION, **fields, "comparable": self.comparable}

    def save_pictures(self, folder: PathLike, suffix: str = "") -> None:
        """Writes each as NAME.png. Raises `UserError` if that would replace a file that edm_jax did not write."""
        write_images(as_path(folder), self.pictures, suffix)

    def __str__(self) -> str:
        kernel = {} if self.kernel_value is None else {self.kernel_metric: self.kernel_value}
        others = "".join(f", {name.replace('_', ' ')} {value:.4g}" for name, value in (kernel | self.metrics).items())
        cost = f", {self.evaluations:.4g} evaluations each" if self.evaluations else ""
        caveat = "" if self.comparable else f"; not comparable with scores of {PUBLISHED_SAMPLES:,}"
        line = f"{self.metric} {self.value:.4f}{others} ({self.samples:,} samples{cost}{caveat})"
        if self.is_copying:
            line += (
                f". Copying: {self.metrics['copies']:.0%} of the samples are training examples, which flatters these."
            )
        return line


def _results(metrics: Sequence[Metric]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Their numbers and their pictures."""
    numbers: dict[str, float] = {}
    pictures: dict[str, np.ndarray] = {}
    for metric in metrics:
        if not isinstance(result := metric.result(), dict):
            raise UserError(f"{type(metric).__name__}.result must give a dict of values by their names.")
        for name, value in result.items():
            if name in numbers or name in pictures:
                raise UserError(f"Two metrics give a value called {name}. Rename one.")
            if np.ndim(value) == 0:
                numbers[name] = float(value)
            elif np.ndim(value) == 3 and value.dtype == np.uint8 and name.isidentifier():
                pictures[name] = np.asarray(value)
            else:
                raise UserError(
                    f"A metric's {name} must be a number, or a uint8 picture with a plain word as its name."
                )
    return numbers, pictures


def _update_metrics(metrics: Sequence[Metric], samples: np.ndarray, get_features: Callable[[], np.ndarray]) -> None:
    features = get_features()
    for metric in metrics:
        metric.update(samples, features)


def fingerprint_labels(dataset: Dataset | None) -> dict[str, str]:
    """A data set's own fingerprint does not cover its labels. Empty if it holds none."""
    if not (dataset and dataset.class_names) or dataset.labels is None:
        return {}
    return {"labels": hashlib.sha256(dataset.labels.astype("<i4").tobytes()).hexdigest()[:16]}


def scored_samples(
    score: Callable[[Iterable[np.ndarray]], Score],
    job: Job,
    sampling: Sampling,
    first_seed: int,
    between_batches: Callable[[], None] | None,
) -> Score:
    """With how the samples were made. They go from the sampler to `score` a batch at a time, and are never stored."""
    evaluations = []

    def batches() -> Iterator[np.ndarray]:
        for results in job.stream("Scoring", between_batches):
            evaluations.append(int(results.evaluations.sum()))
            yield results.values

    return dataclasses.replace(
        score(batches()),
        model=sampling.model.fingerprint,
        sampler=sampling.described,
        first_seed=first_seed,
        evaluations=sum(evaluations) / job.count,
        computed_in=sampling.precision,
    )


@dataclasses.dataclass(frozen=True)
class Scorer:
    """For any number of scores against one reference."""

    reference: Reference
    # Each makes a metric from the reference. The two distances come besides.
    metrics: Sequence[Callable[[Reference], Metric]]
    # A model of paired data is scored on this data's conditions.
    paired: Dataset | None = None

    @property
    def kind(self) -> str:
        return self.reference.extractor.name

    @property
    def identity(self) -> list[Any]:
        """Equal for two scorers with the same metrics only if their scores are."""
        paired = [self.paired.fingerprint] if self.paired else []
        return [self.kind, self.reference.extractor.weights, self.reference.fingerprint, *paired]

    @property
    def input_fingerprints(self) -> dict[str, str]:
        """Of the data that a score depends on and `identity` does not cover."""
        fingerprints, training = fingerprint_labels(self.paired), self.reference.training
        if training and training.fingerprint != self.reference.fingerprint:
            fingerprints["training data"] = training.fingerprint
        return fingerprints

    def used(self, seeds: range) -> range:
        return seeds

    def _compile_extractor(self, form: Form, count: int, bar: Any) -> Spread:
        example = np.zeros((1, *form.shape), form.codec.dtype)
        extract = self.reference.extractor.spread(min(count, get_block_size(example.nbytes)), bar=bar)
        extract.fit_memory(lambda indices: example[indices])
        return extract

    def _score(self, batches: Iterable[np.ndarray], count: int, form: Form, bar: Any = None) -> Score:
        """The main thread only dispatches. It never waits for features, which would leave the devices idle."""
        reference, extractor = self.reference, self.reference.extractor
        metrics = [make(reference) for make in (FrechetDistance, KernelDistance, *self.metrics)]
        compile_extractor = functools.partial(self._compile_extractor, form, count, bar)
        # At the same time as the sampler, except in a cluster, whose processes must compile in the same order.
        get_extractor = start_in_background(compile_extractor) if jax.process_count() == 1 else compile_extractor
        extract = None
        with open_task_queue() as submit:
            for samples in in_blocks(batches):
                extract = extract or get_extractor()
                submit(_update_metrics, metrics, samples, extract.dispatch(samples))
        numbers, pictures = _results(metrics)
        return Score(
            metric=extractor.metric,
            value=numbers.pop(extractor.metric),
            kernel_metric=extractor.kernel_metric,
            kernel_value=numbers.pop(extractor.kernel_metric, None),
            metrics=numbers,
            pictures=pictures,
            samples=count,
            extractor=extractor.name,
            weights=extractor.weights,
            reference=reference.name,
        )

    def score_images(self, images: Dataset) -> Score:
        def read_batches(bar: Any) -> Iterator[np.ndarray]:
            for start in range(0, len(images), 32):
                yield (batch := images.take(np.arange(start, min(start + 32, len(images))))["image"])
                bar.update(len(batch))
            bar.close()

        with progress_bar("Scoring", len(images), delay=2) as bar:
            return self._score(read_batches(bar), len(images), images.space, bar)

    def score_model(self, sampling: Sampling, seeds: range, between_batches: Callable[[], None] | None = None) -> Score:
        job = Job(draw, sampling, typical_inputs(sampling.model.space, seeds, self.paired))
        return scored_samples(
            lambda batches: self._score(batches, len(seeds), job.space), job, sampling, seeds[0], between_batches
        )
