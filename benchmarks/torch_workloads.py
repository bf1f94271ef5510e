"""The PyTorch train step and samplers that the comparisons share."""

import copy
import itertools
import operator

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DDPM_SIGMAS = np.sqrt(1 / np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)) - 1)
_ADAMS_BASHFORTH = [(1,), (3, -1), (23, -16, 5), (55, -59, 37, -9)]


def to_channels_first(shape):
    """The shape of one example in PyTorch. A series is an image of one row."""
    *size, channels = shape
    return channels, *[1] * (len(size) == 1), *size


def count_flops(network, shape):
    """Of one forward pass on one example. `network` is on the CPU."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network(torch.zeros(1, *to_channels_first(shape)), torch.zeros(1))
    return counter.get_total_flops()


def apply_edm_denoiser(network, x, sigma):
    """`sigma` is a float, or a tensor of shape (batch, 1, ...)."""
    if not torch.is_tensor(sigma):
        sigma = torch.full((len(x), *[1] * (x.ndim - 1)), sigma, device=x.device)
    variance = sigma**2 + 0.25
    output = network(x / variance.sqrt(), sigma.log().flatten() / 4)
    return 0.25 / variance * x + 0.5 * sigma / variance.sqrt() * output.float()


def _list_sigma_pairs(step_count):
    sigmas = np.linspace(80 ** (1 / 7), DDPM_SIGMAS[0] ** (1 / 7), step_count) ** 7
    return itertools.pairwise([*sigmas.tolist(), 0])


def sample_heun(denoise, noise, step_count):
    x = 80 * noise
    for sigma, next_sigma in _list_sigma_pairs(step_count):
        slope = (x - denoise(x, sigma)) / sigma
        if next_sigma:
            predicted = x + (next_sigma - sigma) * slope
            slope = (slope + (predicted - denoise(predicted, next_sigma)) / next_sigma) / 2
        x = x + (next_sigma - sigma) * slope
    return x


def sample_ipndm(denoise, noise, step_count):
    x, slopes = 80 * noise, []
    for sigma, next_sigma in _list_sigma_pairs(step_count):
        slopes = [(x - denoise(x, sigma)) / sigma, *slopes[:3]]
        weights = _ADAMS_BASHFORTH[len(slopes) - 1]
        x = x + (next_sigma - sigma) / sum(weights) * sum(map(operator.mul, weights, slopes))
    return x


def make_train_function(module, network, micro_batches, autocast_dtype):
    """Returns `train(step_count)`, which runs steps with dropout, fused Adam and EMA and returns the last loss.

    `network` is `module` or its compiled form. `autocast_dtype=None` trains in float32. There is no augmentation,
    which favours PyTorch.
    """
    parameters, batch_size = list(module.train().parameters()), sum(map(len, micro_batches))
    ema_parameters = list(copy.deepcopy(module).requires_grad_(False).parameters())
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True)

    def accumulate_gradients(clean):
        sigma = (1.2 * torch.randn(len(clean), *[1] * (clean.ndim - 1), device=DEVICE) - 1.2).exp()
        with torch.autocast(DEVICE, autocast_dtype, enabled=autocast_dtype is not None):
            error = apply_edm_denoiser(network, clean + sigma * torch.randn_like(clean), sigma) - clean
        loss = ((sigma**2 + 0.25) / (0.5 * sigma) ** 2 * error**2).sum() / batch_size
        loss.backward()
        return loss.detach()

    def train(step_count):
        for _ in range(step_count):
            losses = [accumulate_gradients(clean) for clean in micro_batches]
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(ema_parameters, parameters, 0.001)
        # The transfer to the host waits for all queued kernels.
        return sum(losses).item()

    return train
