"""No mode replaces a user's file. The names come from running each mode, so a new output cannot bypass the check."""

import dataclasses
import json
import re

import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.main import main
from tests.gaussian import Pointwise
from tests.helpers import as_flags, contents, normal, pixels, random_model, write_images


def write_user_file(path):
    """Valid in its format, so that only the check of ownership can reject it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(pixels(4, 4, 3)).save(path)
    else:
        path.write_text(json.dumps({"version": 1, "notes": "the user's"}) + "\n")


def list_outputs(directory):
    """Each file, and each directory, in whose place a user may also have a file. Locks are never written to."""
    paths = [path.relative_to(directory) for path in sorted(directory.rglob("*"))]
    return [path for path in paths if path.suffix != ".lock"]


def assert_protects_user_files(write, tmp_path):
    write(tmp_path / "discovered")
    outputs = list_outputs(tmp_path / "discovered")
    assert outputs
    for index, name in enumerate(outputs):
        write_user_file((directory := tmp_path / f"taken{index}") / name)
        before = contents(directory), list_outputs(directory)
        with pytest.raises(edm.UserError, match=re.escape(str(directory))):
            write(directory)
        assert (contents(directory), list_outputs(directory)) == before, name
    return {str(name) for name in outputs}


@pytest.fixture
def run_command(capsys):
    def run_command(*flags):
        capsys.readouterr()
        if main(list(flags)):
            raise edm.UserError(capsys.readouterr().err)

    return run_command


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Small inputs for each mode. The backbone is custom, as that compiles fastest."""
    directory = tmp_path_factory.mktemp("inputs")
    write_images(directory / "photos", classes=())
    write_images(directory / "large", 2, classes=("nested",))
    write_images(directory / "small", 2, (4, 4), classes=())
    Image.fromarray(np.uint8(255 * np.eye(8))).save(directory / "mask.png")
    np.savez(directory / "fields.npz", x_train=normal(16, 8, 8, 1), x_val=normal(2, 8, 8, 1, seed=1))
    (directory / "pointwise.py").write_text(
        "from tests.gaussian import Pointwise\nfrom tests.helpers import tiny_config\n\n\ndef get_config():\n"
        "    return tiny_config('', {'network.architecture': Pointwise(), 'train': {'images': 8, 'dropout': 0}})\n"
    )
    (directory / "backbone.py").write_text(
        "from tests.gaussian import Pointwise\n\n\ndef get_config():\n"
        "    return {'network.architecture': Pointwise()}\n"
    )
    settings = {"network.architecture": Pointwise(), "train.dropout": 0, "data.source": directory / "photos"}
    random_model(settings, classes=()).save(directory / "model")
    random_model({"network": {"architecture": "ddpm", "channels": 32}}, classes=()).save(directory / "ddpm")
    return directory


MODEL = ("--model=model", "--config=backbone.py")
ALL_RUN_OUTPUTS = as_flags({"train.snapshot_every": 8, "train.preview_images": 2, "evaluate.after_training": True})
# By case: the flags, and the flag for the output.
COMMANDS = {
    # Between them, these two write the images of both kinds of score.
    "train": (
        ["--config=pointwise.py", "--config.data.source=fields.npz", "--config.evaluate.members=2", *ALL_RUN_OUTPUTS],
        "--workdir={}",
    ),
    "distill": ([*MODEL, "--config.train.images=8", "--config.train.batch=8", *ALL_RUN_OUTPUTS], "--workdir={}"),
    "sample": ([*MODEL, "--seeds=0-1"], "--out={}"),
    "inpaint": ([*MODEL, "--images=large", "--mask=mask.png"], "--out={}"),
    "upscale": ([*MODEL, "--images=small"], "--out={}"),
    "edit": ([*MODEL, "--images=large", "--sigma=1"], "--out={}"),
    "invert": ([*MODEL, "--images=large"], "--out={}"),
    "evaluate": (MODEL, "--out={}/scores.jsonl"),
    "evaluate named": (MODEL, "--out={}/mine[1].jsonl"),
    "sweep": ([*MODEL, "--config.sweep.steps=2,3"], "--out={}"),
    "sweep training": (["--config=pointwise.py", "--config.data.source=photos", "--config.sweep.seed=0,1"], "--out={}"),
    "tune": ([*MODEL, "--evaluations=2"], "--out={}/tuned.json"),
    "prepare": (["--config.data.source=large"], "--out={}"),
    "export": (["--model=ddpm"], "--out={}"),
}
EXPECTED_OUTPUTS = {"train": {"ranks.png"}, "distill": {"nearest.png"}, "sweep": {"results.csv", "summary.tex"}}
QUICK_CASES = ("sweep",)


def test_every_mode_that_writes_has_a_case(run_command):
    with pytest.raises(edm.UserError) as error:
        run_command("--mode=unknown")
    modes = re.search(r"<([\w|]+)>", str(error.value))[1].split("|")
    assert {case.split()[0] for case in COMMANDS} == set(modes) - {"likelihood"}


@pytest.mark.parametrize(
    "case", [case if case in QUICK_CASES else pytest.param(case, marks=pytest.mark.slow) for case in COMMANDS]
)
def test_a_mode_replaces_no_user_file(case, inputs, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    flags, output_flag = COMMANDS[case]

    def write(directory):
        run_command(f"--mode={case.split()[0]}", *flags, output_flag.format(directory))

    outputs = assert_protects_user_files(write, tmp_path)
    assert EXPECTED_OUTPUTS.get(case, set()) <= outputs
    if case.startswith(("sample", "evaluate", "sweep")):
        write(tmp_path / "discovered")


@pytest.fixture(scope="module")
def score():
    return edm.score_ensembles(normal(2, 3, 8, 8, 1), normal(2, 8, 8, 1, seed=1))


def test_saving_a_model_replaces_no_user_file(model, tmp_path):
    assert assert_protects_user_files(model.save, tmp_path) == {"model.json", "weights.safetensors"}


def test_an_interrupted_save_can_be_repeated_only_by_the_same_model(model, tmp_path):
    model.save(tmp_path)
    (tmp_path / "model.json").unlink()
    with pytest.raises(edm.UserError, match=r"weights\.safetensors exists"):
        random_model(seed=1).save(tmp_path)
    model.save(tmp_path)
    assert edm.load(tmp_path).fingerprint == model.fingerprint


def test_saving_images_replaces_only_earlier_ones(score, tmp_path):
    assert assert_protects_user_files(score.save_pictures, tmp_path) == {"ranks.png", "spectrum.png"}
    dataclasses.replace(score, pictures={"ranks": pixels(5, 5, 3)}).save_pictures(tmp_path / "discovered")
    np.testing.assert_array_equal(Image.open(tmp_path / "discovered/ranks.png"), pixels(5, 5, 3))


@pytest.mark.parametrize("version", [2, 3])
def test_an_untagged_image_is_ours_only_beside_the_log_of_an_earlier_release(score, tmp_path, version):
    write_user_file(tmp_path / "ranks.png")
    (tmp_path / "scores.jsonl").write_text(json.dumps(score.record() | {"version": version}) + "\n")
    if version == 2:
        score.save_pictures(tmp_path)
        np.testing.assert_array_equal(Image.open(tmp_path / "ranks.png"), score.pictures["ranks"])
    else:
        with pytest.raises(edm.UserError, match=r"ranks\.png exists"):
            score.save_pictures(tmp_path)


def test_a_sweep_shares_a_directory_with_user_files_of_other_names(inputs, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    for name in ("notes.csv", "pictures/holiday.png", "runs/demo/metrics.jsonl"):
        write_user_file(tmp_path / name)
    before = contents(tmp_path)
    run_command("--mode=sweep", *MODEL, f"--out={tmp_path}")
    assert before.items() <= contents(tmp_path).items() and (tmp_path / "results.csv").exists()
