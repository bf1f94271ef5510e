"""The one switch between CPUs and accelerators, and the sizes and types that follow from it."""

import functools
from pathlib import Path
from typing import Any

import jax

_GIB = 2**30


def name() -> str:
    return jax.default_backend()


def is_cpu() -> bool:
    return name() == "cpu"


def host_device() -> Any:
    """For many small programs, which a CPU compiles far sooner. The user may have left it out of JAX_PLATFORMS."""
    allowed = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu" if "cpu" in allowed else None)[0]


def compute_capability() -> int:
    """An NVIDIA card's generation, such as 7 for a T4 and 9 for an H100. 0 for any other device."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if name() == "gpu" and major.isdecimal() else 0


@functools.cache
def processor_has_bfloat16() -> bool:
    described = Path("/proc/cpuinfo")
    return described.exists() and "avx512_bf16" in described.read_text()


def _has_arithmetic(precision: str) -> bool:
    """A TPU gives tensorfloat32's accuracy by three passes of bfloat16."""
    if is_cpu():
        return precision == "bfloat16" and processor_has_bfloat16()
    return compute_capability() >= 7 if precision == "float16" else name() == "tpu" or compute_capability() >= 8


def precision_for(setting: str, usual: str) -> str:
    """What is really computed in. `auto` is the `usual` precision of the work, or the next more exact that is fast."""
    falls_back = setting in ("auto", "tensorfloat32") or (setting == "bfloat16" and is_cpu())
    if not falls_back:
        return setting
    wanted = usual if setting == "auto" else setting
    candidates = ("float16", "tensorfloat32") if wanted == "float16" else (wanted,)
    return next(filter(_has_arithmetic, candidates), "float32")


def get_half_precision() -> str:
    """Returns the type of fast matrix products on values of about unit size, or float32 if 16 bits are no faster.

    Either 16-bit type has as many significant bits as the device's default float32 product uses.
    """
    return "float16" if _has_arithmetic("float16") else "bfloat16" if name() == "tpu" else "float32"


def has_narrow_activations(precision: str) -> bool:
    """On a CPU, bfloat16 is fast only inside products, and everything between them stays float32."""
    return precision == "float16" or (precision == "bfloat16" and not is_cpu())


def steps_ahead() -> int:
    """How far an accelerator may run ahead of the host, so that it never waits for it."""
    return 0 if is_cpu() else 8


def memory_limit() -> int | None:
    """The bytes that JAX may use on one accelerator. None for a device that does not say, such as a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def bytes_in_use() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def batch_that_fits(bytes_per_image: int, reserved_bytes: int = 0, most: int = 256, bundle: int = 1) -> int:
    """A power of two of images for one device: what suits a CPU's caches, or is likely to fit an accelerator.

    A `bundle` of very small examples is as much work as one image.
    """
    if is_cpu():
        budget, most = _GIB, 8 * bundle
    else:
        budget = (memory_limit() or 8 * _GIB) - reserved_bytes
    batch = 1
    while batch < most and 2 * batch * bytes_per_image <= budget:
        batch *= 2
    return batch


def devices_that_fit(bytes_per_device: int) -> int | None:
    """The most devices that should each hold this much. CPU devices share one memory, unlike accelerators."""
    return max(2, 3 * _GIB // max(1, bytes_per_device)) if is_cpu() else None
