"""`preset`, for config files. Importing it does not load JAX."""

from edm_jax.settings.presets import preset

__all__ = ["preset"]
