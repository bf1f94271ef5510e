"""Which axis of an array is which. Examples are (*spatial axes, channels), with up to three spatial axes."""

from collections.abc import Sequence

import numpy as np

from edm_jax.data.account import listed
from edm_jax.data.metadata import Metadata
from edm_jax.errors import UserError

# The letters of the spatial axes, by their number.
SPATIAL = ("", "w", "hw", "dhw")
AXES_HELP = (
    "n counts the examples, c the channels, and d, h and w are the depth, the height and the width. "
    "A table is nc, a series nwc, a field nhwc and a volume ndhwc."
)
NOT_PERIODIC = "none"
# An axis this short, with a longer one at the other end, is the channels.
_FEW_CHANNELS = 7
# With more columns, the rows could as well be series, or those of one picture.
_FEW_COLUMNS = 128
_MAX_ASPECT = 2


def _axes_like(shape: tuple[int, ...], like: tuple[int, ...]) -> str | None:
    """Of one example or a batch, of about the shape `like`."""
    *size, channels = like
    rank, batch = len(size), f"n{SPATIAL[len(size)]}c"
    if shape and (shape[1:] in (like, (*size, 1)) or (shape[1:] == tuple(size) and (rank == 2 or channels == 1))):
        return batch[: len(shape)]
    if len(shape) == rank:
        return batch[1:-1]
    if not rank or shape[-1:] in ((1,), (channels,)) or (rank == 2 and shape[-1:] == (3,)):
        return {rank + 1: batch[1:], rank + 2: batch}.get(len(shape))
    # Of another size, and without their one channel.
    return batch[:-1] if len(shape) == rank + 1 else None


def _evident_axes(array: np.ndarray) -> str | None:
    shape = array.shape
    if array.ndim == 2:
        return "nc" if shape[1] <= _FEW_COLUMNS and shape[0] > shape[1] else None
    if array.ndim == 3:
        if shape[2] > 4:
            # Oblong numbers may be series of several channels, in either order.
            return "nhw" if array.dtype == np.uint8 or max(shape[1:]) <= _MAX_ASPECT * min(shape[1:]) else None
        # A short last axis may be the colours of a single image.
        return None if array.dtype == np.uint8 or shape[0] == shape[1] else "nwc"
    if array.ndim in (4, 5) and (shape[1] <= _FEW_CHANNELS) != (shape[-1] <= _FEW_CHANNELS):
        spatial = SPATIAL[array.ndim - 2]
        return f"nc{spatial}" if shape[1] <= _FEW_CHANNELS else f"n{spatial}c"
    return None


def as_examples(array: np.ndarray, axes: str, name: str, like: tuple[int, ...]) -> np.ndarray:
    """As (examples, *spatial axes, channels)."""
    if array.dtype.kind not in "biuf" or not array.size:
        raise UserError(f"{name} must hold real numbers, and holds {array.size} of type {array.dtype}.")
    found = axes.lower() or (_axes_like(array.shape, like) if like else None)
    if found is None and len(like) in (0, 3, 4):
        found = _evident_axes(array)
    spatial = "".join(letter for letter in "dhw" if letter in (found or ""))
    wanted = f"n{spatial}c"
    is_whole = found is not None and len(found) == len(set(found) & set(wanted)) == array.ndim
    if found is None or not is_whole or spatial not in SPATIAL or len(like) not in (0, len(spatial) + 1):
        if like:
            raise UserError(f"{name} has shape {array.shape}, and the model needs {like}, or a batch of that.")
        raise UserError(
            f"{name} has shape {array.shape}. Which axis is which? Set data.axes to their order, such as nchw: {AXES_HELP}"
        )
    missing = "".join(sorted(set(wanted) - set(found)))
    return array[(..., *[None] * len(missing))].transpose([(found + missing).index(axis) for axis in wanted])


def periodic_axes(names: Sequence[str], rank: int, metadata: Metadata | None) -> tuple[int, ...]:
    """Those called by their names or letters. Given none, longitudes that go all the way round."""
    if not names:
        return metadata.global_axes if metadata else ()
    dims, letters = [dim.lower() for dim in (metadata.dims if metadata else ())], SPATIAL[rank]
    axes = set()
    for name in map(str.lower, names):
        if name in dims:
            axes.add(dims.index(name))
        elif set(name) <= set(letters):
            axes.update(map(letters.index, name))
        elif name != NOT_PERIODIC:
            raise UserError(
                f"data.periodic names {name}, but the spatial axes are {listed([*dims, *letters], 6) or 'none'}."
            )
    return tuple(sorted(axes))
