"""What release 0.1.0 stored opens, resumes, and gives what it gave then. write.py made the files."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.main import main
from tests.compatibility.helpers import assert_same_samples, enter_archive, read_json_lines
from tests.helpers import contents, flat_weights, relative_error
from tests.released import cases


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """That release's results. Its files are in the working directory."""
    return enter_archive(Path(__file__).with_name("files.zip"), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_model_opens_and_samples_as_it_did(expected, name):
    model = cases.load(name)
    assert model.images_seen == 24 and model.fingerprint == expected[f"{name} fingerprint"]
    assert model.space.class_names == tuple(expected[f"{name} classes"])
    assert_same_samples(cases.draw(model), expected[f"{name} samples"])
    model.save("again")
    again = edm.load("again", backbone=cases.RUNS[name][2])
    assert (again.fingerprint, again.space, again.config) == (model.fingerprint, model.space, model.config)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in cases.RUNS if name not in cases.MISREAD])
def test_a_run_resumes_to_the_same_weights_with_the_classes_that_it_recorded(expected, name, capsys):
    model = cases.train(name, f"runs/{name}")
    assert relative_error(flat_weights(model), expected[f"{name} finished"]) < 1e-4
    assert "it had sweep." not in capsys.readouterr().err
    assert model.space.class_names == tuple(expected[f"{name} classes"])
    assert [record["images"] for record in read_json_lines(f"runs/{name}/metrics.jsonl")] == [8, 16, 24, 32, 40, 48]
    # Its files are now today's, and must open too.
    assert cases.train(name, f"runs/{name}").fingerprint == cases.load(name).fingerprint == model.fingerprint


def test_stored_averages_mix_as_they_did(expected):
    kernel = edm.with_ema(edm.load("runs/muon"), 0.07).tensors["params/backbone/in_conv/kernel"]
    np.testing.assert_allclose(kernel, expected["average"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "muon"])
def test_tuned_samplers_and_statistics_give_what_they_gave(expected, name):
    model = cases.load(name)
    assert_same_samples(edm.generate(model, range(4), tuned=f"runs/{name}/tuned-3.json"), expected[f"{name} tuned"])
    for reference in (f"statistics-{name}.npz", f"data/{cases.RUNS[name][0]}"):
        score = edm.evaluate(model, {"evaluate.reference": reference})
        assert score.value == pytest.approx(expected[f"{name} score"], rel=1e-3)


def test_a_sweep_scores_only_its_new_points(expected):
    earlier = [record["value"] for record in read_json_lines("sweep/results-0.jsonl")]
    edm.sweep("runs/adam", {"data.source": "data/photos", "sweep.rho": [3, 7, 9]}, "sweep")
    rows = list(csv.DictReader(Path("sweep/results.csv").read_text().splitlines()))
    new_records = read_json_lines("sweep/results-0.jsonl")[len(earlier) :]
    assert [record["axes"] for record in new_records] == [{"rho": 9}]
    assert [float(row["value"]) for row in rows][:2] == earlier and len(rows) == 3


def test_a_folder_of_samples_takes_more_seeds(expected):
    assert main(["--mode=sample", "--model=runs/adam", "--seeds=2-3", "--out=samples"]) == 0
    assert_same_samples(edm.read_dataset("samples").images, expected["adam samples"])
    assert json.loads(Path("samples/samples.json").read_text())["model"] == expected["adam fingerprint"]


def test_prepared_data_holds_its_photographs(expected):
    prepared, photos = edm.read_dataset("data/prepared"), edm.read_dataset("data/photos")
    assert prepared.space == photos.space
    np.testing.assert_equal(prepared.take(np.arange(12)), photos.take(np.arange(12)))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("splits", "outside the training split"), ("profiled", "sRGB"), ("counts", "keep their counts")],
)
def test_a_run_whose_data_was_misread_says_why_it_cannot_resume(expected, name, reason):
    before = contents("runs")
    with pytest.raises(edm.UserError, match=f"misread such data.*{reason}.*model still opens"):
        cases.train(name, f"runs/{name}")
    assert contents("runs") == before


def test_a_truncated_checkpoint_without_a_checksum_is_set_aside(expected):
    shutil.copytree("runs/own/checkpoints/3", "runs/own/checkpoints/4")
    max(Path("runs/own/checkpoints/4").rglob("d/*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    assert relative_error(flat_weights(cases.train("own", "runs/own")), expected["own finished"]) < 1e-4


@pytest.mark.slow
def test_a_snapshot_guides_the_model_that_its_run_ends_with(expected):
    model, early = cases.train("muon", "runs/muon"), edm.load(f"runs/muon/snapshots/{16:012d}")
    options = {"seeds": range(4), "start": "zero"}
    assert_same_samples(edm.generate(model, guidance=0, guide=early, **options), edm.generate(early, **options))
