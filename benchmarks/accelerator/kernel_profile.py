"""Kernel times from a trace of JAX's profiler."""

import collections
import re
from typing import NamedTuple

# By a kernel's name or its HLO instruction. The first match decides.
_CATEGORY_PATTERNS = {
    "copies": re.compile(r"^mem(cpy|set)", re.IGNORECASE),
    "Triton products": re.compile(r"^(gemm_fusion|triton_gemm)"),
    "cuDNN and cuBLAS": re.compile(
        r"cudnn|cublas|cutlass|xmma|nvjet|gemm|gemv|splitK|convolve|[wd]grad|fprop|winograd|nchwTo|nhwcTo|nhwcAdd"
    ),
}
CATEGORIES = (*_CATEGORY_PATTERNS, "other")
_NUMERIC_SUFFIX = re.compile(r"([._]+\d+)+$")


class KernelEvent(NamedTuple):
    name: str
    hlo_op: str
    op_name: str
    start_ns: float
    duration_ns: float


def read_kernel_events(profile_data, is_cpu):
    """Returns the events on the GPU's streams or, if `is_cpu`, XLA's operations on the host's threads."""
    planes, events = list(profile_data.planes), []
    plane_prefix = "/host:CPU" if is_cpu else "/device:GPU"
    for line in (line for plane in planes if plane.name.startswith(plane_prefix) for line in plane.lines):
        # A GPU's other lines repeat the same intervals by operation or module, or hold the profiler's overhead.
        if not is_cpu and not line.name.startswith("Stream"):
            continue
        for event in line.events:
            stats = dict(event.stats)
            if not is_cpu or "hlo_op" in stats:
                hlo_op, op_name = str(stats.get("hlo_op", "")), str(stats.get("name") or stats.get("tf_op", ""))
                events.append(KernelEvent(event.name, hlo_op, op_name, event.start_ns, event.duration_ns))
    if not events:
        raise RuntimeError(f"The trace has no kernel events. Its planes are {[plane.name for plane in planes]}.")
    return events


def _categorize_kernel(name, hlo_op):
    matches = (key for key, pattern in _CATEGORY_PATTERNS.items() if pattern.search(name) or pattern.search(hlo_op))
    return next(matches, "other")


def _compute_idle_ns(events):
    """The time between the first start and the last end in which no stream is busy."""
    events = sorted(events, key=lambda event: event.start_ns)
    idle_ns, end_ns = 0, events[0].start_ns
    for event in events:
        idle_ns += max(0, event.start_ns - end_ns)
        end_ns = max(end_ns, event.start_ns + event.duration_ns)
    return idle_ns


def summarize_kernels(events, batch_count):
    """Returns the totals, and one record for each kernel and HLO instruction. All are means for one batch."""
    durations = collections.defaultdict(list)
    for event in events:
        durations[event.name, event.hlo_op, event.op_name].append(event.duration_ns)
    kernels = [
        {
            "name": name,
            "hlo_op": hlo_op,
            "op_name": op_name,
            "category": _categorize_kernel(name, hlo_op),
            "launch_count": len(durations_ns) / batch_count,
            "microseconds": sum(durations_ns) / 1000 / batch_count,
        }
        for (name, hlo_op, op_name), durations_ns in durations.items()
    ]
    kernels.sort(key=lambda kernel: -kernel["microseconds"])
    by_category, by_name = dict.fromkeys(CATEGORIES, 0.0), collections.Counter()
    for kernel in kernels:
        by_category[kernel["category"]] += kernel["microseconds"]
        by_name[_NUMERIC_SUFFIX.sub("", kernel["name"])] += kernel["microseconds"]
    summary = {
        "kernel_count": sum(kernel["launch_count"] for kernel in kernels if kernel["category"] != "copies"),
        "idle_microseconds": _compute_idle_ns(events) / 1000 / batch_count,
        "microseconds_by_category": by_category,
        "microseconds_by_name": dict(by_name.most_common(30)),
    }
    return summary, kernels
