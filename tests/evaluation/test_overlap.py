"""With an accelerator, the host's part of a score runs while later batches are sampled."""

import dataclasses
import threading

import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data.space import DataSpace
from edm_jax.evaluation import metrics, neighbours, statistics
from edm_jax.models.diffusers.vae import Scaling, open_vae
from edm_jax.models.latents import Latents
from edm_jax.runtime import platform, spread
from edm_jax.runtime.background import open_task_queue, start_in_background
from tests.helpers import pixels, random_model, write_vae

TIMEOUT = 60
DATA = pixels(24, 8, 8, 3)
SETTINGS = {"evaluate.samples": 32, "sampler": {"batch": 2, "steps": 2}, "precision": "float32"}


@pytest.fixture
def mock_gpu(monkeypatch):
    def mock():
        monkeypatch.setattr(platform, "name", lambda: "gpu")
        monkeypatch.setattr(platform, "memory_limit", lambda: 2**34)

    return mock


def test_sampling_never_waits_for_features_or_metrics(model, mock_gpu, monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_ROWS", 8)
    monkeypatch.setattr(neighbours, "KEPT", 16)
    expected = edm.evaluate(model, SETTINGS, DATA)
    mock_gpu()
    is_sampled, has_started = threading.Event(), {}

    def block_until_sampled(owner, name):
        """Makes a step slower than all of sampling, which would time out if it had to wait for that step."""
        function, has_started[name, owner] = getattr(owner, name), (started := threading.Event())

        def blocked(*arguments):
            started.set()
            assert is_sampled.wait(TIMEOUT)
            return function(*arguments)

        monkeypatch.setattr(owner, name, blocked)

    block_until_sampled(metrics, "_factorize_covariance")
    block_until_sampled(neighbours.Copies, "_compute_result")
    block_until_sampled(neighbours.PrecisionRecall, "_compute_result")
    dispatch_batch, fetching_threads = spread.Spread._dispatch_batch, set()

    def record_dispatch(self, first, count, load):
        get_result = dispatch_batch(self, first, count, load)
        if self._description == "the sampler" and first + self.layout.count >= count:
            assert all(started.wait(TIMEOUT) for started in has_started.values())
            is_sampled.set()
        if self._description == "the sampler" or count == len(DATA):
            return get_result
        return lambda: fetching_threads.add(threading.current_thread()) or get_result()

    monkeypatch.setattr(spread.Spread, "_dispatch_batch", record_dispatch)
    actual = edm.evaluate(model, SETTINGS, DATA)
    assert fetching_threads and threading.main_thread() not in fetching_threads
    assert (actual.value, actual.kernel_value) == pytest.approx((expected.value, expected.kernel_value), rel=1e-3)
    assert actual.metrics == expected.metrics and len(actual.metrics) == 4
    assert actual.pictures["nearest"].shape == expected.pictures["nearest"].shape


def test_the_extractor_is_compiled_once_and_at_the_same_time_as_the_sampler(model, mock_gpu, monkeypatch):
    mock_gpu()
    barrier, fit_memory, traced_shapes = threading.Barrier(2, timeout=TIMEOUT), spread.Spread.fit_memory, []

    def fit_concurrently(self, load):
        if not self._is_fitted and self._expected != len(DATA):
            barrier.wait()
        fit_memory(self, load)

    def extract_features(images):
        traced_shapes.append(images.shape)
        return images.mean(axis=(1, 2))

    monkeypatch.setattr(spread.Spread, "fit_memory", fit_concurrently)
    score = edm.evaluate(model, SETTINGS | {"evaluate.metrics": ()}, DATA, extractor=extract_features)
    assert np.isfinite(score.value) and traced_shapes.count((32 // jax.device_count(), 8, 8, 3)) == 1


@pytest.mark.slow
def test_the_next_batch_is_sampled_while_the_host_waits_for_the_vae(mock_gpu, monkeypatch, tmp_path):
    source = str(write_vae(tmp_path / "vae"))
    codec = Latents.of(open_vae(source), source, Scaling.of(np.zeros(2), [1, 1], 0.5))
    model = random_model(shape=(4, 4, 2), classes=())
    model = dataclasses.replace(model, space=DataSpace((8, 8, 3), codec))
    expected = edm.generate(model, range(6), batch=1)
    mock_gpu()
    is_sampled, dispatch_batch = threading.Event(), spread.Spread._dispatch_batch

    def delay_decoder(self, first, count, load):
        get_result = dispatch_batch(self, first, count, load)
        if self._description == "the VAE":
            return lambda: is_sampled.wait(TIMEOUT) and get_result()
        if first + self.layout.count >= count:
            is_sampled.set()
        return get_result

    monkeypatch.setattr(spread.Spread, "_dispatch_batch", delay_decoder)
    np.testing.assert_allclose(edm.generate(model, range(6), batch=1), expected.astype(int), atol=1)


def test_queued_tasks_run_in_order_and_their_errors_reach_the_caller(mock_gpu):
    mock_gpu()
    results = []
    with open_task_queue() as submit:
        for index in range(20):
            submit(results.append, index)
            assert index - len(results) < platform.steps_ahead()
    assert results == list(range(20))
    with pytest.raises(ValueError, match="invalid literal"), open_task_queue() as submit:
        submit(int, "x")
    with pytest.raises(ValueError, match="invalid literal"):
        start_in_background(lambda: int("x"))()
