import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from edm_jax.networks import ops, resampling, winograd
from edm_jax.networks.normalization import group_norm
from edm_jax.runtime import platform
from tests.helpers import normal, relative_error


def assert_same_convolution(fast, x, kernel, stride, padding):
    def with_gradients(convolve):
        def run(x, kernel):
            y, pull_back = jax.vjp(convolve, x, kernel)
            return y, *pull_back(normal(*y.shape, seed=2))

        return jax.jit(run)(x, kernel)

    plain = with_gradients(lambda x, kernel: ops.native_conv(x, kernel, stride, padding))
    for actual, expected in zip(with_gradients(fast), plain, strict=True):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("taps", "tile", "padding"),
    [
        ((3, 3), (4, 4), (1, 1)),
        ((3, 3), (2, 4), (0, 0)),
        ((3, 3), (2, 2), (2, 2)),
        ((5, 5), (4, 2), (2, 2)),
        ((1, 7), (1, 4), (0, 3)),
    ],
)
@pytest.mark.parametrize("size", [(8, 8), (5, 11)])
def test_winograd_equals_the_plain_convolution_in_values_and_gradients(taps, tile, padding, size):
    def fast(x, kernel):
        return winograd.convolve(x, kernel, winograd.transform_kernel(kernel, tile), taps, padding)

    assert_same_convolution(fast, normal(2, *size, 16), normal(*taps, 16, 5, seed=1), 1, padding)


@settings(max_examples=12)
@given(st.integers(3, 18), st.integers(3, 18), st.sampled_from([1, 3, 16]), st.integers(1, 2), st.integers(0, 2))
def test_whichever_path_is_chosen_equals_the_plain_convolution(height, width, channels, stride, pad):
    x, kernel = normal(3, height, width, channels), normal(3, 3, channels, 5, seed=1)
    assert_same_convolution(lambda x, k: ops.conv(x, k, stride, (pad, pad)), x, kernel, stride, (pad, pad))


@pytest.mark.parametrize(("taps", "padding"), [((3, 3), (1, 1)), ((3, 3), (0, 2)), ((1, 1), (0, 0)), ((1, 5), (0, 2))])
def test_a_layer_of_few_outputs_equals_the_plain_convolution(taps, padding):
    x, kernel = normal(2, 5, 11, 16), normal(*taps, 16, 3, seed=1)
    assert_same_convolution(lambda x, k: ops.conv(x, k, 1, padding), x, kernel, 1, padding)


def test_the_cpu_gets_the_fast_path_by_default():
    program = str(jax.make_jaxpr(ops.conv)(normal(4, 32, 32, 64), normal(3, 3, 64, 64)))
    assert "conv_general_dilated" not in program and "f32[36,256,64]" in program


def test_group_norm_equals_its_definition_in_values_and_derivatives():
    """The second group spans both parts."""
    inputs = 3 + 2 * normal(2, 5, 6, 12), normal(2, 12, seed=3), normal(12, seed=1), normal(2, 12, seed=2)

    def apply_definition(x, shift, scale, bias):
        groups = (x + shift[:, None, None]).reshape(2, 30, 3, 4)
        normed = (groups - groups.mean((1, 3), keepdims=True)) / jnp.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
        y = normed.reshape(x.shape) * scale + bias[:, None, None]
        return y / (1 + jnp.exp(-y))

    def apply_in_parts(x, *coefficients):
        return group_norm((x[..., :5], x[..., 5:]), *coefficients, 3, 1e-5, True)

    def differentiate(function):
        y, pull_back = jax.vjp(function, *inputs)
        tangents = tuple(normal(*value.shape, seed=4) for value in inputs)
        return y, *pull_back(normal(*y.shape, seed=5)), jax.jvp(function, inputs, tangents)[1]

    results = (jax.jit(differentiate, static_argnums=0)(function) for function in (apply_in_parts, apply_definition))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_the_gradient_of_a_bias_is_summed_in_float32():
    y, pull_back = jax.vjp(ops.add_bias, jnp.zeros((1001, 2), jnp.bfloat16), jnp.ones(2))
    np.testing.assert_array_equal(pull_back(y)[1], [1001, 1001])


@pytest.mark.parametrize("taps", [(1, 1), (1, 3, 3, 1)])
def test_resampling_is_a_strided_filter_and_its_transpose(taps):
    x, y, pad = normal(2, 6, 10, 1), normal(2, 3, 5, 1, seed=1), (len(taps) - 1) // 2
    kernel = jnp.float32(np.outer(taps, taps) / sum(taps) ** 2)[..., None, None]
    expected, transpose = jax.vjp(lambda x: ops.native_conv(x, kernel, 2, (pad, pad)), x)
    assert relative_error(resampling.downsample(x, taps), expected) < 1e-6
    assert relative_error(resampling.upsample(y, taps), 4 * transpose(y)[0]) < 1e-6


def test_dropout_masks_are_independent_and_keep_the_mean():
    ones, seeds = jnp.ones((4, 32, 32, 32)), jnp.arange(4, dtype=jnp.uint32)
    masks = np.concatenate([ops.dropout(ones, 0.13, seeds, layer) for layer in (0xABCDEF, 0x123456)])
    assert np.mean(masks == 0) == pytest.approx(0.13, abs=0.003) and masks.mean() == pytest.approx(1, abs=0.004)
    shifted = [np.roll(masks[0], 1, axis) for axis in range(3)]
    correlations = np.corrcoef([mask.ravel() for mask in (*masks, *shifted)])
    assert np.abs(correlations - np.eye(11)).max() < 0.025


@pytest.mark.parametrize(
    ("dtype", "positions", "width", "capability", "used"),
    [
        ("bfloat16", 4, 64, "9.0", True),
        ("bfloat16", 49, 64, "9.0", False),
        ("float32", 4, 64, "9.0", False),
        ("bfloat16", 4, 256, "9.0", True),
        ("bfloat16", 4, 256, "8.0", False),
        ("bfloat16", 4, 512, "9.0", False),
        ("bfloat16", 4, 64, "7.5", False),
    ],
)
def test_cudnn_attention_is_asked_for_only_where_it_applies(monkeypatch, dtype, positions, width, capability, used):
    asked = []
    monkeypatch.setattr(platform, "name", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)])
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda q, k, v, implementation: asked.append(implementation) or q
    )
    q = jax.ShapeDtypeStruct((1, positions, 2, width), dtype)
    jax.make_jaxpr(lambda q: ops.attention(q, q, q))(q)
    assert asked == ["cudnn"] * used


@pytest.mark.skipif(not platform.processor_has_bfloat16(), reason="This processor has no bfloat16 arithmetic.")
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (ops.conv, [(4, 16, 16, 64), (3, 3, 64, 32)]),
        (ops.conv, [(1, 8, 8, 32), (3, 3, 32, 33)]),
        (ops.conv, [(3, 5, 7, 35), (3, 3, 35, 32)]),
        (jax.vmap(ops.conv, (0, None)), [(2, 1, 8, 8, 32), (3, 3, 32, 32)]),
        (ops.attention, [(1, 49, 1, 33)] * 3),
        (ops.dense, [(2, 8, 8, 32), (32, 48)]),
        (ops.attention, [(2, 36, 2, 32)] * 3),
    ],
)
def test_the_cpus_bfloat16_rounds_all_three_products_and_little_else(operation, shapes):
    def with_gradients(precision, *inputs):
        with ops.computing_in(precision):
            y, pull_back = jax.vjp(operation, *inputs)
        return y, *pull_back(normal(*y.shape, seed=9))

    inputs, run = (
        [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)],
        jax.jit(with_gradients, static_argnums=0),
    )
    for rounded, exact in zip(run("bfloat16", *inputs), run("float32", *inputs), strict=True):
        assert rounded.dtype == np.float32 and 1e-3 < relative_error(rounded, exact) < 0.02
    program = run.lower("bfloat16", *inputs).as_text()
    assert len(re.findall(r"dot_general.*xbf16>, tensor<\S*xbf16>\) -> tensor<\S*xf32>", program)) >= 3


def test_attention_equals_its_definition():
    q, k, v = np.float64(3 * normal(3, 2, 5, 3, 4))
    weights = special.softmax(np.einsum("bqhc,bkhc->bhqk", q, k) / 2, axis=-1)
    assert relative_error(ops.attention(*jnp.float32([q, k, v])), np.einsum("bhqk,bkhc->bqhc", weights, v)) < 1e-5
