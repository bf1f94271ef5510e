"""Settings that were ignored, and sweeps that ranked incomparable rows, through the public interface."""

import copy
import json

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.main import main
from edm_jax.runtime.files import read_lines
from tests.gaussian import Pointwise
from tests.helpers import normal, pixels, random_model

POINTWISE = {
    "network.architecture": Pointwise(),
    "train": {"images": 8, "batch": 8, "dropout": 0, "preview_images": 0},
    "sampler.steps": 2,
    "evaluate.samples": 8,
}


def get_warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize("axis", ["network.channels=16,64", "diffusion.parameterisation=v,flow"])
def test_a_structural_axis_with_a_model_is_an_error(run, tmp_path, capsys, axis):
    assert main(["--mode=sweep", f"--model={run}", f"--config.sweep.{axis}", f"--out={tmp_path}"]) == 1
    assert f"{axis.partition('=')[0]} has no effect: the model brings its own" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_another_parameterisation_with_a_model_is_an_error(model, photos, tmp_path):
    config = {"diffusion.parameterisation": "v", "train": POINTWISE["train"]}
    with pytest.raises(edm.UserError, match="brings its own parameterisation"):
        edm.train(config, tmp_path, data=photos, model=model)


def test_p_mean_for_a_ddpm_model_is_an_error_with_the_remedy(photos, tmp_path, capsys):
    random_model({"diffusion.parameterisation": "ddpm"}).save(tmp_path / "ddpm")
    flags = [f"--model={tmp_path / 'ddpm'}", f"--config.data.source={photos}", f"--workdir={tmp_path / 'run'}"]
    assert main([*flags, "--config.diffusion.p_mean=0.5"]) == 1
    assert "p_mean has no effect: σ is drawn from UniformLevel unless diffusion.noise is" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guide": "early"}, "sampler.guide has no effect: sampler.guidance is 1"),
        ({"guidance_max": 2}, "sampler.guidance_max has no effect: sampler.guidance is 1"),
        ({"solver": "euler", "alpha": 0.5}, "sampler.alpha has no effect: sampler.solver is not `heun`"),
        ({"sampler": edm.Euler(), "solver": "heun"}, "`sampler=` replaces `solver=`"),
    ],
)
def test_an_unused_keyword_argument_is_an_error(model, arguments, message):
    with pytest.raises(edm.UserError, match=message):
        edm.generate(model, [0], **arguments)


def test_a_guide_object_without_a_weight_is_an_error(model):
    with pytest.raises(edm.UserError, match=r"sampler\.guide has no effect"):
        edm.generate(model, [0], guide=model)


def test_a_flag_is_an_error_and_a_config_file_one_warning(run, tmp_path, capsys):
    command = ["--mode=sample", f"--model={run}", "--seeds=0", f"--out={tmp_path / 'out'}"]
    assert main([*command, "--config.train.batch=4"]) == 1
    assert "train.batch has no effect" in capsys.readouterr().err and not (tmp_path / "out").exists()

    (tmp_path / "mine.py").write_text(
        "import edm_jax as edm\n"
        "def get_config():\n"
        "    return edm.make_config(edm.preset('custom'), {'train.batch': 4, 'sampler.churn_min': 1})\n"
    )
    assert main([*command, f"--config={tmp_path / 'mine.py'}"]) == 0
    assert get_warnings(capsys) == [
        "Warning: sampler.churn_min has no effect: sampler.churn is 0. "
        "train.batch has no effect: not read by --mode=sample."
    ]


def test_presets_stored_settings_and_disabled_features_are_not_reported(run, tmp_path, capsys):
    flags = ["--config=cifar", "--config.sampler.solver=euler", "--config.sampler.churn_min=0"]
    assert main(["--mode=sample", f"--model={run}", "--seeds=0", f"--out={tmp_path}", *flags]) == 0
    assert not get_warnings(capsys)


def test_a_copy_of_a_config_states_what_the_original_does():
    merged = edm.make_config({"sampler.steps": 5}, copy.deepcopy(edm.preset("custom")))
    assert merged.sampler.steps == 5


@pytest.mark.slow
def test_the_default_warmup_fits_the_run_and_is_kept_on_resuming(tmp_path, capsys):
    config = edm.make_config(POINTWISE, {"train": {"images": 3200, "batch": 32, "log_every": 320}})
    data = pixels(32, 8, 8, 3)
    assert edm.train(config, tmp_path, data=data).config.train.rampup == 160
    rates = [line["learning_rate"] for line in read_lines(tmp_path / "metrics.jsonl")]
    assert rates == pytest.approx([1e-3] * 10) and not get_warnings(capsys)
    assert edm.train(edm.make_config(config, {"train.images": 3520}), tmp_path, data=data).config.train.rampup == 160
    assert edm.preset("cifar").train.rampup == 10_000_000


@pytest.mark.slow
def test_a_warmup_that_outlasts_the_run_is_reported(tmp_path, capsys):
    edm.train(edm.make_config(POINTWISE, {"train.rampup": 800}), tmp_path, data=pixels(8, 8, 8, 3))
    [warning] = get_warnings(capsys)
    assert "train.rampup (800) exceeds train.images (8), so the learning rate reaches only 1% of its peak" in warning


@pytest.mark.slow
def test_an_unused_flag_that_a_run_recorded_does_not_prevent_resuming(photos, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from tests.settings.test_user_cases import POINTWISE\ndef get_config():\n    return POINTWISE\n"
    )
    edm.train(edm.make_config(POINTWISE, {"data.source": photos, "diffusion.gamma": 2}), tmp_path / "run")
    flags = [f"--config={tmp_path / 'mine.py'}", f"--config.data.source={photos}", f"--workdir={tmp_path / 'run'}"]
    capsys.readouterr()
    assert main([*flags, "--config.diffusion.gamma=2"]) == 0
    assert get_warnings(capsys) == ["Warning: diffusion.gamma has no effect: diffusion.loss_weight is not `min_snr`."]


@pytest.mark.slow
def test_runs_on_different_data_share_one_reference(tmp_path):
    sources = [str(tmp_path / name) for name in ("all.npy", "dark.npy")]
    np.save(sources[0], pixels(16, 8, 8, 3))
    np.save(sources[1], pixels(16, 8, 8, 3) // 8)
    config = edm.make_config(POINTWISE, {"evaluate.extractor": "pixels", "sweep.data.source": sources})
    edm.sweep(None, config, tmp_path / "sweep")
    assert [line["reference"] for line in read_lines(tmp_path / "sweep/results-0.jsonl")] == [sources[0]] * 2


def test_runs_at_different_resolutions_are_an_error_before_training(photos, tmp_path):
    settings = {"data.source": photos, "evaluate.extractor": "pixels", "sweep.data.resolution": [4, 8]}
    with pytest.raises(edm.UserError, match="would be scored against different references"):
        edm.sweep(None, edm.make_config(POINTWISE, settings), tmp_path)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_no_model_is_scored_on_examples_that_it_trained_on(tmp_path):
    fields = normal(24, 8, 8, 1)
    for name, part in {"a": fields[:8], "a_val": fields[8:16], "b": fields[4:16], "unseen": fields[16:]}.items():
        np.save(tmp_path / f"{name}.npy", part)
    data = {
        "a": {"source": tmp_path / "a.npy", "validation": tmp_path / "a_val.npy"},
        "b": {"source": tmp_path / "b.npy"},
    }
    models = {name: edm.train(edm.make_config(POINTWISE, {"data": data[name]}), tmp_path / name) for name in data}
    with pytest.raises(edm.UserError, match=r"b was trained on examples of \S+a_val\.npy"):
        edm.sweep(models, {"evaluate.members": 2}, tmp_path / "sweep")
    edm.sweep(models, {"evaluate.members": 2, "evaluate.reference": tmp_path / "unseen.npy"}, tmp_path / "sweep")
    assert json.loads((tmp_path / "sweep/best.json").read_text())["model"] in models
