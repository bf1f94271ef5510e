"""The part `values`: samples and gradients of small networks with random weights, against the CPU's float32."""

import concurrent.futures
import dataclasses
import os

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import edm_jax as edm
from benchmarks.timing import run_in_subprocess
from edm_jax.data.space import DataSpace
from edm_jax.models.model import sampling_precision
from edm_jax.runtime.devices import describe_devices
from edm_jax.settings.models import outline_model
from edm_jax.settings.recipe import recipe_from
from tests.helpers import randomised

# The maximum relative error, by precision.
_TOLERANCES = {"float32": 1e-4, "tensorfloat32": 0.01, "float16": 0.01, "bfloat16": 0.06}
_SHAPE = (16, 16, 3)


def _make_model(architecture, channels):
    network = {"architecture": architecture, "channels": channels, "multipliers": (1,), "blocks": 1, "attention": ()}
    model = outline_model(edm.make_config({"network": network}), DataSpace(_SHAPE))
    return dataclasses.replace(model, variables=randomised(model.variables))


def _compute_samples(model, precision):
    noise = np.random.default_rng(0).standard_normal((4, *_SHAPE), np.float32)
    return np.asarray(edm.sample(model.denoiser(precision=precision), noise, edm.karras_grid(3), edm.Euler()))


def _compute_gradient(model, precision):
    clean, noise = np.random.default_rng(0).standard_normal((2, 4, *_SHAPE), np.float32)
    denoise, sigma = model.denoiser(precision=precision), np.float32([0.05, 0.3, 1, 5])

    def loss(variables):
        return edm.denoising_loss(denoise.replace(variables=variables), edm.EDM(), clean, sigma, noise).sum()

    return np.asarray(jax.jit(lambda variables: ravel_pytree(jax.grad(loss)(variables)["params"])[0])(model.variables))


def _compute_device_outputs(model):
    """By (quantity, precision), in each precision that the device uses by default."""
    precisions = dict.fromkeys(["float32", sampling_precision(model, "auto")])
    samples = {("samples", precision): _compute_samples(model, precision) for precision in precisions}
    training_precision = recipe_from(model).precision
    return samples | {("gradient", training_precision): _compute_gradient(model, training_precision)}


def compute_reference_outputs(architecture, channels):
    edm.initialize()
    model = _make_model(architecture, channels)
    return {"samples": _compute_samples(model, "float32"), "gradient": _compute_gradient(model, "float32")}


def check_values(output_directory, is_small):
    """Returns whether the check passed, and the report's lines."""
    edm.initialize()
    lines, passed = [f"jax {jax.__version__}, {describe_devices()}"], True
    architectures, channels = (["ddpmpp"], 8) if is_small else (["ncsnpp", "adm", "edm2"], 64)
    # JAX has started in this process, so only its subprocesses read this.
    os.environ["JAX_PLATFORMS"] = "cpu"
    # Most of the time is compilation on the host, which runs in parallel.
    with concurrent.futures.ThreadPoolExecutor(2 * len(architectures)) as threads:
        references = [
            threads.submit(run_in_subprocess, __name__, "compute_reference_outputs", name, channels)
            for name in architectures
        ]
        outputs = threads.map(lambda name: _compute_device_outputs(_make_model(name, channels)), architectures)
        for name, device_outputs, reference in zip(architectures, outputs, references, strict=True):
            for (quantity, precision), actual in device_outputs.items():
                expected, tolerance = reference.result()[quantity], _TOLERANCES[precision]
                error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
                passed &= bool(error < tolerance)
                lines.append(f"{name}, {quantity} in {precision}: {error:.1e} from the CPU's (limit {tolerance:g})")
    return passed, lines
