"""Checks and times edm_jax on this machine's device, and writes one report. It downloads nothing.

    python -m benchmarks.accelerator                                    # all parts, in under 9 minutes
    python -m benchmarks.accelerator speed --cases dit --sides edm_jax  # one measurement
    python -m benchmarks.accelerator speed --variant before=../other-checkout
    python -m benchmarks.accelerator speed --variant cublas=.:--xla_gpu_enable_triton_gemm=false

values  compares samples and gradients with the CPU's.
run     stops and resumes the demo.
speed   times training and sampling beside compiled 16-bit PyTorch, and profiles edm_jax's kernels.

The report keeps the earlier results of parts that are not selected. The exit status is 0 if all selected parts passed.
"""

import argparse
import contextlib
import importlib.util
import json
import re
import signal
import sys
import time
from pathlib import Path

from benchmarks.accelerator.cases import CASES
from benchmarks.accelerator.processes import Worker, WorkerError
from benchmarks.accelerator.speed import OURS, TORCH, Side, compare_speed
from benchmarks.accelerator.speed_report import format_speed_report, is_successful

# A part may use its weight's fraction of the time that is left for it and the later parts.
_TIMEOUT_WEIGHTS = {"values": 2, "run": 3, "speed": 5}
_CHECK_FUNCTIONS = {
    "values": ("benchmarks.accelerator.values", "check_values"),
    "run": ("benchmarks.accelerator.resume", "check_resume"),
}


def _parse_variant(text):
    if not (match := re.fullmatch(r"([\w.-]+)=([^:]+):?(.*)", text)):
        raise argparse.ArgumentTypeError(f"expected NAME=CHECKOUT[:FLAGS], got {text!r}")
    name, checkout, flags = match.groups()
    if not all(word.startswith("--") or "=" in word for word in flags.split()):
        raise argparse.ArgumentTypeError(f"expected XLA flags (--name=value) or variables (NAME=value), got {flags!r}")
    if not Path(checkout, "edm_jax").is_dir():
        raise argparse.ArgumentTypeError(f"{checkout} has no edm_jax directory")
    return Side(name, Path(checkout).resolve(), flags)


def _parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accelerator", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"), help="the output directory")
    parser.add_argument("--timeout", type=float, default=530, help="seconds for all selected parts together")
    parser.add_argument("--small", action="store_true", help="tiny networks, for a CPU")
    speed = parser.add_argument_group("options of the part `speed`")
    speed.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    speed.add_argument("--sides", nargs="+", choices=[OURS.name, TORCH.name], help="by default both, if installed")
    speed.add_argument(
        "--variant",
        type=_parse_variant,
        action="append",
        default=[],
        metavar="NAME=CHECKOUT[:FLAGS]",
        help="a further side, with edm_jax from CHECKOUT and with XLA flags or environment variables; may be repeated",
    )
    speed.add_argument("--rounds", type=int, default=3)
    speed.add_argument("--processes", type=int, default=12, help="the maximum number of workers that share the device")
    speed.add_argument("--no-profile", dest="profile", action="store_false", help="skip the kernel profiles")
    options = parser.parse_args()
    if unknown_parts := set(options.parts) - set(_TIMEOUT_WEIGHTS):
        parser.error(f"unknown part {unknown_parts.pop()!r}; the parts are {', '.join(_TIMEOUT_WEIGHTS)}")
    if min(options.rounds, options.processes) < 1:
        parser.error("--rounds and --processes must be at least 1")
    options.parts = [part for part in _TIMEOUT_WEIGHTS if part in options.parts or not options.parts]
    side_names = options.sides or [OURS.name, *[TORCH.name] * bool(importlib.util.find_spec("torch"))]
    options.sides = [side for side in (OURS, TORCH) if side.name in side_names] + options.variant
    names = [side.name for side in (OURS, TORCH, *options.variant)]
    if len(set(names)) < len(names):
        parser.error(f"each side needs a unique name, got {', '.join(names)}")
    return options


def _write_report(output_directory):
    lines = ["# edm_jax on this machine", ""]
    for part in _TIMEOUT_WEIGHTS:
        if (path := output_directory / f"{part}.json").exists():
            result = json.loads(path.read_text())
            status = "passed" if result["passed"] else "FAILED"
            lines += [f"## {part}: {status} ({result['seconds']:.0f} s)", "", *result["lines"], ""]
    (output_directory / "report.md").write_text("\n".join(lines), encoding="utf-8")


def _run_part(part, options, deadline):
    """Returns whether it passed. The part's JSON file and the report are rewritten whenever there is a new result."""
    start, result_path = time.monotonic(), options.out / f"{part}.json"

    def save_result(passed, lines, **fields):
        result = {"passed": passed, "seconds": time.monotonic() - start, "lines": lines, **fields}
        result_path.write_text(json.dumps(result, indent=1))
        _write_report(options.out)

    def save_records(records):
        save_result(is_successful(records), format_speed_report(records), records=records)

    save_result(False, ["- Not finished."])
    if part == "speed":
        compare_speed(options, deadline, save_records)
    else:
        with contextlib.closing(Worker(options.out / f"{part}.log")) as worker:
            worker.send_request(*_CHECK_FUNCTIONS[part], options.out, options.small)
            try:
                passed, lines = worker.receive_result(deadline)
            except WorkerError as error:
                passed, lines = False, [str(error)]
        save_result(passed, [f"- {line}" for line in lines])
    return json.loads(result_path.read_text())["passed"]


def main():
    options, passed = _parse_options(), True
    # Unwinds the stack, so that the workers are killed too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + options.timeout
    for index, part in enumerate(options.parts):
        print(f"{part} ...", file=sys.stderr, flush=True)
        fraction = _TIMEOUT_WEIGHTS[part] / sum(map(_TIMEOUT_WEIGHTS.get, options.parts[index:]))
        now = time.monotonic()
        passed &= _run_part(part, options, now + fraction * (deadline - now))
    report_path = options.out / "report.md"
    print(f"{report_path.read_text(encoding='utf-8')}\nThis is {report_path}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
