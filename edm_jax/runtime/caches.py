"""The cache of compiled programs. Like every cache here, it may fail without failing the work."""

import contextlib
import glob
import os
import re
import warnings
from typing import Any

import jax

from edm_jax.runtime.files import as_path, cache_folder

_FAILED_ENTRY = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '([^']*)'")


class _Mender:
    """JAX only warns of an entry that is corrupt or was written in part, and never writes over it.

    The warning names the program but not the entry, so all of that program's entries go.
    """

    def __init__(self, show: Any) -> None:
        self._show = show

    def __call__(self, message: Any, *details: Any, **more: Any) -> None:
        if not (failed := _FAILED_ENTRY.match(str(message))):
            return self._show(message, *details, **more)
        with contextlib.suppress(OSError):
            for entry in as_path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{glob.escape(failed[1])}-*"):
                entry.unlink()


def keep_compiled_programs() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if not isinstance(warnings.showwarning, _Mender):
        warnings.showwarning = _Mender(warnings.showwarning)
        # Python would otherwise show the same warning only once.
        warnings.filterwarnings("always", _FAILED_ENTRY.pattern)
