"""Latent models, with a tiny VAE of random weights. The real one is compared with diffusers among the parity tests."""

import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.data.codecs import Posteriors
from edm_jax.inference.encoding import as_pictures
from edm_jax.models.diffusers.vae import open_vae
from edm_jax.models.importers.nvidia_latents import published_guidance
from edm_jax.training import encoding
from tests.helpers import cli, flat_weights, launch, normal, pixels, relative_error, tiny_config, tiny_flags, write_vae

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    return write_vae(tmp_path_factory.mktemp("latents") / "vae")


@pytest.fixture(scope="module")
def trained(vae, photos):
    return edm.train(tiny_config(photos, {"data.codec": vae, "train.preview_images": 2}), vae.parent / "run")


def raw_moments(vae, images):
    opened = open_vae(str(vae))
    return opened.encoder.apply(opened.variables("encoder"), np.float32(images / 127.5 - 1))


def raw_pixels(vae, codec, signals):
    opened = open_vae(str(vae))
    decoded = opened.decoder.apply(
        opened.variables("decoder"), np.float32((signals - np.array(codec.bias)) / np.array(codec.scale))
    )
    return np.clip(127.5 * decoded + 127.5, 0, 255)


def test_training_sees_draws_from_the_posteriors_at_a_deviation_of_one_half(vae, photos, trained):
    dataset, codec = edm.read_dataset(photos), trained.space.codec
    examples = encoding.encoded(dataset, codec, with_mirrors=True).take(np.arange(48))
    means, deviations = raw_moments(vae, np.concatenate([dataset.images, dataset.images[:, :, ::-1]]))
    assert examples["label"].tolist() == 2 * dataset.labels.tolist()
    keys = jax.random.split(jax.random.key(0), 2000)
    draws = np.asarray(jax.vmap(lambda key: Posteriors.of_signals(2).drawn(examples["image"], key))(keys))
    assert relative_error(draws.mean(axis=0), means * np.array(codec.scale) + np.array(codec.bias)) < 0.05
    assert relative_error(draws.std(axis=0), deviations * np.array(codec.scale)) < 0.03
    own = draws[:, :24].reshape(-1, 2)
    assert own.mean(axis=0) == pytest.approx([0, 0], abs=0.005) and own.std(axis=0) == pytest.approx(
        [0.5, 0.5], rel=0.01
    )


def test_encoding_goes_on_from_the_first_record_that_is_missing_or_damaged(photos, trained, cache, capsys):
    def encode():
        images = encoding.encoded(edm.read_dataset(photos), trained.space.codec).take(np.arange(24))["image"]
        return images, capsys.readouterr().err

    whole, said = encode()
    [file] = (cache / "latents").iterdir()
    content, size = file.read_bytes(), file.stat().st_size // 24
    assert "Encoding 24 images." in said and "Encoding" not in encode()[1]
    for damaged, kept in ((content[: 16 * size + 9], 16), (content[: 9 * size - 1] + b"\xff" + content[9 * size :], 8)):
        file.write_bytes(damaged)
        images, said = encode()
        assert (
            f"Encoding {24 - kept} images, after {kept} that were kept." in said
            and relative_error(images, whole) < 1e-5
        )


def test_samples_and_scores_are_of_the_decoded_pixels(vae, photos, trained):
    model, noise = edm.load(vae.parent / "run"), normal(2, 4, 4, 2)
    signals = edm.sample(model.denoiser("cat"), noise, edm.karras_grid(3))
    drawn = edm.generate(model, labels="cat", noise=noise)
    assert np.abs(drawn - raw_pixels(vae, model.space.codec, signals)).max() < 0.51 and drawn.std() > 10
    assert edm.generate(model, [0], size=(8, 12)).shape == (1, 8, 12, 3)
    settings = {"evaluate": {"extractor": "pixels", "reference": photos}}
    assert edm.evaluate(model).value == pytest.approx(
        edm.evaluate_images(edm.generate(model, range(8)), settings).value
    )


def test_a_model_finds_its_vae_after_a_move_and_takes_no_other(vae, photos, trained, tmp_path):
    shutil.copytree(vae, tmp_path / "here/vae")
    edm.train(tiny_config(photos, {"data.codec": tmp_path / "here/vae"}), tmp_path / "here/run")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    cli("--mode=sample", f"--model={moved / 'run'}", "--seeds=0-1", f"--out={tmp_path / 'out'}")
    assert np.abs(np.int32(Image.open(tmp_path / "out/000001.png")) - edm.generate(trained, range(2))[1]).max() <= 1
    other = {"data.codec": write_vae(tmp_path / "other", seed=1)}
    with pytest.raises(edm.UserError, match="other is not the VAE that this model was trained with"):
        edm.evaluate(trained, other)
    with pytest.raises(edm.UserError, match=r"holds a run with VAE \(data.codec\)"):
        edm.train(tiny_config(photos, other), moved / "run")


def test_editing_takes_and_gives_pixels(vae, trained):
    images, mask, codec = pixels(2, 8, 8, 3), np.zeros((8, 8), bool), trained.space.codec
    mask[:4, 2:6] = True
    painted = edm.inpaint(trained, images, mask, labels="cat", steps=3)
    assert (painted == images)[:, ~mask].all() and (painted != images)[:, mask].mean() > 0.9
    erased = np.where(mask[..., None], np.uint8(0), images)
    assert (edm.inpaint(trained, erased, mask, labels="cat", steps=3) == painted).all()
    means = raw_moments(vae, images)[0] * np.array(codec.scale) + np.array(codec.bias)
    reconstructed = raw_pixels(vae, codec, means)
    assert np.abs(edm.edit(trained, images, 0.003, labels="cat") - reconstructed).mean() < 2
    noise = edm.invert(trained, images, labels="cat", steps=24)
    assert np.abs(edm.generate(trained, noise=noise, labels="cat", steps=24) - reconstructed).mean() < 2
    with pytest.raises(edm.UserError, match="no likelihood"):
        edm.bits_per_dim(trained, images, labels="cat")


def test_observations_are_of_pixels(trained):
    def brightness(images):
        return images.mean(axis=(1, 2, 3))

    free = brightness(edm.generate(trained, range(8), labels="cat"))
    found = brightness(edm.posterior(trained, free.max(), brightness, labels="cat", seeds=range(2)))
    assert np.abs(found - free.max()).max() < 0.2 * np.ptp(free)


def test_distilling_and_fine_tuning_keep_the_latents(trained, tmp_path):
    settings = {"train": {"images": 8, "optimiser": "adam", "preview_images": 0}}
    distilled = edm.distill(
        trained, tmp_path, settings, data={"images": pixels(8, 8, 8, 3), "labels": ["cat", "dog"] * 4}
    )
    assert edm.load(tmp_path).space.codec == distilled.space.codec == trained.space.codec


def test_a_cluster_encodes_and_trains_as_one_process_does(vae, photos, trained, tmp_path):
    launch(*tiny_flags(photos, tmp_path, {"data.codec": vae}))
    assert relative_error(flat_weights(edm.load(tmp_path)), flat_weights(trained)) < 1e-4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.resolution": 7}, "multiples of 2"),
        ({"data.upscale": 2}, "cannot go with data.upscale"),
        ({"train.augment": 0.1}, "cannot go with train.augment"),
        ({"data.latent_scaling": "edm2"}, "is another VAE"),
        ({"data.codec": "nowhere"}, "nowhere has no config.json"),
    ],
)
def test_what_latents_cannot_do_is_refused_before_any_encoding(vae, photos, tmp_path, cache, settings, cause):
    with pytest.raises(edm.UserError, match=cause):
        edm.train(tiny_config(photos, {"data.codec": vae}, settings), tmp_path)
    assert not (cache / "latents").exists()


def test_a_published_snapshot_brings_its_guide(tmp_path):
    assert published_guidance("https://host/a/edm2-img512-xxl-0939524-0.075.pkl") == {
        "sampler.guide": "https://host/a/edm2-img512-m-0268435-0.155.pkl",
        "sampler.guidance": 2.05,
    }
    source, guide = (tmp_path / f"edm2-img512-{size}-2147483-0.025.pkl" for size in ("s", "xs-uncond"))
    assert published_guidance(str(source))["sampler.guide"].startswith("https://nvlabs")
    guide.touch()
    assert published_guidance(str(source)) == {"sampler.guide": str(guide), "sampler.guidance": 1.4}
    assert not published_guidance(str(tmp_path / "edm2-img512-s-2147483-0.130.pkl"))


def test_a_painted_part_joins_the_given_pixels_without_a_step(trained):
    space, signals = trained.space, normal(1, 4, 4, 2)
    decoded = space.codec.decoded(signals)[0]
    shown = np.where(np.arange(8)[:, None] < 4, decoded + 0.5, np.nan)
    [joined] = as_pictures(signals, lambda _: shown, space)
    offsets = (joined - decoded).mean(axis=(0, 2))
    assert offsets[:4] == pytest.approx(0.5) and np.diff(offsets).min() > -0.2 and offsets[-1] < 0.1
