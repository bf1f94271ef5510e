"""Guards on a folder that long jobs write to: one writer at a time, and seen by every host."""

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator

import jax
from etils import epath

from edm_jax.errors import UserError
from edm_jax.runtime.cluster import cluster_timeout, on_first_process, together
from edm_jax.runtime.files import is_local, write_atomically
from edm_jax.runtime.ownership import is_record, require_ownership

# The images that the built-in metrics give.
SCORE_IMAGES = ("nearest", "ranks", "spectrum")
_RUN_OUTPUTS = (
    *("run.json", "checkpoints", "model", "snapshots", "samples", "tensorboard"),
    *("metrics.jsonl", "metrics-latest.jsonl", "scores.jsonl"),
    *(f"{name}.png" for name in ("loss", "samples", *SCORE_IMAGES)),
    # Not written here, but `load` would open it in place of the run's model.
    "model.json",
)


def require_run_ownership(workdir: epath.Path) -> None:
    """A run writes run.json first, so all its other outputs have that beside them."""
    is_run = is_record(workdir / "run.json", "run")
    remedy = "The directory has no run.json of edm_jax's, so choose another workdir."
    require_ownership(workdir, _RUN_OUTPUTS, lambda path: is_run, description="part of a run", remedy=remedy)


def _check_shared(folder: epath.Path) -> None:
    def plant() -> str:
        name = f".probe-{uuid.uuid4().hex}"
        write_atomically(folder / name, b"")
        return name

    def look() -> None:
        # Network file systems take up to a minute to show one host's new file to another.
        deadline = time.monotonic() + cluster_timeout() / 4
        while not probe.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"{folder} is not the folder that the first host sees. All hosts need one shared "
                    "workdir, on a network file system or at gs://."
                )
            time.sleep(0.2)

    probe = folder / on_first_process(plant)
    try:
        together(look)
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


@contextlib.contextmanager
def exclusive(
    folder: epath.Path, name: str = "run", check_ownership: Callable[[epath.Path], None] = require_run_ownership
) -> Iterator[None]:
    """Refuses a second job in `folder`. The lock dies with its process. Buckets have no locks.

    `check_ownership` is called before anything is written, the lock file included.
    """
    with contextlib.ExitStack() as stack:

        def lock() -> None:
            check_ownership(folder)
            folder.mkdir(parents=True, exist_ok=True)
            if is_local(folder):
                file = stack.enter_context(open(folder / f".{name.replace(' ', '-')}.lock", "a"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(f"Another {name} is using {folder}. Stop it, or choose another workdir.") from None
                except OSError:
                    pass  # Some cluster file systems have no locks, which is no reason not to run.

        on_first_process(lock)
        if jax.process_count() > 1:
            _check_shared(folder)
        yield


@contextlib.contextmanager
def sharing(folder: epath.Path, enter: Callable[[bool], None]) -> Iterator[None]:
    """Lets jobs use `folder` at the same time, once `enter(is_alone)` has admitted each.

    Later jobs wait until the first is admitted. Where there are no locks, none counts as alone.
    """
    if not is_local(folder):
        enter(False)
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)

    def locked(how: int) -> bool:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, how)
            return True
        return False

    try:
        if not (is_alone := locked(fcntl.LOCK_EX | fcntl.LOCK_NB)):
            locked(fcntl.LOCK_SH)
        enter(is_alone)
        locked(fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
