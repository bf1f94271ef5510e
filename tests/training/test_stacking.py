"""Weights stacked by shape, as on an accelerator: Muon, EDM2's normalization and the train state."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edm_jax as edm
from edm_jax.networks import stacking
from edm_jax.runtime import platform
from edm_jax.training.muon import scale_by_muon
from edm_jax.training.optimisers import ADAM
from tests.helpers import flat_weights, normal, pixels, relative_error, tiny_config

KERNEL_SHAPES = [(3, 3, 8, 16), (3, 3, 8, 16), (3, 3, 4, 16), (16, 16), (16, 48), (24, 20)]


@pytest.fixture
def mock_platform(monkeypatch):
    def set_platform(name):
        monkeypatch.setattr(platform, "name", lambda: name)
        monkeypatch.setattr(platform, "compute_capability", lambda: 7 * (name == "gpu"))

    return set_platform


@given(st.lists(st.sampled_from([(), (0,), (2,), (3,), (2, 3), (9,)]), max_size=12), st.integers(0, 8))
def test_unstacking_restores_the_tree_and_stacks_stay_bounded(shapes, max_leaf_elements):
    tree = {str(index): np.array(normal(*shape, seed=index), np.float32) for index, shape in enumerate(shapes)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "name", lambda: "gpu")
        patch.setattr(stacking, "_MAX_STACK_ELEMENTS", 12)
        stacked = stacking.stack_tree(tree, max_leaf_elements)
    np.testing.assert_equal(stacked.unstack(), tree)
    assert all(stack.size <= 12 for stack in stacked.stacks)
    assert all(stack[0].size <= max_leaf_elements for stack in stacked.stacks if len(stack) > 1)
    assert len(stacked.stacks) < len(shapes) or shapes.count(()) < 2 or not max_leaf_elements


@pytest.mark.parametrize(("name", "tolerance", "product_count"), [("cpu", 1e-4, 90), ("gpu", 0.01, 30)])
def test_muon_equals_optax_over_several_steps(mock_platform, name, tolerance, product_count):
    mock_platform(name)
    gradients = [[normal(*shape, seed=10 * step + i) for i, shape in enumerate(KERNEL_SHAPES)] for step in range(3)]
    matrices = jax.tree.map(lambda gradient: gradient.reshape(-1, gradient.shape[-1]), gradients)
    dimension_numbers = [optax.contrib.MuonDimensionNumbers()] * len(KERNEL_SHAPES)
    actual_muon, expected_muon = (
        scale_by_muon(),
        optax.contrib.scale_by_muon(weight_dimension_numbers=dimension_numbers),
    )
    gradients = [stacking.stack_tree(step_gradients) for step_gradients in gradients]
    actual_state, expected_state = actual_muon.init(gradients[0]), expected_muon.init(matrices[0])
    actual_update, expected_update = jax.jit(actual_muon.update), jax.jit(expected_muon.update)
    for step_gradients, step_matrices in zip(gradients, matrices, strict=True):
        actual, actual_state = actual_update(step_gradients, actual_state)
        expected, expected_state = expected_update(step_matrices, expected_state)
        for update, matrix in zip(actual.unstack(), expected, strict=True):
            assert relative_error(update.reshape(matrix.shape), 0.2 * max(matrix.shape) ** 0.5 * matrix) < tolerance
    assert str(jax.make_jaxpr(actual_muon.update)(gradients[0], actual_state)).count("dot_general") == product_count


@pytest.mark.slow
def test_a_stacked_run_resumes_an_unstacked_checkpoint_and_compiles_once(mock_platform, tmp_path, caplog, request):
    data = pixels(16, 8, 8, 3)
    settings = {"precision": "float32", "network": {"architecture": "edm2", "channels": 16}}
    settings["train"] = {"optimiser": "muon", "posthoc_ema": True, "learning_rate": 0.03, "rampup": 0}
    settings |= {"network.multipliers": (1,), "diffusion.loss_weight": "learned", "train.clip_norm": 100}

    def train(name, step_count):
        config = tiny_config("", settings, {"train.batch": 2, "train.images": 2 * step_count})
        return edm.train(config, tmp_path / name, data=data)

    expected, halfway = train("unstacked", 6), train("stacked", 2)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    mock_platform("gpu")
    with jax.log_compiles():
        train("stacked", 4)
    assert sum(line.startswith("Compiling") and "uint8[" in line for line in caplog.messages) == 1
    start = flat_weights(halfway)
    assert relative_error(flat_weights(train("stacked", 6)) - start, flat_weights(expected) - start) < 0.02


def test_stacked_adam_decays_only_kernels(mock_platform):
    mock_platform("gpu")
    params = {"biases": [normal(4), normal(4, seed=1)], "kernel": normal(2, 4)}
    stacked, optimiser = stacking.stack_tree(params), ADAM.optimiser(0.99, 0.1, weight_decay=0.5)
    updates, _ = jax.jit(optimiser.update)(optax.tree.zeros_like(stacked), optimiser.init(stacked), stacked)
    np.testing.assert_array_equal(updates.unstack()["biases"], 0)
    np.testing.assert_allclose(updates.unstack()["kernel"], -0.05 * params["kernel"], rtol=1e-6)
