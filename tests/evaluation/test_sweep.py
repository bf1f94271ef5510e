import csv
import json

import jax
import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.evaluation.scoring import Scorer
from edm_jax.main import main
from edm_jax.runtime.files import read_lines
from tests.helpers import finish, start, wait_for, write_images


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def scored(monkeypatch):
    """The settings of each score that is really computed."""
    calls, original = [], Scorer.score_model
    monkeypatch.setattr(
        Scorer, "score_model", lambda s, how, seeds: calls.append(how.described) or original(s, how, seeds)
    )
    return calls


def test_two_snapshots_by_three_seed_ranges(run, tmp_path, capsys):
    assert main(["--mode=sweep", "--config=sweeps/snapshots", f"--model={run}", f"--out={tmp_path}"]) == 0
    rows, summary = table(tmp_path / "results.csv"), table(tmp_path / "summary.csv")
    assert [(row["images"], row["first_seed"]) for row in rows] == [
        (i, s) for i in ("24", "48") for s in ("0", "8", "16")
    ]
    values = np.array([float(row["value"]) for row in rows]).reshape(2, 3)
    assert values[0, 1] == edm.evaluate(edm.load(run / f"snapshots/{24:012d}"), {"evaluate.first_seed": 8}).value
    for row, three in zip(summary, values, strict=True):
        figures = [float(row[name]) for name in ("mean", "deviation", "minimum")]
        assert figures == pytest.approx([three.mean(), three.std(ddof=1), three.min()])
    best = json.loads((tmp_path / "best.json").read_text())["images"]
    assert best == (24, 48)[values.mean(axis=1).argmin()] and f"Best: images {best}" in capsys.readouterr().out
    assert Image.open(tmp_path / "sweep.png").width > 1000


@pytest.mark.slow
def test_a_killed_sweep_repeats_no_finished_point(run, tmp_path, scored):
    flags = [
        "--mode=sweep",
        f"--model={run}",
        f"--out={tmp_path}",
        "--config.sweep.steps=2,3,4",
        "--config.sweep.repeats=2",
    ]
    process, results = start(*flags), tmp_path / "results-0.jsonl"
    wait_for(lambda: len(read_lines(results)) >= 2, process)
    process.kill()
    finish(process)
    done = len(read_lines(results))
    with results.open("a") as file:
        file.write('{"key": "cut sh')
    assert main(flags) == 0
    assert (
        done < 6 and len(scored) == 6 - done and len(read_lines(results)) == len(table(tmp_path / "results.csv")) == 6
    )


def test_jobs_share_the_points_and_changed_data_is_scored_again(run, tmp_path, scored):
    settings = {"sweep": {"rho": [3, 5, 7], "jobs": 2}}
    assert edm.sweep(run, settings, tmp_path).missing == 1
    assert edm.sweep(run, settings | {"sweep.job": 1}, tmp_path).missing == 0
    assert [sampler["rho"] for sampler in scored] == [3, 7, 5]
    edm.sweep(run, settings | {"evaluate.reference": write_images(tmp_path / "other", seed=1)}, tmp_path)
    assert len(scored) == 5


@pytest.mark.slow
def test_one_shape_is_compiled_once(run, tmp_path, caplog):
    settings = {
        "sampler.solver": "unipc",
        "sweep": {"snapshots": "24,48", "steps": [3, 7], "churn": [1, 2], "repeats": 2},
    }
    with jax.log_compiles():
        assert len(edm.sweep(run, settings, tmp_path).rows) == 16
    assert sum(line.startswith("Compiling") and "uint32[2,4]" in line for line in caplog.messages) == 1


def test_names_stay_text(run, tmp_path):
    edm.sweep(run, {"sweep.variants": [{"name": "=1+1"}, {"name": "../$\\x$", "solver": "euler"}]}, tmp_path)
    assert [row["variant"] for row in table(tmp_path / "summary.csv")] == ["'=1+1", "../$\\x$"]


@pytest.mark.parametrize(
    ("name", "points"), [("samplers", 24), ("samplers:ve", 24), ("samplers:ddim", 24), ("churn", 108)]
)
def test_the_presets_plan_their_points(run, tmp_path, name, points):
    # The last of many jobs has nothing to score, and checks every point all the same.
    settings = edm.make_config(edm.preset(f"sweeps/{name}"), {"sweep.jobs": 1000, "sweep.job": 999})
    assert edm.sweep(run, settings, tmp_path).missing == points


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": [3, 0]}, "each a whole number from 1"),
        ({"snapshots": "25"}, "only at 24, 48"),
        ({"sigma_min": [0.01, 500]}, "no range to sample"),
        ({"variants": [{"name": "a", "steps": 2}], "steps": [3]}, "also an axis"),
        ({"steps": range(1, 1001), "repeats": 1000}, "limit"),
        ({"job": 1}, "below sweep.jobs"),
    ],
)
def test_mistakes_are_named_before_any_score(run, tmp_path, scored, settings, message):
    with pytest.raises(edm.UserError, match=message):
        edm.sweep(run, {"sweep": settings}, tmp_path)
    assert not scored
