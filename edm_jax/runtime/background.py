"""Host work on other threads, while the main thread keeps an accelerator busy.

On a GPU, dispatching a program with control flow, such as a sampler, blocks until it has nearly finished. So host work
overlaps with it only on another thread. On a CPU the two would compete for the same cores, and no thread is started.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from edm_jax.runtime import platform

Result = TypeVar("Result")


def start_in_background(function: Callable[[], Result]) -> Callable[[], Result]:
    """Returns a function that waits for the result of `function`, or raises its exception. Call that once.

    `function` must not communicate with other processes.
    """
    if platform.is_cpu():
        return function
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, so that an interrupted job does not wait for a result that nobody reads.
    threading.Thread(target=run, daemon=True).start()
    return future.result


@contextlib.contextmanager
def open_task_queue() -> Iterator[Callable[..., None]]:
    """Yields `submit(function, *arguments)`. Tasks run in order on one thread, and all have finished on exit.

    `submit` blocks while the queue is full. A task's exception is raised by a later `submit`, or on exit.
    """
    if platform.is_cpu():
        yield lambda function, *arguments: function(*arguments)
        return
    pending: collections.deque[Future[Any]] = collections.deque()
    executor = ThreadPoolExecutor(1)

    def submit(function: Callable[..., Any], *arguments: Any) -> None:
        while pending and (pending[0].done() or len(pending) >= platform.steps_ahead()):
            pending.popleft().result()
        pending.append(executor.submit(function, *arguments))

    try:
        yield submit
        for future in pending:
            future.result()
    finally:
        executor.shutdown(cancel_futures=True)
