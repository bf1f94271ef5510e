"""Local and `gs://` paths, atomic writes, and JSON records with a format version."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeGuard

from etils import epath

from edm_jax.errors import UserError

PathLike: TypeAlias = str | os.PathLike[str]


def is_path(given: object) -> TypeGuard[PathLike]:
    return isinstance(given, str | os.PathLike)


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """An absolute path. `abspath` would mangle a bucket's address, so that stays as it is."""
    return epath.Path(os.path.abspath(os.path.expanduser(path)) if is_local(path) else path)


def cache_folder(name: str) -> epath.Path:
    """Where downloads, reference statistics and compiled programs are kept."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "edm_jax")
    return as_path(os.environ.get("EDM_JAX_CACHE") or default) / name


def write_atomically(path: epath.Path, content: bytes, durable: bool = True) -> None:
    """After a crash, `path` holds the old content or the new, never part of either.

    Only a `durable` write also waits for the disk, and so survives a power cut.
    """
    if not is_local(path):
        # A bucket's object appears only once it is whole.
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def cause_of(error: BaseException) -> str:
    """Why a write failed, in a few words. Storage libraries bury that in long messages of their own."""
    causes = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)]
    return next((cause for cause in causes if cause in str(error)), str(error).partition("\n")[0][:300])


def inert(cell: Any) -> Any:
    """For a CSV file, in which a spreadsheet would run such text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_record(path: epath.Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    record = {"format": f"edm_jax.{kind}", "version": version, **fields}
    write_atomically(path, json.dumps(record, indent=1, ensure_ascii=True).encode() + b"\n")


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[None]:
    """Reports any failure to make sense of a file as that file's fault."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; it should be {what}.") from None
    # Parsers of damaged input raise nearly every kind of exception.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        # A parser that seeks to where a damaged file points gets EINVAL. Other codes are the system's own.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise UserError(f"Could not read {path} ({cause}).") from error
        raise UserError(f"{path} is damaged or is not {what} ({cause}).") from error


def append_line(path: epath.Path, record: dict[str, Any]) -> None:
    """Adds a line to a JSON Lines file, durably."""
    line = json.dumps(record).encode() + b"\n"
    if not is_local(path):
        # A bucket's objects cannot grow.
        write_atomically(path, (path.read_bytes() if path.exists() else b"") + line)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(line if file.read() in (b"", b"\n") else b"\n" + line)
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: epath.Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file, without any that a crash cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON gives lists, where hashable values need tuples."""
    return {
        key: tuple(value) if isinstance(value, list) else with_tuples(value) if isinstance(value, dict) else value
        for key, value in fields.items()
    }


def changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A key that an older record lacks is no change, nor is a field that the description of an object lacked."""

    def differ(before: Any, now: Any) -> bool:
        are_objects = all(isinstance(each, dict) and "class" in each for each in (before, now))
        return bool(changed_keys(before, now)) if are_objects else before != now

    return [key for key in new if key in old and differ(old[key], new[key])]


def check_version(path: PathLike, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(f"{path} has format version {found}, and this edm_jax reads up to {supported}. Upgrade it.")


def read_record(path: epath.Path, kind: str, version: int) -> dict[str, Any]:
    """Its fields, and under "version" its own, which is at most the one given."""
    with reading(path, f"an edm_jax {kind} file"):
        record: dict[str, Any] = json.loads(path.read_bytes())
        if record.pop("format") != f"edm_jax.{kind}":
            raise ValueError("it has another format")
        check_version(path, record["version"], version)
        return record
