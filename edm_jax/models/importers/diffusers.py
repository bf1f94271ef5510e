"""A diffusers pipeline, a network of one, or a checkpoint of its training script, as a Model."""

from typing import Any

from etils import epath

from edm_jax.data.codecs import Pixels
from edm_jax.data.conditions import Classes
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.models.building import checked_variables, variable_shapes
from edm_jax.models.diffusers import dit, scheduler_import, unet, vae
from edm_jax.models.diffusers.files import CONFIG, INDEX, LABELS, SCHEDULER, Config, Folder
from edm_jax.models.importers.assembly import assemble, numbered_classes
from edm_jax.models.latents import Latents
from edm_jax.models.model import Model
from edm_jax.runtime.files import reading

# A checkpoint has the averaged weights beside the last ones.
_PARTS = ("unet_ema", "unet", "transformer", "")
_NETWORKS: dict[str, Any] = {unet.CLASS: unet, dit.CLASS: dit, dit.EARLIER_CLASS: dit}
_OTHER_KINDS = {
    "UNet2DConditionModel": "is conditioned on text, and such models cannot be imported",
    vae.CLASS: "is a VAE and no diffusion model. To train in its latents, give it as data.codec",
}


def holds_model(path: epath.Path) -> bool:
    return Folder(path).first_of(*_PARTS) is not None or (path / INDEX).exists()


def _find_pipeline(folder: Folder) -> tuple[Folder, Config]:
    """Returns the pipeline that `folder` is, or that contains it as a network or checkpoint, and its scheduler."""
    pipeline = folder
    while True:
        for path in (pipeline.path / "scheduler" / SCHEDULER, pipeline.path / SCHEDULER):
            if path.exists():
                return pipeline, Config.read(path)
        if not pipeline.path.name.startswith(("unet", "transformer", "checkpoint-")):
            raise UserError(
                f"{folder.source} has no {SCHEDULER}, which says what the network predicts and at which noise. "
                "Put that of its training there."
            )
        pipeline = pipeline.open_parent()


def _reader(config: Config) -> Any:
    kind = config.values.get("_class_name")
    if kind not in _NETWORKS:
        cause = _OTHER_KINDS.get(str(kind), f"is not implemented; only {unet.CLASS} and {dit.CLASS} are")
        raise UserError(f"{config.path} has the class {kind}, which {cause}.")
    return _NETWORKS[kind]


def _signal_shape(config: Config) -> tuple[int, ...]:
    size, inputs, outputs = config["sample_size"], config["in_channels"], config["out_channels"]
    if not size:
        raise UserError(
            f"{config.path} gives no sample_size. Add the size of the images that the model was trained on."
        )
    if outputs not in (None, inputs, 2 * inputs):
        raise UserError(
            f"{config.path} takes {inputs} channels and gives {outputs}, and does not say what the rest are."
        )
    return *(size if isinstance(size, list) else (size, size)), inputs


def _read_id2label(pipeline: Folder) -> dict[str, str]:
    if (path := pipeline.path / LABELS).exists():
        return Config.read(path).values
    return (Config.read(path).values.get("id2label") if (path := pipeline.path / INDEX).exists() else None) or {}


def _read_classes(pipeline: Folder, count: int, has_null: bool) -> Classes:
    """A class is named by the first of its comma-separated synonyms."""
    id2label = _read_id2label(pipeline)
    if id2label.keys() != set(map(str, range(count))):
        return numbered_classes(count, has_null)
    return Classes(tuple(id2label[str(index)].partition(",")[0] for index in range(count)), has_null=has_null)


def _space(pipeline: Folder, shape: tuple[int, ...], classes: Classes) -> DataSpace:
    if pipeline.first_of(*vae.PARTS) is None:
        return DataSpace(shape, Pixels(), classes)
    autoencoder = vae.open_vae(source := pipeline.source)
    codec = Latents.of(autoencoder, source, vae.stated_scaling(autoencoder))
    if shape[-1] != len(codec.scale):
        raise UserError(f"The network of {source} takes {shape[-1]} channels, and its VAE gives {len(codec.scale)}.")
    return DataSpace((codec.factor * shape[0], codec.factor * shape[1], codec.channels), codec, classes)


def read_model(source: str) -> Model:
    """`source` is a directory, or hf:OWNER/NAME[/SUBFOLDER][@REVISION]."""
    folder = Folder.open(source)
    if (part := folder.first_of(*_PARTS)) is None:
        raise UserError(
            f"{source} has no {CONFIG}, by itself or in unet/ or transformer/, so it is no diffusers model."
        )
    reader = _reader(config := folder.config(part))
    with reading(config.path, f"a {reader.CLASS}'s configuration"):
        shape = _signal_shape(config := reader.checked(config))
    pipeline, scheduler = _find_pipeline(folder)
    with reading(scheduler.path, "a scheduler's configuration"):
        parameterisation, sampler_settings = scheduler_import.read_scheduler(scheduler)
    with reading(folder.path / part, f"a {reader.CLASS} with its weights"):
        backbone = reader.network(config, published := folder.tensors(part))
        has_null = reader is dit and bool(backbone.classes)
        space = _space(pipeline, shape, _read_classes(pipeline, backbone.classes, has_null))
        shapes = variable_shapes(backbone, space)
        tensors = reader.weights(config, backbone, published, shapes["params"]["backbone"])
        variables = checked_variables(shapes, {f"params/backbone/{name}": tensor for name, tensor in tensors.items()})
    settings = {"train.label_dropout": 0.1 * has_null} | sampler_settings
    return assemble("dit" if reader is dit else "ddpm", backbone, variables, parameterisation, space, settings)
