"""Files that commit 81b0755 wrote open, resume, and give the same results. write_archive.py made them."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import edm_jax as edm
from edm_jax.main import main
from tests.compatibility import cases
from tests.compatibility.helpers import assert_same_samples, enter_archive, read_json_lines
from tests.helpers import contents, flat_weights, relative_error


@pytest.fixture
def expected(tmp_path, monkeypatch):
    return enter_archive(Path(__file__).with_name("files.zip"), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", cases.RUNS)
def test_model_opens_and_saves(expected, name):
    model = cases.load_model(name)
    assert model.images_seen == cases.STOPPED_STEP_COUNT * cases.BATCH_SIZE
    assert model.fingerprint == expected[f"{name} fingerprint"]
    assert model.space.class_names == tuple(expected[f"{name} classes"])
    model.save("copy")
    copy = edm.load("copy", backbone=cases.RUNS[name].backbone)
    assert (copy.fingerprint, copy.space, copy.config) == (model.fingerprint, model.space, model.config)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.RUNS)
def test_model_generates_the_same_samples(expected, name):
    assert_same_samples(cases.generate_samples(name, cases.load_model(name)), expected[f"{name} samples"])


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.RESUMABLE_RUNS)
def test_run_resumes_to_the_same_weights(expected, name):
    previous_log = read_json_lines(f"runs/{name}/metrics.jsonl")
    model = cases.train_run(name)
    assert relative_error(flat_weights(model), expected[f"{name} final weights"]) < 1e-4
    log = read_json_lines(f"runs/{name}/metrics.jsonl")
    # A restart from step 0 would reach the same weights, but log other timings.
    assert log[: len(previous_log)] == previous_log
    assert [record["images"] for record in log] == [8, 16, 24, 32, 40, 48]
    # The workdir now has files of the current version, which must open too.
    assert cases.train_run(name).fingerprint == cases.load_model(name).fingerprint == model.fingerprint


def test_post_hoc_ema_gives_the_same_weights(expected):
    model = edm.with_ema(cases.load_model("muon"), 0.07)
    np.testing.assert_allclose(flat_weights(model), expected["post-hoc EMA weights"], atol=1e-6)


@pytest.mark.slow
def test_tuned_sampler_generates_the_same_samples(expected):
    samples = edm.generate(cases.load_model("muon"), range(4), tuned="runs/muon/tuned-3.json")
    assert_same_samples(samples, expected["tuned samples"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [("muon", "reference=statistics.npz"), ("muon", "reference=data/photos"), ("table", "members=4")],
)
def test_evaluation_appends_the_same_score(expected, name, setting):
    assert main(["--mode=evaluate", f"--model=runs/{name}", f"--config.evaluate.{setting}"]) == 0
    stored, appended = read_json_lines(f"runs/{name}/scores.jsonl")
    assert appended["value"] == pytest.approx(stored["value"], rel=1e-3)


@pytest.mark.parametrize("name", cases.SWEEPS)
def test_sweep_is_reused_without_scoring_or_training(expected, name):
    versions = json.dumps([jax.__version__, sys.version_info[:2]])
    if name == "custom" and versions != expected["JAX and Python versions"]:
        pytest.skip("The stored keys hash a solver's jaxpr and a metric's bytecode, which depend on these versions.")
    directory = Path("sweeps", name)

    def read_outputs():
        logs = {path: path.read_bytes() for path in directory.rglob("*.jsonl")}
        return logs, sorted(directory.glob("runs/*/checkpoints/*"))

    stored_outputs, stored_scores = read_outputs(), read_json_lines(directory / "results-0.jsonl")
    result = cases.SWEEPS[name]()
    assert read_outputs() == stored_outputs
    assert [row["value"] for row in result.rows] == [record["value"] for record in stored_scores]
    assert len(pd.read_csv(directory / "results.csv")) == len(stored_scores)


@pytest.mark.slow
def test_png_directory_accepts_more_seeds(expected):
    assert cases.write_sample_directory("muon", "--seeds=2-3") == 0
    assert_same_samples(edm.read_dataset("samples/muon").images, expected["muon samples"][:4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "read_samples"),
    [
        ("netcdf", lambda: xr.load_dataset("samples/netcdf/samples.nc")),
        ("table", lambda: pd.read_csv("samples/table/samples.csv").to_xarray()),
    ],
)
def test_repeated_command_rewrites_the_same_sample_file(expected, name, read_samples):
    stored = read_samples()
    assert cases.write_sample_directory(name) == 0
    xr.testing.assert_allclose(read_samples(), stored, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", cases.SAMPLE_FLAGS)
def test_sample_directory_rejects_another_sampler(expected, name, capsys):
    stored_files = contents("samples")
    assert cases.write_sample_directory(name, "--config.sampler.steps=4") == 1
    assert "sampler.steps" in capsys.readouterr().err
    assert contents("samples") == stored_files


def test_prepared_data_equals_its_source(expected):
    prepared, photos = edm.read_dataset("data/prepared"), edm.read_dataset("data/photos")
    assert prepared.class_names == photos.class_names == ("cat", "dog")
    np.testing.assert_equal((prepared.images, prepared.labels), (photos.images, photos.labels))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("descending_latitude", "Reordered by lat"),
        ("valid_range", "outside the valid range"),
        ("netcdf_splits", "held out: test.nc"),
        ("unsorted_conditions", "matched by file_name"),
        ("decimal_point", "decimal mark"),
        ("tiff_nodata", "no-data"),
        ("filtered_distillation", "normalization is the teacher's"),
    ],
)
def test_run_with_misread_data_says_why_it_cannot_resume(expected, name, reason):
    stored_files = contents("runs")
    with pytest.raises(edm.UserError, match=f"misread such data.*{reason}.*model still opens"):
        cases.train_run(name)
    assert contents("runs") == stored_files


@pytest.mark.slow
def test_run_with_an_uncertain_layout_and_a_new_resize_method_resumes_as_it_was(expected, capsys):
    case = cases.RUNS["ambiguous_axes"]
    config = edm.make_config(cases.make_run_config(case), {"data.resize": "adm"})
    model = edm.train(config, "runs/ambiguous_axes", backbone=case.backbone)
    assert "Resuming from the checkpoint at 24 images" in capsys.readouterr().err
    assert model.space.shape == (12, 40, 1)
    assert model.config.data.resize == "lanczos"
