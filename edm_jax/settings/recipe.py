"""From `diffusion.*` and `train.*` settings to a recipe."""

import functools
import operator

import flax.linen as nn
import jax
import optax
from ml_collections import ConfigDict

from edm_jax.data.conditions import Vector
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.noise import LogNormal, usual_noise
from edm_jax.diffusion.objectives import Denoising, Objective
from edm_jax.diffusion.parameterisations import VP, Parameterisation
from edm_jax.diffusion.power_ema import TRACKED_LENGTHS
from edm_jax.models.backbones import offers, projecting_parts
from edm_jax.models.model import Model
from edm_jax.runtime import platform
from edm_jax.settings.choices import chosen
from edm_jax.settings.config import drop_none, make_config
from edm_jax.settings.kinds import is_own
from edm_jax.settings.models import is_distilled
from edm_jax.settings.usage import Exclusion, Usage, declare_usage
from edm_jax.training.optimisers import clipped, rate_schedule
from edm_jax.training.recipe import Gain, Recipe, exponential_average, power_average
from edm_jax.training.transforms import Transforms

_NOISE_KEYS = "diffusion.noise diffusion.p_mean diffusion.p_std"
_WEIGHT_KEYS = "diffusion.loss_weight diffusion.gamma"
_CONSISTENCY_KEYS = (
    "diffusion.first_divisor diffusion.last_divisor diffusion.stages diffusion.huber diffusion.per_gap "
    "diffusion.follow_teacher"
)
_OPTIMISER_KEYS = "train.learning_rate train.rampup train.decay_after train.cooldown train.beta2 train.weight_decay"
# At the full rate, a few hundred steps would erase what a model has learned.
_FINE_TUNING_RATE = 1 / 20
# Tuned for a network of this many parameters. Published rates are lower for larger ones, about by the fourth root.
_DISTILLING_RATE, _DISTILLING_SIZE = 1 / 7, 1_200_000


def _objective(config: ConfigDict, parameterisation: Parameterisation) -> Objective:
    objective = chosen(config, "diffusion.objective", "objective", leaving=("noise",))
    if not isinstance(objective, Denoising):
        return objective
    config = make_config(
        config, drop_none({"diffusion.noise": objective.noise, "diffusion.loss_weight": objective.weight})
    )
    settings = config.diffusion
    if settings.noise == "auto" or (settings.noise == "vp" and isinstance(parameterisation, VP)):
        noise = usual_noise(parameterisation, LogNormal(settings.p_mean, settings.p_std))
    else:
        noise = chosen(config, "diffusion.noise", "noise")
    return objective.replace(noise=noise, weight=chosen(config, "diffusion.loss_weight", "weight"))


def _is_mostly_unit_weights(model: Model, parts: dict[tuple[str, ...], nn.Module]) -> bool:
    paths = [path for path, part in parts.items() if getattr(part, "has_unit_weights", False)]
    weights = [functools.reduce(operator.getitem, path, model.variables["params"]) for path in paths]
    return sum(leaf.size for leaf in jax.tree.leaves(weights)) > model.parameter_count / 2


def _share_of_the_rate(model: Model, fine_tuning: bool) -> float:
    if not fine_tuning:
        return 1
    if is_distilled(model):
        return min(1, _DISTILLING_RATE * (_DISTILLING_SIZE / model.parameter_count) ** 0.25)
    return _FINE_TUNING_RATE


def _optimiser(
    config: ConfigDict, has_unit_weights: bool, share: float
) -> tuple[optax.GradientTransformation, optax.Schedule | None]:
    """With its schedule, if that is known."""
    settings, method = config.train, chosen(config, "train.optimiser", "optimiser")
    if is_own(settings.optimiser):
        return method, None
    suitable = share * (method.rate_for_unit_weights if has_unit_weights else method.rate)
    durations = settings.rampup, settings.decay_after, settings.cooldown * settings.images, settings.images
    rate = rate_schedule(settings.learning_rate or suitable, *(images / settings.batch for images in durations))
    return method.optimiser(settings.beta2, rate, settings.weight_decay), rate


def _averages(settings: ConfigDict) -> dict[str, Gain]:
    by_halflife = exponential_average(settings.ema_halflife / settings.batch, settings.ema_rampup)
    tracked = {str(length): power_average(length) for length in TRACKED_LENGTHS if settings.posthoc_ema}
    return {"ema": power_average(settings.ema_length) if settings.ema_length else by_halflife, **tracked}


def get_recipe_usage(
    config: ConfigDict, space: DataSpace, backbone: object, parameterisation: Parameterisation
) -> Usage:
    """Declares the settings that `recipe_from` reads. `backbone` is a module, or the name of an architecture."""
    diffusion, train = config.diffusion, config.train
    custom_objective = diffusion.objective if is_own(diffusion.objective) else Denoising()
    is_denoising = isinstance(custom_objective, Denoising)
    noise = getattr(_objective(config, parameterisation), "noise", None)
    is_lognormal = isinstance(noise, LogNormal) and not is_own(diffusion.noise)
    is_per_gap = diffusion.objective == "consistency" and diffusion.per_gap
    has_unit_weights = backbone == "edm2" or getattr(backbone, "has_unit_weights", False)
    return declare_usage(
        f"seed diffusion.objective diffusion.stratified {_NOISE_KEYS} {_WEIGHT_KEYS} {_CONSISTENCY_KEYS} "
        f"train.images train.batch train.micro_batch train.optimiser {_OPTIMISER_KEYS} train.clip_norm train.ema_* "
        "train.posthoc_ema train.dropout train.label_dropout train.augment train.flip train.deterministic",
        Exclusion(diffusion.objective != "consistency", _CONSISTENCY_KEYS, "diffusion.objective is not `consistency`"),
        Exclusion(not is_denoising or custom_objective.noise, _NOISE_KEYS, "the custom objective draws its own σ"),
        Exclusion(not is_denoising or custom_objective.weight, _WEIGHT_KEYS, "the custom objective has its own loss weight"),
        Exclusion(not is_lognormal, "diffusion.p_mean diffusion.p_std", f"σ is drawn from {type(noise).__name__} unless diffusion.noise is `lognormal`"),
        Exclusion(is_per_gap and diffusion.loss_weight != "learned", _WEIGHT_KEYS, "diffusion.per_gap replaces the loss weight"),
        Exclusion(diffusion.loss_weight != "min_snr", "diffusion.gamma", "diffusion.loss_weight is not `min_snr`"),
        Exclusion(is_own(train.optimiser), _OPTIMISER_KEYS, "a custom optimiser has its own hyperparameters"),
        Exclusion(has_unit_weights, "train.weight_decay", "the network renormalizes its weights after each update"),
        Exclusion(train.ema_length, "train.ema_halflife train.ema_rampup", "train.ema_length replaces the half-life"),
        Exclusion(not (space.classes or isinstance(space.condition, Vector)), "train.label_dropout", "the data has no classes and no vector condition"),
    )  # fmt: skip


def recipe_from(model: Model, fine_tuning: bool = False, projects_parts: bool = True) -> Recipe:
    """From the model's own config. Unless it `projects_parts`, only a whole backbone projects its weights."""
    config, settings = model.config, model.config.train
    parts = projecting_parts(model.backbone, model.space) if projects_parts or offers(model.backbone, "project") else {}
    optimiser, rate = _optimiser(config, _is_mostly_unit_weights(model, parts), _share_of_the_rate(model, fine_tuning))
    objective = _objective(config, model.parameterisation)
    # Latents come with those of their mirror images.
    flips = settings.flip and not model.space.codec.is_latent
    return Recipe(
        objective=objective,
        precision=platform.precision_for(config.precision, getattr(objective, "usual_precision", "bfloat16")),
        optimiser=clipped(optimiser, settings.clip_norm),
        supports_stacking=not is_own(settings.optimiser),
        learning_rate=rate,
        projecting=parts,
        averages=_averages(settings),
        transforms=Transforms(bool(settings.dropout), flips, settings.augment, settings.label_dropout),
        stratified=config.diffusion.stratified,
        seed=config.seed,
        images=settings.images,
        batch=settings.batch,
        micro_batch=settings.micro_batch,
        deterministic=settings.deterministic,
    )
