import dataclasses
import shutil

import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.data.conditions import Classes
from edm_jax.runtime.files import as_path, read_lines
from edm_jax.runtime.workdirs import exclusive
from edm_jax.settings.models import outline_model
from edm_jax.training.finetuning import with_weights_of
from edm_jax.training.stepper import Stepper
from tests.gaussian import train_briefly
from tests.helpers import contents, normal, tiny_config, write_images


def test_a_run_leaves_logs_pictures_snapshots_and_a_model(run):
    records = read_lines(run / "metrics.jsonl")
    assert [record["images"] for record in records] == [8, 16, 24, 32, 40, 48]
    assert all(record["images_per_second"] > 0 and record["loss"] > 0 for record in records)
    assert b"images_per_second" in next((run / "tensorboard").iterdir()).read_bytes()
    assert Image.open(run / "samples.png").size == (18, 18) and Image.open(run / "loss.png").width > 500
    assert [edm.load(path).images_seen for path in sorted((run / "snapshots").iterdir())] == [24, 48]
    assert edm.load(run).space.classes.counts == (12, 12)


def test_three_and_three_steps_equal_six_bit_for_bit(run, photos, tmp_path, capsys):
    edm.train(tiny_config(photos, {"train.images": 24}), tmp_path)
    resumed = edm.train(tiny_config(photos), tmp_path)
    assert "Resuming from the checkpoint at 24 images" in capsys.readouterr().err
    assert resumed.fingerprint == edm.load(tmp_path).fingerprint == edm.load(run).fingerprint
    assert [r["loss"] for r in read_lines(tmp_path / "metrics.jsonl")] == [
        r["loss"] for r in read_lines(run / "metrics.jsonl")
    ]


@pytest.mark.slow
def test_a_truncated_newest_checkpoint_falls_back_to_the_last_whole_one(run, photos, tmp_path, capsys):
    config = tiny_config(photos, {"train.checkpoint_every": 8})
    edm.train(config, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["4", "5", "6"]

    def truncate(step):
        # Orbax leaves some files that it does not read again, and their sizes vary.
        for path in (tmp_path / f"checkpoints/{step}").rglob("d/*"):
            path.write_bytes(path.read_bytes()[:100])

    truncate(6)
    assert edm.train(config, tmp_path).fingerprint == edm.load(run).fingerprint
    assert "Checkpoint 6 is damaged" in capsys.readouterr().err
    assert [record["images"] for record in read_lines(tmp_path / "metrics.jsonl")] == [8, 16, 24, 32, 40, 48]

    for step in (4, 5, 6):
        truncate(step)
    before = contents(tmp_path)
    with pytest.raises(edm.UserError, match=r"No checkpoint.*can be read"):
        edm.train(config, tmp_path)
    assert contents(tmp_path) == before


def poison(monkeypatch, steps):
    """Makes the batches of `steps` NaN on their way to the devices."""
    original = Stepper.__call__

    def call(self, state, batch, requests):
        factor = np.float32("nan" if int(state.step) in steps else 1)
        return original(self, state, batch | {"image": batch["image"] * factor}, requests)

    monkeypatch.setattr(Stepper, "__call__", call)


@pytest.mark.slow
def test_one_nan_batch_is_skipped_and_counted(photos, tmp_path, monkeypatch):
    poison(monkeypatch, {2})
    edm.train(tiny_config(photos, {"train.snapshot_every": 8}), tmp_path)
    records = read_lines(tmp_path / "metrics.jsonl")
    assert [record["skipped"] for record in records] == [0, 0, 1, 1, 1, 1] and records[2]["loss"] is None
    before, skipped, after = (edm.load(tmp_path / f"snapshots/{images:012d}").fingerprint for images in (16, 24, 32))
    assert before == skipped != after


@pytest.mark.slow
def test_nan_on_every_batch_stops_with_the_last_good_checkpoint_intact(run, photos, tmp_path, monkeypatch):
    config = tiny_config(photos, {"train.checkpoint_every": 8, "train.max_skipped": 3})
    with (
        monkeypatch.context() as patch,
        pytest.raises(edm.UserError, match=r"3 steps in a row.*at 16 images is intact"),
    ):
        poison(patch, range(2, 99))
        edm.train(config, tmp_path)
    assert edm.load(tmp_path).images_seen == 16
    assert edm.train(config, tmp_path).fingerprint == edm.load(run).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"network.channels": 8}, "network.channels 4, not 8"),
        ({"seed": 1}, "seed 0, not 1"),
        ({"data.labels": False}, "classes 2, not 0"),
        ({}, "data with fingerprint"),
    ],
)
def test_a_workdir_of_another_run_is_refused_and_untouched(run, photos, tmp_path, change, message):
    before = contents(run)
    with pytest.raises(edm.UserError, match=message):
        edm.train(tiny_config(photos if change else write_images(tmp_path, seed=1), change), run)
    assert contents(run) == before


def test_a_run_resumes_after_it_and_its_data_have_moved(run, photos, tmp_path):
    moved = edm.train(tiny_config(shutil.copytree(photos, tmp_path / "data")), shutil.copytree(run, tmp_path / "run"))
    assert moved.fingerprint == edm.load(run).fingerprint


def test_a_model_is_never_overwritten_by_a_fresh_start(run, photos, tmp_path):
    shutil.rmtree(shutil.copytree(run, tmp_path / "run") / "checkpoints")
    with pytest.raises(edm.UserError, match="a model but no checkpoints"):
        edm.train(tiny_config(photos), tmp_path / "run")
    with pytest.raises(edm.UserError, match=r"no run.json"):
        edm.train(tiny_config(photos), tmp_path / "run/model")


def test_two_runs_cannot_share_a_workdir(photos, tmp_path):
    with exclusive(as_path(tmp_path)), pytest.raises(edm.UserError, match="Another run is using"):
        edm.train(tiny_config(photos), tmp_path)


@pytest.mark.slow
def test_fewer_examples_than_a_batch_that_the_devices_do_not_divide(tmp_path):
    data = write_images(tmp_path / "data", 3, size=(5, 7), classes=())
    settings = {"train": {"batch": 5, "images": 11}, "evaluate": {"after_training": True, "every": 10}}
    model = train_briefly(data, tmp_path / "run", settings)
    assert model.images_seen == 15 and edm.generate(model, [0]).shape == (1, 5, 7, 3)
    assert [score["images"] for score in read_lines(tmp_path / "run/scores.jsonl")] == [10, 15]


@pytest.mark.slow
def test_checkpoints_also_come_by_the_clock(photos, tmp_path):
    edm.train(tiny_config(photos, {"train.checkpoint_minutes": 1e-9, "train.images": 24}), tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2", "3"]


def test_fine_tuning_on_new_classes_starts_from_the_same_denoiser(model):
    space = dataclasses.replace(model.space, classes=Classes(("a", "b", "c")))
    start, x = (
        with_weights_of(model, outline_model(tiny_config("", {"train.augment": 0.1}), space, model), 0),
        normal(2, 8, 8, 3),
    )
    np.testing.assert_allclose(start.denoiser(labels=[0, 2])(x, 1.0), model.denoiser()(x, 1.0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameterisation", "architecture"), [("edm", "ddpmpp"), ("vp", "ddpmpp"), ("ve", "ncsnpp"), ("iddpm", "adm")]
)
def test_each_parameterisation_learns_from_real_images(tmp_path, parameterisation, architecture):
    settings = {
        "diffusion.parameterisation": parameterisation,
        "network": {"architecture": architecture, "channels": 8},
        "data.resolution": 8,
        "train": {"images": 4800, "batch": 16, "learning_rate": 0.01, "rampup": 160, "log_every": 320},
    }
    edm.train(tiny_config("builtin:fashion-mnist", settings), tmp_path)
    losses = [record["loss"] for record in read_lines(tmp_path / "metrics.jsonl")]
    assert np.mean(losses[-3:]) < 0.7 * losses[0]
