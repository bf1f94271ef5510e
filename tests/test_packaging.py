"""The package as users get it: from a git URL, and from a wheel, away from the checkout."""

import os
import sys
import zipfile

import pytest

from edm_jax.settings.presets import preset_names
from tests.helpers import ROOT, call, committed_copy

pytestmark = pytest.mark.slow

SMALL = ["--config.train.images=32", "--config.network.channels=4", "--config.network.multipliers=1"]
SMALL += ["--config.train.optimiser=adam", "--config.train.preview_images=0", "--config.evaluate.after_training=false"]


def test_the_demo_runs_from_a_wheel_built_from_a_git_url(tmp_path):
    source, site = committed_copy(tmp_path / "source"), tmp_path / "site"
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{source.as_uri()}", cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {f"edm_jax/configs/{name}.py" for name in preset_names()} | {"edm_jax/data/fashion_mnist.LICENSE"} <= shipped
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("edm_jax/**/*.py")} <= shipped

    call(sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", wheel)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", "import edm_jax; print(edm_jax.__file__)", **away).startswith(str(site))
    call(site / "bin/edm-jax", "--config=demo", *SMALL, **away)
    assert (tmp_path / "runs/demo/model/model.json").exists()
