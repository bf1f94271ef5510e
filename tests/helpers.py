import dataclasses
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util
from PIL import Image

import edm_jax as edm
from edm_jax.data.conditions import Classes
from edm_jax.data.space import DataSpace
from edm_jax.models.diffusers.layers import exported, vae_names
from edm_jax.models.diffusers.vae import shapes_of
from edm_jax.networks.vae import Decoder, Encoder
from edm_jax.settings.models import outline_model
from edm_jax.settings.recipe import recipe_from
from edm_jax.settings.stated import stated

ROOT = Path(__file__).parents[1]

TINY = {
    "network": {"channels": 4, "multipliers": (1,), "blocks": 1, "attention": ()},
    "train": {"images": 48, "batch": 8, "rampup": 8, "ema_halflife": 16, "ema_rampup": 0, "dropout": 0.1},
    "train.log_every": 8,
    "train.validation_images": 8,
    "train.preview_images": 0,
    "sampler.steps": 3,
    "evaluate": {"extractor": "pixels", "samples": 8},
}


def tiny_config(source="", *layers):
    return edm.make_config(TINY, {"data.source": source}, *layers)


def tiny_flags(source, workdir, *layers):
    """Returns the flags that train `tiny_config(source, *layers)`, over the preset ffhq or fast."""
    config = tiny_config(source, *layers)
    keys = stated(edm.make_config(edm.preset("ffhq"), edm.preset("fast"), config)).keys()
    # As a flag, it would be an error where no data is held out.
    settings = {key: config[key] for key in keys if key != "train.validation_images" or config.data.validation}
    return ["--config=ffhq", f"--workdir={workdir}", *as_flags(settings)]


def as_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_images(folder, count=24, size=(8, 8), classes=("cat", "dog"), seed=0):
    for index, image in enumerate(pixels(count, *size, 3, seed=seed)):
        path = folder / (classes[index % len(classes)] if classes else "") / f"{index:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def randomised(shapes, seed=0):
    """Weights under which every layer matters, unlike fresh ones, whose residual branches are switched off."""
    rng = np.random.default_rng(seed)

    def draw(path, like):
        z = rng.standard_normal(like.shape, np.float32)
        if z.ndim > 1:
            return z / np.float32(np.sqrt(z[..., 0].size))
        return np.asarray(0.1 * z + (path[-1].key != "bias"), np.float32)

    return jax.tree.map_with_path(draw, shapes)


def random_model(*layers, shape=(8, 8, 3), classes=("cat", "dog"), seed=0):
    outline = outline_model(tiny_config("", *layers), DataSpace(shape, classes=Classes(classes)))
    return dataclasses.replace(outline, variables=randomised(outline.variables, seed))


def write_vae(folder, seed=0):
    """One with random weights, which halves the size."""
    layout = {"block_out_channels": [4, 8], "layers_per_block": 1, "latent_channels": 2, "norm_num_groups": 2}
    layout |= {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    halves = [half((4, 8), 1, 2, groups=2) for half in (Encoder, Decoder)]
    tensors = traverse_util.flatten_dict(randomised(shapes_of(*halves), seed), sep="/")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(layout | {"_class_name": "AutoencoderKL"}))
    published = exported(tensors, functools.partial(vae_names, 2))
    safetensors.numpy.save_file(published, folder / "diffusion_pytorch_model.safetensors")
    return folder


def channels_first(images):
    import torch

    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(images, -1, 1)))


def channels_last(tensor):
    return np.moveaxis(tensor.detach().numpy(), 1, -1)


def recipe_of(config):
    return recipe_from(outline_model(edm.make_config(config, {"network": TINY["network"]}), DataSpace((8, 8, 1))))


def flat_weights(model):
    return np.concatenate([tensor.ravel() for tensor in model.tensors.values()])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr
    return result.stdout


def committed_copy(folder):
    """A git repository of the working tree."""
    shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "runs", "out")
    )
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m All"):
        call("git", *command.split(), cwd=folder)
    return folder


def get_cli_environment():
    """Hides PyTorch. TensorboardX imports it if it is installed, which takes seconds in every process."""
    paths = [str(ROOT / "tests/without_torch"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def start(*arguments, env=None, **options):
    """Starts the real command line."""
    command = [sys.executable, "-m", "edm_jax.main", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    return subprocess.Popen(command, env=get_cli_environment() | (env or {}), **pipes | options)


def finish(process, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def cli(*arguments, **options):
    result = finish(start(*arguments, **options))
    assert result.returncode == 0, result.stderr
    return result


def launch(*arguments):
    """Runs the command line as a cluster of two processes."""
    command = [sys.executable, "launch/local.py", "--processes=2", "--devices=2", "--", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=get_cli_environment(), timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def wait_for(condition, process, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
