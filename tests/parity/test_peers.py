"""Against diffusers, torch-fidelity and transformers, with weights from the hub."""

import functools
import hashlib
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.data.space import DataSpace
from edm_jax.evaluation.extractors import dinov2_extractor, inception_extractor
from edm_jax.evaluation.metrics import KernelDistance
from edm_jax.evaluation.reference import reference_from_file
from tests.evaluation.test_distances import reference_of
from tests.helpers import ROOT, channels_first, cli, normal, pixels, relative_error

pytestmark = pytest.mark.parity

DDPM = "hf:google/ddpm-cifar10-32"


@pytest.fixture(scope="module")
def real_images(fixtures):
    return edm.read_dataset(fixtures / "data/cifar10-5k.zip").images


@pytest.mark.heavy
def test_heun_on_the_hubs_ddpm_matches_the_reference(fixtures):
    model, arrays = edm.load(DDPM), np.load(fixtures / "reference/ddpm-cifar10.npz")
    grid = edm.karras_grid(18, parameterisation=model.parameterisation)
    x = edm.sample(model.denoiser(), arrays["noise"][:2], grid, edm.Heun())
    assert np.sqrt(np.mean((x - arrays["heun18"][:2]) ** 2)) < 1e-3


@pytest.mark.heavy
def test_the_tuned_sampler_with_10_evaluations_is_as_accurate_as_heun_with_35(fixtures):
    model, arrays = edm.load(DDPM), np.load(fixtures / "reference/ddpm-cifar10.npz")
    tuned = edm.read_tuned(ROOT / "benchmarks/ddpm-cifar10-10.json", model)
    x = edm.sample(model.denoiser(), arrays["noise"], tuned.grid, tuned.solver)
    ours, heuns = (np.sqrt(np.mean((y - arrays["exact"]) ** 2, axis=(1, 2, 3))).mean() for y in (x, arrays["heun18"]))
    assert tuned.solver.evaluations(len(tuned.grid)) == 10 and ours <= heuns


@pytest.mark.heavy
def test_the_command_line_draws_pictures_as_smooth_as_real_ones(real_images, tmp_path):
    cli("--mode=sample", f"--model={DDPM}", "--seeds=0-3", f"--out={tmp_path}")
    drawn = np.float32([Image.open(tmp_path / f"{seed:06d}.png") for seed in range(4)])
    for measure in (np.std, lambda x: np.abs(np.diff(x, axis=1)).mean()):
        assert measure(drawn) == pytest.approx(measure(np.float32(real_images)), rel=0.35)


@pytest.mark.parametrize(
    ("solver", "peer"),
    [(edm.DPMSolverPP(), "DPMSolverMultistepScheduler"), (edm.UniPC(), "UniPCMultistepScheduler")],
    ids=str,
)
def test_multistep_solvers_match_diffusers(solver, peer):
    import diffusers
    import torch

    scheduler = getattr(diffusers, peer)(prediction_type="sample", use_karras_sigmas=True, final_sigmas_type="zero")
    scheduler.set_timesteps(12)
    sigmas, noise = scheduler.sigmas.double().numpy(), normal(16, 4, seed=1)
    denoise = edm.GaussianMixtureDenoiser(normal(3, 4), 0.3)
    # diffusers keeps x scaled as in VP.
    scales = 1 / np.sqrt(1 + sigmas**2)
    x = torch.from_numpy(noise * sigmas[0] * scales[0])
    for t, sigma, scale in zip(scheduler.timesteps, sigmas, scales, strict=False):
        x = scheduler.step(torch.tensor(np.float64(denoise(x.numpy() / scale, sigma))), t, x).prev_sample
    assert relative_error(edm.sample(denoise, noise, edm.grid_from_levels(sigmas[:-1]), solver), x.numpy()) < 1e-5


def test_ipndm_matches_diffusers():
    """diffusers' version steps x / α along tan θ = σ with fixed weights on its model's history."""
    import diffusers
    import torch

    scheduler = diffusers.IPNDMScheduler()
    scheduler.set_timesteps(12)
    alphas, betas = (values.double().numpy()[1:] for values in (scheduler.alphas, scheduler.betas))
    denoise, noise = edm.GaussianMixtureDenoiser(normal(3, 4), 0.3), normal(16, 4, seed=1)
    x = torch.from_numpy(noise * betas[0])
    scheduler.set_begin_index(1)
    for t, alpha, beta in zip(scheduler.timesteps[1:], alphas, betas, strict=False):
        unscaled, sigma = x.numpy() / alpha, beta / alpha
        slope = (unscaled - np.float64(denoise(unscaled, sigma))) / sigma
        x = scheduler.step(torch.tensor((slope - x.numpy() * beta) / alpha), t, x).prev_sample
    ours = edm.sample(denoise, noise, edm.grid_from_levels((betas / alphas)[:-1]), edm.IPNDM())
    assert relative_error(ours, x.numpy()) < 1e-5


@pytest.mark.parametrize("zipped", [True, False], ids=["zip layout", "flat layout"])
def test_inception_matches_torch_fidelity(real_images, tmp_path, zipped):
    import torch
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    from benchmarks.weights import write_inception_stand_in

    path = write_inception_stand_in(tmp_path / "inception.pth", zipped)
    peer = FeatureExtractorInceptionV3("peer", ["2048"], feature_extractor_weights_path=str(path)).eval()
    images = real_images[::2500] if zipped else pixels(2, 310, 47, 1)
    with torch.no_grad():
        [expected] = peer(channels_first(np.broadcast_to(images, (*images.shape[:3], 3))))
    features = inception_extractor(str(path), DataSpace(images.shape[1:])).spread(len(images))(images)
    assert relative_error(features, expected.numpy()) < 1e-4


def test_dinov2_matches_transformers_with_the_authors_positions_or_as_stored_statistics_were_made(
    real_images, tmp_path
):
    import torch
    import transformers
    from torch.nn.functional import interpolate

    images, space = real_images[::1300], DataSpace((32, 32, 3))
    resized = interpolate(channels_first(images) / 255, 224, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    peer = transformers.AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    plain = peer((resized - mean) / deviation).pooler_output
    token, table = peer.embeddings.position_embeddings.split([1, 37**2], dim=1)
    table = interpolate(table.mT.unflatten(2, (37, 37)), scale_factor=16.1 / 37, mode="bicubic").flatten(2).mT
    peer.embeddings.position_embeddings = torch.nn.Parameter(torch.cat([token, table], dim=1), requires_grad=False)
    official = peer((resized - mean) / deviation).pooler_output

    make = functools.partial(dinov2_extractor, "hf:facebook/dinov2-small")
    extractor = make(space)
    assert extractor.metric == "FD-DINOv2-small"
    assert relative_error(extractor.spread(len(images))(images), official.numpy()) < 1e-4
    digest = hashlib.sha256(
        Path(huggingface_hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")).read_bytes()
    )
    stored = {"mu": np.zeros(384), "sigma": np.eye(384), "count": 2, "extractor": "dinov2", "version": 1}
    np.savez(tmp_path / "stored.npz", **stored, weights=digest.hexdigest()[:16])
    earlier = reference_from_file(str(tmp_path / "stored.npz"), "dinov2", make, space).extractor
    assert relative_error(earlier.spread(len(images))(images), plain.numpy()) < 1e-4


def test_the_kernel_distance_matches_torch_fidelity():
    import torch
    from torch_fidelity.metric_kid import kid_features_to_metric

    a, b = np.float64(normal(200, 64)), 0.2 + np.float64(normal(200, 64, seed=1))
    expected = kid_features_to_metric(
        torch.tensor(a), torch.tensor(b), kid_subsets=1, kid_subset_size=200, verbose=False
    )
    distance = KernelDistance(reference_of(b))
    distance.update(a, a)
    assert distance.result()["pixel kernel distance"] == pytest.approx(
        expected["kernel_inception_distance_mean"], rel=1e-9
    )


def test_precision_and_recall_equal_torch_fidelitys(tmp_path):
    import torch
    from torch_fidelity.metric_prc import prc_features_to_metric

    def features(images):
        return images.reshape(len(images), 7, 4, 7, 4).mean(axis=(2, 4)).reshape(len(images), -1)

    clothes = edm.read_dataset("builtin:fashion-mnist").images
    drawn, real = np.roll(clothes[:1200], 1, axis=1), clothes[500:]
    np.save(tmp_path / "real.npy", real)
    ours = edm.evaluate_images(drawn, {"evaluate": {"extractor": features, "reference": tmp_path / "real.npy"}}).metrics
    theirs = prc_features_to_metric(*(torch.tensor(features(x)) for x in (drawn, real)), verbose=False)
    assert 0.1 < theirs["recall"] < 0.9
    assert (ours["precision"], ours["recall"]) == pytest.approx((theirs["precision"], theirs["recall"]), abs=1e-6)
