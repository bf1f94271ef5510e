"""Wrote files.zip: tiny files of every stored format, and what release 0.1.0 made of them.

It is kept to show how they were made. It runs only with that release's package:

    cd CHECKOUT_OF_96a8725 && PYTHONPATH=. python PATH/tests/released/write.py PATH/tests/released/files.zip
"""

import contextlib
import json
import os
import runpy
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

import edm_jax as edm
from edm_jax.main import main
from edm_jax.training.step import Stepper

CASES = runpy.run_path(str(Path(__file__).with_name("cases.py")))


def write_data():
    rng = np.random.default_rng(0)

    def pictures(*names, size=8, **options):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).save(name, **options)

    pictures(*(f"data/photos/{name}/{i}.png" for name in ("cat", "dog") for i in range(6)))
    pictures(*(f"data/sketches/{name}/{i}.png" for name in ("cat", "dog") for i in range(6)), size=4)
    pictures(*(f"data/spellings/{name}/{i}.png" for name in ("cat", "cat ", "dog") for i in range(2)))
    pictures(*(f"data/listed/{i}.png" for i in range(4)))
    Path("data/listed/metadata.csv").write_text("file_name,label\n0.png,a\n1.png,b\n2.png,a\n3.png,b\n")
    pictures(*(f"data/splits/{split}/{name}/0.png" for split in ("train", "test") for name in ("cat", "dog")))
    pictures("data/profiled/0.png", "data/profiled/1.png", icc_profile=CASES["swapped_profile"](ImageCms))
    Path("data/counts").mkdir()
    for i in range(2):
        Image.fromarray(rng.integers(0, 4096, (8, 8), np.uint16)).save(f"data/counts/{i}.png")
    np.save("data/fields.npy", 280 + 5 * rng.standard_normal((12, 8, 8, 2)))
    np.save("data/fields.labels.npy", np.arange(12) % 3 + 1)


@contextlib.contextmanager
def stopped_after(steps):
    original = Stepper.__call__

    def call(self, state, batch, requests):
        if int(state.step) == steps - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, state, batch, requests)

    Stepper.__call__ = call
    with contextlib.suppress(SystemExit):
        yield
    Stepper.__call__ = original


def write_runs(expected):
    for name in CASES["RUNS"]:
        with stopped_after(3):
            CASES["train"](name, f"runs/{name}")
        if name not in CASES["MISREAD"]:
            finished = CASES["train"](name, shutil.copytree(f"runs/{name}", f"scratch/{name}"))
            expected[f"{name} finished"] = np.concatenate([tensor.ravel() for tensor in finished.tensors.values()])
        model = CASES["load"](name)
        expected[f"{name} fingerprint"] = model.fingerprint
        expected[f"{name} classes"] = np.array(model.space.class_names, str)
        expected[f"{name} samples"] = CASES["draw"](model)


def write_results(expected):
    expected["average"] = edm.with_ema(edm.load("runs/muon"), 0.07).tensors["params/backbone/in_conv/kernel"]
    for name in ("adam", "muon"):
        assert main(["--mode=tune", f"--model=runs/{name}", "--evaluations=3"]) == 0
        expected[f"{name} tuned"] = edm.generate(edm.load(f"runs/{name}"), range(4), tuned=f"runs/{name}/tuned-3.json")
        assert main(["--mode=evaluate", f"--model=runs/{name}"]) == 0
        [statistics] = Path("scratch/cache/statistics").iterdir()
        statistics.rename(f"statistics-{name}.npz")
        expected[f"{name} score"] = json.loads(Path(f"runs/{name}/scores.jsonl").read_text())["value"]
    assert main(["--mode=sweep", "--model=runs/adam", "--config.sweep.rho=3,7", "--out=sweep"]) == 0
    assert main(["--mode=sample", "--model=runs/adam", "--seeds=0-1", "--out=samples"]) == 0


def tidy(root):
    """Leaves out plots and logs, which nothing reads back, and all that names this machine."""
    for folder in [root / "scratch", *root.glob("runs/*/tensorboard")]:
        shutil.rmtree(folder)
    for path in [*root.glob("runs/*/loss.png"), root / "sweep/sweep.png"]:
        path.unlink()
    for path in [*root.rglob("*.json*"), *root.rglob("commit_success.txt")]:
        path.write_text(path.read_text().replace(str(root), "/elsewhere"))
    assert not any(str(root).encode() in path.read_bytes() for path in root.rglob("*") if path.is_file())


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["EDM_JAX_CACHE"] = f"{folder}/scratch/cache"
        edm.initialize()
        write_data()
        assert main(["--mode=prepare", "--config.data.source=data/photos", "--out=data/prepared"]) == 0
        results = {}
        write_runs(results)
        write_results(results)
        np.savez("expected.npz", **results)
        tidy(Path(folder))
        shutil.make_archive(archive.with_suffix(""), "zip", folder)
