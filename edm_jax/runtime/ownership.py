"""The one check, before any mode writes, that it will replace only files that edm_jax wrote."""

import fnmatch
import json
from collections.abc import Callable, Sequence

from etils import epath

from edm_jax.errors import UserError


def list_matches(directory: epath.Path, patterns: Sequence[str]) -> list[epath.Path]:
    """Returns the entries of `directory` that match a shell pattern.

    As in a shell, a wildcard does not match a hidden entry, such as a lock. Case is ignored, as by some file systems.
    """
    entries = sorted(directory.iterdir()) if directory.is_dir() else []
    return [
        path
        for path in entries
        if any(
            fnmatch.fnmatchcase(path.name.lower(), pattern.lower())
            for pattern in patterns
            if pattern.startswith(".") or not path.name.startswith(".")
        )
    ]


def is_record(path: epath.Path, kind: str) -> bool:
    """Returns whether `write_record` wrote `path` with this `kind`, in any version."""
    if not path.exists() or path.is_dir():
        return False
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(record, dict) and record.get("format") == f"edm_jax.{kind}"


def require_ownership(
    directory: epath.Path,
    patterns: Sequence[str],
    is_ours: Callable[[epath.Path], bool] = lambda path: False,
    *,
    description: str = "a file",
    remedy: str = "Choose another output directory, or move it.",
) -> None:
    """Raises `UserError` unless edm_jax wrote every entry of `directory` that matches `patterns`. Writes nothing.

    Args:
        directory: the output directory, which need not exist.
        patterns: shell patterns for the names that the mode writes. `["*"]` reserves the whole directory.
        is_ours: recognizes an entry, by its content or by a record beside it. By default, none is ours.
        description, remedy: for the error message.
    """
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file, not a directory. Nothing was changed. {remedy}")
    for path in list_matches(directory, patterns):
        if not is_ours(path):
            raise UserError(f"{path} exists and is not {description} that edm_jax wrote. Nothing was changed. {remedy}")
