"""The compiled train step of one run, with the layout of its batch on the devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from edm_jax.models.model import Model, activation_bytes, bundle, training_bytes
from edm_jax.runtime import platform
from edm_jax.runtime.memory import Need
from edm_jax.runtime.spread import AXIS, Layout
from edm_jax.training.recipe import Recipe
from edm_jax.training.state import TrainState
from edm_jax.training.step import Examples, Outcome, train_step

# This excludes kernels that sum by atomic additions, and the choice of kernels by timing.
_DETERMINISTIC_OPTIONS: dict[str, str | bool] = {"xla_gpu_exclude_nondeterministic_ops": True}


class Stepper:
    """The compiled step for one run, with the way its batch is split over the devices."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self._space, self._recipe = model.space.of_crops, recipe
        is_narrow = platform.has_narrow_activations(recipe.precision)
        bytes_each, state_bytes = activation_bytes(model) // (2 if is_narrow else 1), training_bytes(model)
        most = recipe.micro_batch or platform.batch_that_fits(bytes_each, state_bytes, recipe.batch, bundle(model))
        self.layout = Layout.of(recipe.batch, most, platform.devices_that_fit(state_bytes))
        self.mapped = jax.pmap(
            functools.partial(train_step, model, recipe),
            AXIS,
            in_axes=(None, 0, 0, 0),
            out_axes=None,
            devices=self.layout.devices,
            donate_argnums=0,
        )
        self._compiler_options = _DETERMINISTIC_OPTIONS if recipe.deterministic else None
        self._compiled: Any = None

    @property
    def _places(self) -> np.ndarray:
        return self.layout.local_places(self.layout.rounds).astype(np.int32)

    @property
    def wanted(self) -> np.ndarray:
        """Which of a batch's examples this process needs, as (its devices, rounds, size)."""
        return self._places % self.layout.count

    def arguments(self, examples: Examples, requests: tuple[int, int] = (0, 0)) -> tuple[Any, ...]:
        places = self._places
        return self._space.packed(examples), places, np.full((len(places), 2), requests, np.int32)

    def replicate(self, state: TrainState) -> TrainState:
        """Returns `state` as the step takes it: stacked, with a copy on each device."""
        return self.layout.replicate(jax.device_get(state).stack(self._recipe))

    def compile(self, state: TrainState, take: Callable[[np.ndarray], Examples]) -> None:
        """Compiles the step. On an accelerator, it replaces the estimated micro-batch by one that the compiler says fits.

        `state` is from `replicate`, and `take(indices)` returns those of the data's examples.
        """
        example = take(np.zeros(1, int))

        def lower_step(layout: Layout) -> jax.stages.Lowered:
            self.layout = layout
            examples = jax.tree.map(lambda x: x[np.zeros_like(self.wanted)], example)
            return self.mapped.lower(state, *self.arguments(examples))

        if not self._recipe.micro_batch and (limit := platform.memory_limit()):
            self.layout = self.layout.fitted(lambda layout: Need.of(lower_step(layout), self._compiler_options), limit)
        self._compiled = lower_step(self.layout).compile(self._compiler_options)

    def _call_compiled(self, *arguments: Any) -> Any:
        """Unlike `pmap`, its compiled program takes and returns global arrays in a cluster."""
        if jax.process_count() == 1:
            return self._compiled(*arguments)
        mesh, specs = jax.sharding.Mesh(np.array(self.layout.devices), AXIS), (jax.P(), *[jax.P(AXIS)] * 3)
        results = self._compiled(*multihost_utils.host_local_array_to_global_array(arguments, mesh, specs))
        return multihost_utils.global_array_to_host_local_array(results, mesh, jax.P())

    def __call__(
        self, state: TrainState, examples: Examples, requests: tuple[int, int] = (0, 0)
    ) -> tuple[TrainState, Outcome]:
        """Takes over the buffers of `state`, which cannot be used afterwards."""
        # `pmap` finds the compiled program in JAX's cache, but cannot be given compiler options.
        step = self._call_compiled if self._compiler_options else self.mapped
        result: tuple[TrainState, Outcome] = step(state, *self.arguments(examples, requests))
        return result
