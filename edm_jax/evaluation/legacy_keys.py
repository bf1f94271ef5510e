"""Reuse of a sweep's scores and runs that an earlier release stored under a key which covered less."""

from collections.abc import Callable, Iterable

from etils import epath

from edm_jax.runtime.files import write_atomically


class ScoreKey(str):
    """A point's key, with a function that computes the keys that earlier releases gave the same point.

    Where `precision=auto` is float16, `fallback_key` is the key of the same point in the fallback precision, which
    `auto` was in earlier releases.
    """

    get_legacy_keys: Callable[[], Iterable[str]]
    fallback_key: "ScoreKey | None"

    def __new__(
        cls, key: str, get_legacy_keys: Callable[[], Iterable[str]] = tuple, fallback_key: "ScoreKey | None" = None
    ) -> "ScoreKey":
        instance = super().__new__(cls, key)
        instance.get_legacy_keys, instance.fallback_key = get_legacy_keys, fallback_key
        return instance


def read_adopted_keys(sweep_directory: epath.Path) -> dict[str, str]:
    """Returns the current key for each legacy key that has been adopted."""
    directory = sweep_directory / ".adopted"
    return {path.name: path.read_text() for path in directory.iterdir()} if directory.exists() else {}


def adopt_legacy_key(sweep_directory: epath.Path, legacy_key: str, current_key: str) -> bool:
    """Returns whether the result under `legacy_key` is valid for `current_key`.

    The result does not say which code made it. It is bound to the first key that asks, so that later edits are noticed.
    """
    path = sweep_directory / ".adopted" / legacy_key
    if not path.exists():
        write_atomically(path, current_key.encode())
    return bool(path.read_text() == current_key)
