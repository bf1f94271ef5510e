"""Folders that diffusers writes, opened here, and folders written here, sampled by diffusers."""

import dataclasses
import json

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.models.diffusers.files import Config
from edm_jax.models.diffusers.scheduler_import import _BETA_CLASSES, _EDM_CLASSES, _FLOW_CLASSES, read_scheduler
from edm_jax.models.diffusers.vae import open_vae, stated_scaling
from edm_jax.models.latents import Latents
from tests.helpers import (
    channels_first,
    channels_last,
    cli,
    normal,
    random_model,
    relative_error,
    write_vae,
)

pytestmark = pytest.mark.parity

UNET = {
    "sample_size": 8, "block_out_channels": (16, 24), "norm_num_groups": 4, "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}  # fmt: skip
LIKE_ADM = {
    "down_block_types": ("ResnetDownsampleBlock2D", "AttnDownBlock2D"), "resnet_time_scale_shift": "scale_shift",
    "up_block_types": ("AttnUpBlock2D", "ResnetUpsampleBlock2D"), "upsample_type": "resnet", "out_channels": 6,
}  # fmt: skip
LOPSIDED = {"up_block_types": ("UpBlock2D", "AttnUpBlock2D"), "add_attention": False, "time_embedding_dim": 36}


@pytest.fixture
def diffusers():
    import diffusers
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield diffusers


def shaken(network):
    """So that norms' scales and all biases matter."""
    import torch

    for weight in network.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return network.eval()


def their_denoising(network, scheduler, x, step, labels=None):
    """(σ at a step of a scheduler, the clean signal that diffusers then predicts from x)."""
    import diffusers
    import torch

    if hasattr(scheduler, "precondition_inputs"):
        sigma = torch.tensor(float(np.geomspace(0.01, 80, 1000)[step]))
        scaled, time = scheduler.precondition_inputs(channels_first(x), sigma), scheduler.precondition_noise(sigma)
        output = network(scaled, time.expand(len(x)), class_labels=labels).sample
        return float(sigma), channels_last(scheduler.precondition_outputs(channels_first(x), output, sigma))
    time = torch.full((len(x),), step)
    if scheduler.config.get("prediction_type", "flow_prediction") == "flow_prediction":
        t = step / 1000
        output = network(channels_first(x * (1 - t)), time, class_labels=labels).sample
        return t / (1 - t), x * (1 - t) - t * channels_last(output)
    table = {"trained_betas": scheduler.betas.tolist(), "rescale_betas_zero_snr": False}
    (ddim := diffusers.DDIMScheduler.from_config(scheduler.config, clip_sample=False, **table)).set_timesteps(1000)
    scaled = channels_first(x) * ddim.alphas_cumprod[step].sqrt()
    output = network(scaled, time, class_labels=labels).sample[:, : x.shape[-1]]
    sigma = float(1 / ddim.alphas_cumprod[step].double() - 1) ** 0.5
    return sigma, channels_last(ddim.step(output, step, scaled).pred_original_sample)


def assert_denoise_alike(model, network, scheduler, labels=None, their_labels=None, unit=1):
    import torch

    for step in (120, 480, 840):
        x = (1 + step / 300) * normal(2, *model.space.of_signals.shape, seed=step)
        given = labels and torch.tensor(their_labels or labels)
        sigma, expected = their_denoising(network, scheduler, x / unit, step, given)
        assert relative_error(model.denoiser(labels)(x, sigma * unit), expected * unit) < 1e-4


@pytest.mark.parametrize(
    ("network", "scheduler", "dtype", "saving"),
    [
        ({"sample_size": (8, 12)}, {"beta_schedule": "squaredcos_cap_v2"}, "float16", {"variant": "fp16"}),
        ({"num_class_embeds": 3}, {"prediction_type": "sample", "beta_schedule": "sigmoid"}, "bfloat16", {}),
        (LIKE_ADM, {"beta_schedule": "scaled_linear"}, "bfloat16", {"safe_serialization": False}),
        (LOPSIDED, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}, "float32", {"max_shard_size": "99KB"}),
        ({"class_embed_type": "timestep", "num_class_embeds": 3}, "EDMEulerScheduler", "float32", {}),
        ({"num_class_embeds": 3}, "FlowMatchEulerDiscreteScheduler", "float16", {"safe_serialization": False}),
    ],
    ids=["half", "classes", "adm", "lopsided", "edm", "flow"],
)  # fmt: skip
def test_a_pipeline_denoises_as_it_does_in_diffusers(diffusers, tmp_path, network, scheduler, dtype, saving):
    import torch

    unet = shaken(diffusers.UNet2DModel(**UNET | network)).to(getattr(torch, dtype))
    scheduler = getattr(diffusers, scheduler)() if isinstance(scheduler, str) else diffusers.DDPMScheduler(**scheduler)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path, **saving)
    assert_denoise_alike(edm.load(tmp_path), unet.float(), scheduler, [2, 0] if "num_class_embeds" in network else None)


def test_a_checkpoint_of_the_training_script_gives_its_averaged_weights(diffusers, tmp_path):
    from diffusers.training_utils import EMAModel

    unet, last = (shaken(diffusers.UNet2DModel(**UNET)) for _ in range(2))
    checkpoint, scheduler = tmp_path / "checkpoint-500", diffusers.DDPMScheduler(prediction_type="sample")
    EMAModel(unet.parameters(), model_cls=type(unet), model_config=unet.config).save_pretrained(checkpoint / "unet_ema")
    last.save_pretrained(checkpoint / "unet")
    with pytest.raises(edm.UserError, match=r"has no scheduler_config\.json, which says what the network predicts"):
        edm.load(checkpoint)
    diffusers.DDPMPipeline(last, scheduler).save_pretrained(tmp_path)
    assert_denoise_alike(edm.load(checkpoint), unet, scheduler)
    assert edm.load(checkpoint / "unet").fingerprint == edm.load(tmp_path).fingerprint


def test_continuous_timesteps_give_the_samples_of_diffusers(diffusers, tmp_path):
    levels = {"block_out_channels": (16,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = shaken(diffusers.UNet2DModel(**UNET | levels))
    options = {"prediction_type": "v_prediction", "use_karras_sigmas": True, "sigma_min": 0.002, "sigma_max": 700.0}
    scheduler = diffusers.EulerDiscreteScheduler(timestep_type="continuous", **options)
    (pipeline := diffusers.ConsistencyModelPipeline(unet, scheduler)).save_pretrained(tmp_path)
    # The pipeline scales its noise before it sets the timesteps.
    scheduler.set_timesteps(5)
    expected, noise = their_pictures(pipeline, batch_size=2, num_inference_steps=5)
    assert np.abs(edm.generate(edm.load(tmp_path), noise=noise, solver="euler", steps=5) - expected).max() < 0.6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_key_of_the_implemented_schedulers_is_known(diffusers, tmp_path):
    for name in sorted(_BETA_CLASSES - {"", "DPMSolverSDE"} | _EDM_CLASSES | _FLOW_CLASSES):
        getattr(diffusers, f"{name}Scheduler")().save_pretrained(tmp_path)
        parameterisation, _ = read_scheduler(Config.read(tmp_path / "scheduler_config.json"))
        assert type(parameterisation).__name__ == {"EDM": "EDM", "Flo": "Flow"}.get(name[:3], "DDPM")


def their_pictures(pipeline, **options):
    """With the noise that they began from."""
    import torch

    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(**options, generator=torch.Generator().manual_seed(1), output_type="np").images
    network = pipeline.components.get("unet") or pipeline.transformer
    shape = len(images), network.config.in_channels, *[network.config.sample_size] * 2
    return 255 * images, channels_last(torch.randn(shape, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("shares", [True, False], ids=["one embedding", "one a block"])
def test_a_dit_pipeline_denoises_and_draws_as_it_does_in_diffusers(diffusers, tmp_path, shares):
    dit = shaken(diffusers.DiTTransformer2DModel(2, 12, 2, 4, num_layers=2, sample_size=6))
    if shares:
        dit.transformer_blocks[1].norm1.emb.load_state_dict(dit.transformer_blocks[0].norm1.emb.state_dict())
    vae, scheduler = (
        diffusers.AutoencoderKL.from_pretrained(write_vae(tmp_path / "own")),
        diffusers.DDIMScheduler(clip_sample=False),
    )
    pipeline = diffusers.DiTPipeline(dit, vae, scheduler)
    pipeline.save_pretrained(tmp_path / "pipeline")
    model = edm.load(tmp_path / "pipeline")
    assert model.backbone.shares_embedding == shares and model.space.shape == (12, 12, 3)
    assert_denoise_alike(model, dit, scheduler, [207, -1], [207, 1000])

    expected, noise = their_pictures(pipeline, class_labels=[207, 3], guidance_scale=1.5, num_inference_steps=4)
    levels = model.parameterisation.levels[scheduler.timesteps.numpy()]
    ddim = edm.FixedSampler(edm.grid_from_levels(levels), edm.Euler())
    drawn = edm.generate(
        model, labels=[207, 3], noise=noise * np.float32(np.hypot(1, 1 / levels[0])), sampler=ddim, guidance=1.5
    )
    assert np.abs(drawn - expected).max() < 0.6


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("unet/config.json", {"act_fn": "mish"}, "act_fn to 'mish', which is not implemented"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel", "cross_attention_dim": 8}, "conditioned on text"),
        ("unet/config.json", {"down_block_types": ["SkipDownBlock2D"] * 2}, "of the type SkipDownBlock2D"),
        ("unet/config.json", {"in_channels": 6}, "takes 6 channels and gives 3"),
        ("unet/config.json", {"layers_per_block": 2}, r"it has no \w+_blocks\.\d\.resnets\.2"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "laplace"}, "beta_schedule to 'laplace'"),
        ("vqvae/config.json", {"_class_name": "VQModel"}, "to 'VQModel', which is not implemented"),
    ],
)
def test_a_refusal_names_its_cause(diffusers, tmp_path, file, change, cause):
    diffusers.DDPMPipeline(diffusers.UNet2DModel(**UNET), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    with pytest.raises(edm.UserError, match=cause):
        edm.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "shape", "cause"),
    [
        ({}, (8, 8, 3), "does not have this model's network"),
        ({"network.architecture": "adm", "diffusion.parameterisation": "ve"}, (8, 8, 3), "no scheduler for .* ve"),
        ({"network": {"architecture": "ddpm", "multipliers": (1, 1)}}, (7, 8, 3), "a size that 2 divides"),
    ],
)
def test_what_diffusers_cannot_take_is_refused_and_nothing_is_written(tmp_path, settings, shape, cause):
    with pytest.raises(edm.UserError, match=cause):
        edm.export(random_model(settings, shape=shape), tmp_path)
    assert not any(tmp_path.iterdir())


def latent(model, vae):
    """As if the model had learned latents that were shifted and scaled."""
    scaling = stated_scaling(open_vae(str(vae)))._replace(scale=(0.7, 1.3), bias=(0.2, -0.1))
    codec, (height, width, _) = Latents.of(open_vae(str(vae)), str(vae), scaling), model.space.shape
    space = dataclasses.replace(model.space, shape=(2 * height, 2 * width, 3), codec=codec)
    return dataclasses.replace(model, space=space, config=edm.make_config(model.config, {"data.codec": vae}))


@pytest.mark.parametrize(
    ("architecture", "parameterisation", "classes", "is_latent", "pipeline"),
    [
        ("ddpm", "edm", "ab", False, "ConsistencyModelPipeline"),
        ("adm", "v", "", False, "DDPMPipeline"),
        ("ddpm", "flow", "", False, "DDPMPipeline"),
        ("ddpm", "vp", "", True, "LDMPipeline"),
        ("dit", "edm", "ab", True, "DiTPipeline"),
        ("dit", "x0", "ab", False, None),
    ],
)
def test_diffusers_loads_and_samples_an_export(
    diffusers, tmp_path, architecture, parameterisation, classes, is_latent, pipeline
):
    network = {"architecture": architecture, "channels": 16, "multipliers": (2, 4), "attention": (4,)}
    network |= {"depth": 2, "patch": 2} if architecture == "dit" else {}
    settings = {"network": network, "diffusion.parameterisation": parameterisation, "train.augment": 0.1}
    model, folder = random_model(settings, shape=(8, 8, 3 - is_latent), classes=tuple(classes)), tmp_path / "exported"
    model = latent(model, write_vae(tmp_path / "own")) if is_latent else model
    edm.export(model, folder)
    part, kind = ("transformer", "DiTTransformer2DModel") if architecture == "dit" else ("unet", "UNet2DModel")
    config = json.loads((folder / "scheduler/scheduler_config.json").read_text())
    scheduler = getattr(diffusers, config["_class_name"]).from_pretrained(folder / "scheduler")
    labels, unit = [1, 0] if classes else None, 0.5 if is_latent and parameterisation == "edm" else 1
    assert_denoise_alike(model, getattr(diffusers, kind).from_pretrained(folder / part), scheduler, labels, unit=unit)
    back = edm.load(folder)
    assert_denoise_alike(back, getattr(diffusers, kind).from_pretrained(folder / part), scheduler, labels)
    assert (folder / "model_index.json").exists() == bool(pipeline)
    if not pipeline:
        return
    loaded = diffusers.DiffusionPipeline.from_pretrained(folder)
    assert type(loaded).__name__ == pipeline
    # From one step, any scheduler gives the denoiser's own estimate at its first level.
    options = {"guidance_scale": 1} if architecture == "dit" else {"batch_size": 2}
    options |= {"class_labels": labels} if classes else {}
    loaded.scheduler = type(scheduler).from_config(scheduler.config, timestep_spacing="trailing")
    pictures, noise = their_pictures(loaded, num_inference_steps=1, **options)
    first = int(loaded.scheduler.timesteps[0])
    sigma = (
        80
        if "EDM" in config["_class_name"]
        else their_denoising(
            loaded.components[part], scheduler, noise, first, labels and channels_first(np.array([labels]))[0]
        )[0]
    )
    x = noise * unit * (1 + sigma if parameterisation == "flow" else np.hypot(1, sigma))
    expected = model.space.codec.in_units(model.denoiser(labels)(np.float32(x), sigma * unit)).clip(0, 255)
    assert np.abs(pictures - expected).max() < 1 and expected.std() > 20


def run_printed_line(diffusers, printed):
    """Returns the images of the line that `export` printed, with the noise of PyTorch's seed 2."""
    import torch

    loading, _, arguments = printed.partition("Use it with ")[2].splitlines()[0].partition(")(")
    pipeline = eval(f"{loading})", {"diffusers": diffusers})
    torch.manual_seed(2)
    return 255 * eval(f"pipeline(output_type='np', {arguments}", {"pipeline": pipeline}).images


@pytest.mark.parametrize(
    ("architecture", "parameterisation", "classes", "is_latent", "sampler", "sigmas"),
    [
        ("ddpm", "ddpm", "", False, {}, [80, 0.4]),
        ("ddpm", "edm", "ab", False, {"steps": 3, "sigma_mid": 1, "sigma_max": 60}, [60, 2, 0.5]),
        ("dit", "edm", "ab", True, {}, [80, 0.4]),
    ],
)
def test_the_printed_line_of_a_distilled_model_gives_its_own_samples(
    diffusers, tmp_path, capsys, architecture, parameterisation, classes, is_latent, sampler, sigmas
):
    import torch

    settings = {
        "network": {"architecture": architecture, "channels": 16} | ({"depth": 1} if architecture == "dit" else {}),
        "diffusion": {"parameterisation": parameterisation, "objective": "consistency"},
        "sampler": {"solver": "euler", "grid": "consistency", "steps": 2, "sigma_mid": 0.4},
    }
    model = random_model(settings, shape=(8, 8, 3 - is_latent), classes=tuple(classes))
    model = latent(model, write_vae(tmp_path / "vae")) if is_latent else model
    edm.export(model, tmp_path / "exported", {"sampler": sampler})
    actual = run_printed_line(diffusers, capsys.readouterr().err)

    generator, x = torch.Generator().manual_seed(2), 0
    for sigma in sigmas:
        noise = channels_last(torch.randn(1, 3 - is_latent, 8, 8, generator=generator))
        x = model.denoiser([0] if classes else None)(x + sigma * noise, float(sigma))
    expected = model.space.codec.in_units(np.asarray(x)).clip(0, 255)
    assert np.abs(actual - expected).max() < 1 and expected.std() > 20


def test_a_distilled_flow_model_is_exported_for_one_step_from_its_sigma_max(diffusers, tmp_path, capsys):
    settings = {
        "network": {"architecture": "ddpm", "channels": 16},
        "diffusion": {"parameterisation": "flow", "objective": "consistency"},
    }
    edm.export(random_model(settings, classes=()), tmp_path)
    assert "as sampler.steps=1 does, not in 3 steps" in capsys.readouterr().err
    (scheduler := diffusers.DiffusionPipeline.from_pretrained(tmp_path).scheduler).set_timesteps(1)
    assert float(scheduler.sigmas[0]) == pytest.approx(80 / 81)


def test_the_printed_lines_of_a_conditional_unet_give_samples_of_a_named_class(diffusers, tmp_path, capsys):
    import torch

    model = random_model({"network": {"architecture": "ddpm", "channels": 16}}, shape=(4, 4, 3))
    edm.export(model, tmp_path / "exported")
    printed = capsys.readouterr().err
    assert "In class_labels, 0 is 'cat', 1 is 'dog'" in printed
    noise = channels_last(torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(2))).repeat(2, axis=0)
    cat, dog = edm.generate(model, labels=["cat", "dog"], noise=noise, steps=50)
    [actual] = run_printed_line(diffusers, printed)
    assert np.abs(actual - cat).mean() < 1 and np.abs(actual - dog).mean() > 5
    assert edm.load(tmp_path / "exported").space.class_names == ("cat", "dog")


def test_a_ddpm_with_the_hubs_configuration_is_exported_after_fine_tuning_on_classes(diffusers, photos, tmp_path):
    """The network has fewer and narrower levels, as the gradient of the whole one takes a minute to compile."""
    name = "google/ddpm-cifar10-32"
    levels = {key: UNET[key] for key in ("sample_size", "layers_per_block", "down_block_types", "up_block_types")}
    # With one channel in each of the 32 groups, GroupNorm would cancel the embedding.
    unet = diffusers.UNet2DModel.from_config(
        diffusers.UNet2DModel.load_config(name), block_out_channels=(64, 64), **levels
    )
    scheduler = diffusers.DDPMScheduler.from_pretrained(name)
    diffusers.DDPMPipeline(shaken(unet), scheduler).save_pretrained(tmp_path / "pretrained")
    settings = {
        "data.source": photos,
        "train": {"images": 4, "batch": 2, "rampup": 0, "preview_images": 0, "dropout": 0},
    }
    pretrained = edm.load(tmp_path / "pretrained")
    model = edm.train(edm.make_config(settings, {"train.learning_rate": 1e-4}), tmp_path / "run", model=pretrained)
    cli("--mode=export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'exported'}")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "exported")
    assert_denoise_alike(model, pipeline.unet, pipeline.scheduler, [1, 0])
    assert np.abs(model.tensors["params/backbone/embedding/classes"]).min() > 0


@pytest.mark.heavy
def test_edm2s_latent_snapshot_and_the_real_vae_match_their_originals(diffusers, fixtures):
    model, arrays = (
        edm.load(fixtures / "reference/snapshots/edm2-latent.pkl"),
        np.load(fixtures / "reference/snapshots/edm2-latent.npz"),
    )
    space = model.space
    assert relative_error(space.to_signal(arrays["pixels"]), arrays["latent_mean"]) < 1e-4
    assert np.abs(np.int32(space.from_signal(arrays["latent_mean"])) - arrays["decoded"]).max() <= 1
    drawn = edm.generate(model, noise=arrays["noise"], labels=arrays["noise_labels"], steps=4)
    assert np.abs(np.int32(drawn) - arrays["heun4_pixels"]).max() <= 1

    vae, codec = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"), space.codec
    posterior = vae.encode(channels_first(np.float32(arrays["pixels"] / 255))).latent_dist
    deviations = codec.encoder(np.float32(arrays["pixels"] / 127.5 - 1))[..., 1, :]
    assert relative_error(deviations, channels_last(posterior.std)) < 1e-4
    expected = channels_last(vae.decode(posterior.mean).sample)
    assert relative_error(codec.in_units(arrays["latent_mean"]) / 255, expected) < 1e-4
