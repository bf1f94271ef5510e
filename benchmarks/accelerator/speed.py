"""Runs each side of each case in its own process. They compile in parallel, and then take turns on the device."""

import contextlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.accelerator import speed_worker
from benchmarks.accelerator.cases import CASES
from benchmarks.accelerator.processes import Worker, WorkerError

# The time that is kept back from compilation for one worker's rounds and profile.
_TIMING_SECONDS_PER_WORKER = 12
# So that a worker which hangs leaves time for the others.
_MAX_REQUEST_FRACTION = 0.5
_OUT_OF_MEMORY = re.compile(r"out of memory|out_of_memory|OutOfMemory|RESOURCE_EXHAUSTED|ALLOC(ATION)?_FAILED", re.I)


class Side(NamedTuple):
    name: str
    # The directory that holds the `edm_jax` package. None for PyTorch.
    checkout: Path | None = None
    # Space-separated XLA flags (`--name=value`) and environment variables (`NAME=value`).
    flags: str = ""


OURS, TORCH = Side("edm_jax", Path(__file__).resolve().parents[2]), Side("torch")


class _Measurement:
    """One side of one case. `record` holds its results so far, or its error."""

    def __init__(self, case_name, side, options):
        self.case_name, self.side, self._options = case_name, side, options
        self._case = CASES[case_name].shrink() if options.small else CASES[case_name]
        self._name = f"{case_name}-{side.name}"
        self.record = {"case": case_name, "side": side.name, "batch_size": self._case.batch_size, "rates": []}
        self.record |= {"items_per_batch": self._case.items_per_batch, "flags": side.flags}

    def start_worker(self, cache_directory):
        words = self.side.flags.split()
        xla_flags = [os.environ.get("XLA_FLAGS", ""), *(word for word in words if word.startswith("--"))]
        environment = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_FLAGS": " ".join(xla_flags).strip(),
            # Both sides are compared on one device.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "JAX_NUM_CPU_DEVICES": "1",
            # Each side compiles from an empty cache, unless JAX_COMPILATION_CACHE_DIR is set.
            "EDM_JAX_CACHE": str(Path(cache_directory, self._name)),
        }
        environment |= dict(word.split("=", 1) for word in words if not word.startswith("--"))
        if self._options.small:
            # On tiny tensors, PyTorch's threads mostly spin while they wait for each other.
            environment["OMP_NUM_THREADS"] = "1"
        self._worker = Worker(self._options.out / f"{self._name}.log", environment)
        if self.side.checkout:
            self._worker.send_request(speed_worker.__name__, "prepare_jax", self._case, self.side.checkout)
        else:
            backend = "eager" if self._options.small else "inductor"
            self._worker.send_request(speed_worker.__name__, "prepare_torch", self._case, backend)

    def close(self):
        self._worker.close()

    @contextlib.contextmanager
    def _record_failure(self, key):
        try:
            yield
        except WorkerError as error:
            self.record[key] = str(error)
            self.close()

    def _call_worker(self, deadline, function_name, *arguments):
        self._worker.send_request(speed_worker.__name__, function_name, *arguments)
        now = time.monotonic()
        return self._worker.receive_result(now + _MAX_REQUEST_FRACTION * (deadline - now))

    def wait_until_prepared(self, deadline):
        with self._record_failure("error"):
            self.record |= self._worker.receive_result(deadline)

    def time_round(self, deadline):
        if "error" in self.record:
            return
        with self._record_failure("error"):
            if self.side.checkout and not self._case.heun_steps and not self.record["rates"]:
                self.record["first_result_seconds"] += self._call_worker(deadline, "run_first_step")
            round_seconds = 0.05 if self._options.small else 1.5
            rate, self.record["peak_memory_bytes"] = self._call_worker(deadline, "time_round", round_seconds)
            self.record["rates"].append(rate)

    def profile_kernels(self, deadline):
        if "error" in self.record or not self.side.checkout:
            return
        output_prefix = self._options.out / self._name
        with self._record_failure("profile_error"):
            self.record["profile"] = self._call_worker(deadline, "profile_kernels", output_prefix)
            self._call_worker(deadline, "save_hlo", output_prefix)


def _run_group(measurements, options, cache_directory, deadline, report_progress):
    """All workers of `measurements` exist at once. None is timed while another compiles."""
    with contextlib.ExitStack() as stack:
        for measurement in measurements:
            measurement.start_worker(cache_directory)
            stack.callback(measurement.close)
        reserved_seconds = min(_TIMING_SECONDS_PER_WORKER * len(measurements), (deadline - time.monotonic()) / 3)
        for measurement in measurements:
            measurement.wait_until_prepared(deadline - reserved_seconds)
        report_progress(f"{len(measurements)} workers finished compiling")
        for case_name in dict.fromkeys(measurement.case_name for measurement in measurements):
            sides = [measurement for measurement in measurements if measurement.case_name == case_name]
            for _ in range(options.rounds):
                for measurement in sides:
                    measurement.time_round(deadline)
            report_progress(f"timed {case_name}")
            for measurement in sides:
                if options.profile:
                    measurement.profile_kernels(deadline)
                measurement.close()
            report_progress(f"finished {case_name}")


def compare_speed(options, deadline, save_records):
    """Calls `save_records(records)` whenever there are new results, with one record for each case and side."""
    start = time.monotonic()
    case_names = [name for name in CASES if name in options.cases]
    measurements = [_Measurement(name, side, options) for name in case_names for side in options.sides]

    def report_progress(message):
        print(f"speed: {message} after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        save_records([measurement.record for measurement in measurements])

    # A group holds whole cases where --processes allows it, so that their sides alternate.
    side_count = len(options.sides)
    group_size = options.processes // side_count * side_count or options.processes
    with tempfile.TemporaryDirectory() as cache_directory:
        for first_index in range(0, len(measurements), group_size):
            group = measurements[first_index : first_index + group_size]
            _run_group(group, options, cache_directory, deadline, report_progress)
        # The other workers have now exited and freed the device's memory.
        for index, failed in enumerate(measurements):
            if _OUT_OF_MEMORY.search(failed.record.get("error", "")):
                measurements[index] = retry = _Measurement(failed.case_name, failed.side, options)
                retry.record["first_error"] = failed.record["error"]
                _run_group([retry], options, cache_directory, deadline, report_progress)
