"""`make_config`, for config files. Importing it does not load JAX."""

from edm_jax.settings.config import make_config

__all__ = ["make_config"]
