"""Checked, cached downloads."""

import atexit
import fnmatch
import functools
import glob
import hashlib
import os
import posixpath
import shutil
import sys
import tempfile
import urllib.parse
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from etils import epath

from edm_jax.errors import UserError
from edm_jax.runtime.files import as_path, cache_folder
from edm_jax.runtime.progress import say

# Seconds that the hub has to answer, with and without a cached copy to use instead.
_CACHED_TIMEOUT, _UNCACHED_TIMEOUT = 4, 60
# Opening one model takes several downloads, which must not each wait for the timeout.
_unreachable_repositories: set[str] = set()


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


@functools.cache
def _scratch_folder() -> epath.Path:
    """Stands in for a cache that cannot be written, until the program ends."""
    folder = tempfile.mkdtemp(prefix="edm_jax")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return as_path(folder)


def _retrieve(url: str, sha256: str | None, path: epath.Path) -> epath.Path:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    options = {"known_hash": sha256, "fname": path.name, "progressbar": sys.stderr.isatty()}
    try:
        return as_path(pooch.retrieve(url, path=path.parent, **options))
    except OSError as error:
        # The network's failures have no such code.
        if not (error.errno or isinstance(error, PermissionError)):
            raise
        return as_path(pooch.retrieve(url, path=_scratch_folder(), **options))


def download(url: str, sha256: str | None = None, notice: str = "") -> epath.Path:
    """The cached copy of `url`, fetched if missing. `notice` is shown when it is."""
    name = urllib.parse.urlparse(url).path.rpartition("/")[2]
    if sha256 is None:
        # With no checksum to tell them apart, equal names from different addresses must not meet.
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:8]}-{name}"
    path = cache_folder("downloads") / name
    if not os.path.exists(path):
        say(f"Downloading {url}. {notice}".strip())
    try:
        return _retrieve(url, sha256, path)
    except (OSError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        wrong = isinstance(error, ValueError) and sha256
        cause = "its checksum is wrong" if wrong else f"HTTP {status}" if status else type(error).__name__
        present = " The file that is there now has the wrong checksum." if os.path.exists(path) else ""
        raise UserError(
            f"Could not download {url} ({cause}).\nFetch it some other way and put it at {path}.{present}"
        ) from error


class HubLocation(NamedTuple):
    """The parts of `OWNER/NAME[/SUBFOLDER][@REVISION]`."""

    repository: str
    subfolder: str
    revision: str | None

    @classmethod
    def parse(cls, name: str) -> Self:
        path, _, revision = name.partition("@")
        parts = path.strip("/").split("/")
        return cls("/".join(parts[:2]), "/".join(parts[2:]), revision or None)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repository, self.subfolder))) + (
            f"@{self.revision}" if self.revision else ""
        )


def _download_snapshot(location: HubLocation, patterns: list[str], local_files_only: bool = False) -> epath.Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """Shows nothing for files that are cached already."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    root = snapshot_download(
        location.repository,
        revision=location.revision,
        allow_patterns=patterns,
        local_files_only=local_files_only,
        tqdm_class=DelayedBar,
    )
    return as_path(str(root))


def _matches_any(names: Iterable[str], patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _find_cached_snapshot(location: HubLocation, alternatives: Sequence[list[str]]) -> epath.Path | None:
    for patterns in alternatives:
        try:
            root = _download_snapshot(location, patterns, local_files_only=True)
        # The client's errors for an absent and for an incomplete snapshot.
        except FileNotFoundError:
            continue
        if _matches_any(glob.iglob("**", root_dir=root, recursive=True), patterns):
            return root
    return None


def _update_snapshot(location: HubLocation, alternatives: Sequence[list[str]]) -> epath.Path:
    from huggingface_hub import model_info

    cached = _find_cached_snapshot(location, alternatives)
    if cached and location.repository in _unreachable_repositories:
        return cached
    try:
        # `snapshot_download` makes this request without a timeout.
        timeout = _CACHED_TIMEOUT if cached else _UNCACHED_TIMEOUT
        info = model_info(location.repository, revision=location.revision, timeout=timeout)
    except Exception:
        if not cached:
            raise
        _unreachable_repositories.add(location.repository)
        return cached
    names = [file.rfilename for file in info.siblings or []]
    for patterns in alternatives:
        if _matches_any(names, patterns):
            return _download_snapshot(location, patterns)
    raise UserError(f"hf:{location} has no {alternatives[0][0]}. Check the name and the subfolder.")


def _suggest_remedy(location: HubLocation, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"The repository is gated: request access on its page on the hub, and {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The repository has no branch, tag or commit {location.revision}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"Check the name, whose form is hf:OWNER/NAME[/SUBFOLDER][@REVISION]. If it is private, {log_in}."
    return "Check the connection and the free disk space, or download it another way and give its directory."


def download_from_hub(name: str, *alternatives: list[str]) -> epath.Path:
    """Returns the cached directory of `OWNER/NAME[/SUBFOLDER][@REVISION]`, updated if the hub answers.

    Each alternative is a list of shell patterns, relative to that directory. Only the files of the first
    alternative that matches any are downloaded.
    """
    location = HubLocation.parse(name)
    rooted = [[posixpath.normpath(posixpath.join(location.subfolder, p)) for p in group] for group in alternatives]
    try:
        return _update_snapshot(location, rooted) / location.subfolder
    except UserError:
        raise
    # The client passes on the exceptions of whichever HTTP library it uses.
    except Exception as error:
        remedy = _suggest_remedy(location, error)
        raise UserError(f"Could not fetch hf:{name} ({type(error).__name__}). {remedy}") from error
