"""Named arrays with a checksum, which safetensors and Orbax both lack."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from edm_jax.runtime.files import write_atomically


def checksum(tensors: Mapping[str, Any]) -> int:
    """Of their names, types, shapes and values."""
    total = 0
    for name in sorted(tensors):
        tensor = np.asarray(tensors[name], order="C")
        total = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, total)
    return total


def write_tensors(path: epath.Path, tensors: dict[str, np.ndarray]) -> None:
    write_atomically(path, safetensors.numpy.save(tensors, metadata={"crc32": str(checksum(tensors))}))


def read_tensors(path: epath.Path) -> dict[str, np.ndarray]:
    """Raises ValueError if they have changed. A file from before checksums has no metadata."""
    content = path.read_bytes()
    tensors: dict[str, np.ndarray] = safetensors.numpy.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    if "__metadata__" in header and header["__metadata__"].get("crc32") != str(checksum(tensors)):
        raise ValueError("its checksum is wrong")
    return tensors


def checked_tensors(tensors: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """In float32. Raises ValueError unless they are finite, and have the names and the shapes that are expected."""
    for name in sorted(expected.keys() | tensors.keys()):
        wanted, found = (group[name].shape if name in group else "absent" for group in (expected, tensors))
        if wanted != found:
            raise ValueError(f"{name} is {found}, and should be {wanted}")
        if not np.isfinite(tensors[name]).all():
            raise ValueError(f"{name} is not finite")
    return {name: np.asarray(tensor, np.float32, order="C") for name, tensor in tensors.items()}
