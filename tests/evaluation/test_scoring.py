import hashlib
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax import registry
from edm_jax.data.space import DataSpace
from edm_jax.evaluation import extractors, reference
from edm_jax.evaluation.dinov2 import Dinov2
from edm_jax.evaluation.inception import Inception
from edm_jax.main import main
from edm_jax.runtime import platform
from edm_jax.runtime.files import read_lines
from tests.helpers import normal, pixels, random_model, write_images
from tests.snapshots import state_dict_file

PIXELS = {"evaluate.extractor": "pixels"}


def test_103_images_at_batch_32_and_at_batch_1(tmp_path):
    dataset = edm.read_dataset(write_images(tmp_path, 103))
    extractor = extractors.pixel_extractor("", dataset.space)
    expected = dataset.images.reshape(103, -1) / 127.5 - 1
    for batch in (32, 1):
        statistics = reference.dataset_statistics(dataset, extractor, batch)
        assert statistics.count == 103
        np.testing.assert_allclose(statistics.mean, expected.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(statistics.covariance, np.cov(expected.T), atol=1e-6)


def test_a_models_score_is_that_of_its_images_and_records_how_it_was_made(run, photos, tmp_path, capsys):
    workdir = shutil.copytree(run, tmp_path / "run")
    assert main(["--mode=evaluate", f"--model={workdir}", "--config.evaluate.samples=10"]) == 0
    printed = capsys.readouterr().out
    assert "not comparable with scores of 50,000" in printed and "FID" not in printed
    [record] = read_lines(workdir / "scores.jsonl")
    assert (record["samples"], record["extractor"], record["evaluations"], record["sampler"]["steps"]) == (
        10,
        "pixels",
        5,
        3,
    )

    assert main(["--mode=sample", f"--model={workdir}", "--seeds=0-9", f"--out={tmp_path / 'out'}"]) == 0
    from_files = edm.evaluate_images(tmp_path / "out", PIXELS | {"evaluate.reference": photos})
    assert from_files.samples == 10
    assert (from_files.value, from_files.kernel_value) == pytest.approx((record["value"], record["kernel_value"]))


def test_reference_statistics_are_cached_until_the_data_changes(photos, tmp_path, cache, monkeypatch):
    computed, original = [], reference.dataset_statistics
    monkeypatch.setattr(reference, "dataset_statistics", lambda *a: computed.append(1) or original(*a))
    settings = PIXELS | {"evaluate.reference": shutil.copytree(photos, tmp_path / "copy")}
    assert [edm.evaluate_images(photos, settings).value for _ in range(2)] == pytest.approx([0, 0], abs=1e-5)
    assert len(computed) == 1
    next((cache / "statistics").iterdir()).write_text("damaged")
    assert edm.evaluate_images(photos, settings).value < 1e-5 and len(computed) == 2
    Image.new("RGB", (8, 8)).save(tmp_path / "copy/cat/000.png")
    assert edm.evaluate_images(photos, settings).value > 1 and len(computed) == 3


def test_statistics_of_another_extractor_or_size_are_refused(photos, tmp_path):
    np.savez(tmp_path / "nvidia.npz", mu=np.zeros(2048), sigma=np.eye(2048))
    with pytest.raises(edm.UserError, match=r"statistics of inception.*cannot be compared with pixels"):
        edm.evaluate_images(photos, PIXELS | {"evaluate.reference": tmp_path / "nvidia.npz"})
    with pytest.raises(edm.UserError, match=r"shape \(8, 8, 3\) and the reference images \(9, 9, 3\)"):
        edm.evaluate_images(photos, PIXELS | {"evaluate.reference": write_images(tmp_path / "larger", 2, (9, 9))})


def test_five_channels_name_the_extractor_that_takes_them():
    space = DataSpace((8, 8, 5))
    for name in ("inception", "dinov2"):
        with pytest.raises(edm.UserError, match=r"5 channels.*extractor=pixels"):
            registry.lookup("extractor", name)("", space)
    assert extractors.pixel_extractor("", space).spread(2)(pixels(2, 8, 8, 5)).shape == (2, 320)


def random_inception_file():
    shapes, tensors = jax.eval_shape(Inception().init, jax.random.key(0), pixels(1, 8, 8, 3))["params"], {}
    for name, layer in shapes.items():
        height, width, inputs, outputs = layer["kernel"].shape
        tensors[f"{name}.conv.weight"] = normal(outputs, inputs, height, width) * np.sqrt(2 / (inputs * height * width))
        for part, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{name}.bn.{part}"] = np.full(outputs, value)
    return state_dict_file(tensors)


@pytest.mark.slow
def test_only_the_checked_download_is_called_fid_and_meets_nvidias_statistics(server, monkeypatch, tmp_path):
    (weights := server.folder / "inception.pth").write_bytes(random_inception_file())
    np.savez(server.folder / "reference.npz", mu=np.zeros(2048), sigma=np.zeros((2048, 2048)))
    grey, settings = (
        random_model(shape=(8, 8, 1)),
        {"extractor": "inception", "samples": 2, "reference": f"{server.url}/reference.npz"},
    )

    assert "FID" not in extractors.inception_extractor(str(weights), grey.space).metric
    with pytest.raises(edm.UserError, match="cannot be compared"):
        edm.evaluate(grey, {"evaluate": settings | {"weights": weights}})
    monkeypatch.setattr(extractors, "INCEPTION_URL", f"{server.url}/inception.pth")
    with pytest.raises(edm.UserError, match="checksum is wrong"):
        edm.evaluate(grey, {"evaluate": settings})

    monkeypatch.setattr(extractors, "INCEPTION_SHA256", hashlib.sha256(weights.read_bytes()).hexdigest())
    score = edm.evaluate(grey, {"evaluate": settings})
    features = np.float64(extractors.inception_extractor("", grey.space).spread(2)(edm.generate(grey, range(2))))
    assert (score.metric, score.kernel_value, score.comparable) == ("FID", None, False)
    assert score.value == pytest.approx(np.sum(features.mean(0) ** 2) + np.trace(np.cov(features.T)))
    assert server.requests.count("/inception.pth") == 2


@pytest.mark.parametrize(
    "network",
    [Inception(), Dinov2(32, 2, 2), extractors.pixel_extractor("", DataSpace((32, 32, 3))).network.module],
    ids=["inception", "dinov2", "pixels"],
)
def test_extractors_ask_accelerators_for_full_precision(network, monkeypatch):
    monkeypatch.setattr(platform, "name", lambda: "tpu")
    images = pixels(1, 32, 32, 3)
    program = jax.jit(network.apply).lower(jax.eval_shape(network.init, jax.random.key(0), images), images).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot" in line or "stablehlo.convolution" in line]
    assert products and all("HIGHEST" in line for line in products)
