"""Directories in diffusers' layout, written and read without diffusers."""

import errno
import json
import os
import shutil

import pytest

import edm_jax as edm
from tests.helpers import contents, random_model, write_vae

UNET, TRANSFORMER, SCHEDULER = "unet/config.json", "transformer/config.json", "scheduler/scheduler_config.json"


@pytest.fixture(scope="module")
def unet():
    return random_model({"network.architecture": "ddpm", "diffusion.parameterisation": "ddpm"})


@pytest.fixture(scope="module")
def pipelines(unet, tmp_path_factory):
    """A directory with the pipelines `unet` and, with a VAE, `dit`."""
    directory = tmp_path_factory.mktemp("pipelines")
    edm.export(unet, directory / "unet")
    settings = {"network": {"architecture": "dit", "depth": 1}, "diffusion.parameterisation": "ddpm"}
    edm.export(random_model(settings, shape=(4, 4, 2)), directory / "dit")
    write_vae(directory / "dit/vae")
    return directory


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        (SCHEDULER, {"time_warp": 2}, "sets time_warp, which is not implemented"),
        (SCHEDULER, {"snr_shift_scale": 3.0}, "sets snr_shift_scale to 3.0"),
        (SCHEDULER, {"use_flow_sigmas": True}, "both use_flow_sigmas and prediction_type"),
        (SCHEDULER, {"_class_name": "FlowMatchEulerDiscreteScheduler", "invert_sigmas": True}, "sets invert_sigmas"),
        (SCHEDULER, {"_class_name": "CogVideoXDDIMScheduler"}, "CogVideoXDDIMScheduler, which is not implemented"),
        (SCHEDULER, {"_class_name": "LCMScheduler"}, "LCMScheduler, which samples a distilled model"),
        (SCHEDULER, {"num_train_timesteps": 10**9}, "the limit is 100,000"),
        (TRANSFORMER, {"interpolation_scale": 2}, "sets interpolation_scale to 2"),
        (TRANSFORMER, {"qk_norm": "rms_norm"}, "sets qk_norm"),
        (UNET, {"conv_in_kernel": 5}, "sets conv_in_kernel"),
        ("vae/config.json", {"patch_size": 2}, "sets patch_size"),
    ],
)
def test_a_key_that_may_change_the_results_is_an_error(pipelines, tmp_path, file, change, cause):
    directory = shutil.copytree(pipelines / ("unet" if file == UNET else "dit"), tmp_path / "pipeline")
    (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | change))
    with pytest.raises(edm.UserError, match=cause) as error:
        edm.load(directory)
    assert "damaged" not in str(error.value)


def test_a_weights_file_is_not_called_damaged(pipelines):
    with pytest.raises(edm.UserError, match="is a weights file, which does not describe its network"):
        edm.load(pipelines / "unet/unet/diffusion_pytorch_model.safetensors")


def test_a_networks_directory_has_the_vae_and_the_class_names_of_its_pipeline(pipelines):
    space = edm.load(pipelines / "dit/transformer").space
    assert (space.shape, space.class_names) == ((8, 8, 3), ("cat", "dog"))


def read_relative_contents(directory):
    return {path.relative_to(directory): content for path, content in contents(directory).items()}


@pytest.mark.parametrize("written_count", [0, 2, 4])
def test_an_export_to_a_full_disk_leaves_nothing(unet, pipelines, tmp_path, monkeypatch, written_count):
    calls = []

    def sync_until_full(descriptor):
        calls.append(descriptor)
        if len(calls) > written_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        with pytest.raises(OSError, match="No space left"):
            edm.export(unet, tmp_path / "exported")
    assert not any(tmp_path.iterdir())
    edm.export(unet, tmp_path / "exported")
    assert read_relative_contents(tmp_path / "exported") == read_relative_contents(pipelines / "unet")


def test_what_a_killed_export_left_is_replaced_but_a_users_file_is_not(unet, pipelines, tmp_path, monkeypatch):
    directory, killed = tmp_path / "exported", tmp_path / "killed"

    def copy_unfinished_state(descriptor):
        if (directory / "unet").exists() and not killed.exists():
            shutil.copytree(directory, killed)

    monkeypatch.setattr(os, "fsync", copy_unfinished_state)
    edm.export(unet, directory)
    (killed / "notes.txt").write_text("mine")
    with pytest.raises(edm.UserError, match=r"notes\.txt exists"):
        edm.export(unet, killed)
    (killed / "notes.txt").unlink()
    edm.export(unet, killed)
    assert read_relative_contents(killed) == read_relative_contents(pipelines / "unet")
    with pytest.raises(edm.UserError, match="Nothing was changed"):
        edm.export(unet, killed)
