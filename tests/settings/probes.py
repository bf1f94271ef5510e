"""Runs a command up to its expensive work, and describes that work instead of doing it.

Device computations are described by their jaxprs after dead-code elimination, with the values of the inputs that
remain. So a setting that is stored in some object but never computed with does not change a description.
"""

import dataclasses
import functools
import hashlib
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

import edm_jax as edm
from edm_jax.evaluation import extractors
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.neighbours import Copies
from edm_jax.evaluation.scoring import Scorer
from edm_jax.inference.generation import Job, draw
from edm_jax.inference.inputs import take, typical_inputs
from edm_jax.settings import models, recipe, sampling, sweeping, training
from edm_jax.settings.config import section
from edm_jax.training.callbacks import Previews

_TRACES, _OBJECTIVES = {}, {}


class Intercepted(Exception):
    """Carries the description of the work that was about to start."""


def hash_arrays(tree):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()


def _trace(function, arguments):
    closed = jax.make_jaxpr(function)(*arguments)
    jaxpr, is_used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return (hash(str(jaxpr)), hash_arrays(closed.consts)), is_used


def describe_computation(function, *arguments, cache=False):
    leaves, structure = jax.tree.flatten(arguments)
    key = (function, structure, tuple(map(np.shape, leaves))) if cache else None
    if key is None or key not in _TRACES:
        _TRACES[key] = _trace(function, arguments)
    program, is_used = _TRACES[key]
    return program, hash_arrays([leaf for leaf, used in zip(leaves, is_used, strict=True) if used])


def describe_job(job):
    [(context, count)] = job._parts
    pipeline = context.pipeline if job._reads_grid else context.pipeline.padded()
    program = describe_computation(job._task, pipeline, take(job.inputs, np.arange(1)), cache=True)
    return program, count, context.device_batch(job._gradients), context.model.space.codec


def describe_sampling(context):
    return describe_job(Job(draw, context, typical_inputs(context.model.space, range(1), None)))


def describe_features(scorer):
    copied = scorer.reference.training if Copies in scorer.metrics else None
    return scorer.identity, scorer.metrics, copied and copied.fingerprint


def describe_scoring(scorer, context, seeds):
    if isinstance(scorer, EnsembleScorer):
        return scorer.identity, seeds, describe_sampling(context.resized(scorer.truth.space.size))
    return describe_features(scorer), seeds, describe_sampling(context)


def describe_tuning(context, nfe, limits, data):
    pipeline = context.pipeline.replace(sampler=edm.FixedSampler(edm.karras_grid(2), edm.Euler()))
    return describe_sampling(context._replace(pipeline=pipeline)), nfe, limits, data


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ToyDenoiser:
    parameterisation: edm.Parameterisation

    def __call__(self, x, sigma):
        coefficients = self.parameterisation.coefficients(sigma)
        return x * coefficients.c_skip[:, None] + jnp.sin(x * coefficients.c_noise[:, None])

    def teacher(self, parameterisation):
        return _ToyDenoiser(parameterisation)


def _bind_objective(objective, parameterisation):
    """Returns the same function for equal arguments, so that it is traced once."""

    def compute_losses(x, fraction):
        batch = edm.Batch(x, x, fraction, None, fraction[0])
        return objective(_ToyDenoiser(parameterisation), batch, objective.init())

    return _OBJECTIVES.setdefault(repr((objective, parameterisation)), compute_losses)


@functools.cache
def _bind_transforms(transforms, space):
    return lambda example: transforms(space, example, jax.random.split(jax.random.key(0), 4))


def describe_training(outline, spec, state, checkpoints, intervals, callbacks, seconds, examples):
    def update(kernel, step):
        updates, _ = spec.optimiser.update(kernel, spec.optimiser.init(kernel), kernel)
        return updates, {name: average(step) for name, average in spec.averages.items()}

    space, x = outline.space.of_crops, np.ones((2, 2), np.float32)
    weights = [leaf for leaf in jax.tree.leaves(outline.variables) if not isinstance(leaf, jax.ShapeDtypeStruct)]
    example = jax.tree.map(lambda values: values[0], space.packed(examples.take(np.arange(1))))
    validation = [(measure.args[0].take(np.arange(2)), measure.args[1]) for measure in callbacks.measures.values()]
    return [
        (outline.backbone, hash_arrays(weights), outline.space),
        (hash_arrays(examples.take(np.arange(2))), hash_arrays(validation)),
        describe_computation(_bind_objective(spec.objective, outline.parameterisation), x, x[0], cache=True),
        describe_computation(update, x, np.int32(1)),
        describe_computation(_bind_transforms(spec.transforms, space), example, cache=True),
        (spec.precision, spec.deterministic, spec.stratified, spec.seed, spec.images, spec.batch, spec.micro_batch),
        (intervals, checkpoints._keep, len(callbacks.logged)),
        [(work.count if isinstance(work, Previews) else "score", every) for work, every in callbacks.slow],
        # The trained model is sampled and scored with these by default.
        section(outline.config, "sampler.", "evaluate."),
    ]


def describe_sweep(trials, directory, job):
    return [trial.score and intercept(trial.score) for trial in trials]


def intercept(function, *arguments):
    """Returns the description of the work that `function` starts, or else its result."""
    try:
        return function(*arguments)
    except Intercepted as intercepted:
        return intercepted.args[0]


def raising(describe):
    def raise_description(*arguments):
        raise Intercepted(describe(*arguments))

    return raise_description


def install_probes(monkeypatch):
    def make_trainer(*arguments):
        return types.SimpleNamespace(fit=raising(functools.partial(describe_training, *arguments)))

    def make_inception(weights, form):
        return dataclasses.replace(extractors.pixel_extractor("", form), weights=f"inception{len(weights)}")

    monkeypatch.setattr(Job, "stream", raising(lambda job, *_: describe_job(job)))
    monkeypatch.setattr(Job, "values", raising(describe_job))
    monkeypatch.setattr(Scorer, "score_model", raising(describe_scoring))
    monkeypatch.setattr(
        Scorer, "score_images", raising(lambda scorer, images: (describe_features(scorer), images.fingerprint))
    )
    monkeypatch.setattr(EnsembleScorer, "score_model", raising(describe_scoring))
    monkeypatch.setattr(sampling, "tune", raising(describe_tuning))
    monkeypatch.setattr(sweeping, "run_sweep", raising(describe_sweep))
    monkeypatch.setattr(training, "Run", make_trainer)
    monkeypatch.setattr(extractors, "inception_extractor", make_inception)
    # The rest only saves time: no weights or optimizer state are needed, and equal networks have equal shapes.
    monkeypatch.setattr(training, "initialised", lambda outline, seed: outline)
    monkeypatch.setattr(training.TrainState, "start", lambda variables, recipe: None)
    monkeypatch.setattr(recipe, "projecting_parts", lambda backbone, space: {})
    monkeypatch.setattr(models, "variable_shapes", functools.cache(models.variable_shapes))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
