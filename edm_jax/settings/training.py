"""`train`: checks everything, finds where the workdir left off, and runs from there."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, cast

import flax.linen as nn
import jax
import optax
from etils import epath
from ml_collections import ConfigDict

from edm_jax.data.crops import Examples
from edm_jax.data.dataset import Dataset
from edm_jax.data.opening import Data, absolute_source
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.consistency import Consistency
from edm_jax.diffusion.objectives import Objective
from edm_jax.diffusion.parameterisations import Parameterisation
from edm_jax.errors import UserError
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.held_out import held_out_loss
from edm_jax.evaluation.scoring import Scorer
from edm_jax.models.backbones import check_takes_conditions
from edm_jax.models.building import initialised
from edm_jax.models.descriptions import probed_coefficients, probes_agree
from edm_jax.models.folder import holds_model_at, keep_as_snapshot
from edm_jax.models.model import Model, write_model
from edm_jax.networks.backbone import Backbone
from edm_jax.networks.unet import UNet
from edm_jax.runtime.cluster import on_first_process, together
from edm_jax.runtime.devices import describe_devices
from edm_jax.runtime.files import PathLike, as_path
from edm_jax.runtime.progress import say
from edm_jax.runtime.workdirs import exclusive
from edm_jax.settings.config import Settings, as_arguments, drop_none, make_config, merge_overrides, section
from edm_jax.settings.data import NO_VALIDATION, validation_data
from edm_jax.settings.identity import record_of
from edm_jax.settings.kinds import is_absent
from edm_jax.settings.latents import as_shown, with_codec
from edm_jax.settings.measured import with_measurements
from edm_jax.settings.models import (
    BACKBONE,
    PARAMETERISATION,
    check_is_denoiser,
    is_distilled,
    needs_from,
    outline_model,
    with_config,
)
from edm_jax.settings.recipe import recipe_from
from edm_jax.settings.resumed_data import read_run_data, restore_resize_method
from edm_jax.settings.sampling import sampling_from
from edm_jax.settings.scoring import scorer_from, seeds_from
from edm_jax.settings.stated import Origin, get_origins, stated, stored_values
from edm_jax.settings.table import PATHS, STRUCTURAL, TRAINING_AXES
from edm_jax.settings.training_usage import get_training_usage, report_training_settings
from edm_jax.settings.usage import Exclusion, declare_usage, report_unused_settings
from edm_jax.settings.warmup import resolve_warmup
from edm_jax.training.callbacks import Log, Previews, Scores
from edm_jax.training.checkpoints import Checkpoints, write_failure
from edm_jax.training.events import Callback, Callbacks, Slow, keeping_the_model
from edm_jax.training.finetuning import check_channels, check_same_task, with_weights_of
from edm_jax.training.loop import Cadence, Run
from edm_jax.training.recipe import Recipe
from edm_jax.training.records import RunRecord, check_resumable, continued, earlier_run
from edm_jax.training.state import TrainState

# Stored with a model, these would make every later sweep of it train.
_SWEPT_TRAINING = ("sweep.runs", *(f"sweep.{key}" for key in TRAINING_AXES))


def inherited_settings(start: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own, for training it further. What names its earlier data does not pass on to new data."""
    own = stated(start.config)
    if absolute_source(given.get("data.source", start.config.data.source)) == start.config.data.source:
        return own
    of_earlier_data = ["data.condition", "data.validation", "evaluate.reference"]
    of_earlier_data += ["sampler.guide", "sampler.guidance"] if start.config.sampler.guide else []
    return {key: value for key, value in own.items() if key not in of_earlier_data}


def prepare_training_config(
    settings: Settings, start: Model | None, data: Data | None, validation: Data | None
) -> ConfigDict:
    """Returns the config of a run. Only what `settings` state is used: values measured on other data are dropped."""
    given = {key: value for key, value in stated(settings).items() if key not in _SWEPT_TRAINING}
    given |= dict.fromkeys(drop_none({"data.source": data, "data.validation": validation}), "")
    config = make_config(given, section(start.config, *STRUCTURAL) if start else {})
    # Stored with the model, which must find them again from any working directory.
    paths = [key for key in PATHS if config[key] and (key, config[key].lower()) != ("data.validation", NO_VALIDATION)]
    config = make_config(config, {key: absolute_source(config[key]) for key in paths})
    if config.sampler.tuned or config.sampler.ema:
        raise UserError("sampler.tuned and sampler.ema belong to a finished run, so they cannot be set for training.")
    if start and not config.data.resolution:
        config.data.resolution = start.config.data.resolution
    if start and not config.data.codec:
        config.data.codec = start.config.data.codec
    return config


def _with_early_label(start: Model) -> Model:
    """As an imported DDPM was when runs before version 5 began to fine-tune it."""
    if not isinstance(unet := start.backbone, UNet) or unet.style.resampling != "conv":
        return start
    return dataclasses.replace(start, backbone=unet.clone(style=dataclasses.replace(unet.style, late_label=False)))


def _outline(config: ConfigDict, space: DataSpace, start: Model | None, earlier: RunRecord | None) -> Model:
    """With the weights of `start`, or else only their shapes."""
    given, fit = None if start else config[BACKBONE], True
    as_in_diffusers = not earlier or earlier.first_version >= 5
    start = start if as_in_diffusers or not start else _with_early_label(start)
    if isinstance(given, Backbone) and earlier and earlier.first_version == 1:
        say(f"This run began with the backbone as given, so it goes on with {given.classes} classes in it.")
        fit = False
    elif isinstance(given, Backbone) and given.dropout:
        config = make_config(config, {"train.dropout": given.dropout})
    if start:
        check_channels(start, space)
    own = start.backbone if start else given
    if isinstance(own, nn.Module) and not isinstance(own, Backbone) and not earlier:
        fitted = needs_from(config, space).fit(own)
        check_takes_conditions(fitted, space, bool(config.train.augment), bool(config.train.dropout))
        if space.of_crops.periodic:
            say("Only the built-in networks wrap around periodic axes. Layers of your own must do so themselves.")
    outline = outline_model(config, space, start, fit, as_in_diffusers)
    if start and is_distilled(outline):
        check_same_task(start, space)
    return with_weights_of(start, outline, config.seed, is_resuming=earlier is not None) if start else outline


def _as_trained(outline: Model, record: RunRecord, earlier: RunRecord, overrides: Settings) -> Model:
    """For a run with no step left, in which other training settings have no effect."""
    current = stored_values(outline.config)
    trained = {
        key: value
        for key, value in section(earlier.config, "train.").items()
        if value != current[key] and key not in ("train.images", "train.callbacks") and "preview" not in key
    }
    is_finished = Exclusion(True, " ".join(trained), "the run has no step left unless train.images is raised")
    report_unused_settings(overrides, declare_usage("*", is_finished), "train")
    knows_fields = all(key in earlier.identity for key in record.identity if key.startswith("the backbone's"))
    return dataclasses.replace(with_config(outline, make_config(outline.config, trained)), knows_fields=knows_fields)


def _keep_finished(workdir: epath.Path, outline: Model, state: TrainState, earlier: RunRecord) -> None:
    """Further steps would replace the model of a run that had reached its end."""
    images, target = int(state.step) * outline.config.train.batch, earlier.config["train.images"]
    try:
        # A kill can fall between the last checkpoint and its model.
        if images >= target and not holds_model_at(workdir / "model", images):
            finished = dataclasses.replace(outline, variables=state.averaged(), images_seen=images)
            write_model(with_config(finished, make_config(earlier.config)), workdir / "model", state.tracked_averages())
        if kept := keep_as_snapshot(workdir, target):
            say(f"The finished model is kept in {kept}.")
    except OSError as error:
        raise write_failure(workdir / "snapshots", error) from error


def _callbacks(
    config: ConfigDict, log: Log, data: Dataset, held_out: Examples | None, scorer: Scorer | EnsembleScorer | None
) -> Callbacks:
    settings, sampling = config.train, functools.partial(sampling_from, config=config)
    measures = {}
    if held_out:
        measures["validation_loss"] = functools.partial(held_out_loss, held_out, settings.validation_images)
    own = [keeping_the_model(callback) for callback in settings.callbacks if not is_absent(callback)]
    if len(own) < len(settings.callbacks):
        say("A model folder does not hold the code of its run's callbacks, so those are not called.")
    slow = []
    if settings.preview_images:
        slow.append(Slow(Previews(log, sampling, settings.preview_images, data), settings.preview_every))
    if scorer:
        slow.append(Slow(Scores(log, sampling, seeds_from(config), scorer), config.evaluate.every))
    return Callbacks(measures, [log, *own], [log.keep], [log.plot], slow)  # type: ignore[arg-type]


def _taught_by(start: Model | None, recipe: Recipe) -> Recipe:
    if not start:
        raise UserError("diffusion.follow_teacher needs a model to start from.")
    check_is_denoiser(start, "a teacher")
    objective = cast(Consistency, recipe.objective).replace(teacher_parameterisation=start.parameterisation)
    return dataclasses.replace(recipe, objective=objective)


def _held_out(outline: Model, validation: Data | None, data: Data | None, dataset: Dataset) -> Dataset | None:
    return None if is_distilled(outline) else validation_data(outline.config, validation, data, dataset)


def _train(
    config: ConfigDict,
    overrides: Settings,
    folder: epath.Path,
    data: Data | None,
    validation: Data | None,
    start: Model | None,
) -> Model:
    checkpoints = Checkpoints(folder, config.train.keep_checkpoints)
    earlier = together(lambda: earlier_run(folder, bool(checkpoints.steps())))
    config = restore_resize_method(config, earlier)
    dataset = read_run_data(config, data, start.space if start else None, earlier)
    space = with_codec(config, dataset.space, start)
    usage = get_training_usage(config, dataset, space, start, validation is not None)
    report_training_settings(overrides, usage, start, earlier)
    config = resolve_warmup(with_measurements(config, dataset), earlier)
    outline = _outline(config, space, start, earlier)
    config = outline.config
    recipe = recipe_from(outline, start is not None, projects_parts=not earlier or earlier.first_version >= 3)
    if recipe.has_teacher:
        recipe = _taught_by(start, recipe)
    record = record_of(outline, recipe, dataset, start)
    if earlier:
        check_resumable(folder, earlier, record, dataset)
    # Now, so that a mistake in the sampler's settings does not wait for the first preview.
    sampling_from(dataclasses.replace(outline, variables={}), config)
    held_out = _held_out(outline, validation, data, dataset)
    is_scored = config.evaluate.every or config.evaluate.after_training
    scorer = (
        scorer_from(config, dataset.space, training=dataset, held_out=validation, source=data) if is_scored else None
    )

    outline, examples, held_out_examples = as_shown(outline, dataset, held_out, is_new=not start)

    say(f"{outline.parameter_count:,} parameters; {describe_devices()} in {recipe.precision}; workdir {folder}")
    state = checkpoints.restore(jax.eval_shape(functools.partial(TrainState.start, recipe=recipe), outline.variables))
    images = 0 if state is None else int(state.step) * recipe.batch
    if state is None:
        state = TrainState.start((outline if start else initialised(outline, config.seed)).variables, recipe)
    else:
        say(f"Resuming from the checkpoint at {images:,} images.")
    if earlier and images >= recipe.images:
        outline = _as_trained(outline, record, earlier, overrides)
    elif earlier:
        on_first_process(functools.partial(_keep_finished, folder, outline, state, earlier))
        on_first_process(lambda: continued(earlier, record, images).write(folder))
    else:
        on_first_process(lambda: record.write(folder))
    with closing(Log(folder, images)) as log:
        cadence = Cadence(*(config.train[name] for name in Cadence._fields))
        callbacks = _callbacks(config, log, dataset, held_out_examples, scorer)
        run = Run(outline, recipe, state, checkpoints, cadence, callbacks, log.earlier_seconds)
        del state
        return run.fit(examples)


def check_same_structure(model: Model, overrides: Settings) -> None:
    """Raises `UserError` if `overrides` ask for another parameterisation or custom backbone than that of `model`."""
    origins, values = get_origins(overrides), stated(overrides)
    backbone, parameterisation = (
        None if origins.get(key) is Origin.INHERITED else values.get(key) for key in (BACKBONE, PARAMETERISATION)
    )
    if isinstance(backbone, nn.Module) and (model.needs.fit(backbone) if model.needs else backbone) != model.backbone:
        raise UserError(f"The model brings its own network, so `backbone=` or {BACKBONE} cannot give another.")
    if isinstance(parameterisation, Parameterisation):
        coefficients = probed_coefficients(getattr(model.parameterisation, "original", model.parameterisation))
        is_same = probes_agree(probed_coefficients(parameterisation), coefficients)
    else:
        is_same = parameterisation in (None, model.config[PARAMETERISATION])
    if not is_same:
        raise UserError(
            f"The model brings its own parameterisation, so `parameterisation=` or {PARAMETERISATION} cannot give another."
        )


def run_training(
    settings: Settings,
    overrides: Settings,
    workdir: PathLike,
    data: Data | None,
    validation: Data | None,
    start: Model | None,
) -> Model:
    """Trains with `settings`. `overrides` are those that the caller gave, which are reported if they have no effect."""
    if start:
        check_same_structure(start, overrides)
    config = prepare_training_config(settings, start, data, validation)
    with exclusive(folder := as_path(workdir)):
        return _train(config, overrides, folder, data, validation, start)


def train(
    config: Settings,
    workdir: PathLike,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    model: Model | None = None,
    backbone: nn.Module | None = None,
    parameterisation: Parameterisation | None = None,
    objective: Objective | None = None,
    optimiser: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] | None = None,
) -> Model:
    """Trains in `workdir`, or resumes what is there, and returns the model with its averaged weights.

    Ctrl-C and SIGTERM save a checkpoint, and then raise KeyboardInterrupt and SystemExit. An error in a callback
    saves one too. The last five arguments can also be settings, in a config file or in `config`.

    Args:
        config: a preset, or any settings over the defaults.
        data: in place of `data.source`: an array, xarray's data, or a dict of "images", "labels" and "conditions".
        validation: the same, in place of `data.validation`.
        model: weights to start from. They bring their own network and parameterisation.
        backbone: `network.architecture`: a Linen module, called as `backbone(x, c_noise, **conditions)`.
        parameterisation: `diffusion.parameterisation`.
        objective: `diffusion.objective`.
        optimiser: `train.optimiser`: any optax transformation, with its own rate.
        callbacks: `train.callbacks`: functions of an `Event`, called on every process at each line of metrics.
    """
    arguments = {"diffusion.objective": objective, "train.optimiser": optimiser, "train.callbacks": callbacks}
    arguments |= {BACKBONE: backbone, PARAMETERISATION: parameterisation}
    settings = merge_overrides(config, as_arguments(drop_none(arguments)))
    # Held-out data that is passed as an argument is subject to the same check as its path would be.
    overrides = merge_overrides(settings, None if validation is None else as_arguments({"data.validation": "<data>"}))
    return run_training(settings, overrides, workdir, data, validation, model)
