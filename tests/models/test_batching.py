"""Batch sizes, and what `Spread` reuses between calls."""

import dataclasses
import gc
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edm_jax.data.space import DataSpace
from edm_jax.models.model import device_batch
from edm_jax.networks.unet import UNet
from edm_jax.runtime import platform, progress
from edm_jax.runtime.memory import Need
from edm_jax.runtime.spread import Layout, Spread, choose_batch_size
from tests.helpers import normal


@pytest.mark.parametrize("device_count", [1, 2, 8])
@pytest.mark.parametrize("max_batch_size", [1, 8, 100, 256])
def test_padding_is_at_most_a_tenth_at_any_count(device_count, max_batch_size):
    for count in [*range(1, 3000), 10_000, 50_000]:
        size = choose_batch_size(count, device_count, max_batch_size)
        padding = -count % (size * device_count)
        assert 1 <= size <= max_batch_size
        assert padding <= count / 10 or padding == -count % device_count


def test_few_batch_sizes_serve_all_counts():
    sizes = [choose_batch_size(count, 1, 256) for count in range(1, 6000)]
    assert len(set(sizes)) <= 48 and set(sizes[2560:]) == {256}
    assert sizes[11] == 12 and sizes[63] == 64 and sizes[999] == 256
    # Smaller batches do not replace padding.
    assert all(math.ceil(count / size) == math.ceil(count / 256) for count, size in enumerate(sizes, 1))


def test_a_batch_that_is_reduced_to_fit_memory_keeps_the_padding_bound(monkeypatch):
    monkeypatch.setattr(platform, "memory_limit", lambda: 1000)
    monkeypatch.setattr(Need, "of", lambda lowered: Need(0, 35 * jax.tree.leaves(lowered.args_info)[0].shape[1]))
    spread, x = Spread(lambda _, x: 2 * x, None, 130, 256), normal(130, 2)
    np.testing.assert_array_equal(spread(x), 2 * x)
    assert spread.layout.size <= 25 and -130 % spread.layout.count <= 13


def test_a_small_network_takes_larger_batches_on_an_accelerator(model, monkeypatch):
    small, large = model, dataclasses.replace(model, backbone=UNet(), space=DataSpace((32, 32, 3)))
    assert device_batch(small) == 8
    monkeypatch.setattr(platform, "name", lambda: "gpu")
    monkeypatch.setattr(platform, "memory_limit", lambda: 2**40)
    assert (device_batch(small), device_batch(large)) == (1024, 256)


@pytest.mark.parametrize("memory_limit", [None, 2**30])
def test_a_program_is_compiled_once_and_its_weights_are_replicated_once(monkeypatch, caplog, memory_limit):
    def scale(weights, x):
        return weights * x

    replicated_counts, replicate, analyses, analyze = [], Layout.replicate, [], Need.of
    monkeypatch.setattr(platform, "memory_limit", lambda: memory_limit)
    monkeypatch.setattr(Layout, "replicate", lambda *args: replicated_counts.append(len(args[1])) or replicate(*args))
    monkeypatch.setattr(Need, "of", lambda lowered: analyses.append(1) or analyze(lowered))
    weights, x = jax.device_put(normal(3)), normal(8, 3)
    with jax.log_compiles():
        results = [Spread(scale, weights, 8, 2)(x) for _ in range(2)]
    np.testing.assert_array_equal(results, [normal(3) * x] * 2)
    assert sum(message.startswith("Finished XLA compilation") for message in caplog.messages) == 1
    assert replicated_counts == [1, 0] and len(analyses) == 1


@pytest.mark.parametrize("example_count", [1, 8])
def test_replicas_are_released_with_their_weights(example_count):
    weights = jax.device_put(normal(3))
    replica = weakref.ref(Spread(jnp.multiply, weights, example_count, 2)._shared)
    assert replica() is not None
    del weights
    gc.collect()
    assert replica() is None


def test_the_progress_rate_excludes_compilation(monkeypatch):
    clock, analyze = [0.0], Need.of

    def compile_for_an_hour(lowered):
        clock[0] += 3600
        return analyze(lowered)

    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    monkeypatch.setattr(Need, "of", compile_for_an_hour)
    with progress.progress_bar("Sampling", 8, delay=2) as bar:
        # The second compilation follows work that the bar has not drawn yet.
        for function in (lambda _, x: x + 1, lambda _, x: x + 2):
            results = Spread(function, None, 4, 2, bar=bar)(np.zeros(4, np.float32))
            clock[0] += 20
            bar.update(len(results))
        assert clock[0] == 7240 and bar.format_dict["rate"] == pytest.approx(0.2)
