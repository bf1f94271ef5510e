import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from edm_jax.data.space import DataSpace
from edm_jax.evaluation.extractors import pixel_extractor
from edm_jax.evaluation.metrics import KernelDistance, frechet_distance
from edm_jax.evaluation.reference import Reference
from edm_jax.evaluation.statistics import Moments, Statistics, in_blocks
from tests.helpers import normal


def statistics_of(features, batch=64):
    moments = Moments()
    for start in range(0, len(features), batch):
        moments.add(features[start : start + batch])
    return moments.statistics()


@given(st.integers(2, 1300), st.integers(1, 700))
def test_streamed_moments_equal_numpys_far_from_the_origin(count, batch):
    features = 1e6 + np.float64(normal(count, 5))
    statistics = statistics_of(features, batch)
    assert statistics.count == count
    np.testing.assert_allclose(statistics.mean, features.mean(axis=0), rtol=1e-13)
    np.testing.assert_allclose(statistics.covariance, np.cov(features.T), atol=1e-9)


def test_the_frechet_distance_equals_its_definition():
    a, b = statistics_of(normal(300, 20) @ normal(20, 20, seed=1)), statistics_of(1 + normal(300, 20, seed=2))
    cross = linalg.sqrtm(a.covariance @ b.covariance).real
    expected = np.sum((a.mean - b.mean) ** 2) + np.trace(a.covariance + b.covariance - 2 * cross)
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-9)
    assert frechet_distance(b, a) == pytest.approx(expected, rel=1e-9)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_ten_samples_of_2048_features_give_the_right_real_number():
    a, b = np.float64(normal(10, 2048)), np.float64(normal(10, 2048, seed=1))
    centred_a, centred_b = (a - a.mean(0)) / 3, (b - b.mean(0)) / 3
    cross = np.linalg.svd(centred_a @ centred_b.T, compute_uv=False).sum()
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(centred_a**2) + np.sum(centred_b**2) - 2 * cross
    assert frechet_distance(statistics_of(a), statistics_of(b)) == pytest.approx(expected, rel=1e-6)


def reference_of(features):
    return Reference("", pixel_extractor("", DataSpace((1, 1, 1))), Statistics(None, None, len(features), features), "")


def kernel_distance(samples, real):
    distance = KernelDistance(reference_of(real))
    for block in in_blocks(np.array_split(samples, 3)):
        distance.update(block, block)
    return distance.result()["pixel kernel distance"]


@pytest.mark.parametrize(("count", "trials"), [(10, 1500), (2001, 8)])
def test_the_kernel_distance_is_unbiased_at_any_sample_count(count, trials):
    """Between N(0, 1) and N(1, 1), MMD² = 3 (Δ E x)² + 3 (Δ E x²)² + (Δ E x³)² = 3 + 3 + 16."""
    for shift, expected in ((0, 0), (1, 22)):
        values = [
            kernel_distance(shift + normal(count, 1, seed=2 * t), normal(count, 1, seed=2 * t + 1))
            for t in range(trials)
        ]
        assert np.mean(values) == pytest.approx(expected, abs=3.5 * np.std(values) / np.sqrt(trials))
