"""Orbax checkpoints of the train state, in WORKDIR/checkpoints/STEP.

The state is the same on every device, so one process writes it whole. Any number can then resume.
"""

import functools
import re
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from edm_jax.errors import UserError
from edm_jax.runtime.cluster import on_first_process, together
from edm_jax.runtime.files import as_path, cause_of, check_version, is_local
from edm_jax.runtime.progress import say
from edm_jax.runtime.tensors import checksum
from edm_jax.training.state import TrainState, host_copy

VERSION = 3
# Orbax writes this last in a bucket, where it cannot rename a finished folder into place.
_COMMITTED = "commit_success.txt"


def _checkpointer() -> Any:
    from edm_jax.training.storage import checkpointer  # Orbax is slow to import, and not needed for the first step.

    return checkpointer()


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _arrays(state: TrainState) -> dict[str, Any]:
    """A user's optimiser may keep random keys and empty arrays, neither of which Orbax stores."""
    leaves = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state) if leaf.size}
    return {name: jax.random.key_data(leaf) if _is_key(leaf) else leaf for name, leaf in leaves.items()}


def _state(arrays: dict[str, Any], like: TrainState) -> TrainState:
    def restored(path: Any, leaf: Any) -> Any:
        array = arrays[_name(path)] if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        return jax.random.wrap_key_data(jnp.asarray(array)) if _is_key(leaf) else array

    state: TrainState = jax.tree.map_with_path(restored, like)
    return state


def _from_version_2(arrays: dict[str, Any]) -> dict[str, Any]:
    """The optimiser gave only the direction, which is now one link of a chain. Another counts steps for the rate."""
    moved = {re.sub("^optimiser:", "optimiser:1:0:", name): array for name, array in arrays.items()}
    return moved | {"optimiser:1:2:count": np.asarray(arrays["step"] - arrays["skipped"])}


def write_failure(path: epath.Path, error: Exception) -> UserError:
    return UserError(
        f"Could not write {path}: {cause_of(error)}. Earlier checkpoints are intact: make room, and the "
        "same command resumes from the last of them."
    )


def _read(path: epath.Path, like: TrainState) -> TrainState:
    with _checkpointer() as checkpointer:
        stored = checkpointer.restore(path)
    # Version 1 had no checksum.
    if ("checksum" in stored or stored["version"] != 1) and stored.pop("checksum") != checksum(stored):
        raise ValueError("its checksum is wrong")
    check_version(path, version := int(stored.pop("version")), VERSION)
    stored = _from_version_2(stored) if version < 3 else stored
    if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, jax.eval_shape(_arrays, like)):
        raise ValueError("it holds other arrays")
    return _state(stored, like)


def _copy(source: epath.Path, target: epath.Path) -> None:
    if not source.is_dir():
        source.copy(target)
        return
    target.mkdir(exist_ok=True)
    for child in source.iterdir():
        _copy(child, target / child.name)


def _is_proven_damaged(path: epath.Path, like: TrainState) -> bool:
    """Whether its files can all be fetched, and a fresh copy of them still makes no sense."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _copy(path, as_path(scratch))
        # A bucket's client has exceptions of its own.
        except Exception:
            return False
        try:
            _read(as_path(scratch), like)
        except Exception as error:
            # A missing file is damage. Other failures of the system say nothing about the files.
            return isinstance(error, FileNotFoundError) or not isinstance(error, OSError | MemoryError)
    return False


class Checkpoints:
    def __init__(self, workdir: epath.Path, keep: int) -> None:
        self.workdir, self._folder, self._keep = workdir, workdir / "checkpoints", keep

    def steps(self) -> list[int]:
        found = [path for path in self._folder.iterdir() if path.name.isdecimal()] if self._folder.exists() else []
        return sorted(int(path.name) for path in found if is_local(path) or (path / _COMMITTED).exists())

    def copy_to_save(self, state: TrainState) -> Callable[[], None]:
        """Copies the state from the devices, and gives the function that saves that copy."""
        arrays = jax.tree.map(np.asarray, _arrays(host_copy(state)))
        return functools.partial(self._save, {"version": np.array(VERSION), **arrays})

    def _save(self, arrays: dict[str, np.ndarray]) -> None:
        """Older checkpoints go only once the new one is whole."""
        path = self._folder / str(int(arrays["step"]))
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(path, arrays | {"checksum": np.array(checksum(arrays), np.uint32)}, force=True)
        # Orbax's storage layer reports a full disk as a ValueError.
        except (OSError, ValueError) as error:
            raise write_failure(path, error) from error
        finally:
            for unfinished in self._folder.glob("*.orbax-checkpoint-tmp*"):
                unfinished.rmtree(missing_ok=True)
        for step in self.steps()[: -self._keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            doomed = self._folder / str(step)
            (doomed.rename(f"{doomed}.orbax-checkpoint-tmp") if is_local(doomed) else doomed).rmtree()

    def _newest_whole(self, like: TrainState) -> TrainState | None:
        damaged: list[int] = []
        for step in reversed(self.steps()):
            try:
                state = _read(self._folder / str(step), like)
            except (UserError, MemoryError):
                raise
            # A damaged file can make Orbax raise nearly anything.
            except Exception as error:
                if not _is_proven_damaged(self._folder / str(step), like):
                    raise UserError(
                        f"Could not read {self._folder / str(step)} ({cause_of(error)}), though no damage was found "
                        "in it. Nothing was changed. Check the storage, and run the same command again."
                    ) from error
                damaged.append(step)
                continue
            for bad in damaged:
                aside = self._folder / f"{bad}.damaged-{uuid.uuid4().hex[:6]}"
                (self._folder / str(bad)).rename(aside)
                say(f"Checkpoint {bad} is damaged, and is now {aside}. Going back to the last whole one, {step}.")
            return state
        if damaged:
            raise UserError(
                f"No checkpoint in {self._folder} can be read. Nothing was changed. To go on from the run's "
                "last model, give it as --model with a new --workdir."
            )
        return None

    def restore(self, like: TrainState) -> TrainState | None:
        """The newest whole checkpoint, on every process, or None if there is none. `like` gives the shapes."""
        found: list[TrainState] = []

        def choose() -> int | None:
            state = self._newest_whole(like)
            found.extend([state] if state else [])
            return int(state.step) if state else None

        step = on_first_process(choose)
        return None if step is None else together(lambda: found[0] if found else _read(self._folder / str(step), like))
