"""Writes a directory of files completely or not at all."""

from collections.abc import Iterable, Mapping

from etils import epath

from edm_jax.runtime.files import read_record, write_atomically, write_record
from edm_jax.runtime.ownership import is_record, require_ownership

# Lists the entries while they are written, so that the same command can replace what a killed process left.
_MARKER, _KIND, _VERSION = ".unfinished.json", "unfinished", 1


def _remove_entries(directory: epath.Path, names: Iterable[str]) -> None:
    for path in directory.iterdir() if directory.exists() else []:
        if path.name in names:
            path.rmtree() if path.is_dir() else path.unlink()


def write_directory(directory: epath.Path, files: Mapping[str, bytes]) -> None:
    """Writes `files`, given by relative path, into a directory that is absent, empty or left unfinished."""
    marker, is_new = directory / _MARKER, not directory.exists()
    stale_names = read_record(marker, _KIND, _VERSION)["names"] if is_record(marker, _KIND) else []
    require_ownership(
        directory,
        ["*"],
        lambda path: path.name in stale_names,
        description="part of an unfinished output",
        remedy="Choose an empty output directory, or delete this one.",
    )
    _remove_entries(directory, stale_names)
    names = sorted({name.partition("/")[0] for name in files})
    try:
        write_record(marker, _KIND, _VERSION, {"names": names})
        for name, content in files.items():
            write_atomically(directory / name, content)
    except BaseException:
        _remove_entries(directory, [*names, _MARKER])
        if is_new and directory.exists() and not any(directory.iterdir()):
            directory.rmdir()
        raise
    marker.unlink()
