"""All that a run must remember. Keys and batches derive from the step, so they are not in it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from edm_jax.diffusion.node import Node
from edm_jax.networks.denoiser import TEACHER, Variables
from edm_jax.networks.stacking import stack_tree, unstack_trees
from edm_jax.runtime import platform
from edm_jax.training.recipe import Recipe

# Gradients are copied into their stack, which for larger weights costs more than the launches that it saves.
_MAX_STACKED_LEAF_ELEMENTS = 2**19


class TrainState(Node):
    step: Array
    # The network's under "backbone", and the objective's own if it has any.
    params: Variables
    # Variables that are never trained, such as random Fourier frequencies, and a teacher's weights.
    frozen: Variables
    # Of the network's parameters, named as in the recipe.
    averages: dict[str, Variables]
    optimiser: Any
    skipped: Array
    skipped_in_a_row: Array

    @classmethod
    def start(cls, variables: Variables, recipe: Recipe) -> "TrainState":
        @jax.jit
        def build(variables: Variables) -> TrainState:
            params, zero = {**variables["params"], **recipe.objective.init()}, jnp.zeros((), jnp.int32)
            averages: dict[str, Any] = dict.fromkeys(recipe.averages, variables["params"])
            frozen = {name: collection for name, collection in variables.items() if name != "params"}
            if recipe.has_teacher:
                frozen[TEACHER] = variables["params"]
            return cls(zero, params, frozen, averages, recipe.optimiser.init(params), zero, zero)

        with jax.default_device(platform.host_device()):
            state: TrainState = build(variables)
        return state

    def stack(self, recipe: Recipe) -> "TrainState":
        """Returns the form that an accelerator keeps between steps, with the network's weights stacked by shape."""
        if platform.is_cpu() or not recipe.supports_stacking:
            return self
        network = stack_tree(self.params["backbone"], _MAX_STACKED_LEAF_ELEMENTS)

        def has_network(node: Any) -> bool:
            return isinstance(node, dict) and "backbone" in node

        def stack_network(node: Any) -> Any:
            return node | {"backbone": network.restack(node["backbone"])} if has_network(node) else node

        fields = {"params": self.params, "averages": self.averages, "optimiser": self.optimiser}
        return self.replace(**jax.tree.map(stack_network, fields, is_leaf=has_network))

    def averaged(self) -> Variables:
        """A copy on the host, which outlives the buffers that the next step takes over."""
        own = {name: collection for name, collection in self.frozen.items() if name != TEACHER}
        return host_copy({"params": self.averages["ema"], **own})

    def tracked_averages(self) -> dict[str, Variables]:
        return host_copy({name: average for name, average in self.averages.items() if name != "ema"})


def host_copy(tree: Any) -> Any:
    """Returns `tree` unstacked, with NumPy copies of all its arrays except random keys."""
    # `device_get` starts all transfers at once. On a CPU it gives only views.
    arrays = unstack_trees(jax.device_get(tree))
    return jax.tree.map(lambda x: x if isinstance(x, Array) else np.array(x), arrays)
