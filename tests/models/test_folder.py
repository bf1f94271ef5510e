import json

import numpy as np
import pytest

import edm_jax as edm
from tests.helpers import contents, flat_weights, random_model


@pytest.mark.parametrize(
    ("architecture", "parameterisation"), [("ddpmpp", "edm"), ("ncsnpp", "vp"), ("adm", "iddpm"), ("ddpm", "ddpm")]
)
def test_a_saved_model_opens_as_it_was(tmp_path, architecture, parameterisation):
    settings = {"network.architecture": architecture, "diffusion.parameterisation": parameterisation}
    model = random_model(settings, {"diffusion.sigma_data": 0.7}, classes=("=1+1", "größe"))
    model.save(tmp_path)
    loaded = edm.load(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "weights.safetensors"]
    assert (loaded.backbone, loaded.space, loaded.config) == (model.backbone, model.space, model.config)
    assert loaded.fingerprint == model.fingerprint
    np.testing.assert_array_equal(flat_weights(loaded), flat_weights(model))


def test_saving_never_replaces_another_model(model, tmp_path):
    model.save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(edm.UserError, match="already holds another model"):
        random_model(seed=1).save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(version=99), "format version 99"),
        (lambda record: record["network"].update(channels=6), "should be"),
        (lambda record: record["network"].update(blocks=10**9), "limit|must be"),
        (lambda record: record.pop("data"), "model.json is damaged"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(model, tmp_path, change, message):
    model.save(tmp_path)
    record = json.loads((tmp_path / "model.json").read_text())
    change(record)
    (tmp_path / "model.json").write_text(json.dumps(record))
    with pytest.raises(edm.UserError, match=message):
        edm.load(tmp_path)


def test_missing_and_truncated_models_are_named(model, tmp_path):
    with pytest.raises(edm.UserError, match="holds no model"):
        edm.load(tmp_path)
    with pytest.raises(edm.UserError, match="does not exist"):
        edm.load(tmp_path / "nowhere")
    model.save(tmp_path)
    weights = tmp_path / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(edm.UserError, match=r"weights.safetensors is damaged"):
        edm.load(tmp_path)
