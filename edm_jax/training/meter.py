"""From the outcomes of steps to the progress bar and to lines of metrics."""

import time
from typing import Any

import numpy as np

from edm_jax.runtime.metrics import loss_by_sigma
from edm_jax.runtime.progress import progress_bar, say
from edm_jax.training.step import Outcome


class Meter:
    def __init__(self, images: int, total: int, seconds: float) -> None:
        self._initial_images, self._total_images = images, total
        self._bar: Any = None
        self._outcomes: list[Outcome] = []
        self._seconds, self._clock = seconds, time.monotonic()

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if self._bar is None:
            # Only now, so that its rate leaves out compilation and the first step, which loads the kernels.
            self._bar = progress_bar("Training", self._total_images, self._initial_images + len(outcome.losses))
        else:
            self._bar.set_postfix_str(f"loss {outcome.losses.mean():.4f}", refresh=False)
            self._bar.update(len(outcome.losses))
        if outcome.skipped_in_a_row:
            say(f"Skipped a step whose loss or gradient was not finite ({outcome.skipped} so far).")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def restart_clock(self) -> None:
        self._clock = time.monotonic()

    def line(self, images: int) -> dict[str, Any] | None:
        """For the steps since the last line, if there are any."""
        outcomes, self._outcomes = self._outcomes, []
        if not outcomes:
            return None
        last, elapsed = outcomes[-1], time.monotonic() - self._clock
        self._seconds += elapsed
        line: dict[str, Any] = {
            "images": images,
            "seconds": round(self._seconds, 3),
            "images_per_second": round(sum(len(outcome.losses) for outcome in outcomes) / elapsed, 3),
            "learning_rate": None if last.learning_rate is None else float(last.learning_rate),
            "skipped": int(last.skipped),
            "loss": None,
        }
        if taken := [outcome for outcome in outcomes if not outcome.skipped_in_a_row]:
            losses, sigmas = (
                np.concatenate([o.losses for o in taken]),
                [o.sigmas for o in taken if o.sigmas is not None],
            )
            line["loss"] = float(losses.mean())
            line["gradient_norm"] = float(np.mean([outcome.gradient_norm for outcome in taken]))
            line["loss_by_sigma"] = loss_by_sigma(np.concatenate(sigmas), losses) if sigmas else []
        return line
