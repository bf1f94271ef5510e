"""What a run tells its callbacks, and when."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from edm_jax.models.model import Model


class Event:
    """What a callback is given, at each line of metrics.

    Attributes:
        images: how many the run has seen.
        metrics: that line of metrics.jsonl: "loss", with validation data "validation_loss", and more.
    """

    def __init__(self, images: int, metrics: dict[str, Any], make_model: Callable[[], Model]) -> None:
        self.images, self.metrics, self._make_model = images, metrics, make_model

    @functools.cached_property
    def model(self) -> Model:
        """With the averaged weights of this moment."""
        return self._make_model()


Callback: TypeAlias = Callable[[Event], Any]


def keeping_the_model(callback: Callback) -> Callback:
    """For a callback that may look at `event.model` only after the next step has taken over its buffers."""
    return lambda event: event.model and callback(event)


class Slow(NamedTuple):
    """Long work, such as a score. It is due every so many images, or with 0 never, and always at the end.

    The state is saved first, so a signal may end it when it calls its second argument. Resuming calls it again.
    """

    work: Callable[[Model, Callable[[], None]], None]
    every: int


@dataclasses.dataclass(frozen=True)
class Callbacks:
    # What is added to each line of metrics, by name.
    measures: dict[str, Callable[[Model], float]] = dataclasses.field(default_factory=dict)
    logged: Sequence[Callback] = ()
    # These two run in the background, on the first process.
    before_saving: Sequence[Callable[[], None]] = ()
    saved: Sequence[Callable[[], None]] = ()
    slow: Sequence[Slow] = ()
