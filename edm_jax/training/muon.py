"""Muon (Jordan et al. 2024): Nesterov momentum, orthogonalized by a Newton-Schulz iteration."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from edm_jax.networks.stacking import describe_weights, map_batches
from edm_jax.runtime import platform

_MOMENTUM, _ITERATION_COUNT = 0.95, 5
# The root mean square of a typical Adam update, which Muon's are given so that one learning rate serves both.
_ADAM_RMS = 0.2
# Up to this size, a padded matrix costs less than the launches of one more batch of products.
_MAX_PADDED_ELEMENTS = 2**19


def get_matrix_shape(kernel: Array) -> tuple[int, int]:
    """Returns (fan-in, output channels)."""
    return math.prod(kernel.shape[:-1]), kernel.shape[-1]


def _orthogonalize_matrix(matrix: Array, coefficients: Array) -> Array:
    """Moves the singular values of a tall `matrix` towards 1, by X ← X (a + b XᵀX + c (XᵀX)²)."""
    dtype = platform.get_half_precision()
    x = (matrix / (jnp.linalg.norm(matrix) + 1e-8)).astype(dtype)
    a, b, c = coefficients
    for _ in range(_ITERATION_COUNT):
        gram = x.T @ x
        x = x @ (a * jnp.eye(len(gram)) + b * gram + c * (gram @ gram)).astype(dtype)
    return x


def _orthogonalize_kernels(updates: Any, coefficients: Array) -> Any:
    """Rows of zeros do not change the iteration, so small matrices of one width are padded to share a batch."""
    kernels = describe_weights(updates)
    shapes = [sorted(get_matrix_shape(kernel), reverse=True) for kernel in jax.tree.leaves(kernels)]
    max_elements = 0 if platform.is_cpu() else _MAX_PADDED_ELEMENTS
    padded_rows = {columns: rows for rows, columns in sorted(shapes) if rows * columns <= max_elements}

    def convert_to_matrices(update: Array, kernel: Array) -> Array:
        rows, columns = get_matrix_shape(kernel)
        matrices = update.reshape(-1, rows, columns)
        padding = max(0, padded_rows.get(min(rows, columns), 0) - max(rows, columns))
        return jnp.pad(matrices if rows >= columns else matrices.mT, [(0, 0), (0, padding), (0, 0)])

    def convert_to_update(matrices: Array, update: Array, kernel: Array) -> Array:
        rows, columns = get_matrix_shape(kernel)
        matrices = matrices[:, :rows] if rows >= columns else matrices[:, :columns].mT
        return matrices.reshape(update.shape).astype(update.dtype) * (_ADAM_RMS * math.sqrt(max(rows, columns)))

    matrices = jax.tree.map(convert_to_matrices, updates, kernels)
    matrices = map_batches(jax.vmap(lambda matrix: _orthogonalize_matrix(matrix, coefficients)), matrices)
    return jax.tree.map(convert_to_update, matrices, updates, kernels)


def scale_by_muon() -> optax.GradientTransformation:
    """Has the state and the direction of `optax.contrib.scale_by_muon`, with batched matrix products."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu, count = optax.tree.update_moment(gradients, state.mu, _MOMENTUM, 1), optax.safe_increment(state.count)
        corrected_mu = optax.tree.bias_correction(mu, _MOMENTUM, optax.safe_increment(count))
        corrected_gradients = optax.tree.bias_correction(gradients, _MOMENTUM, count)
        nesterov = optax.tree.update_moment(corrected_gradients, corrected_mu, _MOMENTUM, 1)
        return _orthogonalize_kernels(nesterov, state.ns_coeffs), state._replace(count=count, mu=mu)

    # Checkpoints name the state by its index in this chain.
    return optax.chain(optax.GradientTransformation(optax.contrib.scale_by_muon().init, update))
