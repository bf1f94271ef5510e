"""The benchmarks' PyTorch twins against the Flax networks."""

import dataclasses

import numpy as np
import pytest
from flax import traverse_util

import edm_jax as edm
from benchmarks.jax_workloads import describe_network
from edm_jax.data.space import DataSpace
from edm_jax.settings.models import outline_model
from tests.helpers import randomised

pytestmark = pytest.mark.parity

UNET = {"channels": 16, "multipliers": (1, 2), "blocks": 1, "attention": (4,)}


def build_model_and_twin(network, shape):
    from benchmarks.twins import build_twin

    model = outline_model(edm.make_config({"network": network}), DataSpace(shape))
    description = describe_network(model)
    return model, description, build_twin(description).eval()


def convert_weights(params, expected_state):
    import torch

    weights, state = traverse_util.flatten_dict(params, sep="."), {}
    for name, value in weights.items():
        key = name.replace(".kernel", ".weight").replace(".scale", ".weight")
        key = key if key in expected_state else f"blocks.{key}"
        value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
        state[key] = torch.tensor(value).reshape(expected_state[key].shape)
    return state


@pytest.mark.parametrize(
    "network",
    [{"architecture": "ddpmpp", **UNET}, {"architecture": "dit", "width": 32, "depth": 2, "heads": 2, "patch": 2}],
    ids=["ddpmpp", "dit"],
)
def test_a_twin_with_the_same_weights_gives_the_same_output(network):
    import torch

    from benchmarks.torch_workloads import apply_edm_denoiser

    model, _, twin = build_model_and_twin(network, (8, 12, 3))
    model = dataclasses.replace(model, variables=randomised(model.variables))
    twin.load_state_dict(convert_weights(model.variables["params"]["backbone"], twin.state_dict()))
    x = np.random.default_rng(0).standard_normal((2, 8, 12, 3), np.float32)
    with torch.no_grad():
        actual = apply_edm_denoiser(twin, torch.tensor(x).movedim(-1, 1), 3.0).movedim(1, -1)
    np.testing.assert_allclose(actual, model.denoiser()(x, 3.0), atol=1e-4)


@pytest.mark.parametrize("shape", [(8, 2), (8, 8, 3), (8, 8, 8, 1)])
def test_the_edm2_twin_has_the_same_parameter_count_and_flops(shape):
    from benchmarks.torch_workloads import count_flops

    _, description, twin = build_model_and_twin({"architecture": "edm2", **UNET, "channels": 32}, shape)
    parameter_count = sum(parameter.numel() for parameter in twin.parameters())
    assert parameter_count == pytest.approx(description["parameter_count"], rel=0.01)
    assert count_flops(twin, shape) == pytest.approx(description["flops"], rel=0.01)
