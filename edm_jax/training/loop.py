"""`fit`: steps, and the checkpoints and callbacks that fall due between them."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import jax

from edm_jax.data import crops
from edm_jax.data.batches import training_batches
from edm_jax.errors import UserError
from edm_jax.models.folder import holds_model_at
from edm_jax.models.model import Model, write_model
from edm_jax.runtime import platform
from edm_jax.runtime.cluster import on_first_process, share
from edm_jax.runtime.progress import report_compilation, say
from edm_jax.runtime.signals import StopRequest, stop_for, stop_requests
from edm_jax.training.checkpoints import Checkpoints
from edm_jax.training.events import Callbacks, Event, Slow
from edm_jax.training.meter import Meter
from edm_jax.training.recipe import Recipe
from edm_jax.training.state import TrainState
from edm_jax.training.step import Examples, Outcome
from edm_jax.training.stepper import Stepper
from edm_jax.training.writer import Writer


class Cadence(NamedTuple):
    """As the `train.*` settings of these names."""

    log_every: int
    checkpoint_every: int
    checkpoint_minutes: float
    snapshot_every: int
    max_skipped: int


class _Stopped(Exception):
    """A signal came during slow work."""


class Run:
    """One stretch of training, from a state that is `seconds` old to the end or to a signal."""

    def __init__(
        self,
        outline: Model,
        recipe: Recipe,
        state: TrainState,
        checkpoints: Checkpoints,
        cadence: Cadence,
        callbacks: Callbacks,
        seconds: float = 0.0,
    ) -> None:
        self._outline, self._recipe, self._stepper = outline, recipe, Stepper(outline, recipe)
        self._checkpoints, self._cadence, self._callbacks = checkpoints, cadence, callbacks
        self._step = self._saved_step = self._written_step = int(state.step)
        self._last_step = max(self._step, recipe.steps)
        self._state = self._stepper.replicate(state)
        self._saved_at, self._writer = time.monotonic(), Writer()
        self._running: collections.deque[Outcome] = collections.deque()
        self._signal, self._save_wanted, self._skipped_in_a_row = 0, False, 0
        self._meter = Meter(self._images, self._last_step * recipe.batch, seconds)

    @property
    def _images(self) -> int:
        return self._step * self._recipe.batch

    def _due(self, interval: int) -> bool:
        """Whether the last step crossed a multiple of `interval` images."""
        return bool(interval) and self._images // interval > (self._images - self._recipe.batch) // interval

    def _model(self) -> Model:
        return dataclasses.replace(self._outline, variables=self._state.averaged(), images_seen=self._images)

    def _collect(self, leave: int = 0) -> None:
        """Waits for all but the last `leave` steps."""
        while len(self._running) > leave:
            outcome = jax.device_get(self._running.popleft())
            self._meter.add(outcome)
            self._signal = max(self._signal, int(outcome.requests[0]))
            self._save_wanted, self._skipped_in_a_row = bool(outcome.requests[1]), int(outcome.skipped_in_a_row)
            if self._skipped_in_a_row >= self._cadence.max_skipped:
                self._running.clear()
                self._log()
                self._writer.wait()
                kept = f"the checkpoint at {self._saved_step * self._recipe.batch:,} images is intact"
                raise UserError(
                    f"Stopped: {self._skipped_in_a_row} steps in a row were not finite; "
                    f"{kept if self._saved_step else 'there is no checkpoint yet'}. "
                    "Lower train.learning_rate, set train.clip_norm or use precision=float32, and run again."
                )

    def _log(self) -> None:
        self._collect()
        if (metrics := self._meter.line(self._images)) is None:
            return
        event = Event(self._images, metrics, self._model)
        metrics |= {name: measure(event.model) for name, measure in self._callbacks.measures.items()}
        for callback in self._callbacks.logged:
            callback(event)
        self._meter.restart_clock()

    def _model_write(self, name: str) -> Callable[[], None]:
        folder = self._checkpoints.workdir / name
        return functools.partial(write_model, self._model(), folder, self._state.tracked_averages())

    def _whole_write(self, with_checkpoint: bool) -> Callable[[], None]:
        checkpoint = [self._checkpoints.copy_to_save(self._state)] if with_checkpoint else []
        parts = [*self._callbacks.before_saving, *checkpoint, self._model_write("model"), *self._callbacks.saved]

        def write() -> None:
            for part in parts:
                part()

        return write

    def _start_writing(self, prepare: Callable[[], Callable[[], None]]) -> None:
        """Waits for the writes of earlier steps, so that their copies cannot pile up in memory."""
        if self._written_step < self._step:
            self._writer.wait()
        self._writer.start(prepare)
        self._written_step = self._step

    def _save(self) -> None:
        self._log()
        if self._saved_step < self._step:
            self._start_writing(lambda: self._whole_write(with_checkpoint=True))
        # Requests that were on their way are met by this.
        self._saved_step, self._saved_at, self._save_wanted = self._step, time.monotonic(), False

    def _restore_the_model(self) -> None:
        """A kill can fall between a checkpoint and its model."""
        if not holds_model_at(self._checkpoints.workdir / "model", self._images):
            self._whole_write(with_checkpoint=False)()

    def _do(self, slow: list[Slow], model: Model, stop: StopRequest) -> None:
        def stop_if_asked() -> None:
            self._signal = max(self._signal, *share(stop.received))
            if self._signal:
                raise _Stopped

        self._writer.wait()
        with suppress(_Stopped):
            for work, _ in slow:
                stop_if_asked()
                work(model, stop_if_asked)
            stop_if_asked()

    def _take_step(self, examples: Examples, stop: StopRequest) -> None:
        # A cluster must stop and save at one step, so what each process wants travels through the step.
        # Saving again is also how all of them learn that a write has failed.
        overdue = time.monotonic() - self._saved_at > 60 * self._cadence.checkpoint_minutes
        self._state, outcome = self._stepper(self._state, examples, (stop.received, overdue or self._writer.has_failed))
        self._step += 1
        self._running.append(outcome)
        self._collect(leave=platform.steps_ahead())
        if jax.process_count() == 1:
            self._signal = stop.received

    def _save_and_do_what_is_due(self, stop: StopRequest) -> None:
        due = [slow for slow in self._callbacks.slow if self._due(slow.every)]
        if due or self._save_wanted or self._due(self._cadence.checkpoint_every):
            self._collect()
            # Weights that give non-finite steps must not push good checkpoints out.
            if not self._skipped_in_a_row:
                self._save()
        if due:
            self._do(due, self._model(), stop)

    def _take_steps(self, data: crops.Examples, stop: StopRequest) -> None:
        if self._step:
            on_first_process(self._restore_the_model)
        if 0 < self._step < self._last_step:
            self._save_and_do_what_is_due(stop)
        if self._step < self._last_step:
            with report_compilation("the train step"):
                self._stepper.compile(self._state, data.take)
            self._meter.restart_clock()
        recipe, wanted = self._recipe, self._stepper.wanted
        with closing(training_batches(data, recipe.batch, recipe.seed, self._step, wanted)) as batches:
            while self._step < self._last_step and not self._signal:
                self._take_step(next(batches), stop)
                if self._due(self._cadence.snapshot_every):
                    self._start_writing(lambda: self._model_write(f"snapshots/{self._images:012d}"))
                if self._due(self._cadence.log_every):
                    self._log()
                if not self._signal and self._step < self._last_step:
                    self._save_and_do_what_is_due(stop)

    def _rescue(self) -> None:
        """Keeps the steps before a failure, such as of the data or of a callback. A cluster cannot agree on that."""
        if jax.process_count() > 1:
            return
        with suppress(Exception):
            self._log()
        with suppress(Exception):
            if not self._skipped_in_a_row and self._saved_step < self._step:
                self._save()

    def fit(self, data: crops.Examples) -> Model:
        folder = self._checkpoints.workdir / "model"
        with stop_requests() as stop, closing(self._writer):
            try:
                with closing(self._meter):
                    self._take_steps(data, stop)
                self._save()
            except Exception:
                self._rescue()
                raise
            model = dataclasses.replace(self._model(), folder=folder)
            self._do(list(self._callbacks.slow), model, stop)
        if signal := self._signal or stop.received:
            say(f"Saved at {self._images:,} images. The same command resumes.")
            raise stop_for(signal)
        say(f"Finished at {self._images:,} images. The model is in {folder}.")
        return model
