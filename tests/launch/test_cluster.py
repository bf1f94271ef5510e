"""Real clusters of two processes on 127.0.0.1."""

import shutil
import signal
import time

import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.runtime.files import read_lines
from tests.helpers import (
    finish,
    flat_weights,
    free_port,
    launch,
    relative_error,
    start,
    tiny_config,
    tiny_flags,
    wait_for,
)

pytestmark = pytest.mark.slow


def start_pair(*flags, timeout=300):
    """One process for each list of flags, in a cluster of two."""
    cluster = {
        "EDM_JAX_COORDINATOR": f"127.0.0.1:{free_port()}",
        "EDM_JAX_PROCESSES": "2",
        "EDM_JAX_CLUSTER_TIMEOUT": str(timeout),
    }
    return [start(*own, env=cluster | {"EDM_JAX_PROCESS": str(index)}) for index, own in enumerate(flags) if own]


def test_two_processes_give_the_weights_images_and_scores_of_one(run, photos, tmp_path):
    workdir, alone = tmp_path / "run", edm.load(run)
    result = launch(*tiny_flags(photos, workdir, {"train.preview_images": 4, "evaluate.after_training": True}))
    assert result.stderr.count("4 × cpu") == 1 and len(read_lines(workdir / "metrics.jsonl")) == 6
    assert relative_error(flat_weights(edm.load(workdir)), flat_weights(alone)) < 1e-4

    launch("--mode=sample", f"--model={workdir}", "--seeds=0-4", f"--out={tmp_path / 'out'}")
    drawn = np.array([Image.open(tmp_path / f"out/{seed:06d}.png") for seed in range(5)], int)
    assert np.abs(drawn - edm.generate(alone, range(5))).max() <= 1

    launch("--mode=sweep", f"--model={workdir}", "--config.sweep.rho=3,7")
    [score], swept = read_lines(workdir / "scores.jsonl"), read_lines(workdir / "sweeps/sweep/results-0.jsonl")
    assert [score["value"], swept[1]["value"]] == pytest.approx([edm.evaluate(alone).value] * 2, rel=1e-3)
    assert len(swept) == 2


def test_sigterm_to_one_saves_on_both_and_one_process_resumes(photos, tmp_path):
    # With `train.deterministic`, the step is called without `pmap`'s conversion to global arrays.
    workdir, settings = tmp_path / "run", {"train.images": 10**9, "train.deterministic": True}
    processes = start_pair(*[tiny_flags(photos, workdir, settings)] * 2)
    wait_for(lambda: read_lines(workdir / "metrics.jsonl"), processes[0])
    processes[1].send_signal(signal.SIGTERM)
    assert [finish(process).returncode for process in processes] == [143, 143]

    config = tiny_config(photos, {"train.images": edm.load(workdir).images_seen + 16})
    resumed, unbroken = edm.train(config, workdir), edm.train(config, tmp_path / "unbroken")
    assert relative_error(flat_weights(resumed), flat_weights(unbroken)) < 1e-3


def test_sigterm_to_one_during_a_score_ends_both(photos, tmp_path):
    settings = {"train.images": 10**6, "evaluate.every": 16, "evaluate.samples": 10**7}
    processes = start_pair(*[tiny_flags(photos, tmp_path, settings)] * 2)
    wait_for((tmp_path / "loss.png").exists, processes[0])
    time.sleep(10)
    processes[1].send_signal(signal.SIGTERM)
    assert [finish(process, timeout=90).returncode for process in processes] == [143, 143]
    assert edm.load(tmp_path).images_seen == 16


@pytest.mark.parametrize("present", [0, 1])
def test_a_missing_peer_is_reported_in_time(photos, tmp_path, present):
    flags = [tiny_flags(photos, tmp_path) if index == present else None for index in range(2)]
    result = finish(*start_pair(*flags, timeout=2), timeout=25)
    assert result.returncode == 1 and "Not all processes joined the cluster within 2 s" in result.stderr


def test_a_workdir_that_only_one_host_sees_is_reported_on_both(photos, tmp_path):
    for process in start_pair(tiny_flags(photos, tmp_path / "a"), tiny_flags(photos, tmp_path / "b"), timeout=20):
        result = finish(process, timeout=90)
        assert result.returncode == 1 and "All hosts need one shared workdir" in result.stderr


def test_a_bad_file_on_one_host_stops_both(photos, tmp_path):
    copies = [shutil.copytree(photos, tmp_path / name) for name in "ab"]
    (copies[1] / "dog/023.png").write_text("damaged")
    for process in start_pair(*(tiny_flags(copy, tmp_path / "run") for copy in copies)):
        result = finish(process, timeout=90)
        assert result.returncode == 1 and "023.png is damaged" in result.stderr
