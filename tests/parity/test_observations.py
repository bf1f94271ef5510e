"""Sampling given observations, with a trained model on real pictures."""

import pytest

from benchmarks.observations import inpaint_pictures, seam_jump

pytestmark = pytest.mark.parity


@pytest.mark.heavy
def test_the_hubs_ddpm_inpaints_halves_and_boxes_without_a_seam(fixtures):
    images, results = inpaint_pictures(fixtures / "data/cifar10-5k.zip", count=4)
    for mask, painted, _ in results.values():
        assert (painted[:, ~mask] == images[:, ~mask]).all()
        assert 0.5 < seam_jump(painted, mask) / seam_jump(images, mask) < 1.2
