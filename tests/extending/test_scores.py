"""A user's own solver, extractor and metric in scores and sweeps, and sweeps over models and over training."""

import csv
import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from scipy import linalg

import edm_jax as edm
from edm_jax.evaluation.scoring import Scorer
from edm_jax.main import main
from edm_jax.runtime.files import read_lines
from tests.extending import ideas
from tests.gaussian import Pointwise
from tests.helpers import as_flags, normal, pixels, random_model, tiny_config, write_images

DATA = pixels(24, 8, 8, 3)
FIELDS = {"data": 280 + normal(16, 8, 8, 1), "validation": 280 + normal(4, 8, 8, 1, seed=1)}
BRIEF = tiny_config("", {"network.architecture": Pointwise(), "train": {"images": 16, "dropout": 0}})


def test_an_extractor_a_solver_and_a_metric_give_numpys_figures(model):
    score = edm.evaluate(model, data=DATA, sampler=ideas.Damped(), extractor=ideas.colours, metrics=[ideas.Brightness])
    samples = edm.generate(model, range(8), solver="euler")
    drawn, real = samples.mean(axis=(1, 2)), DATA.mean(axis=(1, 2))
    gap, a, b = np.linalg.norm(drawn.mean(0) - real.mean(0)), np.cov(drawn.T), np.cov(real.T)
    assert score.value == pytest.approx(gap**2 + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real), rel=1e-4)
    assert (score.metrics["brightness"], score.metrics["gap"]) == pytest.approx((samples.mean(), gap), rel=1e-4)
    assert (score.metric, score.sampler["solver"], score.evaluations) == ("Fréchet distance in colours", "<Damped>", 3)


def test_a_sweep_scores_own_samplers_again_only_when_they_change(model, tmp_path, monkeypatch):
    scored, original = [], Scorer.score_model
    monkeypatch.setattr(Scorer, "score_model", lambda s, *more: scored.append(1) or original(s, *more))

    def values(share, power=1):
        samplers = {"mine": edm.FixedSampler(edm.karras_grid(3), ideas.Damped(share)), "euler": {"solver": "euler"}}
        result = edm.sweep(
            model, {}, tmp_path, data=DATA, samplers=samplers, extractor=lambda x: ideas.colours(x) * power
        )
        return [row["value"] for row in result.rows]

    mine, euler = values(1.0)
    assert mine == pytest.approx(euler) and values(1.0) == [mine, euler] and len(scored) == 2
    assert values(0.9)[0] != pytest.approx(mine) and len(scored) == 3
    assert values(1.0, 2) == pytest.approx([4 * mine, 4 * euler], rel=1e-4)


def test_several_models_make_one_table_in_three_forms(model, photos, tmp_path):
    models = {"a_1 & <b>|": model, r"\input{x} 50%": random_model(seed=1)}
    result = edm.sweep(models, {"data.source": photos, "sweep.repeats": 2}, tmp_path)
    markdown, latex = ((tmp_path / f"summary.{suffix}").read_text().splitlines() for suffix in ("md", "tex"))
    rows = list(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))
    for index, (name, each) in enumerate(models.items()):
        scores = [edm.evaluate(each, {"data.source": photos, "evaluate.first_seed": seed}) for seed in (0, 8)]
        mean, deviation = np.mean([s.value for s in scores]), np.std([s.value for s in scores], ddof=1)
        assert (rows[index]["model"], float(rows[index]["mean"])) == (name, pytest.approx(mean))
        assert float(rows[index]["recall"]) == pytest.approx(np.mean([s.metrics["recall"] for s in scores]))
        assert f"| {mean:.4g} ± {deviation:.2g} |" in markdown[2 + index]
        assert rf"& {mean:.4g} $\pm$ {deviation:.2g} &" in latex[4 + index]
    assert markdown[2].startswith(r"| a\_1 \& \<b\>\| |") and latex[5].startswith(r"\textbackslash{}input\{x\} 50\% &")
    assert result.best["model"] in models and Image.open(tmp_path / "sweep.png").width > 500


def test_the_command_line_sweeps_several_models(run, tmp_path, capsys):
    models = [run, run / f"snapshots/{24:012d}"]
    flags = [f"--model={model}" for model in models]
    assert main(["--mode=sweep", *flags, f"--out={tmp_path}"]) == 0
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert [(r["model"], float(r["value"])) for r in rows] == [
        (str(m), edm.evaluate(edm.load(m)).value) for m in models
    ]
    assert main(["--mode=sample", *flags]) == 1 and "takes one --model" in capsys.readouterr().err


@pytest.mark.slow
def test_jobs_share_the_runs_of_a_sweep_over_training(tmp_path, capsys):
    runs = [{"name": "EDM"}, {"name": "Huber", "diffusion.objective": ideas.Huber()}]
    config, out = edm.make_config(BRIEF, {"sweep": {"runs": runs, "seed": [0, 1], "jobs": 2}}), tmp_path / "sweep"
    assert edm.sweep(None, config, out, **FIELDS).missing == 2 and len(list(out.glob("runs/*"))) == 2
    result = edm.sweep(None, edm.make_config(config, {"sweep.job": 1}), out, **FIELDS)
    assert result.missing == 0 and [(row["run"], row["seed_ranges"]) for row in result.summary] == [
        ("EDM", 2),
        ("Huber", 2),
    ]

    alone = edm.train(edm.make_config(BRIEF, {"seed": 1}), tmp_path / "alone", objective=ideas.Huber(), **FIELDS)
    assert result.rows[3]["value"] == edm.evaluate(alone, data=FIELDS["data"]).value
    assert result.rows[3]["validation_loss"] == read_lines(tmp_path / "alone/metrics.jsonl")[-1]["validation_loss"]

    capsys.readouterr()
    assert edm.sweep(None, config, out, **FIELDS).rows == result.rows and "Fréchet" not in capsys.readouterr().err
    # Another rate is another run, and never the finished one's score.
    faster = edm.sweep(None, edm.make_config(config, {"train.learning_rate": 0.1}), out, **FIELDS)
    assert faster.rows[0]["value"] != result.rows[0]["value"] and len(list(out.glob("runs/*"))) == 6


@pytest.mark.slow
def test_table_2_trains_the_ablations_presets(photos, tmp_path):
    small = {"data.source": photos, "data.resolution": 8, "network.channels": 4, "network.blocks": 1}
    small |= {
        "network.multipliers": 1,
        "train.images": 1,
        "train.batch": 2,
        "train.preview_images": 0,
        "sampler.steps": 2,
    }
    small |= {"evaluate.extractor": "pixels", "evaluate.samples": 4, "sweep.jobs": 24, "sweep.job": 15}
    assert main(["--mode=sweep", "--config=sweeps/table2", f"--out={tmp_path}", *as_flags(small)]) == 0
    [trained] = tmp_path.glob("runs/D-ve-data.labels-False-*")
    assert edm.load(trained).config.diffusion == edm.preset("ablation:D-ve").diffusion
    assert json.loads((tmp_path / "best.json").read_text())["missing"] == 23 * 3


def test_table_2_has_every_ablation():
    table = edm.preset("sweeps/table2")
    assert len(table.sweep.runs) == 12
    for run in table.sweep.runs:
        changes = {key: value for key, value in run.items() if key != "name"}
        assert edm.make_config(edm.preset("cifar"), changes) == edm.preset(f"ablation:{run['name']}")


def test_models_of_different_data_are_compared_with_the_same(run, model, photos, tmp_path):
    other = dataclasses.replace(model, config=tiny_config(write_images(tmp_path / "other", seed=1)))
    values = [row["value"] for row in edm.sweep([model, run, other], {}, tmp_path / "sweep").rows]
    assert values[0] == values[2] == edm.evaluate(model, data=photos).value
