import numpy as np
import pytest
from scipy import stats

import edm_jax as edm
from edm_jax.data.space import DataSpace
from edm_jax.runtime.files import read_lines
from edm_jax.training.step import draw_batch
from tests.helpers import TINY, flat_weights, recipe_of, relative_error

SMALL = {
    "data": {"source": "builtin:fashion-mnist", "resolution": 8},
    "network": TINY["network"] | {"channels": 16},
    "train": {"images": 1600, "batch": 16, "rampup": 160, "log_every": 320, "preview_images": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["edm2", "ddpmpp"])
def test_the_fast_recipes_rate_suits_the_network_and_fine_tuning(architecture, tmp_path):
    config = edm.make_config(edm.preset("fast"), SMALL, {"network.architecture": architecture})
    trained = edm.train(config, tmp_path / "first")
    losses = [record["loss"] for record in read_lines(tmp_path / "first/metrics.jsonl")]
    assert losses[-1] < 0.6 * losses[0]
    assert edm.evaluate(trained, {"evaluate": {"extractor": "pixels", "samples": 64}}).metrics["copies"] == 0
    tuned = edm.train(config, tmp_path / "second", model=trained)
    assert 0 < relative_error(flat_weights(tuned), flat_weights(trained)) < 0.1


def test_stratified_sigmas_take_one_slice_of_the_distribution_each():
    recipe = recipe_of({"diffusion.stratified": True, "train.batch": 16})
    batch, _ = draw_batch(DataSpace((1, 1, 1)), recipe, 0, np.arange(16), {"image": np.zeros((16, 1, 1, 1), np.uint8)})
    shares = stats.norm.cdf(np.log(recipe.objective.noise.quantile(batch.share)), -1.2, 1.2)
    np.testing.assert_array_equal(np.floor(16 * shares), np.arange(16))
