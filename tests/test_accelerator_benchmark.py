"""`python -m benchmarks.accelerator`: its profile, its report, its workers, and a small run on the CPU."""

import contextlib
import gzip
import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from benchmarks.accelerator import speed
from benchmarks.accelerator.kernel_profile import read_kernel_events, summarize_kernels
from benchmarks.accelerator.processes import Worker, WorkerError
from benchmarks.accelerator.speed_report import format_speed_report, is_successful
from tests.helpers import ROOT


def make_trace_line(name, *events):
    """Each event is (kernel name, HLO instruction, start in µs, duration in µs)."""
    return SimpleNamespace(
        name=name,
        events=[
            SimpleNamespace(name=kernel, stats=[("hlo_op", hlo_op)], start_ns=1000 * start, duration_ns=1000 * duration)
            for kernel, hlo_op, start, duration in events
        ],
    )


def test_the_profile_sums_gpu_streams_by_category_and_name():
    compute = make_trace_line(
        "Stream #13(Compute)",
        ("sm90_xmma_fprop_implicit_gemm_bf16", "cudnn-conv.1", 0, 40),
        ("loop_add_fusion_12", "loop_add_fusion.12", 50, 10),
        ("loop_add_fusion", "loop_add_fusion", 60, 6),
        ("gemm_fusion_dot_3", "gemm_fusion_dot.3", 70, 8),
        ("nvjet_tst_128x256_64x4", "custom-call.7", 80, 20),
    )
    copies = make_trace_line("Stream #14(MemcpyH2D)", ("MemcpyH2D", "", 38, 4))
    derived = make_trace_line("XLA Modules", ("jit_train_step", "", 0, 100))
    planes = [
        SimpleNamespace(name="/host:CPU", lines=[make_trace_line("python", ("cuLaunchKernel", "fusion", 0, 500))]),
        SimpleNamespace(name="/device:GPU:0", lines=[compute, copies, derived]),
    ]
    summary, kernels = summarize_kernels(read_kernel_events(SimpleNamespace(planes=planes), is_cpu=False), 2)
    assert summary["microseconds_by_category"] == {
        "copies": 2,
        "Triton products": 4,
        "cuDNN and cuBLAS": 30,
        "other": 8,
    }
    assert summary["microseconds_by_name"]["loop_add_fusion"] == 8
    assert (summary["kernel_count"], summary["idle_microseconds"]) == (5 / 2, (8 + 4 + 2) / 2)
    assert (kernels[0]["hlo_op"], kernels[0]["microseconds"]) == ("cudnn-conv.1", 20)
    with pytest.raises(RuntimeError, match="no kernel events"):
        read_kernel_events(SimpleNamespace(planes=planes[:1]), is_cpu=False)


def test_the_report_gives_ratios_by_round_and_rejects_a_mismatched_twin():
    common = {"case": "dit", "batch_size": 128, "device": "GPU", "first_result_seconds": 9, "peak_memory_bytes": 2e9}
    ours = common | {"side": "edm_jax", "rates": [3000, 3300, 2400]}
    peer = common | {"side": "torch", "rates": [2000, 3000, 2000], "parameter_ratio": 1.0, "flop_ratio": 1.04}
    row = "| DiT-B/2 training | 128 | edm_jax | 3,000 (2,400–3,300) images/s | 1.20 (1.10–1.50) | 9 | 2.0 |"
    assert row in format_speed_report([ours, peer]) and is_successful([ours, peer])
    assert "1.20" not in "".join(format_speed_report([ours, peer | {"device": "cpu"}]))
    assert not is_successful([ours, peer | {"flop_ratio": 0.94}])


@pytest.mark.parametrize(
    ("request_arguments", "timeout", "message"),
    [
        (("math", "sqrt", -1), 30, "ValueError"),
        (("os", "_exit", 3), 30, "The process exited"),
        (("time", "sleep", 60), 0.1, "Timed out"),
    ],
)
def test_a_worker_reports_exceptions_exits_and_timeouts(tmp_path, monkeypatch, request_arguments, timeout, message):
    monkeypatch.chdir(ROOT)
    with contextlib.closing(Worker(tmp_path / "worker.log")) as worker:
        worker.send_request("math", "sqrt", 9)
        assert worker.receive_result(time.monotonic() + 30) == 3
        worker.send_request(*request_arguments)
        with pytest.raises(WorkerError, match=message):
            worker.receive_result(time.monotonic() + timeout)


def test_sides_alternate_and_failures_keep_the_other_results(tmp_path, monkeypatch):
    rounds, saved, environments = [], [], {}
    errors = {
        ("custom-torch", "prepare_torch"): "Timed out.",
        ("custom-edm_jax", "profile_kernels"): "The process exited.",
        ("training-edm_jax", "run_first_step"): "JaxRuntimeError: RESOURCE_EXHAUSTED",
    }

    class FakeWorker:
        def __init__(self, log_path, environment):
            self.name = log_path.stem
            environments[self.name] = environment

        def send_request(self, module_name, function_name, *arguments):
            self.function_name = function_name

        def receive_result(self, deadline):
            if error := errors.pop((self.name, self.function_name), None):
                raise WorkerError(error)
            if self.function_name == "time_round":
                rounds.append(self.name)
                return len(rounds), None
            return 2 if self.function_name == "run_first_step" else {"first_result_seconds": 5}

        def close(self):
            pass

    monkeypatch.setattr(speed, "Worker", FakeWorker)
    monkeypatch.setenv("XLA_FLAGS", "--inherited=1")
    sides = [speed.OURS._replace(flags="--added=2 JAX_ENABLE_X64=1"), speed.TORCH]
    options = SimpleNamespace(cases=["training", "dit", "custom"], sides=sides, out=tmp_path)
    options.small, options.profile, options.rounds, options.processes = True, True, 2, 3
    speed.compare_speed(options, time.monotonic() + 100, saved.append)
    assert [(record["case"], record["side"], record["rates"], record.get("error")) for record in saved[-1]] == [
        ("custom", "edm_jax", [1, 2], None),
        ("custom", "torch", [], "Timed out."),
        ("dit", "edm_jax", [3, 5], None),
        ("dit", "torch", [4, 6], None),
        # Repeated after it ran out of memory.
        ("training", "edm_jax", [9, 10], None),
        ("training", "torch", [7, 8], None),
    ]
    assert saved[-1][0]["first_result_seconds"] == 5 + 2
    assert (
        environments["dit-edm_jax"].items() >= {"XLA_FLAGS": "--inherited=1 --added=2", "JAX_ENABLE_X64": "1"}.items()
    )


@pytest.mark.slow
def test_the_command_runs_on_a_cpu(tmp_path, monkeypatch):
    # Without a bytecode cache, each subprocess spends seconds compiling its imports.
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    checkout, output_directory = tmp_path / "checkout", tmp_path / "output"
    for name in ("edm_jax", "configs"):
        shutil.copytree(ROOT / name, checkout / name)
    command = [sys.executable, "-m", "benchmarks.accelerator", "--small", f"--out={output_directory}"]
    speed_options = ["--cases=dit", "--sides=edm_jax", f"--variant=copy={checkout}", "--rounds=2"]
    assert subprocess.run([*command, *speed_options], cwd=ROOT).returncode == 0
    records = json.loads((output_directory / "speed.json").read_text())["records"]
    assert [record["package_directory"] for record in records] == [str(ROOT / "edm_jax"), str(checkout / "edm_jax")]
    assert all(len(record["rates"]) == 2 and record["profile"]["kernel_count"] > 100 for record in records)
    slowest_kernel = json.loads((output_directory / "dit-copy.kernels.json").read_text())[0]
    assert (
        f"{slowest_kernel['hlo_op']} = "
        in gzip.decompress((output_directory / "dit-copy.hlo.txt.gz").read_bytes()).decode()
    )

    assert subprocess.run([*command, "--timeout=0.01", "values"], cwd=ROOT).returncode == 1
    report = (output_directory / "report.md").read_text()
    assert report.count(": passed") == 2 and "values: FAILED" in report and "and resumed to 3,200" in report
