"""Times edm_jax beside PyTorch on whatever device is here, and prints a Markdown table.

Each side lives in its own process, and they take turns. Where they share weights, their outputs are
compared first.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time

import numpy as np

from benchmarks.cases import CASES, DITS
from benchmarks.timing import call_function, measure_call_seconds, run_in_subprocess, start_executor
from edm_jax.runtime.pages import HUGE_PAGES

_work = None


def _prepare(module, *arguments):
    """Includes the first call, and with it all compilation."""
    global _work
    start = time.perf_counter()
    _work, description = call_function(module, "prepare", *arguments)
    _work()
    return time.perf_counter() - start, description


def _time():
    return measure_call_seconds(_work)


def _shared_inputs(case, directory, tuned):
    rng = np.random.default_rng(0)
    shared = {"noise": f"{directory}/noise.npy", "images": f"{directory}/images.npy", "tuned": tuned}
    np.save(shared["noise"], rng.standard_normal((8, *case.shape), np.float32))
    np.save(shared["images"], rng.integers(0, 256, (2, *case.shape), np.uint8))
    if case.work == "features":
        shared["inception"] = run_in_subprocess(
            "benchmarks.weights", "write_inception_stand_in", f"{directory}/inception.pth"
        )
    elif case.network in DITS:
        shared["dit"] = run_in_subprocess("benchmarks.weights", "write_dit", f"{directory}/dit", *DITS[case.network])
    elif case.network not in ("", "ddpm"):
        shared["network"] = run_in_subprocess("benchmarks.ours", "describe_case_network", case)
    return shared


def _check_outputs_agree(directory, sides, tolerance):
    if os.path.exists(f"{directory}/{sides[0]}.npy"):
        # Each side's first output is in float32, and its last in the precision that is timed.
        outputs = {side: np.load(f"{directory}/{side}.npy") for side in sides}
        for side, output in outputs.items():
            if rounding := np.sqrt(np.mean((output[-1] - output[0]) ** 2)):
                print(f"  {side}: {rounding:.4f} RMS from its float32", file=sys.stderr)
        ours, *peers = (output[0] for output in outputs.values())
        if (error := max(np.linalg.norm(ours - peer) / np.linalg.norm(peer) for peer in peers)) > tolerance:
            raise SystemExit(f"The outputs differ by {error:.2g}, so their times cannot be compared.")


def _measure(case, batch, peers, options):
    """By side: the seconds that each round took, and the seconds until its first result."""
    sides = ["edm_jax", *peers]
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        shared, processes, first = _shared_inputs(case, directory, options.tuned), {}, {}
        for side in sides:
            module, variant = ("benchmarks.ours", options.precision) if side == "edm_jax" else ("benchmarks.peer", side)
            processes[side] = stack.enter_context(start_executor())
            own = shared | {"output": f"{directory}/{side}.npy"}
            first[side], description = processes[side].submit(_prepare, module, case, batch, variant, own).result()
            print(f"  {side}: {description}; first result after {first[side]:.0f} s", file=sys.stderr)
        _check_outputs_agree(directory, sides, 0.1 if options.accelerated else 1e-4)
        rounds = [{side: processes[side].submit(_time).result() for side in sides} for _ in range(options.rounds)]
    return {side: np.array([times[side] for times in rounds]) for side in sides}, first


def _spread(values):
    median, low, high = (f"{float(f'{pick(values):.3g}'):g}" for pick in (statistics.median, min, max))
    return f"{median} ({low}–{high})"


def _rows(name, options):
    case = CASES[name]
    batch = case.batches[options.accelerated]
    times, first = _measure(case, batch, options.peers, options)
    ours = times.pop("edm_jax")
    milliseconds = 1000 / batch / case.passes
    for peer, theirs in times.items():
        cells = [case.title, batch, _spread(ours * milliseconds), peer, _spread(theirs * milliseconds)]
        yield [*cells, _spread(theirs / ours), f"{first['edm_jax']:.0f} / {first[peer]:.0f}"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {' '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=["eager", "compiled", "eager-bfloat16", "compiled-bfloat16"])
    parser.add_argument("--precision", help="edm_jax's; by default float32 on a CPU, and otherwise auto")
    parser.add_argument("--tuned", default="benchmarks/ddpm-cifar10-10.json", help="the sampler of the accuracy case")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    # Both sides must fit on one card, and are compared on one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    # As the command line does, and for PyTorch too.
    os.environ.update(HUGE_PAGES)
    options.accelerated = run_in_subprocess("jax", "default_backend") != "cpu"
    if options.accelerated != run_in_subprocess("torch.cuda", "is_available"):
        parser.error("only one of JAX and PyTorch sees an accelerator, so they cannot be compared")
    options.precision = options.precision or ("auto" if options.accelerated else "float32")
    alike = ["eager-bfloat16", "compiled-bfloat16"] if options.precision == "bfloat16" else ["eager", "compiled"]
    options.peers = options.peers or (["eager", "compiled-bfloat16"] if options.accelerated else alike)

    print(
        "| work | batch | edm_jax, ms | PyTorch | PyTorch, ms | ratio | first result, s |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as os.environ["EDM_JAX_CACHE"]:
        for name in options.cases or CASES:
            print(name, file=sys.stderr)
            for row in _rows(name, options):
                print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
