"""What a person watching sees. Only the first process speaks, and to standard error."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
from tqdm.auto import tqdm

# Seconds between updates when the output is a log file, which a bar would otherwise flood.
_LOG_INTERVAL = 30
# A shorter compilation, such as a cache hit, is not reported.
_COMPILATION_REPORT_DELAY = 3


def say(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message, file=sys.stderr)


def progress_bar(title: str, total: int, done: int = 0, delay: float = 0, unit: str = "images") -> Any:
    """Shows a count, with its rate and the time left. It appears only after `delay` seconds."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=f" {unit}",
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{rate_noinv_fmt}, {remaining} left{postfix}]",
        mininterval=0.2 if live else _LOG_INTERVAL,
        maxinterval=2 * _LOG_INTERVAL,
        smoothing=0.1,
        dynamic_ncols=live,
        delay=delay,
        disable=jax.process_index() != 0,
    )


@contextlib.contextmanager
def report_compilation(description: str) -> Iterator[None]:
    """Logs that `description` is being compiled if that takes a while, and then the elapsed time at intervals."""
    start, is_done = time.monotonic(), threading.Event()

    def report() -> None:
        if is_done.wait(_COMPILATION_REPORT_DELAY):
            return
        say(f"Compiling {description}.")
        while not is_done.wait(_LOG_INTERVAL):
            say(f"Still compiling {description}, after {time.monotonic() - start:.0f} s.")

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
