"""Sampling given observations, on real data and with default settings.

python -m benchmarks.observations pictures CIFAR_FOLDER_OR_ZIP    # draws docs/figures/inpainting.png
python -m benchmarks.observations fields WORKDIR                  # needs iris-sample-data and xarray
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

import edm_jax as edm

FIGURES = Path(__file__).parents[1] / "docs/figures"
MASKS = {"right half": np.s_[:, 16:], "central box": np.s_[8:24, 8:24]}
MEMBERS = 8
SMALL_MODEL = {
    "network": {"channels": 16, "blocks": 1},
    "train": {"images": 16_000, "batch": 32, "preview_images": 0},
}


def seam_jump(images, mask):
    """The mean difference between neighbouring pixels of which one is under the mask."""
    jumps = [np.abs(np.diff(np.float32(images), axis=axis + 1))[:, np.diff(mask, axis=axis)] for axis in (0, 1)]
    return float(np.concatenate(jumps, axis=1).mean())


def inpaint_pictures(source, count=16):
    """Images that the defaults were not chosen on, and by mask: (the mask, the results, the seconds)."""
    model, images = edm.load("hf:google/ddpm-cifar10-32"), edm.read_dataset(source).images
    images, results = images[np.linspace(200, len(images) - 99, count).astype(int)], {}
    for name, hidden in MASKS.items():
        mask, began = np.zeros((32, 32), bool), time.perf_counter()
        mask[hidden] = True
        results[name] = mask, edm.inpaint(model, images, mask), time.perf_counter() - began
    return images, results


def report_pictures(source):
    images, results = inpaint_pictures(source)
    rows = [images]
    for name, (mask, painted, seconds) in results.items():
        ours, theirs = seam_jump(painted, mask), seam_jump(images, mask)
        print(f"{name}: jump {ours:.1f} against {theirs:.1f}, or {ours / theirs:.2f} times; {seconds:.0f} s")
        rows += [np.where(mask[..., None], np.uint8(128), images), painted]
    grid = Image.fromarray(edm.image_grid(np.concatenate(rows), 16))
    grid.resize((2 * grid.width, 2 * grid.height), Image.Resampling.NEAREST).save(FIGURES / "inpainting.png")


def temperatures():
    """A climate model's yearly air temperature over North America: the training years, and every sixth, held out."""
    import iris_sample_data
    import xarray

    with xarray.open_dataset(Path(iris_sample_data.path) / "A1B_north_america.nc", decode_times=False) as file:
        years = file["air_temperature"].values
    held_out = np.arange(len(years)) % 6 == 3
    return years[~held_out], years[held_out]


def optimal_interpolation(training, truth, seen):
    """From the training years' mean and covariance, with whichever ridge does best on the truth itself."""
    training, truth = np.float64(training).reshape(len(training), -1), truth.reshape(len(truth), -1)
    mean, covariance, seen = training.mean(axis=0), np.cov(training.T), seen.ravel()

    def estimate(ridge):
        system = covariance[np.ix_(seen, seen)] + ridge * np.eye(seen.sum())
        return mean + (truth - mean)[:, seen] @ np.linalg.solve(system, covariance[seen])

    return min(map(estimate, np.geomspace(1e-4, 1, 9)), key=lambda values: np.square(values - truth).mean())


def fill_fields(workdir):
    """Root mean squares in K over the hidden cells, for years and cells that the defaults were not chosen on."""
    training, held_out = temperatures()
    model = edm.train(edm.make_config(edm.preset("custom"), SMALL_MODEL), workdir, data=training)
    truth = held_out[2::5]
    hidden = np.random.default_rng(1).permutation(truth[0].size).reshape(truth[0].shape) >= 0.03 * truth[0].size

    def size(values):
        return float(np.sqrt(np.square(values[..., hidden]).mean()))

    filled = edm.inpaint(model, truth, hidden, seeds=range(MEMBERS * len(truth))).reshape(-1, MEMBERS, *hidden.shape)
    drawn = edm.generate(model, range(512))[..., 0]
    return {
        "error of the climate": size(training.mean(axis=0) - truth),
        "error of optimal interpolation": size(
            optimal_interpolation(training, truth, ~hidden).reshape(truth.shape) - truth
        ),
        "error of the ensemble's mean": size(filled.mean(axis=1) - truth),
        "spread of the ensemble": size(filled.std(axis=1, ddof=1)),
        "bias of unconditional samples": size(drawn.mean(axis=0) - training.mean(axis=0)),
        "spread of unconditional samples": size(drawn.std(axis=0)),
        "spread of the data": size(training.std(axis=0)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["pictures", "fields"])
    parser.add_argument("path")
    arguments = parser.parse_args()
    edm.initialize()
    if arguments.case == "pictures":
        report_pictures(arguments.path)
    else:
        print("\n".join(f"{value:.3f} K  {name}" for name, value in fill_fields(arguments.path).items()))
