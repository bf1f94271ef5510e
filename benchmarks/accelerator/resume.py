"""The part `run`: trains the demo, stops it with SIGTERM and resumes it."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path


def _read_json_lines(path):
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def check_resume(output_directory, is_small):
    """Returns whether the check passed, and the report's lines."""
    workdir = output_directory / "demo"
    shutil.rmtree(workdir, ignore_errors=True)
    config = f"{Path(__file__).with_name('small.py')}:dit" if is_small else "demo"
    command = [sys.executable, "-m", "edm_jax.main", f"--config={config}", f"--workdir={workdir}"]
    process = subprocess.Popen(command)
    while process.poll() is None and not _read_json_lines(workdir / "metrics.jsonl"):
        time.sleep(0.01)
    process.terminate()
    process.wait()
    stopped_at = json.loads((workdir / "model/model.json").read_text())["images_seen"]
    resumed = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    print(resumed.stderr, file=sys.stderr)
    resumed.check_returncode()
    first, *_, last = _read_json_lines(workdir / "metrics.jsonl")
    [score] = _read_json_lines(workdir / "scores.jsonl")
    has_resumed = f"Resuming from the checkpoint at {stopped_at:,} images" in resumed.stderr
    has_resumed &= stopped_at < last["images"]
    lines = [
        f"stopped at {stopped_at:,} images, and {'resumed' if has_resumed else 'DID NOT RESUME'} to {last['images']:,}",
        f"the loss went from {first['loss']:.3f} to {last['loss']:.3f}, with {last['skipped']} steps skipped",
        f"pixel Fréchet distance {score['value']:.3g}; the samples are in {workdir / 'samples.png'}",
    ]
    return has_resumed and last["loss"] < 0.8 * first["loss"] and not last["skipped"], lines
