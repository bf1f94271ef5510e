"""PyTorch's side: diffusers' networks in channels-last layout, and torch-fidelity's Inception."""

import contextlib
import functools
import sys

import diffusers
import numpy as np
import torch

from benchmarks.cases import DDPM, DITS, VAE
from benchmarks.torch_workloads import (
    DDPM_SIGMAS,
    DEVICE,
    apply_edm_denoiser,
    count_flops,
    make_train_function,
    sample_heun,
    sample_ipndm,
    to_channels_first,
)
from benchmarks.twins import EDM2Twin


class _Padded(torch.nn.Module):
    """Pads odd sizes, as edm_jax does."""

    def __init__(self, unet):
        super().__init__()
        self.unet, self.stride = unet, 2 ** (len(unet.config.block_out_channels) - 1)

    def forward(self, x, c_noise):
        height, width = x.shape[2:]
        if height % self.stride or width % self.stride:
            x = torch.nn.functional.pad(x, (0, -width % self.stride, 0, -height % self.stride))
        return self.unet(x, c_noise, return_dict=False)[0][:, :, :height, :width]


class _FirstClass(torch.nn.Module):
    def __init__(self, dit):
        super().__init__()
        self.dit = dit

    def forward(self, x, c_noise):
        return self.dit(x, c_noise, torch.zeros(len(x), dtype=torch.long, device=x.device), return_dict=False)[0]


def _layout(case):
    return torch.channels_last_3d if len(case.shape) == 4 else torch.channels_last


def _diffusers_unet(case, ours):
    style, levels = ours["style"], range(len(ours["multipliers"]))
    attends = [level in ours["attention_levels"] for level in levels]
    # diffusers attends in all of a level's decoder blocks or in none. DDPM++ does in one, so its twin gets none.
    decoder = [attend and style["attend_in_every_decoder_block"] for attend in reversed(attends)]
    unet = diffusers.UNet2DModel(
        in_channels=case.shape[2],
        out_channels=case.shape[2],
        block_out_channels=[ours["channels"] * multiplier for multiplier in ours["multipliers"]],
        layers_per_block=ours["blocks"],
        down_block_types=["AttnDownBlock2D" if attend else "ResnetDownsampleBlock2D" for attend in attends],
        up_block_types=["AttnUpBlock2D" if attend else "ResnetUpsampleBlock2D" for attend in decoder],
        downsample_type="resnet",
        upsample_type="resnet",
        attention_head_dim=style["head_width"] or None,
        resnet_time_scale_shift="scale_shift" if style["scale_and_shift"] else "default",
        norm_num_groups=min(32, ours["channels"] // 4),
        dropout=0.13,
    )
    return _Padded(unet)


def _twin(case, ours):
    """A U-Net of the same widths and depth, whose FLOPs are checked to be within 5%."""
    fields = ours["fields"] | {"dropout": 0.13}
    if len(case.shape) == 3:
        unet = _diffusers_unet(case, fields | {"style": ours["style"]})
    else:
        unet = EDM2Twin(case.shape, **fields)
    ratio = count_flops(unet.eval(), case.shape) / ours["flops"]
    print(f"  the peer has {ratio:.3f} times the FLOPs", file=sys.stderr)
    if abs(ratio - 1) > 0.05:
        raise SystemExit(f"That is no fair twin of {case.network}.")
    return unet


def _network(case, variant, shared):
    if case.network in DITS:
        unet = _FirstClass(diffusers.DiTTransformer2DModel.from_pretrained(shared["dit"], low_cpu_mem_usage=False))
    elif case.network == "ddpm":
        unet = _Padded(diffusers.UNet2DModel.from_pretrained(DDPM, low_cpu_mem_usage=False))
    else:
        unet = _twin(case, shared["network"])
    unet = unet.to(DEVICE, memory_format=_layout(case)).eval()
    return unet, torch.compile(unet) if "compiled" in variant else unet


def _precision(variant):
    return torch.autocast(DEVICE, torch.bfloat16) if "bfloat16" in variant else contextlib.nullcontext()


def _parts(case, x):
    """On a CPU a larger batch only spills out of the caches, so PyTorch too gets it in parts."""
    most = 32 if case.network == "demo" else 8
    return x.contiguous(memory_format=_layout(case)).split(most if DEVICE == "cpu" else len(x))


def _ddpm_denoiser(network):
    def denoise(x, sigma):
        index = np.interp(np.log(sigma), np.log(DDPM_SIGMAS), np.arange(1000))
        return x - sigma * network(x / (sigma**2 + 1) ** 0.5, torch.full((len(x),), index, device=DEVICE)).float()

    return denoise


def _sample(case, batch, variant, shared):
    plain, network = _network(case, variant, shared)
    noise = torch.randn(batch, *to_channels_first(case.shape), device=DEVICE)
    if case.network == "ddpm":
        denoise = _ddpm_denoiser(network)
        start, outputs = torch.from_numpy(np.load(shared["noise"])[:batch]).permute(0, 3, 1, 2).to(DEVICE), []
        for each in ("eager", variant):
            with torch.inference_mode(), _precision(each):
                outputs.append(sample_heun(_ddpm_denoiser(plain), start, 12).permute(0, 2, 3, 1).cpu().numpy())
        np.save(shared["output"], outputs)
    else:
        denoise = functools.partial(apply_edm_denoiser, network)
    if case.network in DITS:
        x = torch.from_numpy(np.load(shared["noise"])[:1]).permute(0, 3, 1, 2).to(DEVICE)
        with torch.inference_mode():
            output = apply_edm_denoiser(plain, x, 1.0)
        np.save(shared["output"], [output.permute(0, 2, 3, 1).cpu().numpy()])
    solve = {"heun": sample_heun, "ipndm": sample_ipndm}[case.solver]

    def sample():
        with torch.inference_mode(), _precision(variant):
            return [solve(denoise, part, case.steps).cpu() for part in _parts(case, noise)]

    return sample


def _train(case, batch, variant, shared):
    plain, network = _network(case, variant, shared)
    images = torch.rand(batch, *to_channels_first(case.shape), device=DEVICE) * 2 - 1
    train = make_train_function(plain, network, _parts(case, images), torch.bfloat16 if "bfloat16" in variant else None)
    return lambda: train(case.steps)


def _features(case, batch, variant, shared):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    plain = FeatureExtractorInceptionV3("peer", ["2048"], feature_extractor_weights_path=shared["inception"])
    plain = plain.to(DEVICE, memory_format=torch.channels_last).eval()
    network = torch.compile(plain) if "compiled" in variant else plain
    images = torch.from_numpy(np.resize(np.load(shared["images"]), (batch, *case.shape))).permute(0, 3, 1, 2).to(DEVICE)

    @torch.inference_mode()
    def extract():
        return torch.cat([network(part)[0] for part in _parts(case, images)]).cpu()

    np.save(shared["output"], [extract()[:2].numpy()])
    return extract


def _decode(case, batch, variant, shared):
    vae = diffusers.AutoencoderKL.from_pretrained(VAE, low_cpu_mem_usage=False).to(DEVICE, memory_format=_layout(case))
    network = torch.compile(vae.decode) if "compiled" in variant else vae.decode
    latents = torch.from_numpy(np.resize(np.load(shared["noise"]), (batch, *case.shape))).permute(0, 3, 1, 2).to(DEVICE)

    def decode():
        with torch.inference_mode(), _precision(variant):
            return network(latents, return_dict=False)[0].float().cpu()

    np.save(shared["output"], [decode()[:1].permute(0, 2, 3, 1).numpy()])
    return decode


def prepare(case, batch, variant, shared):
    """The function to time, and a description of the devices."""
    torch.backends.cudnn.benchmark = True
    make = {"train": _train, "features": _features, "decode": _decode}.get(case.work, _sample)
    devices = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} threads"
    return make(case, batch, variant, shared), f"torch {torch.__version__}, {devices}"
