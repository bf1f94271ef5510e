"""The base of this package's pytrees."""

from typing import Any

from flax import struct


class Node(struct.PyTreeNode):
    """A `flax.struct` pytree whose class is part of its structure.

    JAX counts two dataclasses with like fields as one structure. `jit` then tells them apart by their
    hashes alone, and now and then runs one solver's program for another.
    """

    _class: Any = struct.field(pytree_node=False, default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_class", type(self))
