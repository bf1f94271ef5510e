"""One picture of some samples, whatever their kind."""

import numpy as np

from edm_jax.data.space import DataSpace
from edm_jax.runtime.pictures import image_grid

# The rows of a table that are plotted.
PLOTTED_ROWS = 1024


def picture_of(
    samples: np.ndarray, space: DataSpace, columns: int | None = None, data: np.ndarray | None = None
) -> np.ndarray:
    """Pixels, and plain arrays of three channels, are a grid of images. Anything else is plotted in its units."""
    if space.is_pixels or (space.is_picture and space.shape[-1] == 3):
        return image_grid(space.codec.as_pictures(samples), columns)
    from edm_jax.data.views import plotted  # Slow to import.

    return plotted(samples[:PLOTTED_ROWS], space, data)
