"""From `data.codec` to the space of a latent model, and to the latents that it trains on."""

import dataclasses

from ml_collections import ConfigDict

from edm_jax.data.conditions import Field
from edm_jax.data.crops import Examples, as_trained
from edm_jax.data.dataset import Dataset
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.models.diffusers.vae import open_vae, stated_scaling
from edm_jax.models.latents import EDM2_CHECKSUM, EDM2_SCALING, EDM2_VAE, Latents
from edm_jax.models.model import Model
from edm_jax.runtime.cluster import first_then_all
from edm_jax.training.encoding import encoded


def _check_suits(config: ConfigDict, space: DataSpace) -> None:
    if not (space.is_pixels and len(space.size) == 2):
        raise UserError("A VAE encodes 8-bit pictures, and this data is arrays. Leave data.codec out.")
    obstacles = {
        "data.crop": config.data.crop,
        "data.periodic": space.periodic,
        "train.augment": config.train.augment,
        "data.upscale or a conditioning image": isinstance(space.condition, Field),
    }
    if found := [what for what, is_present in obstacles.items() if is_present]:
        raise UserError(f"Latents are encoded once, from whole pictures, so data.codec cannot go with {found[0]}.")


def _new_codec(settings: ConfigDict) -> Latents:
    vae = first_then_all(lambda: open_vae(settings.codec))
    if settings.latent_scaling == "measured":
        return Latents.of(vae, settings.codec, stated_scaling(vae))
    if vae.checksum != EDM2_CHECKSUM:
        raise UserError(
            f"data.latent_scaling=edm2 has the constants of {EDM2_VAE}, and {settings.codec} is another VAE."
        )
    return dataclasses.replace(Latents.of(vae, settings.codec, EDM2_SCALING), black=0.0)


def with_codec(config: ConfigDict, space: DataSpace, start: Model | None) -> DataSpace:
    """A starting model keeps its own. A scaling that is to be measured is provisional until the data is encoded."""
    if not config.data.codec:
        return space
    _check_suits(config, space)
    codec = located(start, config).space.codec if start else _new_codec(config.data)
    assert isinstance(codec, Latents)
    own, channels = first_then_all(lambda: codec.vae).encoder.pixel_channels, space.shape[-1]
    if channels not in (1, own):
        raise UserError(f"The data has {channels} channels, and the VAE takes {own}.")
    return dataclasses.replace(space, codec=dataclasses.replace(codec, channels=channels))


def located(model: Model, config: ConfigDict) -> Model:
    """With its VAE wherever these settings say that it is."""
    codec, source = model.space.codec, config.data.codec
    if not isinstance(codec, Latents):
        if source:
            raise UserError("This model works on its data itself and not on latents, so data.codec cannot be set.")
        return model
    if source in ("", codec.source):
        return model
    return dataclasses.replace(
        model, space=dataclasses.replace(model.space, codec=dataclasses.replace(codec, source=source))
    )


def as_shown(
    outline: Model, dataset: Dataset, held_out: Dataset | None, is_new: bool
) -> tuple[Model, Examples, Examples | None]:
    """What the network is shown of each. Latents may take hours to encode, and then give a new model its scaling."""
    config, codec = outline.config, outline.space.codec
    if not isinstance(codec, Latents):
        return outline, as_trained(dataset), held_out and as_trained(held_out)
    examples = encoded(dataset, codec, config.train.flip, measures=is_new and config.data.latent_scaling == "measured")
    space = dataclasses.replace(outline.space, codec=examples.codec)
    return dataclasses.replace(outline, space=space), examples, held_out and encoded(held_out, examples.codec)
