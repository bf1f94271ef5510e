"""The branches that only accelerators take, run on a CPU: native convolutions, 16 bits, steps ahead and donation."""

import subprocess
import sys
import threading
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import edm_jax as edm
from edm_jax.runtime import platform
from edm_jax.runtime.files import read_lines
from edm_jax.settings.recipe import recipe_from
from edm_jax.settings.sampling import provenance
from edm_jax.settings.tasks import task_config
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import ROOT, normal, pixels, random_model, relative_error, tiny_config, tiny_flags, wait_for

CARDS = {"H100": ("gpu", 9), "T4": ("gpu", 7), "TPU": ("tpu", 0), "Zen 3": ("cpu", 0), "Zen 5": ("cpu", 0)}
DATA = normal(16, 8, 8, 1)


@pytest.fixture
def pretend(monkeypatch):
    def to_be(card):
        monkeypatch.setattr(platform, "name", lambda: CARDS[card][0])
        monkeypatch.setattr(platform, "compute_capability", lambda: CARDS[card][1])
        monkeypatch.setattr(platform, "processor_has_bfloat16", lambda: card == "Zen 5")

    return to_be


@pytest.mark.parametrize(
    ("card", "training", "sampling"),
    [
        ("H100", "bfloat16", "float16"),
        ("T4", "float32", "float16"),
        ("TPU", "bfloat16", "tensorfloat32"),
        ("Zen 3", "float32", "float32"),
        ("Zen 5", "bfloat16", "float32"),
    ],
)
def test_auto_resolves_to_the_fastest_precision_of_the_device(pretend, card, training, sampling):
    models = [random_model({"network.architecture": name}) for name in ("ddpmpp", "edm2", "dit")]
    narrow = random_model({"precision": "bfloat16"})
    pretend(card)
    for model in models:
        assert (recipe_from(model).precision, provenance(model, model.config)["precision"]) == (training, sampling)
    assert {task_config(task, narrow, {}).precision for task in ("invert", "likelihood")} == {"float32"}


def test_a_processor_without_bfloat16_computes_and_records_float32(pretend):
    model = random_model({"precision": "bfloat16"})
    pretend("Zen 3")
    assert recipe_from(model).precision == provenance(model, model.config)["precision"] == "float32"
    assert model.denoiser().module.precision == "float32"


@pytest.mark.parametrize(
    ("architecture", "precision", "bits"), [("ncsnpp", "bfloat16", 8), ("edm2", "float16", 11), ("dit", "bfloat16", 8)]
)
def test_16_bits_round_the_inner_layers_and_not_the_input(pretend, architecture, precision, bits):
    pretend("TPU")
    model, x = random_model({"network.architecture": architecture}), normal(2, 8, 8, 3)
    narrow, wide = (model.denoiser(precision=p) for p in (precision, "float32"))
    assert 2.0**-bits / 10 < relative_error(narrow(x, 80.0), wide(x, 80.0)) < 2.0**-bits * 30
    [call] = jax.make_jaxpr(narrow)(x, 1.0).eqns
    casts = [e.outvars[0].aval for e in call.params["jaxpr"].eqns if e.primitive.name == "convert_element_type"]
    assert {aval.dtype.name for aval in casts if aval.shape == x.shape} <= {"float32"}
    assert precision in {aval.dtype.name for aval in casts}


def test_a_users_own_layers_get_the_precision_too():
    denoiser, x = edm.Denoiser(Pointwise()), normal(1, 2, 2, 1)
    variables = jax.eval_shape(denoiser.init, jax.random.key(0), x, 1.0, edm.EDM())
    program = jax.jit(denoiser.apply).lower(variables, x, 1.0, edm.EDM()).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_a_sweep_records_the_precision_and_does_not_take_one_for_another(tmp_path):
    model, data = random_model({"network.architecture": "edm2"}), pixels(8, 8, 8, 3)
    wide, narrow = (edm.sweep(model, {"precision": p}, tmp_path, data=data).rows[0] for p in ("auto", "float16"))
    assert (wide["computed_in"], narrow["computed_in"]) == ("float32", "float16")
    assert narrow["value"] == pytest.approx(wide["value"], rel=0.01) and narrow["key"] != wide["key"]


@pytest.mark.slow
def test_with_steps_ahead_a_timed_checkpoint_is_written_once(pretend, tmp_path, monkeypatch):
    pretend("TPU")
    skipped, clock = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])

    def an_hour_passes(event):
        skipped[0] += 3600 * (event.images == 8 * 20)

    train_briefly(DATA, tmp_path, {"train": {"images": 8 * 50, "log_every": 8 * 20}}, callbacks=[an_hour_passes])
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == [29, 50]


def test_steps_go_on_while_a_checkpoint_is_written_and_it_holds_its_own_step(tmp_path, monkeypatch):
    moved_on, original = threading.Event(), ocp.Checkpointer.save

    def save(*arguments, **options):
        assert moved_on.wait(60)
        original(*arguments, **options)

    monkeypatch.setattr(ocp.Checkpointer, "save", save)
    settings = {"train": {"images": 56, "checkpoint_every": 32}}
    whole = train_briefly(DATA, tmp_path, settings, callbacks=[lambda event: event.images == 56 and moved_on.set()])
    (tmp_path / "checkpoints/7").rename(tmp_path / "lost")
    assert train_briefly(DATA, tmp_path, settings).fingerprint == whole.fingerprint


def test_a_write_that_fails_in_the_background_stops_the_run_at_once(tmp_path, monkeypatch):
    def save(*arguments, **options):
        raise OSError("full")

    monkeypatch.setattr(ocp.Checkpointer, "save", save)
    with pytest.raises(edm.UserError, match="Could not write"):
        train_briefly(DATA, tmp_path, {"train": {"images": 10**6, "checkpoint_every": 800, "log_every": 80}})
    assert 800 <= read_lines(tmp_path / "metrics.jsonl")[-1]["images"] < 1600


@pytest.mark.slow
def test_a_run_on_those_branches_learns_alike_and_survives_a_kill(pretend, run, photos, tmp_path, request):
    code = "from edm_jax.runtime import platform; platform.name = lambda: 'tpu'; from edm_jax.main import main; main()"
    settings = {"train.images": 10**9, "train.checkpoint_every": 160, "train.log_every": 80}
    command = [sys.executable, "-c", code, *tiny_flags(photos, tmp_path / "killed", settings)]
    process = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: len(read_lines(tmp_path / "killed/metrics.jsonl")) >= 5, process)
    process.kill()
    assert "in bfloat16" in process.communicate()[1]

    pretend("TPU")
    # JAX keeps the layers as they were traced for one platform, and they round otherwise on the other.
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    images = read_lines(tmp_path / "killed/metrics.jsonl")[-1]["images"] + 80
    config = tiny_config(photos, {"train.images": images})
    assert edm.load(tmp_path / "killed").images_seen >= 160
    assert edm.train(config, tmp_path / "killed").fingerprint == edm.train(config, tmp_path / "whole").fingerprint
    ours, on_cpu = ([line["loss"] for line in read_lines(w / "metrics.jsonl")][:6] for w in (tmp_path / "whole", run))
    np.testing.assert_allclose(ours, on_cpu, rtol=0.01)
