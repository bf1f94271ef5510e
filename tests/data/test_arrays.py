import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edm_jax as edm
from edm_jax.data.space import DataSpace
from edm_jax.main import main
from edm_jax.settings.models import outline_model
from tests.helpers import normal, pixels, tiny_config, tiny_flags

FIELDS = normal(16, 8, 12, 5) * np.float32([3, 3, 1e-4, 50, 0]) + np.float32([280, -5, 0, 1e5, 7])


@pytest.mark.slow
def test_fields_are_measured_and_samples_come_back_in_their_units(tmp_path, capsys):
    np.save(tmp_path / "fields.npy", FIELDS)
    assert main(tiny_flags(tmp_path / "fields.npy", tmp_path / "run", {"evaluate.after_training": True})) == 0
    assert "Measured for each channel: mean 279.92, -4.9216" in capsys.readouterr().err
    model, flat = edm.load(tmp_path / "run"), np.float64(FIELDS).reshape(-1, 5)
    np.testing.assert_allclose(model.space.codec.mean, flat.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(model.space.codec.deviation, flat.std(axis=0), rtol=1e-6)
    # Two draws of 384 varying numbers, each of deviation 0.5, lie about √(384 / 2) apart.
    assert 14 < model.config.sampler.sigma_max < 17

    assert (
        main(["--mode=sample", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'out'}", "--config.sampler.steps=18"])
        == 0
    )
    samples = np.stack([np.load(path) for path in (tmp_path / "out").glob("*.npy")])
    assert samples.shape == (64, 8, 12, 5) and samples.dtype == np.float32 and (samples[..., 4] == 7).all()
    standardised = (np.float64(samples).reshape(-1, 5) - flat.mean(axis=0))[:, :4] / flat.std(axis=0)[:4]
    assert standardised.mean(axis=0) == pytest.approx([0] * 4, abs=0.1)
    assert standardised.std(axis=0) == pytest.approx([1] * 4, abs=0.1)


@pytest.mark.slow
def test_any_size_trains_and_samples_at_that_size(tmp_path):
    size = (9, 13)
    config = tiny_config("", {"network.multipliers": (), "train.images": 8, "train.augment": 0.2})
    model = edm.train(config, tmp_path, data={"images": pixels(8, *size), "labels": list("abababab")})
    assert model.space.class_names == ("a", "b") and edm.generate(model, [0, 1]).shape == (2, *size, 1)


@pytest.mark.parametrize(("size", "levels"), [(8, 2), (28, 3), (32, 3), (64, 4), (128, 5), (256, 6)])
def test_the_network_is_picked_for_the_resolution(size, levels):
    backbone = outline_model(edm.preset("custom"), DataSpace((size, size, 3))).backbone
    assert len(backbone.multipliers) == levels and all(size >> level <= 16 for level in backbone.attention_levels)


@given(st.permutations("nhwc"), st.sampled_from([np.float64, np.float16, np.int16, ">f4"]))
def test_any_stated_order_of_axes_and_any_type_reads_alike(axes, dtype):
    nhwc = pixels(2, 3, 4, 5)
    stored = nhwc.transpose(["nhwc".index(axis) for axis in axes]).astype(dtype)
    np.testing.assert_array_equal(edm.read_dataset(stored, axes="".join(axes).upper()).take([0, 1])["image"], nhwc)


def test_evident_axes_need_no_setting_and_others_are_asked_about():
    assert [edm.read_dataset(normal(*shape)).shape for shape in [(2, 3, 9, 8), (2, 9, 8, 3), (2, 9, 8)]] == [
        (9, 8, 3),
        (9, 8, 3),
        (9, 8, 1),
    ]
    for shape in [(2, 16, 16, 16), (2, 3, 9, 4), (2, 69, 64, 32), (32, 32, 3), (8, 8)]:
        with pytest.raises(edm.UserError, match="Which axis is which"):
            edm.read_dataset(normal(*shape))


def test_files_bring_their_labels_and_npy_is_not_loaded(tmp_path):
    labels = np.arange(16) % 3
    np.savez(tmp_path / "both.npz", X=FIELDS, Y=labels)
    np.save(tmp_path / "fields.npy", FIELDS)
    np.save(tmp_path / "fields.labels.npy", labels)
    packed, mapped = edm.read_dataset(tmp_path / "both.npz"), edm.read_dataset(tmp_path / "fields.npy")
    assert packed.space == mapped.space and mapped.space.classes.counts == (6, 5, 5) and mapped.images is None
    np.testing.assert_equal(packed[7], mapped[7])


def test_bad_arrays_are_named_before_training(tmp_path):
    gaps = FIELDS.copy()
    gaps[11, 2, 3, 4] = np.inf
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    for data, message in [
        (gaps, "example 11 of the array has inf at row 2, column 3, channel 4"),
        (FIELDS[:0], "holds 0"),
        ({"images": FIELDS, "labels": [0, 1]}, "16 examples, and labels of shape"),
        ({"u": FIELDS, "v": FIELDS}, "holds u, v"),
        ({"images": FIELDS, "conditions": FIELDS[:3]}, "16 examples and 3 conditions"),
        (tmp_path / "objects.npy", "not a NumPy file of numbers"),
    ]:
        with pytest.raises(edm.UserError, match=message):
            edm.train(tiny_config(), tmp_path / "run", data=data)


class Pointwise(nn.Module):
    @nn.compact
    def __call__(self, x, c_noise, **conditions):
        level = jnp.broadcast_to(c_noise[:, None, None, None], (*x.shape[:3], 1))
        return nn.Dense(x.shape[-1])(nn.silu(nn.Dense(8)(jnp.concatenate([x, level], axis=-1))))


@pytest.mark.slow
def test_a_users_own_backbone_trains_resumes_and_loads(tmp_path):
    edm.train(tiny_config("", {"train.images": 24}), tmp_path, data=FIELDS, backbone=Pointwise())
    model = edm.train(tiny_config(), tmp_path, data=FIELDS, backbone=Pointwise())
    assert model.parameter_count == 6 * 8 + 8 + 8 * 5 + 5 and model.images_seen == 48
    np.testing.assert_array_equal(edm.generate(edm.load(tmp_path, backbone=Pointwise()), [0]), edm.generate(model, [0]))
    assert edm.evaluate(model, data=FIELDS).value > 0
    with pytest.raises(edm.UserError, match=r"Pointwise.*backbone="):
        edm.load(tmp_path)
