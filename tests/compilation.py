"""Most programs in the tests are so small that compiling them takes longer than running them."""

import importlib.metadata
import os

# These take a third off the compilation time. XLA aborts on an unknown flag, so only the measured version gets them.
_IS_MEASURED_VERSION = importlib.metadata.version("jaxlib").startswith("0.10.")
_FAST_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_DEFAULT_OPTIONS = {"xla_cpu_use_fusion_emitters": True, "xla_cpu_parallel_codegen_split_count": 32}


def enable_fast_compilation():
    """Applies to this process and its subprocesses. Must be called before JAX is imported."""
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
    if _IS_MEASURED_VERSION and _FAST_FLAGS not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_FAST_FLAGS}".strip()


def remove_fast_flags(monkeypatch):
    """Applies to the subprocesses of one test."""
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "").replace(_FAST_FLAGS, "").strip())


def restore_default_compilation(monkeypatch):
    """Compiles the programs of one test, and of its subprocesses, as a user's are compiled."""
    from jax._src import compiler

    def get_compile_options(*arguments, env_options_overrides=None, **keywords):
        overrides = _DEFAULT_OPTIONS | (env_options_overrides or {})
        return original(*arguments, env_options_overrides=overrides, **keywords)

    remove_fast_flags(monkeypatch)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "false")
    if _IS_MEASURED_VERSION:
        # XLA reads XLA_FLAGS only once in a process.
        original = compiler.get_compile_options
        monkeypatch.setattr(compiler, "get_compile_options", get_compile_options)
