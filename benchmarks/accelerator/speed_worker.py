"""The requests that the speed comparison sends to a worker process, which holds one side of one case."""

import math
import sys
import time
from pathlib import Path

from benchmarks.timing import call_function, measure_seconds, start_executor

# A sampling call has this many batches, so that the host's work overlaps with the device's as in a real job.
_SAMPLING_BATCH_COUNT = 4
_WARMUP_STEP_COUNT = 3
# The device is idle at the start of a call, which weighs less in a longer trace.
_PROFILED_STEP_COUNT, _PROFILED_SAMPLING_BATCH_COUNT = 10, 2

_case = _workload = None


def prepare_jax(case, checkout):
    """Builds and compiles the workload with the `edm_jax` package of the directory `checkout`."""
    global _case, _workload
    start = time.perf_counter()
    # `benchmarks` is imported already, so it remains this checkout's.
    sys.path.insert(0, str(checkout))
    from benchmarks.accelerator.jax_side import JaxWorkload

    _case, _workload = case, JaxWorkload(case)
    if Path(package_directory := _workload.description["package_directory"]).parent != checkout:
        raise ImportError(f"edm_jax was imported from {package_directory}, not from {checkout}.")
    return _workload.description | {"first_result_seconds": time.perf_counter() - start}


def prepare_torch(case, compile_backend):
    global _case, _workload
    with start_executor() as executor:
        description = executor.submit(call_function, "benchmarks.accelerator.jax_side", "describe_case_network", case)
        start = time.perf_counter()
        from benchmarks.accelerator.torch_side import TorchWorkload

        import_seconds = time.perf_counter() - start
    start = time.perf_counter()
    _case, _workload = case, TorchWorkload(case, description.result(), compile_backend)
    _workload.release_memory()
    return _workload.description | {"first_result_seconds": import_seconds + time.perf_counter() - start}


def run_first_step():
    """Returns the duration. JAX's training step first runs here, so that its memory is needed only during its case."""
    seconds = measure_seconds(_workload.run_batches, 1)
    _workload.release_memory()
    return seconds


def time_round(round_seconds):
    """Returns images or evaluations a second, and the peak of device memory in bytes."""
    batch_count = _SAMPLING_BATCH_COUNT
    if not _case.heun_steps:
        # This refills PyTorch's allocator cache, which is not part of a steady step.
        _workload.run_batches(1)
        step_seconds = measure_seconds(_workload.run_batches, _WARMUP_STEP_COUNT) / _WARMUP_STEP_COUNT
        batch_count = math.ceil(round_seconds / step_seconds)
    start = time.perf_counter()
    result = _workload.run_batches(batch_count)
    seconds = time.perf_counter() - start
    if not math.isfinite(result):
        raise FloatingPointError(f"The loss or the sample is {result}, so the timing is not valid.")
    _workload.release_memory()
    return batch_count * _case.items_per_batch / seconds, _workload.get_peak_memory()


def profile_kernels(output_prefix):
    batch_count = _PROFILED_SAMPLING_BATCH_COUNT if _case.heun_steps else _PROFILED_STEP_COUNT
    return _workload.profile_kernels(batch_count, output_prefix)


def save_hlo(output_prefix):
    _workload.save_hlo(output_prefix)
