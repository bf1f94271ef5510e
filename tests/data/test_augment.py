import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edm_jax.data.augment import Transform, apply_transform, draw_transform
from tests.helpers import normal

NOTHING = Transform(False, False, 0.0, 0.0, 0.0, 0.0, jnp.zeros(2))
apply = jax.jit(apply_transform)


def test_simple_transforms_do_what_their_labels_say():
    image = normal(16, 16, 2)
    np.testing.assert_allclose(apply(image, NOTHING), image, atol=1e-4)
    np.testing.assert_allclose(apply(image, NOTHING._replace(xflip=True)), image[:, ::-1], atol=1e-4)
    np.testing.assert_allclose(apply(image, NOTHING._replace(yflip=True)), image[::-1], atol=1e-4)
    shifted = apply(image, NOTHING._replace(shift=jnp.array([1.0, 0.0])))
    np.testing.assert_allclose(shifted[:, 2:], image[:, :-2], atol=1e-4)
    assert not NOTHING.labels().any()


def test_each_transform_is_drawn_with_its_probability():
    keys = jax.random.split(jax.random.key(0), 20_000)
    labels = np.asarray(jax.vmap(lambda key: draw_transform(key, 0.2).labels())(keys))
    assert (labels != 0).mean(axis=0) == pytest.approx([0.5, 0.1, 0.2, 0.2, 0.2, 0.2, 0.1, 0.2, 0.2], abs=0.012)
    assert labels[labels[:, 2] != 0, 2].std() == pytest.approx(1, abs=0.04)
