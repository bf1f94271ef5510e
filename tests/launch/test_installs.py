"""Fresh environments of Python 3.13: one that starts as Colab's does, and one with the lowest versions that we allow."""

import json
import os
import re
import shutil
import sys

import pytest

import edm_jax as edm
from tests.compilation import remove_fast_flags
from tests.helpers import ROOT, call, committed_copy, random_model

pytestmark = pytest.mark.parity

COLAB = [
    "jax==0.11.1",
    "numpy==2.4.6",
    "pandas==2.2.3",
    "scipy==1.16.3",
    "pillow==11.3.0",
    "matplotlib==3.10.0",
    "ipykernel",
    "pip",
]
# Between them, these use every library that we depend on.
USING_EVERYTHING = [
    "tests/released/test_released.py::test_a_run_resumes_to_the_same_weights_with_the_classes_that_it_recorded[muon]",
    "tests/training/test_validation.py::test_a_sources_own_validation_split_is_held_out",
    "tests/training/test_mishaps.py::test_a_disk_that_is_full_for_a_moment_costs_no_step_and_no_line",
    "tests/data/test_tfds.py::test_cifar_downloads_once_and_reads_back_without_tensorflow",
    "tests/data/test_prepare.py::test_blocks_give_fair_epochs_that_resume_and_that_processes_share",
    "tests/data/test_tiff.py::test_the_storage_layout_changes_no_value",
    "tests/data/test_tiff.py::test_a_16_bit_png_is_turned_upright",
    "tests/science/test_tables.py::test_a_file_has_one_decimal_mark",
    "tests/models/test_hub.py::test_a_cached_model_follows_the_hub_and_opens_in_time_while_it_does_not_answer",
    "tests/sampling/test_solvers.py::test_rk45_reaches_its_tolerance_and_counts_its_evaluations",
    "tests/networks/test_ops.py::test_the_cpus_bfloat16_rounds_all_three_products_and_little_else",
]


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Gives the function that installs packages there, and returns its Python."""
    if not (python := shutil.which(os.environ.get("PYTHON313", "python3.13"))):
        pytest.skip("Python 3.13 was not found. Set PYTHON313.")
    remove_fast_flags(monkeypatch)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "uv", "venv", f"--python={python}", tmp_path / "venv")

    def install(*arguments):
        call(sys.executable, "-m", "uv", "pip", "install", f"--python={tmp_path / 'venv'}", *arguments)
        return tmp_path / "venv/bin/python"

    yield install
    shutil.rmtree(tmp_path / "venv")


def test_the_notebook_installs_and_runs_in_a_kernel_like_colabs(environment, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    python = environment(*COLAB)
    kernel = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder := tmp_path / "jupyter/kernels/colab").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps({"argv": kernel, "display_name": "colab", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("EDM_JAX_SMALL", "1")
    # Otherwise pip compiles every installed module, of which the notebook imports few.
    monkeypatch.setenv("PIP_COMPILE", "false")

    notebook = nbformat.read(ROOT / "launch/colab.ipynb", as_version=4)
    address = committed_copy(tmp_path / "source").as_uri()
    notebook.cells[1].source = notebook.cells[1].source.replace('REPOSITORY = ""', f'REPOSITORY = "{address}"')
    # The hub's model is loaded, and then replaced by a small one, as each of four solvers compiles the network.
    edm.export(
        random_model({"network.architecture": "ddpm", "diffusion.parameterisation": "ddpm"}, classes=()),
        tmp_path / "small",
    )
    [cell] = [cell for cell in notebook.cells if cell.source.startswith('published = edm.load("hf:')]
    cell.source = cell.source.replace("\n", '\npublished = edm.load("small")\n', 1)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy, matplotlib.pyplot, PIL.Image"))
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="colab", timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 6
    assert "pixel Fréchet distance" in outputs[-1]["text"]
    assert {"jax==0.11.1", "jaxlib==0.11.1", "numpy==2.4.6"} <= set(call(python, "-m", "pip", "freeze").split())


def test_the_lowest_allowed_versions_work(environment):
    required = re.search(r"install_requires =\n((?:    .*\n)+)", (ROOT / "setup.cfg").read_text())[1].split()
    assert all(">=" in requirement for requirement in required)
    python = environment(
        *(requirement.partition(",")[0].replace(">=", "==") for requirement in required), "pytest", "hypothesis"
    )
    call(
        python,
        "-m",
        "pytest",
        "-m",
        "",
        "-p",
        "no:cacheprovider",
        "--disable-warnings",
        "--tb=short",
        *USING_EVERYTHING,
        cwd=ROOT,
    )
