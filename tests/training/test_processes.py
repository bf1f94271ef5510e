"""Runs that are stopped, killed and starved, through the real command line."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

import edm_jax as edm
from edm_jax.runtime.files import read_lines
from tests.helpers import ROOT, cli, finish, flat_weights, relative_error, start, tiny_config, tiny_flags, wait_for

pytestmark = pytest.mark.slow

ENDLESS = {"train.images": 10**9}


def assert_resumes_as_if_unbroken(photos, workdir, capsys):
    config = tiny_config(photos, {"train.images": read_lines(workdir / "metrics.jsonl")[-1]["images"] + 16})
    resumed = edm.train(config, workdir)
    assert "Resuming from the checkpoint" in capsys.readouterr().err
    assert resumed.fingerprint == edm.train(config, workdir.with_name("unbroken")).fingerprint


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_saves_first(photos, tmp_path, number, capsys):
    workdir = tmp_path / "run"
    process = start(*tiny_flags(photos, workdir, ENDLESS))
    wait_for(lambda: read_lines(workdir / "metrics.jsonl"), process)
    process.send_signal(number)
    result = finish(process)
    assert result.returncode == 128 + number and "The same command resumes" in result.stderr
    assert "Traceback" not in result.stderr
    assert edm.load(workdir).images_seen == read_lines(workdir / "metrics.jsonl")[-1]["images"]
    assert_resumes_as_if_unbroken(photos, workdir, capsys)


def test_sigkill_at_any_moment_loses_nothing_but_time(photos, tmp_path, capsys):
    """Saving after every step, the run is nearly always in the middle of writing something."""
    workdir = tmp_path / "run"

    def newest():
        return max((int(p.name) for p in workdir.glob("checkpoints/*") if p.name.isdecimal()), default=0)

    for delay in (0, 0.11, 0.37):
        target, process = newest() + 2, start(*tiny_flags(photos, workdir, ENDLESS, {"train.checkpoint_every": 8}))
        wait_for(lambda target=target: newest() >= target, process)
        time.sleep(delay)
        process.kill()
        assert "damaged" not in finish(process).stderr and edm.load(workdir).images_seen > 0
    assert_resumes_as_if_unbroken(photos, workdir, capsys)


def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(run, photos, tmp_path):
    edm.train(tiny_config(photos, {"train.images": 24, "train.snapshot_every": 24}), tmp_path)
    # No file may grow past 8 kB: the logs fit, and a checkpoint does not.
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)); runpy.run_module('edm_jax.main', run_name='__main__')"
    result = subprocess.run(
        [sys.executable, "-B", "-c", limit, *tiny_flags(photos, tmp_path)], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"{os.strerror(errno.EFBIG)}. Earlier checkpoints are intact" in result.stderr
    assert edm.train(tiny_config(photos), tmp_path).fingerprint == edm.load(run).fingerprint


@pytest.mark.parametrize(("devices", "micro_batch"), [(1, 0), (1, 3), (4, 1)])
def test_devices_and_accumulation_do_not_change_the_update(run, photos, tmp_path, devices, micro_batch):
    flags = tiny_flags(photos, tmp_path, {"train.micro_batch": micro_batch})
    assert f"{devices} × cpu" in cli(*flags, env={"JAX_NUM_CPU_DEVICES": str(devices)}).stderr
    ours, theirs = (read_lines(workdir / "metrics.jsonl") for workdir in (tmp_path, run))
    for key in ("loss", "gradient_norm"):
        assert [r[key] for r in ours] == pytest.approx([r[key] for r in theirs], rel=1e-4)
    assert relative_error(flat_weights(edm.load(tmp_path)), flat_weights(edm.load(run))) < 1e-4
