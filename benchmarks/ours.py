"""edm_jax's side: the code that users run, with default settings, on synthetic data."""

import dataclasses

import jax
import jax.extend
import numpy as np

import edm_jax as edm
from benchmarks.cases import DDPM, DITS, VAE
from benchmarks.jax_workloads import describe_network, make_train_function
from edm_jax.data.space import DataSpace
from edm_jax.evaluation.extractors import inception_extractor
from edm_jax.models.building import initialised
from edm_jax.models.diffusers.vae import Scaling, open_vae
from edm_jax.models.latents import Latents
from edm_jax.models.model import sampling_precision
from edm_jax.runtime.devices import describe_devices
from edm_jax.settings.models import outline_model
from edm_jax.settings.recipe import recipe_from


def _model(case, settings):
    if case.network == "ddpm":
        return edm.load(f"hf:{DDPM}")
    return initialised(outline_model(edm.make_config(edm.preset(case.network), settings), DataSpace(case.shape)))


def precision_of(case, setting):
    """What that setting really computes in."""
    preset = edm.preset("cifar" if case.network in ("ddpm", "", *DITS) else case.network)
    outline = outline_model(edm.make_config(preset, {"precision": setting}), DataSpace(case.shape))
    return recipe_from(outline).precision if case.work == "train" else sampling_precision(outline, setting)


def _sample(case, batch, precision, shared):
    model = edm.load(shared["dit"]) if case.network in DITS else _model(case, {})
    model = dataclasses.replace(model, config=edm.make_config(model.config, {"precision": precision}))
    settings = {"solver": "heun", "steps": case.steps, "churn": 0}
    if case.work == "accuracy":
        settings = {"tuned": shared["tuned"]}
    if case.work == "distilled":
        settings = {"solver": "euler", "grid": "consistency", "steps": 2}
    if case.network == "ddpm":
        grid = edm.karras_grid(12, parameterisation=model.parameterisation)
        noise = np.load(shared["noise"])[:batch]
        np.save(
            shared["output"], [edm.sample(model.denoiser(precision=p), noise, grid) for p in ("float32", precision)]
        )
    if case.network in DITS:
        noise = np.load(shared["noise"])[:1]
        np.save(shared["output"], [model.denoiser([0], precision=p)(noise, 1.0) for p in ("float32", precision)])
    return lambda: edm.generate(model, range(batch), **settings)


def _train(case, batch, precision, shared):
    settings = {"batch": batch, "optimiser": "adam", "dropout": 0.13, "augment": 0.12 * (len(case.shape) == 3)}
    model = _model(case, {"train": settings, "precision": precision})
    train, _ = make_train_function(model)
    return lambda: train(case.steps)


def _features(case, batch, precision, shared):
    extract = inception_extractor(shared["inception"], DataSpace(case.shape)).spread(batch)
    images = np.resize(np.load(shared["images"]), (batch, *case.shape))
    np.save(shared["output"], [extract(images)[:2]])
    return lambda: extract(images)


def _decode(case, batch, precision, shared):
    codec = Latents.of(open_vae(source := f"hf:{VAE}"), source, Scaling((1.0,) * 4, (0.0,) * 4))
    latents = np.resize(np.load(shared["noise"]), (batch, *case.shape))
    np.save(shared["output"], [codec.decoded(latents)[:1]])
    return lambda: codec.from_signal(latents)


def prepare(case, batch, precision, shared):
    """The function to time, and a description of the devices."""
    edm.initialize()
    make = {"train": _train, "features": _features, "decode": _decode}.get(case.work, _sample)
    used = "float32" if case.work == "features" else precision_of(case, precision)
    return make(case, batch, precision, shared), f"jax {jax.__version__}, {describe_devices()} in {used}"


def describe_case_network(case):
    return describe_network(outline_model(edm.preset(case.network), DataSpace(case.shape)))
