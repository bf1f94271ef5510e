"""`export`: a model, with its weight average and its sampler's noise levels, for diffusers."""

from typing import Any

from etils import epath
from ml_collections import ConfigDict

from edm_jax.data.account import listed
from edm_jax.models.diffusers.files import LABELS
from edm_jax.models.diffusers.scheduler_export import Scheduler, build_consistency_scheduler, build_scheduler
from edm_jax.models.exporting import require_exportable_data, write_pipeline
from edm_jax.models.model import Model
from edm_jax.runtime.cluster import on_first_process
from edm_jax.runtime.files import PathLike, as_path
from edm_jax.runtime.progress import say
from edm_jax.sampling.grids import consistency_grid, karras_grid
from edm_jax.settings.config import Settings
from edm_jax.settings.export_usage import report_export_settings
from edm_jax.settings.latents import located
from edm_jax.settings.models import configured, is_distilled, with_ema


def _build_scheduler(model: Model, sampler: ConfigDict) -> Scheduler:
    parameterisation, is_latent = model.parameterisation, model.space.codec.is_latent
    names = ["sigma_max"] if is_distilled(model) else ["sigma_min", "sigma_max"]
    sigma_range = {name: sampler[name] for name in names if sampler[name]}
    if is_distilled(model):
        grid = consistency_grid(sampler.steps, sampler.sigma_mid, **sigma_range, parameterisation=parameterisation)
        scheduler = build_consistency_scheduler(parameterisation, grid.raised, is_latent)
        if len(grid) > 1 and scheduler.step_arguments["num_inference_steps"] == 1:
            say(f"diffusers samples a distilled flow model as sampler.steps=1 does, not in {len(grid)} steps.")
        return scheduler
    highest, lowest, _ = karras_grid(2, **sigma_range, parameterisation=parameterisation).sigmas.tolist()
    scheduler = build_scheduler(parameterisation, (lowest, highest), is_latent)
    if sigma_range and not scheduler.uses_sigma_range:
        say(f"The export ignores sampler.{' and sampler.'.join(sigma_range)}: this parameterisation fixes its σ range.")
    return scheduler


def _print_usage(
    model: Model, sampler: ConfigDict, scheduler: Scheduler, path: epath.Path, pipeline: str | None
) -> None:
    class_names, is_dit = model.space.class_names, pipeline == "DiTPipeline"
    arguments: dict[str, Any] = {"class_labels": [0]} if class_names or is_dit else {}
    if is_dit:
        arguments["guidance_scale"] = 1 if sampler.guide else max(1, sampler.guidance)
    if sampler.guidance != arguments.get("guidance_scale", 1):
        say(f"The export is unguided: diffusers cannot apply this model's sampler.guidance={sampler.guidance:g}.")
    if class_names:
        examples = listed([f"{index} is {name!r}" for index, name in enumerate(class_names)], 5)
        say(f"In class_labels, {examples}. {path / LABELS} names all classes.")
    call = ", ".join(f"{name}={value!r}" for name, value in {**arguments, **scheduler.step_arguments}.items())
    if pipeline:
        say(f"Use it with diffusers.{pipeline}.from_pretrained({str(path)!r})({call})")
    else:
        say(f"Wrote {path}. No pipeline of diffusers takes these parts, so load each by its own class, and use {call}.")


def export(model: Model, folder: PathLike, settings: Settings | None = None) -> None:
    """Writes a folder for diffusers, which has the networks `ddpm`, `adm` and `dit`. It needs no PyTorch.

    Args:
        settings: over the model's own. `sampler.ema`, `sampler.sigma_min` and `sampler.sigma_max` apply.
            A distilled model takes `sampler.steps` and `sampler.sigma_mid` in place of `sampler.sigma_min`.

    Example:
        export(load("runs/finetuned"), "exported")
    """
    report_export_settings(model, settings or {})
    config, path = configured(model, settings), as_path(folder)
    model = located(with_ema(model, config.sampler.ema), config)
    require_exportable_data(model.space)
    scheduler = _build_scheduler(model, config.sampler)
    pipeline = on_first_process(lambda: write_pipeline(model, scheduler, path))
    _print_usage(model, config.sampler, scheduler, path, pipeline)
