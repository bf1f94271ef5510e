"""Stored work is reused only while the custom code and the data behind it are unchanged."""

import dataclasses
import hashlib
import json
import runpy
import sys

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data.dataset import Dataset
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.main import main
from edm_jax.models.code_fingerprint import fingerprint_code
from edm_jax.runtime.files import read_lines
from edm_jax.settings.sweep_keys import get_workdir, score_key, workdir_name
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import ROOT, call, contents, pixels, random_model, tiny_config

DATA = pixels(8, 8, 8, 3)
# Each component multiplies by a number of its own, which it reaches in another way.
SOURCE = '''
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import edm_jax as edm

GAINS = {"objective": 1.01}


@jax.jit
def activate(x):
    return 1.02 * nn.silu(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        """A docstring."""
        return activate(nn.Dense(4)(x))  # A comment.


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, c_noise, **conditions):
        return nn.Dense(x.shape[-1])(Block()(x) + c_noise[:, None, None, None])


class Parameterisation(edm.EDM):
    @property
    def gain(self):
        return 1.03

    def coefficients(self, sigma):
        return super().coefficients(self.gain * sigma)


class Objective(edm.Objective):
    def __call__(self, denoise, batch, params):
        return GAINS["objective"] * denoise(batch.clean, batch.share).var(axis=(1, 2, 3))


class Noise:
    def __init__(self, gain):
        self.gain = gain

    def quantile(self, share):
        return self.gain * share


def weight(parameterisation, sigma, gain=1.05):
    return gain / sigma


class Solver(edm.Solver):
    @staticmethod
    def damp(slope):
        return 1.07 * slope

    def step(self, step, x, state):
        return x + (step.t_next - step.t) * self.damp(step.slope(x, step.t)), state


def extract(gain, samples):
    return gain * samples.mean(axis=(1, 2))


def get_metric_value():
    return 1.09 if "a" in {"a", "b", "c", "d"} else 0


class Metric(edm.Metric):
    def update(self, samples, features):
        pass

    def result(self):
        return {"constant": get_metric_value()}


COMPONENTS = {
    "diffusion.objective": Objective(),
    "network.architecture": Backbone(),
    "diffusion.parameterisation": Parameterisation(),
    "diffusion.noise": Noise(1.04),
    "diffusion.loss_weight": weight,
    "train.optimiser": optax.adam(optax.cosine_decay_schedule(1.06, 10)),
    "sampler.solver": Solver(),
    "evaluate.extractor": functools.partial(extract, jnp.array(1.08)),
    "evaluate.metrics": Metric,
}
'''
KEYS = (
    *("diffusion.objective", "network.architecture", "diffusion.parameterisation", "diffusion.noise"),
    *("diffusion.loss_weight", "train.optimiser", "sampler.solver", "evaluate.extractor", "evaluate.metrics"),
)
EDITS = {key: (f"1.0{index}", "1.5") for index, key in enumerate(KEYS, 1)}


@pytest.fixture
def load_components(tmp_path):
    """Runs the source as a config file is run, after one replacement in it."""

    def load_components(old="", new=""):
        assert old in SOURCE
        (tmp_path / "components.py").write_text(SOURCE.replace(old, new))
        return runpy.run_path(str(tmp_path / "components.py"))["COMPONENTS"]

    return load_components


def list_changed_components(before, after):
    return [key for key in KEYS if fingerprint_code(before[key]) != fingerprint_code(after[key])]


@pytest.mark.parametrize("key", KEYS)
def test_an_edit_changes_the_fingerprint_of_its_component_alone(load_components, key):
    assert list_changed_components(load_components(), load_components(*EDITS[key])) == [key]


@pytest.mark.parametrize("edit", [("A docstring", "Another"), ("A comment", "Another"), ("GAINS =", "\n\nGAINS =")])
def test_comments_and_line_numbers_change_no_fingerprint(load_components, edit):
    assert list_changed_components(load_components(), load_components(*edit)) == []


@pytest.mark.parametrize(
    "source",
    [
        "import edited_helpers\ndef f(): return edited_helpers.get_gain()",
        "def f():\n    from edited_helpers import get_gain\n    return get_gain()",
        "import edited_helpers, jax\nf = jax.custom_vjp(lambda x: x)\nf.defvjp(None, edited_helpers.get_gain)",
    ],
)
def test_a_fingerprint_covers_imported_modules(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def fingerprint(gain, unused):
        (tmp_path / "edited_helpers.py").write_text(f"UNUSED = {unused}\ndef get_gain(): return {gain}")
        (tmp_path / "main.py").write_text(source)
        try:
            return fingerprint_code(runpy.run_path(str(tmp_path / "main.py"))["f"])
        finally:
            del sys.modules["edited_helpers"]

    assert fingerprint(1, 0) == fingerprint(1, 1) != fingerprint(2, 0)


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process(load_components, tmp_path):
    expected = fingerprint_code(*load_components().values())
    script = "from edm_jax.models.code_fingerprint import *\nfrom components import COMPONENTS\n"
    script = f"import sys; sys.path.append({str(tmp_path)!r})\n{script}print(fingerprint_code(*COMPONENTS.values()))"
    assert call(sys.executable, "-c", script, cwd=ROOT).strip() == expected


@pytest.mark.parametrize("key", KEYS[:6])
def test_an_edited_training_component_gets_another_workdir(load_components, tmp_path, key):
    def get_path(*edit):
        return get_workdir(tmp_path, tiny_config("", {key: load_components(*edit)[key]}), {"seed": 0}, None)

    assert get_path() == get_path() != get_path(*EDITS[key])


def test_a_released_workdir_is_reused_until_its_code_is_edited(load_components, tmp_path):
    key = "network.architecture"
    original, edited = (tiny_config("", {key: load_components(*edit)[key]}) for edit in ((), EDITS[key]))
    (released := tmp_path / "runs" / workdir_name(original, {}, None)).mkdir(parents=True)
    (released / "run.json").touch()
    is_reused = [get_workdir(tmp_path, config, {}, None) == released for config in (original, edited, original)]
    assert is_reused == [True, False, True]


@pytest.mark.parametrize("key", ["network.architecture", pytest.param("evaluate.metrics", marks=pytest.mark.slow)])
def test_a_sweep_scores_a_model_again_after_an_edit(load_components, tmp_path, key):
    def sweep(*edit):
        component = {key: load_components(*edit)[key]}
        model = random_model({"network.architecture": Pointwise()}, component)
        [row] = edm.sweep(model, {}, tmp_path / "sweep", data=DATA).rows
        return row["value"], row.get("constant")

    assert sweep() == sweep() != sweep(*EDITS[key])
    assert len(read_lines(tmp_path / "sweep/results-0.jsonl")) == 2


@pytest.mark.parametrize("key", ["diffusion.parameterisation", "sampler.solver", "evaluate.extractor"])
def test_an_edited_component_gets_another_score_key(load_components, key):
    def get_key(*edit):
        model = random_model({"network.architecture": Pointwise()}, {key: load_components(*edit)[key]})
        scorer = EnsembleScorer(edm.read_dataset(DATA), "data", 2)
        return score_key(model, model.config, scorer, range(8))

    assert get_key() == get_key() != get_key(*EDITS[key])


@pytest.mark.slow
def test_resuming_rejects_an_edited_backbone_and_accepts_a_refactored_one(load_components, tmp_path):
    def train(images, *edit):
        backbone = load_components(*edit)["network.architecture"]
        return train_briefly(DATA, tmp_path / "run", {"train.images": images}, backbone=backbone)

    train(8)
    before = contents(tmp_path / "run")
    with pytest.raises(edm.UserError, match="a backbone whose code has since been edited"):
        train(16, *EDITS["network.architecture"])
    assert contents(tmp_path / "run") == before
    assert train(16, "return 1.02 *", "gain = 1.02\n    return gain *").images_seen == 16


@pytest.mark.slow
def test_a_finished_run_is_scored_again_after_its_metric_is_edited(load_components, tmp_path):
    for edit in ((), (), EDITS["evaluate.metrics"]):
        settings = {"evaluate": {"after_training": True, "metrics": [load_components(*edit)["evaluate.metrics"]]}}
        train_briefly(DATA, tmp_path / "run", settings)
    assert [line["metrics"]["constant"] for line in read_lines(tmp_path / "run/scores.jsonl")] == [1.09, 1.5]


@pytest.fixture(scope="module")
def small_model():
    return random_model({"network.architecture": Pointwise()})


def test_a_sweep_looks_for_copies_again_when_the_training_data_changes(small_model, tmp_path):
    np.save(tmp_path / "reference.npy", DATA)
    settings = {"data.source": tmp_path / "training.npy", "evaluate.reference": tmp_path / "reference.npy"}

    def get_copy_rate(training_images):
        np.save(tmp_path / "training.npy", training_images)
        return edm.sweep(small_model, settings, tmp_path / "sweep").rows[0]["copies"]

    assert get_copy_rate(pixels(8, 8, 8, 3, seed=1)) < 0.5
    assert get_copy_rate(edm.generate(small_model, range(8))) == 1


@pytest.mark.slow
def test_a_sweep_scores_ensembles_again_when_only_the_labels_change(small_model, tmp_path):
    settings = {"evaluate.members": 2}
    for labels in (["cat", "dog"] * 4, ["dog", "cat"] * 4):
        data = {"images": DATA, "labels": labels}
        [row] = edm.sweep(small_model, settings, tmp_path, data=data).rows
        assert row["value"] == edm.evaluate(small_model, settings, data).value


@pytest.mark.slow
def test_ensemble_scoring_reads_each_example_once(small_model, monkeypatch):
    read_indices, take = [], Dataset.take
    monkeypatch.setattr(Dataset, "take", lambda self, indices: read_indices.extend(indices) or take(self, indices))
    edm.evaluate(small_model, {"evaluate.members": 4}, {"images": DATA[:2], "labels": ["cat", "dog"]})
    assert sorted(read_indices) == [0, 1]


def test_a_version_1_score_with_explicit_float32_is_reused(small_model, tmp_path):
    model = small_model
    settings = {"precision": "float32", "sampler.steps": 3}
    score = edm.evaluate(model, settings, DATA)
    # The key as release 0.1.0 computed it.
    recipe = {"model": model.fingerprint} | settings
    facts = [recipe, ["pixels", "none", edm.read_dataset(DATA).fingerprint], [0, 8]]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
    record = dataclasses.replace(score, value=123.0).record() | {"version": 1, "key": key, "axes": {}, "images": 0}
    (tmp_path / "results-0.jsonl").write_text(json.dumps(record) + "\n")
    for _ in range(2):
        assert [row["value"] for row in edm.sweep(model, settings, tmp_path, data=DATA).rows] == [123]
    assert read_lines(tmp_path / "results-0.jsonl") == [json.loads(json.dumps(record))]


@pytest.mark.slow
def test_a_sweep_trains_again_after_its_backbone_is_edited(load_components, tmp_path):
    def sweep(*edit):
        settings = {"network.architecture": load_components(*edit)["network.architecture"], "sweep.seed": [0]}
        config = tiny_config("", settings, {"train": {"images": 8, "dropout": 0}})
        return edm.sweep(None, config, tmp_path / "sweep", data=DATA).rows[0]["value"]

    assert sweep() == sweep() != sweep(*EDITS["network.architecture"])
    assert len(list(tmp_path.glob("sweep/runs/*"))) == 2


@pytest.mark.slow
def test_samples_of_an_edited_backbone_do_not_join_earlier_ones(load_components, tmp_path, capsys):
    key, config_path = "network.architecture", tmp_path / "config.py"
    random_model({key: load_components()[key]}).save(tmp_path / "model")
    flags = ["--mode=sample", f"--model={tmp_path / 'model'}", f"--config={config_path}", f"--out={tmp_path / 'out'}"]
    for seed, source, expected_status in [(0, SOURCE, 0), (1, SOURCE, 0), (2, SOURCE.replace(*EDITS[key]), 1)]:
        config_path.write_text(f"{source}\ndef get_config():\n    return {{{key!r}: Backbone()}}\n")
        assert main([*flags, f"--seeds={seed}"]) == expected_status
    assert "made with code = " in capsys.readouterr().err
