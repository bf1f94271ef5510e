"""Setting JAX up."""

import contextlib
import importlib.util
import os

import jax

from edm_jax.runtime.caches import keep_compiled_programs
from edm_jax.runtime.cluster import join_cluster

# Each CPU device holds its own activations and gradients, so more would cost too much memory.
# Further cores still help, as threads inside the devices' operations.
_MAX_CPU_DEVICES = 4

_CPU_FLAGS = {
    # XLA stops at 256-bit vectors unless asked. Processors without wider ones are unaffected.
    "--xla_cpu_prefer_vector_width": "512",
    # jaxlib 0.10 drops optimization barriers before it fuses loops, which is where they matter.
    "--xla_disable_hlo_passes": "cse_barrier_expander",
}
# XLA would otherwise compile and time dozens of Triton kernels for each matrix product. cuBLAS also fuses biases.
_GPU_FLAGS = {"--xla_gpu_enable_triton_gemm": "false"}


def _only_cpu() -> bool:
    """Decided without starting JAX's backend, after which flags have no effect."""
    if platforms := jax.config.values["jax_platforms"]:
        return bool(platforms == "cpu")
    return not any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def initialize() -> None:
    """Sets JAX up for speed. Call it before any other JAX work; what you set yourself is kept.

    It joins a cluster if there is one, and keeps compiled programs between runs. On a CPU it makes one device a core.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    defaults = _CPU_FLAGS if _only_cpu() else _GPU_FLAGS if importlib.util.find_spec("jax_plugins") else {}
    added = [f"{name}={value}" for name, value in defaults.items() if name not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # JAX refuses once its backend has started. Everything then works on the devices it has.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(cores, _MAX_CPU_DEVICES))
    join_cluster()
    # Only the first process fills the cache. On GPUs it would then skip tuning, for which the others wait for ever.
    if _only_cpu() or not jax.distributed.is_initialized():
        keep_compiled_programs()


def describe_devices() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
