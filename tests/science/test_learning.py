"""Small networks learn Gaussians whose mean and spread depend on a vector."""

import csv

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.main import main
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import as_flags, normal

SMALL = {"network": {"channels": 32, "blocks": 1}, "train": {"log_every": 10**6, "preview_images": 0}}


@pytest.mark.slow
@pytest.mark.heavy
def test_a_table_with_gaps_is_learned_from_a_csv_file(tmp_path):
    dose, noise = np.random.default_rng(0).uniform(0, 2, 8000), normal(8000, 2)
    values = np.c_[280 + 5 * dose + noise[:, 0], 1e-3 * (0.5 + 0.25 * dose) * (0.6 * noise[:, 0] + 0.8 * noise[:, 1])]
    values[normal(8000, 2, seed=1) > 0.8] = np.nan
    np.savetxt(tmp_path / "t.csv", np.c_[dose, values], delimiter=",", header="dose,heat,=flux", comments="")
    small = {"network.channels": 32, "network.blocks": 1, "train.images": 150_000, "train.log_every": 10**6}
    own = {"data.source": tmp_path / "t.csv", "data.given": "dose", "train.batch": 256}
    assert main(["--config=custom", f"--workdir={tmp_path / 'run'}", *as_flags(small | own)]) == 0
    for dose in (0.3, 1.6):
        flags = [f"--model={tmp_path / 'run'}", f"--condition={dose}", f"--out={tmp_path / str(dose)}"]
        assert main(["--mode=sample", "--members=2048", *flags]) == 0
        header, *rows = csv.reader((tmp_path / str(dose) / "samples.csv").open())
        standardised = (np.float64(rows) - [280 + 5 * dose, 0]) / [1, 1e-3 * (0.5 + 0.25 * dose)]
        assert header == ["heat", "'=flux"] and standardised.mean(axis=0) == pytest.approx([0, 0], abs=0.15)
        assert standardised.std(axis=0) == pytest.approx([1, 1], abs=0.12)
        assert np.corrcoef(standardised.T)[0, 1] == pytest.approx(0.6, abs=0.1)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    "network",
    [{"channels": 16, "multipliers": (1,)}, {"architecture": "dit", "width": 32, "depth": 2, "patch": 2}],
    ids=["unet", "dit"],
)
def test_a_field_is_learned(tmp_path, network):
    c, noise = np.random.default_rng(0).uniform(-1, 1, (4000, 1, 1)), normal(4000, 4, 4)
    fields = 280 + 2 * c + (1 + 0.4 * c) * (noise + np.roll(noise, 1, axis=2)) / 2**0.5
    own = {"data": {"axes": "nhw", "periodic": "hw"}, "network": network}
    config = edm.make_config(edm.preset("custom"), SMALL, own, {"train.images": 40_000})
    model = edm.train(config, tmp_path, data={"images": fields, "conditions": c[:, 0]})
    c = np.array([-0.6, 0.7])
    ensembles = edm.generate(model, condition=c, members=256, batch=256)
    for ensemble, mean, spread in zip(ensembles, 280 + 2 * c, 1 + 0.4 * c, strict=True):
        standardised = (ensemble - mean) / spread
        assert standardised.mean() == pytest.approx(0, abs=0.15) and standardised.std() == pytest.approx(1, abs=0.1)
        neighbours = [np.mean(standardised * np.roll(standardised, 1, axis)) for axis in (1, 2)]
        assert neighbours == pytest.approx([0, 0.5], abs=0.12)


class Silent(Pointwise):
    """F = 0, for which EDM's loss on Gaussian data is 1 at every σ."""

    def __call__(self, x, c_noise, **conditions):
        return 0 * super().__call__(x, c_noise, **conditions)


@pytest.mark.slow
def test_losses_and_fillings_are_of_the_values_that_are_present(tmp_path):
    def gappy(seed):
        return np.ma.masked_array(280 + 3 * normal(64, 8, 16, 1, seed=seed), normal(64, 8, 16, 1, seed=seed + 1) > 0)

    events, settings = [], {"train": {"images": 64, "batch": 64, "validation_images": 64}, "sampler.steps": 18}
    model = train_briefly(
        gappy(0), tmp_path, settings, backbone=Silent(), validation=gappy(2), callbacks=[events.append]
    )
    assert [events[0].metrics[name] for name in ("loss", "validation_loss")] == pytest.approx([1, 1], abs=0.08)
    given = gappy(4)[0]
    [filled] = edm.inpaint(model, given, members=16, iterations=2)
    assert (filled == given).all() and filled[:, given.mask].mean() == pytest.approx(280, abs=0.3)
    assert filled[:, given.mask].std() == pytest.approx(3, rel=0.1)
    with pytest.raises(edm.UserError, match="has gaps, which features cannot leave out"):
        edm.evaluate(model, data=gappy(2))
