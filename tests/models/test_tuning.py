import numpy as np
import pytest

import edm_jax as edm
from edm_jax.main import main
from edm_jax.sampling.multistep import FittedSolver
from edm_jax.sampling.regression import Trajectories, fit_solver, fitting_cost
from tests.helpers import normal, random_model

# Gaussian data with a spectrum like that of images, whose ODE has a closed form.
VARIANCES = (20 / np.arange(1, 65) ** 2).astype(np.float32)


def denoise(x, sigma):
    return x * VARIANCES / (VARIANCES + sigma**2)


def solution(noise, sigma):
    return 80 * noise * np.sqrt((VARIANCES + sigma**2) / (VARIANCES + 80**2))


@pytest.mark.parametrize(("steps", "gain"), [(1, 1), (2, 1), (6, 10)])
def test_a_fitted_solver_beats_ipndm_on_new_noise_within_its_stated_cost(steps, gain):
    sigmas, calls = edm.karras_grid(48).sigmas, []
    exact = Trajectories(sigmas[:-1], np.stack([solution(normal(16, 64), sigma) for sigma in sigmas], axis=1))
    levels, weights = fit_solver(lambda x, sigma: calls.append(sigma) or denoise(x, sigma), exact, steps)
    assert len(calls) <= fitting_cost(steps) and len(levels) == steps

    noise = normal(32, 64, seed=1)
    samplers = [(edm.grid_from_levels(levels), FittedSolver(weights)), (edm.karras_grid(steps), edm.IPNDM())]
    fitted, plain = (np.linalg.norm(edm.sample(denoise, noise, *sampler) - solution(noise, 0)) for sampler in samplers)
    assert fitted * gain < plain


@pytest.mark.slow
def test_a_tuned_file_serves_its_conditional_model_and_no_other(model, photos, tmp_path, capsys):
    model.save(tmp_path / "model")
    flags, path = [f"--model={tmp_path / 'model'}"], tmp_path / "tuned.json"
    assert main(["--mode=tune", *flags, "--evaluations=4", f"--out={path}"]) == 0
    assert "Heun, 35 evaluations" in capsys.readouterr().out
    tuned = edm.read_tuned(path, model)
    assert tuned.errors["tuned, 4 evaluations"] < tuned.errors["iPNDM, 4 evaluations"]
    np.testing.assert_array_equal(edm.generate(model, [0, 1], tuned=path), edm.generate(model, [0, 1], sampler=tuned))
    assert edm.evaluate(model, {"sampler.tuned": path, "data.source": photos}).evaluations == 4

    other = random_model(seed=1)
    for arguments in ({"tuned": path}, {"sampler": tuned}):
        with pytest.raises(edm.UserError, match="tuned for another model"):
            edm.generate(other, **arguments)
    with pytest.raises(edm.UserError, match="fitted for 4 steps"):
        edm.sample(model.denoiser(), normal(1, 8, 8, 3), edm.karras_grid(5), tuned.solver)
    assert main(["--mode=tune", *flags, f"--out={tmp_path / 'model/model.json'}"]) == 1
    assert "is not a tuned sampler" in capsys.readouterr().err
