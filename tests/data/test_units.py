"""Arrays come back, and are scored, in their own units and within their own limits."""

import pickle

import flax.linen as nn
import numpy as np
import pytest
from scipy import linalg

import edm_jax as edm
from edm_jax.evaluation import extractors
from edm_jax.main import main
from edm_jax.models.building import initialised
from edm_jax.settings.models import outline_model
from tests.helpers import normal, tiny_config

PIXELS = {"evaluate.extractor": "pixels"}


def untrained(data):
    """Its network gives 0, so it is the exact model of white noise with the data's mean and deviation."""
    return initialised(outline_model(tiny_config("", {"sampler.steps": 18}), edm.read_dataset(data).space))


def test_samples_keep_to_the_limits_of_their_channels():
    z = normal(16, 8, 8, 4)
    data = np.stack([np.clip(z[..., 0], 0, 1), np.exp(2 * z[..., 1]), np.tanh(9 * z[..., 2]), 3 * z[..., 3]], axis=-1)
    samples = edm.generate(untrained(data), range(64)).reshape(-1, 4)
    assert samples.min(axis=0)[:3].tolist() == [0, 0, -1] and samples.max(axis=0)[[0, 2]].tolist() == [1, 1]
    assert samples[:, 1].max() > 10 and samples[:, 3].std() == pytest.approx(3, rel=0.1)
    assert edm.read_dataset(data, resolution=5).space.codec.lowest == (0, 0, -1, None)


@pytest.mark.parametrize(
    ("least", "most", "limits"),
    [
        (-1e-9, 40, (0, None)),
        (-1e-9, 0.02, (0, 1)),
        (-40, 1e-9, (None, 0)),
        (0, 1 + 1e-7, (0, 1)),
        (-1 - 1e-7, 1 + 1e-7, (-1, 1)),
        (0, 100.00001, (0, 100)),
        (0, 254.9999, (0, 255)),
        (-0.01, 40, (None, None)),
        (-1e-9, 1e-9, (-1, 1)),
        (0, 100.1, (0, None)),
    ],
)
def test_rounding_errors_do_not_remove_a_limit(least, most, limits):
    fields = np.clip((most - least) * np.float64(normal(16, 8, 8, 1)), least, most)
    codec = edm.read_dataset(fields).space.codec
    assert (*codec.lowest, *codec.highest) == limits


def test_precipitation_with_one_tiny_negative_value_is_never_negative():
    rain = np.maximum(5 * normal(16, 8, 8, 1), 0)
    rain[3, 2, 1] = -1e-9
    assert edm.read_dataset(rain).space.from_signal(normal(8, 8, 8, 1)).min() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "deviation"), [(1e9, 1), (0, 1e-40), (1e60, 1e58)])
def test_float64_is_standardised_before_it_is_narrowed_and_returned_whole(mean, deviation, tmp_path):
    data = mean + deviation * np.float64(normal(16, 8, 8, 1))
    untrained(data).save(tmp_path)
    model = edm.load(tmp_path)
    standardised = (edm.generate(model, range(64)) - mean) / deviation
    assert (standardised.mean(), standardised.std()) == pytest.approx((0, 1), abs=0.1)
    np.testing.assert_allclose(
        (edm.read_dataset(data, resolution=4).images - mean) / deviation,
        edm.read_dataset(normal(16, 8, 8, 1), resolution=4).images,
        atol=1e-4,
    )
    known = np.eye(8, dtype=bool)
    assert (edm.inpaint(model, data[0], ~known, steps=3)[0][known] == data[0][known]).all()


def frechet(a, b):
    first, second = np.cov(a.T), np.cov(b.T)
    return np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)


def test_every_candidate_is_scored_in_the_references_units(tmp_path, cache):
    fields = 280 + 5 * normal(200, 4, 5, 1)
    np.save(tmp_path / "fields.npy", fields)
    reference = 0.5 * (fields - fields.mean()).reshape(200, -1) / fields.std()
    for candidate in (0 * fields + 1e-3 * normal(200, 4, 5, 1, seed=1), 285 + 10 * normal(200, 4, 5, 1, seed=1)):
        expected = frechet(np.float64(0.5 * (candidate - fields.mean()).reshape(200, -1) / fields.std()), reference)
        settings = PIXELS | {"data.axes": "nhwc", "evaluate.reference": tmp_path / "fields.npy"}
        assert edm.evaluate_images(candidate, settings).value == pytest.approx(expected, rel=1e-3)
        [stored] = (cache / "statistics").iterdir()
        assert edm.evaluate_images(candidate, settings | {"evaluate.reference": stored}).value == pytest.approx(
            expected, rel=1e-3
        )
    assert edm.evaluate_images(0 * fields, settings).value == pytest.approx(20 * 28**2, rel=0.05)


@pytest.mark.slow
def test_our_own_folder_of_arrays_is_scored_as_its_model_is(tmp_path):
    np.save(tmp_path / "fields.npy", 280 + 5 * normal(16, 8, 8, 2))
    (model := untrained(tmp_path / "fields.npy")).save(tmp_path / "model")
    assert main(["--mode=sample", f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'out'}"]) == 0
    settings = PIXELS | {"evaluate.reference": tmp_path / "fields.npy", "evaluate.samples": 64}
    assert edm.evaluate_images(tmp_path / "out", settings).value == pytest.approx(
        edm.evaluate(model, settings).value, rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "metric", "width"), [("inception", "FID", 2048), ("dinov2", "FD-DINOv2", 1024)])
def test_other_programs_reference_files_serve_for_whatever_they_hold(
    photos, tmp_path, monkeypatch, name, metric, width
):
    """The official networks cannot be fetched here, so one stands in whose features are all 0."""

    class Zeros(nn.Module):
        def __call__(self, images):
            return 0.0 * images.reshape(len(images), -1)[:, :1] * np.ones(width, np.float32)

    stand_in = extractors.Extractor(name, "official", metric, "", extractors.Network(Zeros(), {}))
    monkeypatch.setattr(extractors, f"{name}_extractor", lambda weights, form: stand_in)
    held = {
        key: {"mu": np.full(size, 2.0), "sigma": np.eye(size)} for key, size in [("fid", 2048), ("fd_dinov2", 1024)]
    }
    (tmp_path / "edm2.pkl").write_bytes(pickle.dumps({"num_images": 50_000, **held}))
    np.savez(tmp_path / "other.npz", mean=np.full(width, 2.0), cov=np.eye(width), mu_s=np.zeros(3))
    for file in ("edm2.pkl", "other.npz"):
        score = edm.evaluate_images(photos, {"evaluate": {"extractor": name, "reference": tmp_path / file}})
        assert (score.metric, score.value) == (metric, pytest.approx(5 * width))
    with pytest.raises(edm.UserError, match="holds statistics of inception and dinov2"):
        edm.evaluate_images(photos, PIXELS | {"evaluate.reference": tmp_path / "edm2.pkl"})
