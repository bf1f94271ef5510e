"""Huge pages for the command line.

XLA takes fresh memory for every step, and on a CPU, faulting that in 4 KiB at a time is a fifth of a small step's time.
Telling glibc to keep freed memory is no cure: after a compilation, its one heap is too fragmented to be fast.
"""

import os
import platform
import sys
from pathlib import Path

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def restart_with_huge_pages() -> None:
    """glibc reads the setting only as a process starts. A notebook, a debugger or a caller of `main` is left alone."""
    words = [Path(word).name for word in sys.orig_argv[1:3]]
    is_whole_program = words == ["-m", "edm_jax.main"] or words[:1] == ["edm-jax"]
    if is_whole_program and platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HUGE_PAGES)
