import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax.settings.recipe import recipe_from
from edm_jax.training.step import draw_batch
from tests.helpers import normal, pixels, random_model, relative_error

MAIN, GUIDE = (edm.GaussianMixtureDenoiser(np.full((1, 2), mean), 0.5) for mean in (1.0, -1.0))


@pytest.mark.parametrize("solver", [edm.Euler(), edm.Heun(), edm.DPMSolverPP(), edm.UniPC(), edm.IPNDM()], ids=repr)
@pytest.mark.parametrize("weight", [0.0, 1.0, 2.5])
def test_guidance_between_gaussians_moves_the_mean_for_every_solver(solver, weight):
    noise, grid = normal(4, 2), edm.karras_grid(8)
    expected = edm.sample(edm.GaussianMixtureDenoiser(np.full((1, 2), 2 * weight - 1), 0.5), noise, grid, solver)
    assert relative_error(edm.sample(edm.GuidedDenoiser(MAIN, GUIDE, weight), noise, grid, solver), expected) < 1e-4


def test_outside_the_interval_the_guide_is_not_run():
    calls = []

    def guide(x, sigma):
        jax.debug.callback(lambda s: calls.append(float(s)), sigma)
        return GUIDE(x, sigma)

    grid = edm.grid_from_levels([8, 4, 2, 1, 0.5])
    edm.sample(edm.GuidedDenoiser(MAIN, guide, 2.0, 1.0, 2.0), normal(1, 2), grid, edm.Heun())
    jax.effects_barrier()
    assert calls == [2, 2, 1, 1]


@pytest.mark.slow
def test_guidance_one_is_the_model_and_zero_is_the_guide(tmp_path):
    model, weak = random_model({"train.label_dropout": 0.1}), random_model(seed=1, classes=())
    weak.save(tmp_path)

    def draw(model, **options):
        return edm.generate(model, [0, 1], **options).astype(int)

    plain = draw(model, labels=1)
    np.testing.assert_array_equal(draw(model, labels=1, guidance=1), plain)
    with pytest.raises(edm.UserError, match=r"sampler\.guide has no effect"):
        draw(model, labels=1, guidance=1, guide=weak)
    np.testing.assert_allclose(draw(model, labels=1, guidance=3, guidance_min=500), plain, atol=1)
    np.testing.assert_allclose(draw(model, labels=1, guidance=0), draw(model, labels=-1), atol=1)
    np.testing.assert_allclose(draw(model, labels=1, guidance=0, guide=tmp_path), draw(weak), atol=1)
    assert np.abs(draw(model, labels=1, guidance=3) - plain).max() > 2


def test_guidance_without_a_fitting_guide_is_refused(model):
    with pytest.raises(edm.UserError, match="label_dropout"):
        edm.generate(model, guidance=2)
    with pytest.raises(edm.UserError, match="differs from the model's"):
        edm.generate(model, guidance=2, guide=random_model(shape=(8, 8, 1)))


@pytest.mark.slow
def test_an_earlier_snapshot_guides_in_a_sweep(run, tmp_path):
    settings = {"sampler.guide": run / f"snapshots/{24:012d}", "sweep.guidance": [0, 1, 4]}
    values = [row["value"] for row in edm.sweep(run, settings, tmp_path).rows]
    assert values[0] == pytest.approx(edm.evaluate(edm.load(settings["sampler.guide"])).value, rel=1e-4)
    assert len(set(values)) == 3


def test_label_dropout_takes_its_share_of_the_labels():
    model = random_model({"train.label_dropout": 0.25})
    examples = {"image": pixels(2000, 8, 8, 3), "labels": np.ones(2000, np.int32)}
    labels = draw_batch(model.space, recipe_from(model), 0, np.arange(2000), examples)[1]["labels"]
    assert set(labels.tolist()) == {-1, 1} and np.mean(np.asarray(labels) == -1) == pytest.approx(0.25, abs=0.03)
