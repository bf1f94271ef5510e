"""Measures a sampler's NFE, the number of denoiser evaluations per sample, inside its compiled program."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from edm_jax.diffusion.denoise import Denoise, as_pytree, prepared
from edm_jax.diffusion.node import Node


class _CountingDenoiser(Node):
    """The counter is a mutable array, so it follows a solver's own `cond`, `scan` and `while_loop`."""

    denoise: Denoise
    # Examples, not calls, as a solver may concatenate several batches.
    example_count: jax.Ref

    def __call__(self, x: Array, sigma: Array) -> Array:
        self.example_count[...] += x.shape[0]
        return self.denoise(x, sigma)

    def prepared_for(self, x: Array) -> "_CountingDenoiser":
        return self.replace(denoise=prepared(self.denoise, x))

    def __getattr__(self, name: str) -> Any:
        # A custom solver may read the denoiser's attributes, such as `parameterisation`.
        return getattr(object.__getattribute__(self, "denoise"), name)


def count_evaluations(run: Callable[[Denoise], Array], denoise: Denoise, declared_nfe: int) -> tuple[Array, Array]:
    """Returns the samples `run(denoise)`, and for each the NFE, averaged over the batch and rounded up.

    The counter does not outlive the call, so this is as pure as `run`. JAX cannot update it where a solver
    applies `vmap` to the denoiser. The result is then `declared_nfe`, with a warning.
    """
    example_count = jax.new_ref(jnp.zeros((), jnp.int32))
    try:
        x = run(_CountingDenoiser(as_pytree(denoise), example_count))
    # JAX raises a plain Exception for this. An error of any other cause is raised again by the second call.
    except Exception:
        x = None
    if x is None:
        x, nfe = run(denoise), jnp.asarray(declared_nfe)
        warnings.warn(
            "Denoiser calls under jax.vmap cannot be counted, so the NFE is `solver.evaluations(steps)`.", stacklevel=2
        )
    else:
        nfe = -(-example_count[...] // x.shape[0])
    return x, jnp.full(x.shape[0], nfe)
