"""Against numbers computed by the official implementations."""

import json
import zlib

import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax import registry
from edm_jax.data.augment import Transform, apply_transform
from edm_jax.models.importers.nvidia_edm2 import edm2_model
from edm_jax.models.importers.nvidia_unet import unet_model
from edm_jax.settings.models import outline_model
from tests.helpers import relative_error

pytestmark = pytest.mark.parity


def reference_weights(shapes, arrays):
    weights = {key.removeprefix("buffer:"): arrays[key] for key in arrays if key.startswith("buffer:")}
    for name, shape in shapes.items():
        z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        weights[name] = np.float32(
            z / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1 * z + (not name.endswith("bias"))
        )
    return weights


def assert_denoises_as_recorded(model, arrays):
    labelled = model.denoiser(arrays["labels"] if model.space.class_names else None)
    cases = {"denoised": labelled, "denoised_no_label": labelled.given(labels=np.full(len(arrays["x"]), -1, np.int32))}
    if "augment" in arrays:
        cases["denoised_augment"] = labelled.given(augment=arrays["augment"])
    for key, denoise in cases.items():
        if key == "denoised" or key in arrays:
            assert relative_error(denoise(arrays["x"], arrays["sigma"]), arrays[key]) < 1e-4, key


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("cifar-cond-ddpmpp-edm", "cifar"),
        ("cifar-uncond-ddpmpp-vp", "ablation:A-vp"),
        ("cifar-uncond-ncsnpp-ve", "ablation:A-ve"),
        ("ffhq-uncond-ncsnpp-edm", "ffhq:ncsnpp"),
        ("imagenet-cond-adm-edm", "imagenet"),
        ("imagenet-cond-edm2-xs", "edm2:xs"),
        ("small-cond-adm-iddpm", None),
    ],
)
def test_full_size_networks(fixtures, name, preset):
    record = json.loads((fixtures / f"reference/networks/{name}.json").read_text())
    arrays = np.load(fixtures / f"reference/networks/{name}.npz")
    weights = reference_weights(record["tensors"], arrays)
    qkv = {key.rsplit(".", 2)[0]: len(weight) for key, weight in weights.items() if key.endswith("qkv.weight")}
    heads = {block: {"num_heads": 1 if "pp" in name else outputs // 192} for block, outputs in qkv.items()}
    convert, parameterisation = (edm2_model, "edm") if "edm2" in name else (unet_model, name.rpartition("-")[2])
    model = convert(weights, heads, registry.lookup("parameterisation", parameterisation)(), arrays["x"].shape[1])
    assert_denoises_as_recorded(model, arrays)
    if preset:
        ours = outline_model(edm.preset(preset), model.space)
        assert ours.backbone.clone(dropout=0, augment_labels=model.backbone.augment_labels) == model.backbone
        assert model.parameter_count + np.size(weights.get("logvar_linear.weight", [])) == record["parameter_count"]


@pytest.mark.parametrize("name", ["adm-iddpm", "ddpmpp-edm", "ddpmpp-vp-no-arguments", "ncsnpp-ve", "edm2"])
def test_snapshots(fixtures, name, tmp_path):
    edm.load(fixtures / f"reference/snapshots/{name}.pkl").save(tmp_path)
    assert_denoises_as_recorded(edm.load(tmp_path), np.load(fixtures / f"reference/snapshots/{name}.npz"))


def test_all_57_samplers(fixtures):
    record, calls = json.loads((fixtures / "reference/samplers.json").read_text()), []
    mixture = edm.GaussianMixtureDenoiser(np.array(record["means"]), record["std"])

    def denoise(x, sigma):
        jax.debug.callback(lambda s: calls.append(s.item()), sigma, ordered=True)
        return mixture(x, sigma)

    assert len(record["cases"]) == 57
    for case in record["cases"]:
        given, snaps = case["settings"], case.get("iddpm_levels")
        name = given.get("discretization", "edm").replace("edm", "karras")
        grid = registry.lookup("grid", name)(
            given["num_steps"],
            **({"rho": given.get("rho", 7)} if name == "karras" else {}),
            parameterisation=edm.IDDPM() if snaps else edm.EDM(),
            schedule=given.get("schedule", "linear"),
            scaling=given.get("scaling", "none"),
            churn=edm.Churn(
                given.get("S_churn", 0), given.get("S_min", 0), given.get("S_max", np.inf), given.get("S_noise", 1)
            ),
        )
        solver = edm.Euler() if given.get("solver") == "euler" else edm.Heun(given.get("alpha", 1.0))
        calls.clear()
        with jax.enable_x64():
            result = np.asarray(edm.sample(denoise, np.array(record["noise"]), grid, solver, key=jax.random.key(0)))
            jax.effects_barrier()
        tolerance = 1e-5 if snaps or name == "iddpm" else 1e-8
        assert relative_error(result, case["result"]) < tolerance, given
        assert relative_error(calls, case["sigmas_evaluated"]) < tolerance, given


def test_augmentation(fixtures):
    arrays = np.load(fixtures / "reference/augment.npz")
    transforms = Transform(*(arrays[name] for name in Transform._fields))
    np.testing.assert_allclose(jax.vmap(Transform.labels)(transforms), arrays["labels"], atol=1e-6)
    assert relative_error(jax.jit(jax.vmap(apply_transform))(arrays["images"], transforms), arrays["augmented"]) < 1e-5


def test_every_kind_of_png_has_the_pixels_that_another_decoder_finds(fixtures):
    import png

    files = sorted((fixtures / "data/png").glob("*.png"))
    dataset = edm.read_dataset(fixtures / "data/png")
    assert len(files) == len(dataset) == 24
    for index, file in enumerate(files):
        _, _, rows, info = png.Reader(bytes=file.read_bytes()).asRGBA()
        rgba = np.array(list(rows)).reshape(32, 32, 4) / (2 ** info["bitdepth"] - 1)
        over_white = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        np.testing.assert_allclose(dataset[index]["image"], over_white, atol=2, err_msg=file.name)


def test_a_rotated_photograph_comes_upright(fixtures):
    upright, rotated = edm.read_dataset(fixtures / "data/exif", resolution=64).images.astype(int)
    # They differ in the digit that is drawn on them.
    assert np.median(np.abs(upright - rotated)) <= 1
