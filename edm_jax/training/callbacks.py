"""What every run shows: its logs and loss plot, sample grids, and scores. All processes call them; the first writes."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath

from edm_jax.data.conditions import Field
from edm_jax.data.dataset import Dataset
from edm_jax.errors import UserError
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.scoring import Scorer
from edm_jax.inference.generation import Job, draw
from edm_jax.inference.inputs import spread_rows, typical_inputs
from edm_jax.inference.pictures import PLOTTED_ROWS, picture_of
from edm_jax.inference.pipeline import Sampling
from edm_jax.models.code_fingerprint import fingerprint_code
from edm_jax.models.model import Model
from edm_jax.runtime.cluster import is_first_process, on_first_process
from edm_jax.runtime.events import EventLog
from edm_jax.runtime.files import append_line, read_lines
from edm_jax.runtime.metrics import MetricsLog
from edm_jax.runtime.pictures import save_png
from edm_jax.runtime.progress import say
from edm_jax.training.events import Event


class Log:
    """metrics.jsonl, TensorBoard's events and loss.png, for a run that goes on from `images`."""

    def __init__(self, workdir: epath.Path, images: int) -> None:
        self.workdir, self.first_images = workdir, images
        self._lines = MetricsLog(workdir, images) if is_first_process() else None
        self.board, self._has_failed = EventLog(workdir / "tensorboard", images), False
        self.earlier_seconds = self._lines.records[-1]["seconds"] if self._lines and self._lines.records else 0.0

    @contextlib.contextmanager
    def if_possible(self) -> Iterator[None]:
        """A log or a picture is not worth stopping for. If the disk stays full, the next checkpoint says so."""
        try:
            yield
        except (OSError, UserError) as error:
            if not self._has_failed:
                say(f"Could not write a log or a picture ({error}). Training goes on.")
            self._has_failed = True

    def __call__(self, event: Event) -> None:
        if self._lines is None:
            return
        with self.if_possible():
            self._lines.write(event.metrics)
        with self.if_possible():
            numbers = {name: value for name, value in event.metrics.items() if isinstance(value, int | float)}
            self.board.write_scalars(numbers, numbers.pop("images"))  # type: ignore[arg-type]

    def keep(self) -> None:
        if self._lines:
            with self.if_possible():
                self._lines.keep()

    def plot(self) -> None:
        from edm_jax.runtime.plots import plot_loss  # Slow to import, and not needed for the first step.

        if self._lines:
            with self.if_possible():
                plot_loss(list(self._lines.records), self.workdir / "loss.png")

    def close(self) -> None:
        self.keep()
        self.board.close()


@dataclasses.dataclass(frozen=True)
class Previews:
    """The same seeds every time. A conditional model has one class in each column."""

    log: Log
    sampling: Callable[[Model], Sampling]
    count: int
    data: Dataset

    def _affordable(self, sampling: Sampling) -> tuple[Sampling, int]:
        """Of a large domain, a part if any part will do, and fewer samples. A table needs many."""
        space = sampling.model.space
        if not space.size:
            return sampling, PLOTTED_ROWS
        if space.tile and not (space.has_places or isinstance(space.condition, Field)):
            sampling = sampling.resized(tuple(min(n, 2 * side) for n, side in zip(space.size, space.tile, strict=True)))
        return sampling, min(self.count, max(1, 4 * self.count // sampling.tiles))

    def __call__(self, model: Model, between_batches: Callable[[], None]) -> None:
        images = model.images_seen
        path = self.log.workdir / "samples" / f"{images:012d}.png"
        if images == self.log.first_images and on_first_process(path.exists):
            return
        sampling, count = self._affordable(self.sampling(model))
        space, classes = sampling.model.space, len(model.space.classes)
        columns = min(count, classes) if 4 < classes <= 16 else math.ceil(math.sqrt(count))
        inputs = typical_inputs(space, range(count), self.data)
        if classes and space.size and not space.condition:
            inputs["labels"] = np.arange(count, dtype=np.int32) % columns % classes
        samples = Job(draw, sampling, inputs).values(between_batches)
        rows = None if space.size else self.data.take(spread_rows(np.arange(count), len(self.data)))["image"]
        grid = picture_of(samples, space, columns, rows)
        if is_first_process():
            with self.log.if_possible():
                save_png(self.log.workdir / "samples.png", grid)
                save_png(path, grid)
                self.log.board.write_image("samples", grid, images)


@dataclasses.dataclass(frozen=True)
class Scores:
    log: Log
    sampling: Callable[[Model], Sampling]
    seeds: range
    scorer: Scorer | EnsembleScorer

    def _compute_key(self, sampling: Sampling) -> str:
        """Changes with the sampler, the reference and the metrics, so that a finished run is then scored again."""
        scorer = self.scorer
        facts = sampling.described | {"batch": None}, scorer.identity, scorer.input_fingerprints, self.seeds
        solver = getattr(sampling.pipeline.sampler, "solver", None)
        return fingerprint_code(facts, solver, *(scorer.metrics if isinstance(scorer, Scorer) else ()))

    def __call__(self, model: Model, between_batches: Callable[[], None]) -> None:
        path, images = self.log.workdir / "scores.jsonl", model.images_seen
        extractor, samples = self.scorer.kind, len(self.scorer.used(self.seeds))
        same = {"images": images, "model": model.fingerprint, "extractor": extractor, "samples": samples}
        sampling = self.sampling(model)
        key = self._compute_key(sampling)
        # Earlier releases wrote no key.
        if on_first_process(
            lambda: any(same.items() <= line.items() and line.get("key", key) == key for line in read_lines(path))
        ):
            return
        score = self.scorer.score_model(sampling, self.seeds, between_batches)
        say(f"After {images:,} images: {score}")
        if is_first_process():
            append_line(path, {"images": images, **score.record(), "key": key})
            with self.log.if_possible():
                score.save_pictures(self.log.workdir)
                self.log.board.write_scalars({score.metric: score.value, **score.metrics}, images)
