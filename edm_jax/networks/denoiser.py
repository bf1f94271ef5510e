"""The Denoiser module, and the callable pytree that it becomes once bound to weights."""

from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from edm_jax.diffusion.denoise import per_example
from edm_jax.diffusion.node import Node
from edm_jax.diffusion.parameterisations import EDM, Parameterisation
from edm_jax.networks import ops
from edm_jax.networks.padding import wrapping

Variables: TypeAlias = dict[str, Any]
# While distilling, the collection that holds the starting model's parameters.
TEACHER = "teacher"


class Denoiser(nn.Module):
    """D(x; σ) = c_skip x + c_out F(c_in x; c_noise)  (EDM, Eq. 7).

    The backbone F gets float32, and computes in `precision`. The sum around it keeps the type of x.
    The built-in layers wrap around the `periodic` spatial axes, which are counted from 0.
    """

    backbone: nn.Module
    precision: str = "float32"
    periodic: tuple[int, ...] = ()

    def __call__(self, x: Array, sigma: ArrayLike, parameterisation: Parameterisation, **conditions: Any) -> Array:
        """x is (batch, *spatial axes, channels). σ and each condition are given once, or for each example.

        Conditions reach the backbone as they are: c_in scales only x. Where the condition `mask` is 0, a value is
        missing: x is ignored there and D is 0, as the data's signal is, so no objective sees an error.
        """
        sigma = jnp.broadcast_to(jnp.asarray(sigma, x.dtype).reshape(-1), len(x))
        c_skip, c_out, c_in, c_noise = parameterisation.coefficients(sigma)
        if "mask" in conditions:
            x = jnp.where(conditions["mask"], x, 0)
        scaled = (per_example(c_in, x) * x).astype(jnp.float32)
        conditions = {name: jnp.broadcast_to(value, (len(x), *value.shape[1:])) for name, value in conditions.items()}
        with ops.computing_in(self.precision), wrapping(self.periodic):
            output = self.backbone(scaled, c_noise.astype(jnp.float32), **conditions)
        if "mask" in conditions:
            output = jnp.where(conditions["mask"], output, 0)
        return per_example(c_skip, x) * x + per_example(c_out, x) * output.astype(x.dtype)

    @nn.nowrap
    def initial_variables(self, key: Array, shape: tuple[int, ...], **conditions: Any) -> Variables:
        """Fresh weights for examples of `shape`, without running the network."""

        def initial(key: Array) -> Variables:
            return dict(self.init(key, jnp.zeros((1, *shape), jnp.float32), 1.0, EDM(), **conditions))

        # Flax's `lazy_init` runs every layer, and `jit` compiles a random generator for every weight.
        program, shapes = jax.make_jaxpr(initial, return_shape=True)(key)
        needed, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
        return dict(jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(needed, program.consts, key)))


class BoundDenoiser(Node):
    """A denoiser with its weights and conditioning, as a callable pytree `(x, sigma) -> x0`.

    Passed to `jit`, its weights are arguments and not constants, so new ones never recompile.
    """

    module: Denoiser = struct.field(pytree_node=False)
    variables: Variables
    parameterisation: Parameterisation
    conditions: dict[str, Any] = struct.field(default_factory=dict)

    @jax.jit
    def __call__(self, x: Array, sigma: ArrayLike) -> Array:
        denoised: Any = self.module.apply(self.variables, x, sigma, self.parameterisation, **self.conditions)
        return denoised

    @jax.jit
    def _prepared_weights(self, x: Array) -> Any:
        arguments = (self.variables, x, 1.0, self.parameterisation)
        # Only the new collection is returned, so the compiler drops the evaluation itself.
        return self.module.apply(*arguments, **self.conditions, mutable=["prepared"])[1]

    def prepared_for(self, x: ArrayLike) -> "BoundDenoiser":
        """The same denoiser, with its kernels transformed once for batches shaped like `x`."""
        return self.replace(variables=self.variables | self._prepared_weights(x))

    def teacher(self, parameterisation: Parameterisation) -> "BoundDenoiser":
        """While distilling: the starting model, without dropout."""
        conditions = {name: value for name, value in self.conditions.items() if name != "dropout_seeds"}
        variables = self.variables | {"params": self.variables[TEACHER]}
        return self.replace(variables=variables, parameterisation=parameterisation, conditions=conditions)

    def given(self, **conditions: Any) -> "BoundDenoiser":
        """The same denoiser with other conditioning, such as `labels=`."""
        return self.replace(conditions=self.conditions | conditions)
