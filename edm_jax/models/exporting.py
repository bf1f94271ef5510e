"""A Model as a folder that diffusers loads and samples."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.models.diffusers import dit, unet, vae
from edm_jax.models.diffusers.files import CONFIG, INDEX, LABELS, SCHEDULER, WEIGHTS
from edm_jax.models.diffusers.layers import Tensors
from edm_jax.models.diffusers.scheduler_export import Retiming, Scheduler
from edm_jax.models.latents import Latents
from edm_jax.models.model import Model
from edm_jax.networks.dit import STYLE, DiT
from edm_jax.networks.layers import sinusoids
from edm_jax.networks.styles import Style
from edm_jax.networks.unet import UNet
from edm_jax.runtime.directories import write_directory

# The oldest that has all the classes named here.
_DIFFUSERS = "0.32.0"
# How far a refitted feature of the noise level may be from the network's own, which lie between −1 and 1.
_RETIMING_ERROR = 1e-3


def require_exportable_data(space: DataSpace) -> None:
    obstacles = {
        "is of arrays in units of their own": not space.is_pixels,
        "takes a condition other than a class": space.condition,
        "has periodic axes": space.periodic,
        "gives its VAE pixels from 0 to 1": isinstance(space.codec, Latents) and space.codec.black != -1,
    }
    if found := [what for what, is_present in obstacles.items() if is_present]:
        raise UserError(f"This model {found[0]}, for which diffusers' pipelines have no place.")


def _retimed(kernel: np.ndarray, style: Style, retiming: Retiming) -> np.ndarray:
    """The embedding's first kernel, for other numbers than it learned.

    Those span a few radians at most, so its features are smooth: the slow features of the timesteps add up to them.
    """
    weights = np.reshape(retiming.weights, (-1, 1))
    theirs, ours = (
        weights * np.float64(sinusoids(np.float32(times), len(kernel), style))
        for times in (retiming.timesteps, retiming.c_noise)
    )
    mixture = np.linalg.lstsq(theirs, ours, rcond=1e-6)[0]
    if np.abs(theirs @ mixture - ours).max() > _RETIMING_ERROR:
        raise UserError("This network is too narrow to be given diffusers' timesteps in place of its own noise levels.")
    return mixture @ kernel


def _adapted(model: Model, style: Style, scheduler: Scheduler) -> Tensors:
    """Its weights for that scheduler. The labels of augmentation are 0 in sampling, so their layer goes."""
    tensors = {}
    for name, tensor in model.tensors.items():
        if name.endswith("embedding/dense0/kernel") and scheduler.retiming:
            tensor = _retimed(tensor, style, scheduler.retiming)
        if "/out_conv/" in name or "/out_dense/" in name:
            tensor = scheduler.output_sign * tensor
        if "/augment/" not in name:
            tensors[name.removeprefix("params/backbone/")] = tensor
    return tensors


def _pipeline(network: dict[str, Any], scheduler: Scheduler, is_latent: bool) -> str | None:
    """Whichever of diffusers' calls such a network and scheduler rightly."""
    if network["_class_name"] == dit.CLASS:
        return "DiTPipeline" if is_latent else None
    has_classes, is_square = network["num_class_embeds"], isinstance(network["sample_size"], int)
    if is_latent:
        return "LDMPipeline" if is_square and not has_classes else None
    # Despite its name, that one only scales the input and passes a class on, which DDPMPipeline does not.
    if has_classes or "sigma_data" in scheduler.config:
        return "ConsistencyModelPipeline" if is_square else None
    return "DDPMPipeline"


def _encode_json(values: dict[Any, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def _network(model: Model, scheduler: Scheduler) -> tuple[str, tuple[dict[str, Any], Tensors]]:
    """Its folder's name, with its configuration and weights."""
    backbone, shape = model.backbone, model.space.of_crops.shape
    if type(backbone) is DiT:
        return "transformer", dit.export(backbone, _adapted(model, STYLE, scheduler), shape)
    if type(backbone) is UNet and unet.has_style(backbone.style):
        return "unet", unet.export(backbone, _adapted(model, backbone.style, scheduler), shape)
    raise UserError(
        "diffusers does not have this model's network. Those that it has are network.architecture=ddpm, adm and dit."
    )


def write_pipeline(model: Model, scheduler: Scheduler, output_directory: epath.Path) -> str | None:
    """Returns the class of the pipeline, if diffusers has one for these parts."""
    name, network = _network(model, scheduler)
    parts = {name: network}
    if isinstance(codec := model.space.codec, Latents):
        scale, bias = np.array([codec.scale, codec.bias]) / scheduler.signal_scale
        parts["vae" if name == "transformer" else "vqvae"] = vae.export(codec.vae, scale, bias)
    version = {"_diffusers_version": _DIFFUSERS}
    files = {f"scheduler/{SCHEDULER}": _encode_json(scheduler.config | version)}
    for part, (config, tensors) in parts.items():
        files[f"{part}/{WEIGHTS}.safetensors"] = safetensors.numpy.save(tensors, {"format": "pt"})
        files[f"{part}/{CONFIG}"] = _encode_json(config | version)
    id2label = dict(enumerate(model.space.class_names))
    if pipeline := _pipeline(network[0], scheduler, codec.is_latent):
        configs = {part: config for part, (config, _) in parts.items()} | {"scheduler": scheduler.config}
        index: dict[str, Any] = {part: ["diffusers", config["_class_name"]] for part, config in configs.items()}
        if pipeline == "DiTPipeline":
            index["id2label"] = id2label
        files[INDEX] = _encode_json({"_class_name": pipeline} | index | version)
    if id2label:
        files[LABELS] = _encode_json(id2label)
    write_directory(output_directory, files)
    return pipeline
