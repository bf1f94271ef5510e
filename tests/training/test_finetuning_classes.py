"""Which of a pretrained model's classes a run keeps."""

import dataclasses
import json

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data.conditions import Classes
from edm_jax.settings.models import outline_model
from edm_jax.training.finetuning import with_weights_of
from tests.helpers import pixels, random_model, tiny_config

TABLE = "params/backbone/embedding/classes"
WORDNET_IDS = ["n01440764", "n01443537", "n01484850"]
ONE_STEP = {"train": {"images": 6, "batch": 6, "learning_rate": 1e-6, "rampup": 0, "preview_images": 0}}


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    """An imported DiT whose class names are not in alphabetical order."""
    directory = tmp_path_factory.mktemp("dit")
    settings = {"network": {"architecture": "dit", "depth": 1}, "diffusion.parameterisation": "ddpm"}
    edm.export(random_model(settings, shape=(8, 8, 3), classes=("a", "b", "c")), directory)
    (directory / "id2label.json").unlink(missing_ok=True)
    id2label = {0: "tench, Tinca tinca", 1: "goldfish, Carassius auratus", 2: "great white shark"}
    (directory / "model_index.json").write_text(json.dumps({"id2label": id2label}))
    return edm.load(directory)


def make_data(labels):
    return {"images": pixels(2 * len(labels), 8, 8, 3), "labels": 2 * labels}


def get_initial_table(pretrained, names, **options):
    space = dataclasses.replace(pretrained.space, classes=Classes(tuple(names)))
    return with_weights_of(pretrained, outline_model(tiny_config(), space, pretrained), 0, **options).tensors[TABLE]


@pytest.mark.parametrize(
    ("names", "expected_indices"),
    [
        (["0", "1", "2"], [0, 1, 2]),
        (["0", "2"], [0, 2]),
        (WORDNET_IDS, [0, 1, 2]),
        (["goldfish", "great white shark", "tench"], [1, 2, 0]),
        (["Goldfish", "pike"], [1, None]),
        (["cat", "dog", "owl"], [None] * 3),
    ],
)
def test_known_classes_keep_their_rows_and_new_ones_start_at_zero(dit, names, expected_indices):
    table = dit.tensors[TABLE]
    expected = [0 * table[0] if index is None else table[index] for index in expected_indices]
    np.testing.assert_array_equal(get_initial_table(dit, names), expected)


def test_ids_are_new_classes_for_a_model_trained_here_and_a_resumed_run_is_not_checked(dit):
    assert not get_initial_table(dataclasses.replace(dit, images_seen=100), ["0", "1", "2"]).any()
    assert not get_initial_table(dit, WORDNET_IDS[:2], is_resuming=True).any()


@pytest.mark.parametrize("labels", [[1, 2, 3], WORDNET_IDS[:2]])
def test_ids_that_do_not_correspond_to_the_classes_are_an_error(dit, tmp_path, labels):
    with pytest.raises(edm.UserError, match=r"3 classes \(tench, .* neither indices .* Label the data"):
        edm.train(ONE_STEP, tmp_path, model=dit, data=make_data(labels))


@pytest.mark.parametrize("labels", [["cat", "dog", "owl"], ["goldfish", "pike", "tench"]])
def test_distilling_never_loses_a_class(dit, tmp_path, labels):
    with pytest.raises(edm.UserError, match=r"Distilling would lose .*great white shark"):
        edm.distill(dit, tmp_path, ONE_STEP, data=make_data(labels))


@pytest.mark.slow
def test_distilling_on_wordnet_ids_keeps_the_class_table(dit, tmp_path, capsys):
    settings = ONE_STEP | {"train.optimiser": "adam"}
    distilled = edm.distill(dit, tmp_path, settings, data=make_data(WORDNET_IDS))
    np.testing.assert_allclose(distilled.tensors[TABLE], dit.tensors[TABLE], atol=1e-4)
    assert "n01440764 from tench, n01443537 from goldfish" in capsys.readouterr().err
