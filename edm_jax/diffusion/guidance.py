"""One denoiser guided by another."""

import math
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from edm_jax.diffusion.denoise import Denoise, per_example, prepared
from edm_jax.diffusion.node import Node


class GuidedDenoiser(Node):
    """D = D_guide + w (D_main − D_guide) for σ in an interval, and D_main outside it.

    The guide is the same model without its label (Ho and Salimans 2022), or a weaker model (Karras
    et al. 2024). The interval is that of Kynkäänniemi et al. (2024); outside it the guide is not run.
    """

    main: Denoise
    guide: Denoise
    weight: float
    sigma_min: float = 0.0
    sigma_max: float = math.inf
    # Conditioning that `given` keeps from the guide.
    withheld: tuple[str, ...] = struct.field(pytree_node=False, default=())

    def __call__(self, x: Array, sigma: Any) -> Array:
        main, level = self.main(x, sigma), per_example(sigma, x)
        inside = (self.sigma_min <= level) & (level <= self.sigma_max)

        def guided() -> Array:
            return jnp.where(inside, self.weight * main + (1 - self.weight) * self.guide(x, sigma), main).astype(
                main.dtype
            )

        return lax.cond(inside.any(), guided, lambda: main)

    def prepared_for(self, x: Array) -> "GuidedDenoiser":
        return self.replace(main=prepared(self.main, x), guide=prepared(self.guide, x))

    def given(self, **conditions: Any) -> "GuidedDenoiser":
        """For a pair of bound denoisers: the same pair with other conditioning."""
        main: Any = self.main
        guide: Any = self.guide
        shown = {name: value for name, value in conditions.items() if name not in self.withheld}
        return self.replace(main=main.given(**conditions), guide=guide.given(**shown))
