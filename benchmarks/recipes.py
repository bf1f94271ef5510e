"""Compares training recipes by their held-out loss against wall time.

    python -m benchmarks.recipes run --data=FOLDER NAME [--config.KEY=VALUE ...]
    python -m benchmarks.recipes plot NAME NAME ...

`--data` is a folder of Fashion-MNIST's .gz files, or any other source, of which a tenth is held out.
NAME is `paper` or `fast`, the recipe to start from, with any suffix after a dash.
Results are added to runs/recipes/results.jsonl.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import edm_jax as edm
from edm_jax.cli.request import split_overrides
from edm_jax.runtime.files import append_line, as_path, read_lines
from edm_jax.runtime.plots import plot_curves
from scripts.make_demo_data import read_idx

RESULTS = as_path("runs/recipes/results.jsonl")
POINTS = 5

# Half a million parameters, and the same sampler and score for every recipe.
COMMON = {
    "network": {"channels": 16, "multipliers": (1, 2, 3), "blocks": 1, "attention": ()},
    "sampler": {"solver": "ipndm", "steps": 10},
    "train": {"batch": 32, "preview_images": 0},
    "evaluate.extractor": "pixels",
}
RECIPES = {
    # Adam with a ramp-up and a half-life average. Dropout and augmentation only slow a run this short.
    "paper": [{"train": {"images": 100_000, "learning_rate": 4e-3, "rampup": 5_000, "dropout": 0}}],
    "fast": [edm.preset("fast"), {"train.images": 32_000}],
}


def split(source):
    """(training, held out), each a dict of images and labels."""
    if (Path(source) / "t10k-images-idx3-ubyte.gz").exists():
        return [
            {
                "images": read_idx(Path(source, f"{part}-images-idx3-ubyte.gz"), 16).reshape(-1, 28, 28, 1),
                "labels": read_idx(Path(source, f"{part}-labels-idx1-ubyte.gz"), 8),
            }
            for part in ("train", "t10k")
        ]
    dataset = edm.read_dataset(source)
    parts = np.split(np.random.RandomState(0).permutation(len(dataset)), [len(dataset) * 9 // 10])
    return [{"images": dataset.images[part], "labels": dataset.labels[part]} for part in parts]


def run(name, source, overrides, samples):
    edm.initialize()
    config = edm.make_config(*RECIPES[name.partition("-")[0]], COMMON, overrides)
    config.train.log_every = config.train.images // POINTS
    (training, held_out), lines = split(source), []
    with tempfile.TemporaryDirectory() as workdir:
        keep = [lambda event: lines.append(event.metrics)]
        model = edm.train(config, workdir, data=training, validation=held_out, callbacks=keep)
    # The first stretch also compiles. Its steps are taken to be as fast as the later ones.
    first, *later = lines
    compiling = first["seconds"] - first["images"] / np.median([line["images_per_second"] for line in later])
    curve = [[line["images"], round(line["seconds"] - compiling, 1), line["validation_loss"]] for line in lines]
    record = {"name": name, "data": Path(source).stem, "settings": overrides, "parameters": model.parameter_count}
    record |= {"curve": curve, "compile_seconds": round(compiling, 1)}
    if samples:
        record["frechet"] = edm.evaluate(model, {"evaluate.samples": samples}, data=held_out).value
    append_line(RESULTS, record)
    print(json.dumps(record))


def plot(names):
    """One panel for each source of data."""
    latest, panels = {record["name"]: record for record in read_lines(RESULTS)}, {}
    for name in names:
        curves = panels.setdefault(f"seconds of training on {latest[name]['data']}", {})
        curves[name] = [(seconds, loss, 0) for _, seconds, loss in latest[name]["curve"]]
    plot_curves(panels, "held-out loss", RESULTS.with_name("curves.png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["run", "plot"])
    parser.add_argument("names", nargs="+")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--samples", type=int, default=1000, help="for the pixel Fréchet distance; 0 skips it")
    overrides, rest = split_overrides(sys.argv[1:])
    options = parser.parse_args(rest)
    if options.command == "plot":
        return plot(options.names)
    for name in options.names:
        run(name, options.data, overrides, options.samples)


if __name__ == "__main__":
    main()
