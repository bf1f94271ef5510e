import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist

import edm_jax as edm
from edm_jax.data.space import DataSpace
from edm_jax.evaluation.neighbours import PrecisionRecall
from edm_jax.main import main
from tests.evaluation.test_distances import reference_of
from tests.helpers import normal, tiny_config

CLOTHES = edm.read_dataset("builtin:fashion-mnist").images
TRAINING, UNSEEN = CLOTHES[:1500], CLOTHES[3000:3200]


class Memory(nn.Module):
    """Under the plain parameterisation, the ideal denoiser of the training set, or a blur of it."""

    @nn.compact
    def __call__(self, x, sigma):
        return edm.IdealDenoiser(self.get_variable("params", "data"))(
            x, jnp.hypot(sigma, self.get_variable("params", "blur"))
        )


def remembering(images, blur=0.0):
    weights = {"data": images / np.float32(127.5) - 1, "blur": np.float32(blur)}
    config = tiny_config("", {"sampler.steps": 8, "evaluate.samples": 64})
    return edm.Model(
        Memory(), {"params": {"backbone": weights}}, edm.Parameterisation(), DataSpace((28, 28, 1)), config
    )


def score_of(images, training, tmp_path):
    np.save(tmp_path / "training.npy", training)
    return edm.evaluate_images(images, {"evaluate.extractor": "pixels", "data.source": tmp_path / "training.npy"})


@given(st.integers(4, 600), st.integers(4, 600), st.floats(0, 2))
def test_precision_and_recall_equal_their_definition(drawn_count, real_count, shift):
    drawn, real = normal(drawn_count, 3) + np.float32(shift), 0.7 * normal(real_count, 3, seed=1)
    metric = PrecisionRecall(reference_of(real))
    for block in np.array_split(drawn, 2):
        metric.update(block, block)

    def covered(points, centres):
        return (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(axis=1).mean()

    assert metric.result() == {"precision": covered(drawn, real), "recall": covered(real, drawn)}


@pytest.mark.slow
def test_a_model_that_returns_its_training_set_is_copying_and_does_not_win(tmp_path):
    copier, other = remembering(TRAINING), remembering(CLOTHES[1500:3000], blur=5)
    score = edm.evaluate(copier, data=TRAINING)
    assert score.metrics["copies"] == 1 and score.is_copying and "Copying: 100%" in str(score)
    result = edm.sweep({"copier": copier, "other": other}, {}, tmp_path, data=TRAINING)
    assert result.summary[0]["mean"] < result.summary[1]["mean"] and result.best["model"] == "other"
    assert (tmp_path / "summary.md").read_text().count("(copying)") == 1 and "1 of 2 settings copy" in str(result)


def test_the_share_counts_noisy_copies_of_repeated_examples_and_no_new_ones(tmp_path):
    noisy = np.clip(TRAINING[:50] + 4 * normal(50, 28, 28, 1), 0, 255).astype(np.uint8)
    repeated = np.concatenate([np.tile(TRAINING[:20], (12, 1, 1, 1)), TRAINING])
    assert score_of(np.concatenate([noisy, UNSEEN]), repeated, tmp_path).metrics["copies"] == pytest.approx(
        0.2, abs=0.005
    )
    assert not score_of(UNSEEN, TRAINING, tmp_path).is_copying


def test_in_two_dimensions_chance_is_not_copying(tmp_path):
    points = normal(2000, 1, 1, 2)
    np.savez(tmp_path / "points.npz", points[:1000])
    settings = {"evaluate.extractor": "pixels", "data": {"source": tmp_path / "points.npz", "axes": "nhwc"}}
    fresh, copied = (edm.evaluate_images(part, settings) for part in (points[1000:], points[:1000]))
    assert fresh.metrics["copies"] > 0.2 and not fresh.is_copying and copied.is_copying


def test_the_picture_has_each_sample_above_its_nearest_examples(tmp_path):
    np.save(tmp_path / "training.npy", TRAINING)
    np.save(tmp_path / "samples.npy", UNSEEN[:6])
    flags = [f"--images={tmp_path / 'samples.npy'}", f"--config.evaluate.reference={tmp_path / 'training.npy'}"]
    assert (
        main(["--mode=evaluate", *flags, "--config.evaluate.extractor=pixels", f"--out={tmp_path}/scores.jsonl"]) == 0
    )
    picture = np.pad(np.asarray(Image.open(tmp_path / "nearest.png")), (0, 2))
    samples, *neighbours = picture.reshape(4, 30, 6, 30)[:, :28, :, :28].swapaxes(1, 2).reshape(4, 6, -1)
    assert sorted(map(bytes, samples)) == sorted(map(bytes, UNSEEN[:6]))
    flat = TRAINING.reshape(len(TRAINING), -1)
    np.testing.assert_array_equal(neighbours, flat[np.argsort(cdist(samples, flat))[:, :3].T])


def test_scoring_against_held_out_data_does_not_hide_copies(tmp_path):
    np.save(tmp_path / "training.npy", TRAINING)
    assert edm.evaluate(remembering(TRAINING), {"data.source": tmp_path / "training.npy"}, data=UNSEEN).is_copying
