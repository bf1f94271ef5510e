"""How many examples fit on an accelerator, by the compiler's own account of a program."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from edm_jax.errors import UserError
from edm_jax.runtime.cluster import share

# The rest is left for gaps between buffers, and for the batches on their way.
USABLE_SHARE = 0.9
# A smaller gain in size is not worth another compilation.
_LEAST_GROWTH = 1.25


class Need(NamedTuple):
    """Bytes on each device."""

    # Arguments and results, which are mostly weights.
    held: float
    # Activations and gradients.
    scratch: float

    @classmethod
    def of(cls, lowered: jax.stages.Lowered, compiler_options: dict[str, Any] | None = None) -> "Need":
        """JAX keeps the compiled program for the call that follows."""
        try:
            figures: Any = lowered.compile(compiler_options).memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler refuses what is too large, and a GPU's can run out of memory trying its kernels.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return cls(0, math.inf)
        held = figures.argument_size_in_bytes + figures.output_size_in_bytes - figures.alias_size_in_bytes
        return cls(held, figures.temp_size_in_bytes)


def size_that_fits(need_at: Callable[[int], Need], even: Callable[[int], int], guess: int, limit: int) -> int:
    """A large number of examples whose need is within `limit`, found in few compilations.

    `even(most)` is the size to use if no more than `most` fit. All processes must call this, and they agree.
    """
    size, fitting, overflowing = even(guess), 0, math.inf
    while True:
        need = need_at(size)
        room = min(share((USABLE_SHARE * limit - need.held) / max(need.scratch, 1)))
        if room >= 1:
            fitting = size
        elif size == 1:
            needed = f"{sum(need) / 2**30:.1f} GiB" if math.isfinite(need.scratch) else "more"
            raise UserError(
                f"The device has {USABLE_SHARE * limit / 2**30:.1f} GiB to use, and even one example at a time needs "
                f"{needed}. Choose a smaller network or resolution, or a device with more memory."
            )
        else:
            overflowing = size
        # Scratch memory is taken to grow in proportion. Without a figure, the size is halved.
        estimate = int(size * room) if room else size // 2
        size = even(int(max(1, min(estimate, overflowing - 1))))
        if size < _LEAST_GROWTH * fitting:
            return fitting
