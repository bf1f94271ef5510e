import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from tests.data.grids import read_training_data, read_values
from tests.helpers import pixels


def test_adm_halves_with_a_box_filter():
    images = pixels(2, 16, 24, 3)
    expected = images.reshape(2, 4, 4, 6, 4, 3).mean(axis=(2, 4))[:, :, 1:5]
    # Each of the four passes, two along each axis, rounds halves up.
    np.testing.assert_allclose(
        read_values(read_training_data(images, resolution=4, resize="adm")), expected + 1, atol=1
    )


def test_adm_then_resizes_bicubically_and_crops():
    [image] = images = pixels(1, 12, 18, 3)
    expected = np.asarray(Image.fromarray(image).resize((12, 8), Image.Resampling.BICUBIC))[:, 2:10]
    dataset = read_training_data(images, resolution=8, resize="adm")
    np.testing.assert_array_equal(dataset[0]["image"], expected)
    assert dataset.fingerprint != read_training_data(images, resolution=8).fingerprint


@pytest.mark.parametrize("name", ["edm2", "edm2_512", "distill/imagenet"])
def test_edm2_presets_resize_as_their_fid_reference(name):
    assert edm.preset(name).data.resize == "adm"
