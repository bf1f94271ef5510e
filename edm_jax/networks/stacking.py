"""Stacking weights by shape, so that work which is repeated for each weight is launched once for each shape.

On an accelerator, a small operation costs mostly its launch. A CPU has no such cost, so nothing is stacked there.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from edm_jax.diffusion.node import Node
from edm_jax.runtime import platform

# A larger stack would only add to the peak memory: at this size, launch overhead is already negligible.
_MAX_STACK_ELEMENTS = 2**24

Groups = tuple[tuple[int, ...], ...]


def _group_indices(arrays: Sequence[Any], max_array_elements: float = math.inf) -> Groups:
    """Groups the indices of `arrays` that can be concatenated along axis 0. One above the limit stays alone."""
    groups: list[list[int]] = []
    open_groups: dict[Any, list[int]] = {}
    element_counts: collections.Counter[Any] = collections.Counter()
    for index, array in enumerate(arrays):
        key = index if platform.is_cpu() or array.size > max_array_elements else (array.shape[1:], array.dtype)
        element_counts[key] += array.size
        if key not in open_groups or element_counts[key] > _MAX_STACK_ELEMENTS:
            open_groups[key], element_counts[key] = [], array.size
            groups.append(open_groups[key])
        open_groups[key].append(index)
    return tuple(map(tuple, groups))


def map_batches(function: Callable[[Array], Array], tree: Any) -> Any:
    """Returns `jax.tree.map(function, tree)` in few calls, for a `function` that treats axis 0 as a batch."""
    leaves, structure = jax.tree.flatten(tree)
    for indices in _group_indices(leaves):
        batches = [leaves[index] for index in indices]
        results = jax.lax.split(function(jnp.concatenate(batches)), [len(batch) for batch in batches])
        for index, result in zip(indices, results, strict=True):
            leaves[index] = result
    return jax.tree.unflatten(structure, leaves)


def map_stacked(function: Callable[[Array], Array], tree: Any) -> Any:
    """Returns `jax.tree.map(function, tree)`, computed by one vectorized call for each shape."""
    stacked = stack_tree(tree)
    return stacked.replace(stacks=[jax.vmap(function)(stack) for stack in stacked.stacks]).unstack()


class StackedTree(Node):
    """A pytree whose leaves are stored as few arrays, each with a leading stack axis.

    Where optax masks a stack, it holds an empty node, which stands for each of its leaves.
    """

    stacks: list[Any]
    # For each stack, the indices of its leaves.
    groups: Groups = struct.field(pytree_node=False)
    structure: Any = struct.field(pytree_node=False)

    def unstack(self) -> Any:
        """Returns the original pytree."""
        leaves: dict[int, Any] = {}
        for stack, indices in zip(self.stacks, self.groups, strict=True):
            parts = stack.__array_namespace__().unstack(stack) if jax.tree.leaves(stack) else [stack] * len(indices)
            leaves.update(zip(indices, parts, strict=True))
        return jax.tree.unflatten(self.structure, [leaves[index] for index in range(len(leaves))])

    def restack(self, tree: Any) -> "StackedTree":
        """Stacks `tree`, which has the original's structure, in the same groups. NumPy arrays stay on the host."""
        leaves = self.structure.flatten_up_to(tree)

        def stack_leaves(*arrays: Any) -> Any:
            return arrays[0].__array_namespace__().stack(arrays)

        stacks = [jax.tree.map(stack_leaves, *(leaves[index] for index in indices)) for indices in self.groups]
        return self.replace(stacks=stacks)


def stack_tree(tree: Any, max_leaf_elements: float = math.inf) -> StackedTree:
    """Stacks the leaves of equal shape and type. A leaf with more than `max_leaf_elements` is a stack by itself."""
    leaves, structure = jax.tree.flatten(tree)
    batches = [jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype) for leaf in leaves]
    return StackedTree([], _group_indices(batches, max_leaf_elements), structure).restack(tree)


def _map_stacked_trees(function: Callable[[StackedTree], Any], tree: Any) -> Any:
    def is_stacked(node: Any) -> bool:
        return isinstance(node, StackedTree)

    return jax.tree.map(lambda node: function(node) if is_stacked(node) else node, tree, is_leaf=is_stacked)


def unstack_trees(tree: Any) -> Any:
    """Replaces each `StackedTree` in `tree` by its original."""
    return _map_stacked_trees(StackedTree.unstack, tree)


def describe_weights(tree: Any) -> Any:
    """Replaces each stack in `tree` by the shape and type of one of its leaves."""

    def describe_leaf(stack: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype)

    return _map_stacked_trees(lambda stacked: jax.tree.map(describe_leaf, stacked), tree)
