"""GroupNorm, arranged so that each activation is read as few times as possible."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from edm_jax.networks.ops import materialise, over_cells, split_like
from edm_jax.runtime import platform


def _scale_and_activate(activate: bool, x: Array, gain: Array, offset: Array) -> Array:
    y = (x.astype(jnp.float32) * over_cells(gain, x) + over_cells(offset, x)).astype(x.dtype)
    return jax.nn.silu(y) if activate else y


_scale_and_activate_rematerialized = jax.custom_jvp(_scale_and_activate, nondiff_argnums=(0,))


@_scale_and_activate_rematerialized.defjvp
def _compute_jvp(activate: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The ordinary derivative, as two terms in which XLA cannot find SiLU's derivative in common.

    The backward pass has one kernel for the gradient of the coefficients and one for that of x. Each then recomputes
    SiLU's derivative, where a third kernel would otherwise store it for both.
    """
    x, *coefficients = primals
    function = functools.partial(_scale_and_activate, activate)
    first_copy, second_copy = lax.optimization_barrier((coefficients, coefficients))
    _, from_x = jax.jvp(lambda x: function(x, *first_copy), [x], list(tangents[:1]))
    _, from_coefficients = jax.jvp(functools.partial(function, x), second_copy, list(tangents[1:]))
    return function(*primals), from_x + from_coefficients


@functools.partial(jax.jit, static_argnames=("groups", "epsilon", "activate"))
def group_norm(
    parts: tuple[Array, ...],
    shift: Array | float,
    scale: Array,
    bias: Array,
    groups: int,
    epsilon: float,
    activate: bool,
) -> Array:
    """Returns GroupNorm(x + shift) · scale + bias, then SiLU if `activate`, where x is the `parts` joined along the channels.

    `shift`, `scale` and `bias` are per channel, and may be per example. Moments are taken per channel and pooled into
    groups afterwards. So neither x nor x + shift is ever stored, and normalizing is one multiply-add.
    """
    parts = tuple(map(materialise, parts))

    def compute_moments(part: Array) -> Any:
        cells = part.astype(jnp.float32).reshape(len(part), -1, part.shape[-1])
        # Without the barrier, XLA fuses the sums into the concatenation below, which computes them serially.
        return lax.optimization_barrier((cells.mean(axis=1), jnp.square(cells).mean(axis=1)))

    def average_groups(values: Array) -> Array:
        return jnp.repeat(values.reshape(len(values), groups, -1).mean(axis=-1), values.shape[1] // groups, axis=1)

    channel_mean, channel_square = (
        jnp.concatenate(each, axis=1) for each in zip(*map(compute_moments, parts), strict=True)
    )
    center = average_groups(channel_mean + shift) - shift
    variance = average_groups(channel_square - channel_mean**2 + (channel_mean - center) ** 2)
    gain = scale * lax.rsqrt(jnp.maximum(variance, 0) + epsilon)
    # Without the barrier, XLA sums the gradient of `bias` in a separate pass over the activations.
    gains, offsets = lax.optimization_barrier(
        [split_like(each, parts, axis=1) for each in (gain, bias - center * gain)]
    )
    apply = _scale_and_activate if platform.is_cpu() else _scale_and_activate_rematerialized
    return jnp.concatenate([apply(activate, *each) for each in zip(parts, gains, offsets, strict=True)], axis=-1)
