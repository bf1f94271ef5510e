"""Random access to xarray variables whose storage chunks span several examples."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from edm_jax.errors import UserError

_BLOCK_BYTES = 2**24


def _get_chunk_shape(variable: Any) -> list[int]:
    """Returns the storage chunk's shape, or ones if the variable is contiguous."""
    lengths = variable.encoding.get("preferred_chunks") or {}
    lengths = lengths | {dim: max(chunks) for dim, chunks in variable.chunksizes.items()}
    return [int(np.max(lengths.get(dim, 1))) for dim in variable.dims]


def has_shared_chunks(variable: Any, example_dims: Sequence[str]) -> bool:
    """Whether reading one example decodes values that other examples need too."""
    lengths = dict(zip(variable.dims, _get_chunk_shape(variable), strict=True))
    return any(lengths.get(dim) != 1 for dim in example_dims)


def allocate_scratch(byte_count: int, title: str) -> np.ndarray:
    """Returns mapped bytes of a temporary file, which vanishes however the process ends."""
    # A write to a mapped file on a full disk would kill the process.
    if shutil.disk_usage(directory := tempfile.gettempdir()).free < byte_count:
        raise UserError(
            f"{title} has several examples in each chunk, so it is decompressed once into {directory}, which lacks the "
            f"{byte_count / 1e9:,.1f} GB for that. Set TMPDIR, or store the data with one example in each chunk."
        )
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=byte_count))


def copy_by_chunks(variable: Any, scratch: np.ndarray) -> Any:
    """Returns `variable` with its values in `scratch`. Each chunk is decompressed once."""
    values, block = scratch[: variable.nbytes].view(variable.dtype).reshape(variable.shape), _get_chunk_shape(variable)
    for axis in reversed(range(variable.ndim)):
        chunk_count = max(1, _BLOCK_BYTES // (math.prod(block) * values.itemsize))
        block[axis] = min(variable.shape[axis], block[axis] * chunk_count)
    ranges = zip(variable.shape, block, strict=True)
    for window in itertools.product(*([slice(i, i + step) for i in range(0, end, step)] for end, step in ranges)):
        values[window] = variable[window].values
    return variable.copy(deep=False, data=values)
