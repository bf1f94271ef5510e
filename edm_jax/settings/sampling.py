"""From `sampler.*` settings to a way of sampling one model."""

import dataclasses
import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from edm_jax import registry
from edm_jax.data.conditions import Field
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.inference.pipeline import Pipeline, Sampling, guided
from edm_jax.inference.sampler_file import TunedSampler, read_tuned
from edm_jax.inference.tuning import tune
from edm_jax.limits import MAX_TUNED_EVALUATIONS
from edm_jax.models.code_fingerprint import fingerprint_code
from edm_jax.models.descriptions import program_digest
from edm_jax.models.model import Model, bound, device_batch, list_custom_components, sampling_precision
from edm_jax.runtime import platform
from edm_jax.runtime.files import as_path
from edm_jax.sampling.grids import Churn, Grid, Restart, consistency_grid
from edm_jax.sampling.multistep import MultistepSolver
from edm_jax.sampling.samplers import AdaptiveSampler, FixedSampler, Sampler
from edm_jax.settings.choices import chosen
from edm_jax.settings.config import Settings, make_config, section
from edm_jax.settings.data import exclude_unused_resize, paired_data
from edm_jax.settings.kinds import as_json, is_own, label
from edm_jax.settings.latents import located
from edm_jax.settings.models import check_is_denoiser, configured, load_like, with_ema
from edm_jax.settings.table import SETTINGS
from edm_jax.settings.usage import (
    Exclusion,
    Usage,
    apply_exclusions,
    declare_usage,
    merge_usages,
    report_unused_settings,
)

# What still applies when `sampler.solver` is a whole sampler, with a grid of its own.
_BESIDE_THE_GRID = (
    "solver",
    "ema",
    "start",
    "guidance",
    "guide",
    "guidance_min",
    "guidance_max",
    "batch",
    "size",
    "overlap",
)
# What the grid `consistency` has no use for, unless it has this value.
_FIXED_BY_CONSISTENCY = {"solver": "euler"} | {
    name: SETTINGS[f"sampler.{name}"].default
    for name in ("churn", "restarts", "schedule", "scaling", "sigma_min", "rho")
}


# Settings that determine the steps between the two ends of a grid.
_STEP_KEYS = "sampler.steps sampler.rho sampler.schedule sampler.scaling sampler.churn* sampler.restart*"
_GRID_KEYS = f"sampler.grid sampler.sigma_* {_STEP_KEYS}"
# What a data set of (example, condition) pairs is read with.
PAIRED_DATA_KEYS = (
    "data.source data.resolution data.labels data.axes data.variables data.given data.periodic data.anomalies "
    "data.crop data.condition data.upscale data.resize"
)


def has_own_grid(config: ConfigDict) -> bool:
    return hasattr(config.sampler.solver, "grid")


def _start(model: Model, settings: ConfigDict) -> str:
    if settings.start != "auto":
        return settings.start
    return "zero" if model.space.is_pixels else "mean"


def _consistency_grid(model: Model, settings: ConfigDict) -> Grid:
    for name, value in _FIXED_BY_CONSISTENCY.items():
        if settings[name] != value:
            raise UserError(
                f"A distilled model's grid, `consistency`, needs sampler.{name}={value}, not {as_json(settings[name])}. "
                "What can be chosen is sampler.steps, sigma_mid and sigma_max."
            )
    top = {"sigma_max": settings.sigma_max} if settings.sigma_max else {}
    return consistency_grid(settings.steps, settings.sigma_mid, **top, parameterisation=model.parameterisation)


def _grid(model: Model, settings: ConfigDict) -> Grid:
    if settings.grid == "consistency":
        return _consistency_grid(model, settings)
    check_is_denoiser(model, f"sampler.grid={settings.grid}")
    given = {name: settings[name] for name in ("sigma_min", "sigma_max") if settings[name]}
    return registry.lookup("grid", settings.grid)(
        settings.steps,
        **given | ({"rho": settings.rho} if settings.grid == "karras" else {}),
        parameterisation=model.parameterisation,
        schedule=settings.schedule,
        scaling=settings.scaling,
        churn=Churn(settings.churn, settings.churn_min, settings.churn_max or float("inf"), settings.churn_noise),
        restart=Restart(settings.restarts, settings.restart_min, settings.restart_max),
    )


def _sigma_limits(model: Model, settings: ConfigDict) -> tuple[float, float]:
    """The lowest and the highest σ that the settings' grid visits, given enough steps."""
    if settings.grid == "consistency":
        raise UserError("The grid `consistency` is for Euler's method alone. Choose another sampler.grid.")
    levels = _grid(model, ConfigDict({**settings, "steps": 2, "rho": 7.0, "restarts": 0})).sigmas[:-1]
    if len(levels) < 2:
        raise UserError("The model has only one level between sampler.sigma_min and sampler.sigma_max.")
    return float(levels[-1]), float(levels[0])


def _shaping_settings(model: Model, settings: ConfigDict) -> dict[str, Any]:
    """Those that shape the trajectories, and so the weights of a sampler that is tuned to them."""
    names = ["guidance"] if settings.guidance == 1 else ["guidance", "guidance_min", "guidance_max"]
    return {"start": _start(model, settings)} | {name: settings[name] for name in names}


def _sampler(model: Model, config: ConfigDict) -> Sampler:
    settings = config.sampler
    if settings.tuned or settings.solver == "rk45":
        check_is_denoiser(model, "sampler.tuned" if settings.tuned else "rk45")
    if has_own_grid(config) or settings.tuned:
        whole = settings.solver if has_own_grid(config) else read_tuned(settings.tuned, model)
        if isinstance(whole, TunedSampler):
            whole.check_use(model, _shaping_settings(model, settings), settings.tuned or "This sampler")
        return FixedSampler(whole.grid, whole.solver)
    if settings.solver == "rk45":
        return AdaptiveSampler(*_sigma_limits(model, settings), settings.tolerance)
    return FixedSampler(_grid(model, settings), chosen(config, "sampler.solver", "solver"))


@functools.lru_cache(maxsize=1)
def _guide(model: Model, source: str) -> Model:
    """Kept for the next call with the same model, as in a sweep."""
    return load_like(source, model)


def sampling_from(model: Model, config: ConfigDict, guide: Model | None = None) -> Sampling:
    """Compiles nothing, so it also serves to check the settings early. `guide` stands in for `sampler.guide`."""
    settings, averaged = config.sampler, with_ema(model, config.sampler.ema)
    precision = sampling_precision(model, config.precision)
    denoise: Any = bound(averaged, precision)
    if settings.guidance != 1:
        guide = guide or (_guide(model, settings.guide) if settings.guide else None)
        for each in filter(None, (model, guide)):
            check_is_denoiser(each, "guidance")
        interval = settings.guidance_min, settings.guidance_max or float("inf")
        denoise = guided(averaged, guide, settings.guidance, interval, precision)
    space, is_centred = model.space, _start(model, settings) == "mean"
    # Without weights, this only checks the settings.
    at_once = settings.batch or (device_batch(model) if model.variables else 1)
    pipeline = Pipeline(denoise, _sampler(averaged, config), space.of_signals, is_centred, settings.overlap, at_once)
    described = {name: as_json(settings[name]) for name in (_BESIDE_THE_GRID if has_own_grid(config) else settings)}
    is_local = space.upscale > 1 or (space.tile and not model.config.data.resolution)
    follows = bool(isinstance(space.condition, Field) and is_local and not (space.has_places or settings.size))
    sampling = Sampling(located(model, config), pipeline, settings.batch, precision, described, follows)
    return sampling.resized(settings.size or space.size)


def get_precision_usage(config: ConfigDict) -> Usage:
    actual = platform.precision_for(config.precision, usual="float32")
    reason = f"this device computes in {actual}"
    return declare_usage("precision", Exclusion(config.precision not in ("auto", actual), "precision", reason))


def get_sampling_usage(config: ConfigDict, space: DataSpace) -> Usage:
    """Declares the settings that `sampling_from` reads."""
    sampler = config.sampler
    is_adaptive = sampler.solver == "rk45"
    solver = None if is_adaptive or sampler.tuned else chosen(config, "sampler.solver", "solver")
    may_tile = space.tile or sampler.size or space.upscale > 1
    complete_sampler_keys = f"{_GRID_KEYS} sampler.alpha sampler.tolerance"
    return get_precision_usage(config) | declare_usage(
        "sampler.* data.codec",
        Exclusion(True, "sampler.iterations", "only inpainting, upscaling and `posterior` have observations"),
        Exclusion(has_own_grid(config), f"sampler.tuned {complete_sampler_keys}", "the given sampler has its own grid and solver"),
        Exclusion(sampler.tuned and not has_own_grid(config), f"sampler.solver {complete_sampler_keys}", "sampler.tuned replaces the grid and the solver"),
        Exclusion(is_adaptive, _STEP_KEYS, "`rk45` chooses its own steps"),
        Exclusion(is_adaptive and sampler.batch != 1 and not (may_tile or sampler.tuned), "sampler.batch", "`rk45` solves one sample at a time"),
        Exclusion(not is_adaptive, "sampler.tolerance", "sampler.solver is not `rk45`"),
        Exclusion(sampler.solver != "heun", "sampler.alpha", "sampler.solver is not `heun`"),
        Exclusion(isinstance(solver, MultistepSolver), "sampler.schedule sampler.scaling", "a multistep solver's result does not depend on σ(t) or s(t)"),
        # `_consistency_grid` asks for the default rho by name, so it must be possible to set it.
        Exclusion(sampler.grid not in ("karras", "consistency"), "sampler.rho", "sampler.grid is not `karras`"),
        Exclusion(sampler.grid != "consistency", "sampler.sigma_mid", "sampler.grid is not `consistency`"),
        Exclusion(sampler.steps == 1 and not is_adaptive, "sampler.sigma_min sampler.sigma_mid", "a single step visits only sampler.sigma_max"),
        Exclusion(sampler.steps <= 2 and sampler.grid == "karras", "sampler.rho", "the grid has no level between its two ends"),
        Exclusion(not sampler.churn, "sampler.churn_*", "sampler.churn is 0"),
        Exclusion(not sampler.restarts, "sampler.restart_*", "sampler.restarts is 0"),
        Exclusion(sampler.guidance == 1, "sampler.guide sampler.guidance_*", "sampler.guidance is 1"),
        Exclusion(not may_tile, "sampler.overlap", "samples are not tiled"),
    )  # fmt: skip


def _sampler_digest(sampler: Sampler, shape: tuple[int, ...]) -> str:
    def sample(noise: jax.Array) -> Any:
        return sampler(jnp.hypot, noise, jax.random.split(jax.random.key(0), 1))

    return program_digest(sample, jax.ShapeDtypeStruct((1, *shape), jnp.float32))


def provenance(model: Model, config: ConfigDict) -> dict[str, Any]:
    """All that decides a seed's image. Files and a user's own solver count by their content, not their names."""
    settings = config.sampler
    facts = {"model": model.fingerprint, "precision": sampling_precision(model, config.precision)}
    facts |= section(config, "sampler.")
    del facts["sampler.batch"]
    facts["sampler.start"] = _start(model, settings)
    if is_own(settings.solver):
        digest = _sampler_digest(_sampler(with_ema(model, settings.ema), config), model.space.shape)
        facts["sampler.solver"] = f"{label(settings.solver)[:-1]} {digest}>"
    if components := list_custom_components(model):
        facts["code"] = fingerprint_code(*components)
    if settings.tuned:
        facts["sampler.tuned"] = f"checksum {zlib.crc32(as_path(settings.tuned).read_bytes()):08x}"
    if settings.guidance != 1 and settings.guide:
        facts["sampler.guide"] = _guide(model, settings.guide).fingerprint
    return facts


def _get_tuning_usage(config: ConfigDict, space: DataSpace) -> Usage:
    searched_keys = f"sampler.solver sampler.tuned sampler.alpha sampler.tolerance sampler.sigma_mid {_STEP_KEYS}"
    return merge_usages(
        apply_exclusions(
            get_sampling_usage(config, space), Exclusion(True, searched_keys, "tuning fits its own grid and solver")
        ),
        declare_usage(
            PAIRED_DATA_KEYS,
            Exclusion(not space.condition, "data.*", "only a model of pairs needs data"),
            exclude_unused_resize(config),
        ),
    )


def tune_sampler(model: Model, evaluations: int = 10, settings: Settings | None = None) -> TunedSampler:
    """Searches the levels and fits the weights of a sampler that costs `evaluations`.

    It needs no data, except for the conditions of a model of paired data. `settings` override the model's own;
    the range of σ is that of its sampler's grid.

    Example:
        tuned = tune_sampler(model, evaluations=10)
        images = generate(model, range(64), sampler=tuned)
    """
    if evaluations not in range(1, MAX_TUNED_EVALUATIONS + 1):
        raise UserError(f"A tuned sampler takes 1 to {MAX_TUNED_EVALUATIONS} evaluations, not {evaluations!r}.")
    check_is_denoiser(model, "tuning a sampler")
    config = configured(model, settings)
    # Tuning replaces the sampler, so any valid one stands in for it.
    config = make_config(config, {"sampler": {"tuned": "", "solver": "heun", "steps": 2, "restarts": 0}})
    report_unused_settings(settings or {}, _get_tuning_usage(config, model.space), "tune", model.config)
    model, config = with_ema(model, config.sampler.ema), make_config(config, {"sampler.ema": 0})
    limits = _sigma_limits(model, config.sampler)
    tuned = tune(sampling_from(model, config), evaluations, limits, paired_data(config, model.space))
    return dataclasses.replace(tuned, settings=_shaping_settings(model, config.sampler))
