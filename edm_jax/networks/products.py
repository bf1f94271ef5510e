"""Stacks of matrix products on the CPU, whose operands may be bfloat16 while all else stays float32.

XLA has a fast kernel only for two bfloat16 operands with a float32 result, and only where the left one's rows
are summed along. Its own gradients meet neither condition, so they are written out here.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _stored_flat(x: Array) -> Array:
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _multiply(subscripts: str, a: Array, b: Array) -> Array:
    if a.dtype == jnp.float32:
        return _einsum(subscripts, a, b)
    # XLA would otherwise fold the transposes around it into a form that is slow, or that fails when it is run.
    return _stored_flat(_einsum(subscripts, _stored_flat(a), _stored_flat(b)))


def product(x: Array, weights: Array) -> Array:
    """(…, rows, inputs) by (…, inputs, outputs), both of one type."""
    return _multiply("...tc,...cd->...td", x, weights)


def _transposed(x: Array) -> Array:
    if x.dtype == jnp.float32:
        return x.mT
    # Joined with the reshapes around it, the copy would divide to find each element.
    return lax.optimization_barrier(lax.optimization_barrier(x).mT.reshape(-1, x.shape[-2])).reshape(x.mT.shape)


def product_gradients(x: Array, weights: Array, dy: Array) -> tuple[Array, Array]:
    return _multiply("...td,...cd->...tc", dy, weights), product(_transposed(x), dy)


@jax.custom_vjp
def rounded_product(x: Array, weights: Array) -> Array:
    """Of float32 operands, in bfloat16."""
    return _forward(x, weights)[0]


def _forward(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    operands = x.astype(jnp.bfloat16), weights.astype(jnp.bfloat16)
    return product(*operands), operands


def _backward(operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    return product_gradients(*operands, dy.astype(jnp.bfloat16))


rounded_product.defvjp(_forward, _backward)
