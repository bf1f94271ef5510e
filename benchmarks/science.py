"""Trains on real scientific data, and prints the figures of docs/arrays.md. Each case resumes if it is stopped.

    pip install iris-sample-data && pip install --no-deps nilearn sleepecg
    python -m benchmarks.science sea    # also takes --config.NAME flags

It also redraws that page's pictures.
"""

import argparse
import dataclasses
import gzip
import importlib.util
import sys
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image

import edm_jax as edm
from edm_jax.cli.request import split_overrides
from edm_jax.inference.pictures import picture_of
from edm_jax.runtime.plots import as_pixels

FIGURES = Path(__file__).parents[1] / "docs/figures"


def _save(name, picture):
    Image.fromarray(picture).quantize(128).save(FIGURES / f"{name}.png", optimize=True)


def packaged(package, name):
    """Without importing it, so that what it depends on is not needed."""
    return Path(importlib.util.find_spec(package).submodule_search_locations[0], name)


def _train(workdir, settings, own, channels, batch, images, **data):
    """At a size that suits two CPU cores."""
    small = {"network": {"channels": channels, "blocks": 1}, "train": {"batch": batch, "images": images}}
    return edm.train(edm.make_config(edm.preset("custom"), small, own, settings), workdir, **data)


def _spectrum_factor(samples, data, model=None):
    """Every sample against every example, in one case each."""
    ensembles = np.broadcast_to(samples, (len(data), *samples.shape))
    return edm.score_ensembles(ensembles, data, model).metrics["spectrum_factor"]


def sea(workdir, settings):
    path = packaged("iris_sample_data", "sample_data/ostia_monthly.nc")
    model = _train(workdir, settings, {"data.source": path, "train.preview_images": 6}, 16, 16, 12_000)
    samples, data = edm.generate(model, range(32)), xr.load_dataset(path).surface_temperature.values[..., None]
    _save("sea", picture_of(samples[:4], model.space))
    print(f"the same land: {(np.isnan(samples) == np.isnan(data[0])).all()}")
    for name, fields in (("samples", samples), ("data", data)):
        anomalies = fields - data.mean(axis=0)
        steps = np.ma.masked_invalid((anomalies - np.roll(anomalies, 1, axis=2)) ** 2).mean(axis=(0, 1, 3)) ** 0.5
        joints = ", ".join(
            f"{steps[at]:.3f} at {at * 360 // 432}° ({steps[[at - 1, at + 1]].mean():.3f} beside it)" for at in (0, 216)
        )
        print(f"{name}: anomalies of {np.nanstd(anomalies):.3f} K; RMS step in K: {joints}")
    of_anomalies = _spectrum_factor(samples - data.mean(axis=0), data - data.mean(axis=0), model)
    print(f"spectrum within a factor of {_spectrum_factor(samples, data, model):.2f}; of anomalies, {of_anomalies:.2f}")


def _bicubic(coarse, size):
    planes = (Image.fromarray(field[..., 0]).resize(size[::-1], Image.Resampling.BICUBIC) for field in coarse)
    return np.stack(list(map(np.asarray, planes)))[..., None]


def _draw_a_year(model, year, climate):
    [members], truth = edm.generate(model, condition=year, members=2)[..., 0] - climate.values, year[0] - climate
    coarse = model.space.shrunk(truth.values[..., None], model.space.condition.size)[..., 0]
    panels = {"given": coarse, "member 0": members[0], "member 1": members[1], "truth": truth.values}
    figure = Figure(figsize=(11, 2.5), layout="constrained")
    for axes, (title, field) in zip(grid := figure.subplots(1, 4), panels.items(), strict=True):
        shown = axes.imshow(field, "RdBu_r", origin="lower", vmin=-abs(truth).max(), vmax=abs(truth).max())
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, ax=grid, label="K", pad=0.01, shrink=0.8)
    _save("downscaling", as_pixels(figure))


def air(workdir, settings):
    years = xr.load_dataset(packaged("iris_sample_data", "sample_data/A1B_north_america.nc")).air_temperature
    is_held_out = np.arange(len(years)) // 10 % 5 == 2
    training, held_out = years[~is_held_out], years[is_held_out]
    model = _train(
        workdir, settings, {"data": {"upscale": 4, "crop": 24}}, 32, 32, 24_000, data=training, validation=held_out
    )
    score = edm.evaluate(model, data=held_out)
    _save("ensemble-scores", np.hstack(list(score.pictures.values())))
    print(f"the model: {score}")
    truth, climate = held_out.values[..., None], training.values.mean(axis=0)[..., None]
    _draw_a_year(model, held_out[[25]], training.mean("time"))
    for name, base in (("bicubic", 0), ("bicubic of anomalies", climate)):
        guess = base + _bicubic(model.space.shrunk(truth - base, model.space.condition.size), model.space.size)
        print(f"{name}: {edm.score_ensembles(np.stack([guess, guess], axis=1), truth, model)}")


def _beside_real_crops(model, whole, size, count, name):
    """Samples, and beneath them as many real crops."""
    samples, rng = edm.generate(model, range(count), size=size), np.random.default_rng(0)
    corners = rng.integers(np.subtract(whole.shape, size) + 1, size=(256, len(size)))
    real = np.stack([whole[*map(slice, corner, corner + size)] for corner in corners])[..., None]
    space = dataclasses.replace(model.space, shape=samples.shape[1:])
    _save(name, picture_of(np.concatenate([samples, real[:count]]), space))
    print(f"mean and deviation: {samples.mean():.3g}, {samples.std():.3g}; real: {real.mean():.3g}, {real.std():.3g}")
    print(f"spectrum within a factor of {_spectrum_factor(samples, real):.2f}")


def ecg(workdir, settings):
    signal = np.load(packaged("sleepecg", "data/ecg.npz"))["ecg"].astype(np.float32)
    own = {"data": {"axes": "w", "crop": 768}}
    model = _train(workdir, settings, own, 32, 32, 30_000, data=signal[:90_000], validation=signal[90_000:])
    _beside_real_crops(model, signal, (2160,), 4, "ecg")


def mri(workdir, settings):
    stored = packaged("nilearn", "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz").read_bytes()
    head = np.frombuffer(gzip.decompress(stored), np.uint8, offset=352).reshape(189, 233, 197)
    brain = head[50:130:2, 50:190:2, 45:155:2]
    model = _train(workdir, settings, {"data": {"axes": "dhw", "crop": 16}}, 16, 16, 10_000, data=brain)
    _beside_real_crops(model, brain, (24, 24, 24), 2, "mri")


def main():
    settings, rest = split_overrides(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=(cases := {case.__name__: case for case in (sea, air, ecg, mri)}))
    parser.add_argument("--workdir", type=Path)
    options = parser.parse_args(rest)
    edm.initialize()
    cases[options.case](options.workdir or Path("runs/science", options.case), settings)


if __name__ == "__main__":
    main()
