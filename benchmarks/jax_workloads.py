"""The edm_jax train step and network description that the comparisons share."""

import collections
import dataclasses
import math
from unittest import mock

import jax
import jax.extend
import numpy as np

from edm_jax.networks.styles import ADM
from edm_jax.runtime import platform
from edm_jax.settings.recipe import recipe_from
from edm_jax.training.state import TrainState
from edm_jax.training.stepper import Stepper


def make_train_function(model):
    """Returns `train(step_count)`, which runs steps on random images and returns the last loss, and the batch layout.

    The step is compiled here, but not run, so its activations take no memory yet.
    """
    recipe = recipe_from(model)
    stepper = Stepper(model, recipe)
    state = stepper.replicate(TrainState.start(model.variables, recipe))
    images = np.random.default_rng(0).integers(0, 256, (recipe.batch, *model.space.shape), np.uint8)
    stepper.compile(state, lambda indices: {"image": images[indices]})
    examples = {"image": images[stepper.wanted]}

    def train(step_count):
        nonlocal state
        # As in the training loop, each step's metrics are fetched while later steps are in flight.
        in_flight = collections.deque()
        for remaining_count in reversed(range(step_count)):
            state, metrics = stepper(state, examples)
            in_flight.append(metrics)
            while len(in_flight) > (platform.steps_ahead() if remaining_count else 0):
                last_metrics = jax.device_get(in_flight.popleft())
        jax.block_until_ready(state)
        return float(last_metrics.losses.mean())

    return train, stepper.layout


def describe_network(model):
    """Returns the backbone's fields, from which a twin is built, its parameter count, and its FLOPs for one example."""
    backbone, shape = model.backbone, model.space.shape
    # An unknown platform gets native convolutions, and not the CPU's Winograd form.
    with mock.patch.object(platform, "name", lambda: "plain"):
        variables = {name: collection["backbone"] for name, collection in model.variables.items()}
        inputs = np.zeros((1, *shape), np.float32), np.zeros(1, np.float32)
        flops = _count_flops(jax.make_jaxpr(backbone.apply)(variables, *inputs).jaxpr)
    return {
        "backbone": type(backbone).__name__,
        "shape": shape,
        "fields": backbone.stored_fields(),
        "style": dataclasses.asdict(getattr(backbone, "style", ADM)),
        "parameter_count": model.parameter_count,
        "flops": flops,
    }


def _count_flops(jaxpr):
    """Of convolutions and matrix products."""
    total = sum(_count_flops(inner) for inner in jax.extend.core.subjaxprs(jaxpr))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "conv_general_dilated":
            total += 2 * equation.outvars[0].aval.size * math.prod(equation.invars[1].aval.shape[:-1])
        elif equation.primitive.name == "dot_general":
            summed = (equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
    return total
