"""Failing disks, signals, and people who run things again: no work is lost, and nothing is mixed."""

import csv
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboardX import record_writer

import edm_jax as edm
from edm_jax.cli import sample_files
from edm_jax.data import prepare
from edm_jax.main import main
from edm_jax.runtime import metrics
from edm_jax.runtime.downloads import download
from edm_jax.runtime.files import read_lines
from edm_jax.training.callbacks import Previews
from edm_jax.training.stepper import Stepper
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import ROOT, contents, finish, normal, random_model, start, tiny_flags, wait_for, write_images

TWO_CHECKPOINTS = {"train.images": 16, "train.checkpoint_every": 8}
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def checkpoints_of(run):
    return sorted(path.name.partition("-")[0] for path in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_flipped_bit_in_a_checkpoint_never_reaches_the_weights(tmp_path):
    data, longer = normal(4, 2, 2, 256), {"data.axes": "nhwc", "train.images": 24}
    train_briefly(data, tmp_path / "run", TWO_CHECKPOINTS, {"data.axes": "nhwc"})
    expected, noticed = train_briefly(data, tmp_path / "unbroken", longer).fingerprint, 0
    for index, share in enumerate(np.linspace(0.1, 0.9, 4)):
        run = shutil.copytree(tmp_path / "run", tmp_path / str(index))
        largest = max((run / "checkpoints/2").rglob("d/*"), key=lambda path: path.stat().st_size)
        flip_bit(largest, int(share * largest.stat().st_size))
        assert train_briefly(data, run, longer).fingerprint == expected
        noticed += "2.damaged" in checkpoints_of(run)
    assert noticed >= 3


def test_a_flipped_bit_in_a_weight_file_is_noticed(model, tmp_path):
    model.save(tmp_path)
    flip_bit(tmp_path / "weights.safetensors", -4)
    with pytest.raises(edm.UserError, match=r"weights.safetensors is damaged.*checksum"):
        edm.load(tmp_path)


@pytest.mark.parametrize(("failures", "error"), [(1, ValueError("UNAVAILABLE")), (99, OSError(errno.EIO, "I/O error"))])
def test_a_failed_read_does_not_condemn_a_good_checkpoint(photos, tmp_path, monkeypatch, failures, error):
    train_briefly(photos, tmp_path, TWO_CHECKPOINTS)
    before, calls, original = contents(tmp_path), [], ocp.Checkpointer.restore

    def restore(self, path):
        calls.append(path)
        if len(calls) <= failures:
            raise error
        return original(self, path)

    monkeypatch.setattr(ocp.Checkpointer, "restore", restore)
    with pytest.raises(edm.UserError, match=r"Could not read .*checkpoints/2 .*no damage was found"):
        train_briefly(photos, tmp_path, {"train.images": 24})
    assert contents(tmp_path) == before


def test_a_disk_that_is_full_for_a_moment_costs_no_step_and_no_line(photos, tmp_path, monkeypatch):
    def fail_once(holder, name, at):
        calls, original = [], getattr(holder, name)

        def call(*arguments):
            calls.append(arguments)
            if len(calls) == at:
                raise FULL
            return original(*arguments)

        monkeypatch.setattr(holder, name, call)

    fail_once(record_writer.RecordWriter, "write", 5)
    fail_once(metrics, "append_line", 2)
    assert train_briefly(photos, tmp_path, {"train.images": 80}).images_seen == 80
    assert [record["images"] for record in read_lines(tmp_path / "metrics.jsonl")] == list(range(8, 88, 8))
    assert sum(path.read_bytes().count(b"gradient_norm") for path in (tmp_path / "tensorboard").iterdir()) >= 9


@pytest.mark.slow
def test_sigterm_during_a_long_score_finds_the_run_saved_and_ends_it(photos, tmp_path):
    settings = {"train.images": 10**6, "evaluate.every": 16, "evaluate.samples": 10**7}
    process = start(*tiny_flags(photos, tmp_path, settings))
    wait_for(lambda: len(read_lines(tmp_path / "metrics.jsonl")) == 2, process)
    time.sleep(8)
    process.send_signal(signal.SIGTERM)
    assert finish(process, timeout=60).returncode == 143
    assert checkpoints_of(tmp_path) == ["2"] and edm.load(tmp_path).images_seen == 16


@pytest.mark.slow
def test_the_score_and_the_preview_that_a_kill_prevented_are_made_on_resuming(photos, tmp_path, monkeypatch):
    settings = TWO_CHECKPOINTS | {"train.preview_every": 8, "train.preview_images": 2, "evaluate.every": 8}

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Previews, "__call__", die)
        train_briefly(photos, tmp_path / "killed", settings)
    for name in ("killed", "unbroken"):
        train_briefly(photos, tmp_path / name, settings)
    for name in ("scores.jsonl", f"samples/{8:012d}.png"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("killed_before_its_model", [False, True])
def test_training_longer_keeps_the_finished_model_for_sweeps(photos, tmp_path, killed_before_its_model):
    settings = {"train.cooldown": 0.7, "evaluate.reference": photos}
    finished = train_briefly(photos, tmp_path, settings, {"train.images": 16})
    if killed_before_its_model:
        shutil.rmtree(tmp_path / "model")
    longer = train_briefly(photos, tmp_path, settings, {"train.images": 32})
    kept = edm.load(tmp_path / f"snapshots/{16:012d}", backbone=Pointwise())
    assert (kept.fingerprint, kept.config) == (finished.fingerprint, finished.config)
    rows = edm.sweep(longer, {"sweep.snapshots": "all"}, tmp_path / "sweep").rows
    assert [(row["images"], row["value"]) for row in rows] == [
        (m.images_seen, edm.evaluate(m).value) for m in (finished, longer)
    ]


def test_an_array_that_is_saved_again_during_training_stops_the_run(tmp_path, monkeypatch):
    # More steps than are ever read ahead.
    path, original, settings = tmp_path / "fields.npy", Stepper.__call__, {"train.images": 320}
    np.save(path, normal(64, 8, 8, 1))

    def call(self, state, batch, requests):
        if int(state.step) == 3:
            np.save(path, normal(64, 8, 8, 1, seed=1))
        return original(self, state, batch, requests)

    with monkeypatch.context() as patch, pytest.raises(edm.UserError, match=r"fields.npy has changed"):
        patch.setattr(Stepper, "__call__", call)
        train_briefly(path, tmp_path / "run", settings)
    assert 32 <= edm.load(tmp_path / "run", backbone=Pointwise()).images_seen < 320
    np.save(path, normal(64, 8, 8, 1))
    resumed, unbroken = (train_briefly(path, tmp_path / name, settings) for name in ("run", "unbroken"))
    assert resumed.fingerprint == unbroken.fingerprint


def test_a_second_job_cannot_mix_its_samples_into_those_of_a_running_one(run, tmp_path, monkeypatch, capsys):
    command, original, exits = ["--mode=sample", f"--model={run}", f"--out={tmp_path}"], sample_files.write_each, []

    def write_each(*arguments):
        monkeypatch.setattr(sample_files, "write_each", original)
        exits.extend([main([*command, "--seeds=2-3", "--label=dog"]), main([*command, "--seeds=4-5", "--label=cat"])])
        original(*arguments)

    monkeypatch.setattr(sample_files, "write_each", write_each)
    assert main([*command, "--seeds=0-1", "--label=cat"]) == 0
    assert exits == [1, 0] and "class = 0, not 1" in capsys.readouterr().err
    assert sorted(int(path.stem) for path in tmp_path.glob("0*.png")) == [0, 1, 4, 5]


def test_two_models_swept_into_one_folder_both_keep_their_rows(photos, tmp_path):
    models, settings = [random_model(seed=seed) for seed in (0, 1)], {"data.source": photos, "sweep.rho": [3, 7]}
    expected = {
        (m.fingerprint, str(r["rho"]), r["value"]) for m in models for r in edm.sweep(m, settings, tmp_path).rows
    }
    for name, column in (("results.csv", "value"), ("summary.csv", "mean")):
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        assert {(row["model"], row["rho"], float(row[column])) for row in rows} == expected and len(expected) == 4


def test_a_cache_that_cannot_be_written_is_done_without(photos, tmp_path, monkeypatch, server):
    settings = {"evaluate": {"extractor": "pixels", "reference": write_images(tmp_path / "other", seed=1)}}
    expected = edm.evaluate_images(photos, settings).value
    # Below a file, which stops even root.
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("EDM_JAX_CACHE", str(tmp_path / "file/cache"))
    assert edm.evaluate_images(photos, settings).value == expected
    (server.folder / "weights").write_text("content")
    assert download(f"{server.url}/weights").read_text() == "content"


@pytest.mark.slow
def test_a_corrupt_compiled_program_is_replaced_without_a_warning(cache):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    code = (
        "import jax; from edm_jax.runtime.devices import initialize; initialize()\n"
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); print(jax.jit(lambda x: 2 * x + 1)(3))"
    )

    def compute():
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, cwd=ROOT)
        assert result.stdout == "7\n" and "Warning" not in result.stderr

    compute()
    [entry] = (cache / "compiled").iterdir()
    entry.write_bytes(b"cut short")
    compute()
    assert entry.stat().st_size > 100
    shutil.rmtree(cache / "compiled")
    (cache / "compiled").write_text("")
    compute()


def test_a_run_that_moved_together_with_its_data_is_scored(tmp_path):
    photos = write_images(tmp_path / "project/photos")
    config = edm.make_config(train_briefly(photos, tmp_path / "scratch").config, {"data.source": photos})
    expected = edm.evaluate(edm.train(config, tmp_path / "project/runs/a", backbone=Pointwise())).value
    (tmp_path / "project").rename(tmp_path / "moved")
    assert edm.evaluate(edm.load(tmp_path / "moved/runs/a", backbone=Pointwise())).value == expected


def test_preparing_needs_no_temporary_folder_and_leaves_nothing_when_stopped(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert len(edm.read_dataset(prepare.prepare(photos, tmp_path / "whole"))) == 24
    monkeypatch.setattr(prepare, "SHARD_BYTES", 10 * 8 * 8 * 3)
    monkeypatch.setattr(prepare, "write_metadata", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        prepare.prepare(photos, tmp_path / "stopped")
    assert not list(tmp_path.glob("stopped/[!.]*"))


@pytest.mark.slow
def test_preparing_onto_a_full_disk_says_so_in_one_line(photos, tmp_path):
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); runpy.run_module('edm_jax.main', run_name='__main__')"
    flags = ["--mode=prepare", f"--config.data.source={photos}", f"--out={tmp_path}"]
    result = subprocess.run([sys.executable, "-B", "-c", limit, *flags], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and os.strerror(errno.EFBIG) in result.stderr
    assert not list(tmp_path.glob("[!.]*"))
