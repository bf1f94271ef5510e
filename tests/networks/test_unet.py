import flax.linen as nn
import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax.runtime import platform
from tests.helpers import normal, random_model, relative_error

SMALL = {"network": {"channels": 8, "multipliers": (1, 2), "attention": (5,)}}


@pytest.mark.parametrize("architecture", ["ddpmpp", "ncsnpp", "adm", "ddpm"])
@pytest.mark.slow
def test_the_cpu_path_equals_the_native_one_at_an_odd_size(architecture, monkeypatch):
    model = random_model(SMALL, {"network.architecture": architecture}, shape=(9, 14, 3))
    x, denoise = normal(4, 9, 14, 3), model.denoiser(labels=[0, 1, 1, -1])

    def evaluate():
        arguments = (x, 2.0, denoise.parameterisation)
        return jax.jit(lambda variables: denoise.module.apply(variables, *arguments, **denoise.conditions))(
            denoise.variables
        )

    fast = evaluate()
    monkeypatch.setattr(platform, "name", lambda: "tpu")
    assert relative_error(fast, evaluate()) < 1e-5


def test_prepared_kernels_are_used_and_change_nothing():
    denoise, x = random_model({"network.channels": 8}).denoiser(), normal(8, 8, 8, 3)
    prepared = denoise.prepared_for(x)
    assert relative_error(prepared(x, 1.0), denoise(x, 1.0)) < 1e-6
    doubled = prepared.variables | {"prepared": jax.tree.map(lambda w: 2 * w, prepared.variables["prepared"])}
    assert relative_error(prepared.replace(variables=doubled)(x, 1.0), denoise(x, 1.0)) > 0.01


def test_initialising_gives_flaxs_own_weights_and_runs_no_layer():
    ran = []

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, c_noise):
            y = nn.Dense(3)(x)
            return jax.pure_callback(lambda y: ran.append(True) or y, y, y)

    denoiser, key = edm.Denoiser(Layer()), jax.random.key(3)
    variables = denoiser.initial_variables(key, (4, 4, 3))
    assert not ran
    expected = jax.block_until_ready(denoiser.init(key, normal(1, 4, 4, 3), 1.0, edm.EDM()))
    jax.tree.map(np.testing.assert_array_equal, variables, expected)
    assert ran


def test_labels_matter_and_minus_one_is_no_label(model):
    x = normal(2, 8, 8, 3)
    np.testing.assert_allclose(model.denoiser(labels=[-1, -1])(x, 1.0), model.denoiser()(x, 1.0), atol=1e-6)
    assert relative_error(model.denoiser(labels=[0, 0])(x, 1.0), model.denoiser(labels=[1, 1])(x, 1.0)) > 1e-3


@pytest.mark.slow
@pytest.mark.skipif(not platform.processor_has_bfloat16(), reason="This processor has no bfloat16 arithmetic.")
def test_bfloat16_samples_stay_close_to_float32_ones():
    model = random_model({"network.channels": 32})
    narrow, wide = (
        edm.sample(model.denoiser(precision=p), normal(4, 8, 8, 3), edm.karras_grid(8)) for p in ("bfloat16", "float32")
    )
    assert narrow.dtype == np.float32 and 1e-4 < relative_error(narrow, wide) < 0.05
