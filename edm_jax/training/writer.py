"""Writing in the background, so that the devices go on with the next steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from edm_jax.runtime.cluster import is_first_process, on_first_process


class Writer:
    """All processes call it. The first does the writes, one after another in the order given."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "edm_jax writer")
        self._writes: list[Future[None]] = []

    def start(self, prepare: Callable[[], Callable[[], None]]) -> None:
        """`prepare` runs now, to copy what the next step will take over, and gives the write."""
        if is_first_process():
            self._writes.append(self._thread.submit(prepare()))

    @property
    def has_failed(self) -> bool:
        return any(write.done() and write.exception() for write in self._writes)

    def _results(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def wait(self) -> None:
        """Until all is written. A failure is raised on every process."""
        on_first_process(self._results)

    def close(self) -> None:
        self._thread.shutdown()
