"""Draws the figures in docs/figures. Names on the command line choose some of them.

`loss` needs the run that `make demo` leaves. `ablation` and `samples` fetch google/ddpm-cifar10-32.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import edm_jax as edm
from edm_jax.models.building import initialised
from edm_jax.runtime.files import as_path
from edm_jax.runtime.pictures import save_png
from edm_jax.runtime.plots import plot_curves, save_figure
from edm_jax.runtime.spread import Spread
from edm_jax.settings.models import configured
from edm_jax.settings.presets import read_config
from edm_jax.settings.sampling import sampling_from

FOLDER = as_path(Path(__file__).parents[1] / "docs/figures")
DDPM = "hf:google/ddpm-cifar10-32"


def trajectories():
    """The paper's Figure 3: the same ODE solutions, under three schedules and scalings."""
    figure, denoise = Figure(figsize=(11, 3.2), layout="constrained"), edm.IdealDenoiser(np.array([[-1.0], [1.0]]))
    cases = {
        "VP": edm.vp_grid(300, schedule="vp", scaling="vp"),
        "VE": edm.karras_grid(300, sigma_max=25.0, schedule="ve"),
        "EDM: σ(t) = t": edm.karras_grid(300, sigma_max=25.0),
    }
    for axes, (title, grid) in zip(figure.subplots(1, 3), cases.items(), strict=True):
        states = edm.sample(denoise, np.linspace(-1.9, 1.9, 20)[:, None], grid, trajectory=True)
        axes.plot(np.append(grid.start_times, 0), states[..., 0], color="C0", linewidth=0.8)
        axes.set(title=title, xlabel="t", ylabel="x")
    save_figure(figure, FOLDER / "trajectories.png")


def ideal():
    """The paper's Figure 1, on the built-in data."""
    dataset, sigmas = edm.read_dataset("builtin:fashion-mnist"), np.float32([0.2, 0.5, 1, 2, 3, 5, 7, 10, 20, 50])
    data = dataset.space.to_signal(dataset.images)
    noisy = data[3] + sigmas[:, None, None, None] * np.random.default_rng(0).standard_normal(dataset.shape, np.float32)
    rows = {
        "noisy": noisy / np.hypot(1, sigmas)[:, None, None, None],
        "denoised": edm.IdealDenoiser(data)(noisy, sigmas),
    }
    figure = Figure(figsize=(11, 2.5), layout="constrained")
    for row, (name, images) in zip(figure.subplots(2, len(sigmas)), rows.items(), strict=True):
        for axes, image, sigma in zip(row, images, sigmas, strict=True):
            axes.imshow(image, cmap="gray", vmin=-1, vmax=1)
            axes.set(xticks=[], yticks=[], title=f"σ = {sigma:g}" if name == "noisy" else "")
        row[0].set_ylabel(name)
    save_figure(figure, FOLDER / "ideal.png")


def loss():
    """The paper's Figure 5a, for the demo."""
    trained, examples = edm.load("runs/demo"), edm.read_dataset("builtin:fashion-mnist").take(np.arange(64))
    clean = trained.space.to_signal(examples["image"])
    noise, curves = np.random.default_rng(0).standard_normal(clean.shape, np.float32), {}
    for name, model in {"before training": initialised(trained), "after training": trained}.items():
        denoise, sigmas = model.denoiser(examples["label"]), np.geomspace(0.005, 50, 17, dtype=np.float32)
        losses = [edm.denoising_loss(denoise, model.parameterisation, clean, np.full(64, s), noise) for s in sigmas]
        curves[name] = [(sigma, each.mean(), each.std() / 8) for sigma, each in zip(sigmas, losses, strict=True)]
    plot_curves({"σ": curves}, "loss", FOLDER / "loss.png")
    save_png(FOLDER / "nearest.png", edm.evaluate(trained).pictures["nearest"].repeat(2, 0).repeat(2, 1))
    save_png(FOLDER / "demo.png", edm.image_grid(edm.generate(trained, range(60), labels=np.arange(60) % 20 // 2), 20))


def _run(shared, noise):
    denoise, sampler = shared
    return sampler(denoise, noise, jax.random.key(0))[0]


def ablation():
    """The paper's Figure 2, with the distance to the ODE's solution in place of FID."""
    model, noise = edm.load(DDPM), np.random.default_rng(0).standard_normal((8, 32, 32, 3), np.float32)

    def solve(settings):
        # One range of σ for all, or they would not share a solution.
        sampler = sampling_from(model, configured(model, {"sampler": settings | {"sigma_max": 80}})).pipeline.sampler
        return Spread(_run, (model.denoiser(), sampler), len(noise), 4)(noise)

    exact, curves = solve({"solver": "unipc", "steps": 64}), {}
    for variant in read_config("sweeps/samplers")[0]["sweep.variants"]:
        name, heun = variant.pop("name"), variant["solver"] == "heun"
        results = {n: solve(variant | {"steps": (n + 1) // 2 if heun else n}) for n in (11, 23, 47)}
        curves[name] = [(n, np.sqrt(np.mean((x - exact) ** 2, axis=(1, 2, 3))).mean(), 0) for n, x in results.items()]
    plot_curves({"evaluations": curves}, "RMS distance to the solution (8 images)", FOLDER / "ablation.png")


def samples():
    images = edm.generate(edm.load(DDPM), range(48), tuned="benchmarks/ddpm-cifar10-10.json")
    save_png(FOLDER / "samples.png", edm.image_grid(images, 16))


if __name__ == "__main__":
    edm.initialize()
    figures = {draw.__name__: draw for draw in (trajectories, ideal, loss, ablation, samples)}
    for name in sys.argv[1:] or figures:
        figures[name]()
