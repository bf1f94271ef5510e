"""Ctrl-C and SIGTERM, held back until the work is saved or cleared away."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class StopRequest:
    # The signal's number, or 0.
    received = 0

    def handle(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        # Not through tqdm, whose lock the interrupted code may hold.
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.\n")


@contextlib.contextmanager
def _handled(numbers: tuple[int, ...], handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Python lets only its main thread set handlers.
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    with _handled((signal.SIGINT, signal.SIGTERM), (request := StopRequest()).handle):
        yield request


def stop_for(number: int) -> BaseException:
    """What the signal would have done, had it not been held back."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def exit_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """Makes SIGTERM an exception, as Ctrl-C is, so that clean-up code runs."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise stop_for(number)

    return _handled((signal.SIGTERM,), leave)
