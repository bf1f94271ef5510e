"""What can be asked of a model, each with the sampler that suits it.

That sampler overrides the model's own, and yields to whatever the caller states.
"""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from edm_jax.data.labelled import make_xarray_dataset
from edm_jax.errors import UserError
from edm_jax.inference.generation import Job, sampling_job
from edm_jax.inference.inputs import Given, Images, Labels, Seeds
from edm_jax.inference.observations import Operator, observed_job
from edm_jax.inference.sampler_file import TunedSampler
from edm_jax.inference.tasks import JOBS, Task
from edm_jax.models.model import Model
from edm_jax.sampling.samplers import FixedSampler
from edm_jax.sampling.solvers import Solver
from edm_jax.settings.config import Settings, as_arguments, drop_none
from edm_jax.settings.models import check_is_denoiser, configured
from edm_jax.settings.sampling import get_sampling_usage, has_own_grid, sampling_from
from edm_jax.settings.stated import stated
from edm_jax.settings.usage import Exclusion, Usage, apply_exclusions, report_unused_settings

_OBSERVATION_TASKS = ("posterior", "inpaint", "upscale")
# Fresh noise on the way would lead away from the sample that a given noise stands for.
_NO_FRESH_NOISE = {"churn": 0, "restarts": 0}
# Two iterations are rough, and fresh noise mends what they get wrong. At low σ it would only blur.
_CHURN = {"churn": 20, "churn_min": 0.5, "churn_max": 0, "churn_noise": 1, "restarts": 0}
_GIVEN_PIXELS = _CHURN | {"solver": "dpmpp", "steps": 20, "iterations": 2}
# An ensemble's spread must be right too, which takes a whole solve and a solver of higher order.
# Observations leave far less spread than the data has, so σ falls further.
_GIVEN_ARRAYS = _NO_FRESH_NOISE | {"solver": "dpmpp", "steps": 32, "sigma_min": 5e-4, "iterations": 64}


def _own_settings(task: str, model: Model) -> dict[str, Any]:
    if task in _OBSERVATION_TASKS:
        return _GIVEN_PIXELS if model.space.is_pixels else _GIVEN_ARRAYS
    match task:
        case "edit":
            return {"restarts": 0}
        case "invert":
            return _NO_FRESH_NOISE | ({"solver": "heun", "steps": 64} if model.config.sampler.solver == "rk45" else {})
    return _NO_FRESH_NOISE | {"solver": "heun", "steps": 64, "guidance": 1}


def _own_precision(task: str, models_own: str) -> str:
    if task in ("invert", "likelihood"):
        return "float32"
    # Observations need gradients, which float16 cannot hold.
    return "tensorfloat32" if task != "edit" and models_own == "auto" else models_own


def _get_task_usage(task: str, config: ConfigDict, model: Model) -> Usage:
    usage = apply_exclusions(
        get_sampling_usage(config, model.space),
        Exclusion(task == "edit", "sampler.start", "editing starts from the image"),
        Exclusion(
            task in ("invert", "likelihood"),
            "sampler.schedule sampler.scaling",
            "the ODE from data to noise is solved with σ(t) = t and s(t) = 1",
        ),
    )
    return usage | ({"sampler.iterations": None} if task in _OBSERVATION_TASKS else {})


def task_config(task: str, model: Model, settings: Settings) -> ConfigDict:
    """`settings` are in full, as in a config."""
    if task != "edit":
        check_is_denoiser(model, task)
    own, given = _own_settings(task, model), stated(settings)
    if str(given.get("sampler.solver")).lower() == "rk45":
        own = own | _NO_FRESH_NOISE
    if not given.get("sampler.iterations"):
        given.pop("sampler.iterations", None)
    if given.get("precision", "auto") == "auto":
        given["precision"] = _own_precision(task, model.config.precision)
    config = configured(model, {"sampler": own}, given)
    if config.sampler.tuned:
        raise UserError(
            f"A tuned sampler is fitted to plain sampling, so {task} cannot use it. Leave sampler.tuned out."
        )
    if has_own_grid(config):
        raise UserError(f"{task} makes its own grid, so it takes a solver, and not a whole sampler.")
    report_unused_settings(settings, _get_task_usage(task, config, model), task, model.config)
    return config


def sampling_config(model: Model, settings: Settings, is_noise_given: bool) -> ConfigDict:
    config = configured(model, {"sampler": _NO_FRESH_NOISE} if is_noise_given else {}, settings)
    report_unused_settings(settings, get_sampling_usage(config, model.space), "sample", model.config)
    return config


def task_job(task: str, model: Model, config: ConfigDict, given: Given, images: Images, mask: Images | None) -> Job:
    resizes = bool(model.config.data.resolution)
    return JOBS[task](Task(sampling_from(model, config), given, images, mask, config.sampler.iterations, resizes))


def generate(
    model: Model,
    seeds: Seeds = None,
    *,
    labels: Labels = None,
    condition: Images | None = None,
    members: int | None = None,
    noise: Images | None = None,
    sampler: TunedSampler | FixedSampler | Solver | None = None,
    guide: Model | str | None = None,
    **settings: Any,
) -> np.ndarray:
    """One sample for each seed, as (seeds, *spatial axes, channels): uint8 pixels, or floats in the data's units.

    Args:
        seeds: by default 0 to 63, or one for each condition or noise. Several inputs share them in equal runs.
        labels: one class, or one for each input or seed, by name or number. By default each seed draws its own.
        condition: for a model of pairs: one or several fields or vectors, as an array, xarray's data or a path.
        members: in place of seeds, the size of each condition's ensemble. The result is (conditions, members, …).
        noise: where to start in place of the seeds' own noise, such as the result of `invert`. As there, no class
            is then drawn, and the model's own churn is left out.
        sampler: the result of `tune_sampler`, any `FixedSampler(grid, solver)`, or a solver for the settings' grid.
        guide: a weaker model, or its path, for `guidance=`.
        settings: any of the `sampler.*` settings, which override the model's own.

    Example:
        generate(model, range(16), labels="bag", solver="ipndm", steps=10)
    """
    if guide is not None and not isinstance(guide, Model):
        settings["guide"], guide = guide, None
    if sampler is not None and "solver" in settings:
        raise UserError("`sampler=` replaces `solver=`. Give only one of them.")
    # A model that is passed as an object is subject to the same check as its path would be.
    objects = drop_none({"solver": sampler, "guide": None if guide is None else "<Model>"})
    config = sampling_config(model, as_arguments({"sampler": settings | objects}), noise is not None)
    given = Given(seeds, labels, condition, members)
    return given.grouped(sampling_job(sampling_from(model, config, guide), given, noise).values())


def to_xarray(model: Model, samples: np.ndarray) -> Any:
    """Samples as an `xarray.Dataset`, with the names, units and coordinates of the model's data.

    The result of a call whose input had other coordinates has those.

    Their first axis is called `sample`. Ensembles run along `input` and `member`.
    """
    leading = {1: ["sample"], 2: ["input", "member"]}.get(samples.ndim - len(model.space.shape))
    if not leading or samples.shape[-1] != model.space.shape[-1]:
        raise UserError(f"The samples have shape {samples.shape}, and each of this model's has {model.space.shape}.")
    return make_xarray_dataset(samples, model.space.resized(samples.shape[len(leading) : -1]), leading)


def posterior(
    model: Model,
    observed: ArrayLike,
    operator: Operator,
    noise: ArrayLike = 0.0,
    *,
    seeds: Seeds = None,
    labels: Labels = None,
    condition: Images | None = None,
    members: int | None = None,
    **settings: Any,
) -> np.ndarray:
    """Samples y given that `observed` is `operator(y)` plus Gaussian noise. All three are in the data's units.

    Args:
        observed: one sample's observations, or several sets along a first axis. NaN marks a missing one.
        operator: a differentiable JAX function from a batch of samples to their observations. One that is
            written for a single sample is mapped over the batch. Pixels reach it as floats from 0 to 255.
        noise: the deviation of the noise, for all observations or for each.
        seeds: by default one for each set. Several sets share them in equal runs.
        labels, condition, members, settings: as for `generate`.

    Example:
        posterior(model, readings, lambda y: y[:, rows, columns, 0], noise=0.2, seeds=range(32))
    """
    config = task_config("posterior", model, as_arguments({"sampler": settings}))
    given = Given(seeds, labels, condition, members)
    job = observed_job(sampling_from(model, config), config.sampler.iterations, observed, operator, noise, given)
    return given.grouped(job.values())


def _run(task: str, model: Model, images: Images, options: dict[str, Any], mask: Images | None = None) -> Any:
    given = Given(*(options.pop(name, None) for name in Given._fields))
    job = task_job(task, model, task_config(task, model, as_arguments({"sampler": options})), given, images, mask)
    return given.grouped(job.values())


def inpaint(model: Model, images: Images, mask: Images | None = None, **options: Any) -> np.ndarray:
    """Paints anew where `mask` is true or white. Each image keeps its size, and all its other pixels exactly.

    Without a mask, it fills the missing values of arrays. Here and in the other tasks, `images` is an array or a path, and `options` are `generate`'s
    `seeds`, `labels`, `condition`, `members` and sampler settings. Results of different sizes come as a list.
    """
    return _run("inpaint", model, images, options, mask)


def upscale(model: Model, images: Images, **options: Any) -> np.ndarray:
    """Samples of the model's size whose blocks have the small `images` as their means."""
    return _run("upscale", model, images, options)


def edit(model: Model, images: Images, sigma: float, **options: Any) -> np.ndarray:
    """Image to image (Meng et al. 2022): adds noise of deviation `sigma`, and samples from there. Each keeps its size."""
    if not sigma > 0:
        raise UserError(f"sigma must be above 0, not {sigma}.")
    if "sigma_max" in options:
        raise UserError("`sigma` replaces `sigma_max=`. Give only `sigma`.")
    return _run("edit", model, images, options | {"sigma_max": sigma})


def invert(model: Model, images: Images, **options: Any) -> np.ndarray:
    """The unit noise from which `generate(model, noise=...)`, given the same options, draws these images again."""
    return _run("invert", model, images, options)


def bits_per_dim(model: Model, images: Images, **options: Any) -> np.ndarray:
    """−log₂ p for each image, over its elements: of dequantised pixels, or of the density in the data's units."""
    return _run("likelihood", model, images, options)
