"""EDM diffusion models (Karras et al. 2022) in JAX.

The public names are those of `edm_jax.api`. They are imported on first use, so that importing the
package changes nothing, and the command line reports a mistake without waiting for JAX.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("edm_jax needs file locks and libraries that Windows lacks. Run it under WSL.")

if TYPE_CHECKING:
    from edm_jax.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from edm_jax import config` asks here first, and must not start importing everything.
        if importlib.util.find_spec(f"edm_jax.{name}") or (name.startswith("_") and name != "__all__"):
            raise AttributeError(f"module 'edm_jax' has no attribute {name!r}")
        return getattr(importlib.import_module("edm_jax.api"), name)

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
