"""PyTorch's tensors and `.pth` files, read without PyTorch."""

import dataclasses
import io
import math
import zipfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from edm_jax.runtime.pickles import Call, items_of, read_pickle

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES: dict[str, Any] = {
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    "torch.BFloat16Storage": jnp.bfloat16,
    "torch.DoubleStorage": "<f8",
    "torch.LongStorage": "<i8",
}
_TENSOR, _PARAMETER = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"
_BLOB = "torch.storage._load_from_bytes"
TORCH_GLOBALS = {"collections.OrderedDict", _TENSOR, _PARAMETER, _BLOB, *_STORAGES}


@dataclasses.dataclass
class _Storage:
    """The pickle refers to it first, and its data follows."""

    data: np.ndarray


def _read_container(content: bytes) -> Any:
    """What `torch.save` was given, from its zip layout or its older flat one."""
    storages: dict[str, _Storage] = {}

    def storage(reference: Any) -> _Storage:
        _, kind, key, *_ = reference
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        return storages.setdefault(key, _Storage(np.empty(0, _STORAGES[kind.name])))

    file = io.BytesIO(content)
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(file)
        if sum(member.file_size for member in archive.infolist()) > 4 * len(content):
            raise ValueError("it unpacks to far more than weights would")
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        value = read_pickle(io.BytesIO(archive.read(members["data.pkl"])), TORCH_GLOBALS, storage)
        for key, found in storages.items():
            found.data = np.frombuffer(archive.read(members[f"data/{key}"]), found.data.dtype)
        return value
    magic, _version, _system = (read_pickle(file) for _ in range(3))
    if magic != _MAGIC:
        raise ValueError("it is not in PyTorch's format")
    value = read_pickle(file, TORCH_GLOBALS, storage)
    for key in read_pickle(file):
        found, count = storages[key if isinstance(key, str) else ""], int.from_bytes(file.read(8), "little")
        found.data = np.frombuffer(content, found.data.dtype, count, file.tell())
        file.seek(found.data.nbytes, io.SEEK_CUR)
    return value


def as_array(tensor: Any) -> np.ndarray:
    """A view of the file's bytes for a pickled tensor or parameter."""
    if isinstance(tensor, Call) and tensor.name == _PARAMETER:
        tensor = tensor.arguments[0]
    if not isinstance(tensor, Call) or tensor.name != _TENSOR:
        raise ValueError("a weight is not a tensor")
    storage, offset, shape, strides = tensor.arguments[:4]
    if isinstance(storage, Call) and storage.name == _BLOB:
        # Tensors may share one storage, which is then read once.
        storage.state = storage.state or _read_container(storage.arguments[0])
        storage = storage.state
    data = storage.data
    if len(shape) > 8 or not all(isinstance(n, int) and n >= 0 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible layout")
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if not 0 < math.prod(shape) <= len(data) or last >= len(data):
        raise ValueError("a tensor reaches past its storage")
    return np.ndarray(
        shape, data.dtype, data.view(np.uint8), offset * data.itemsize, [s * data.itemsize for s in strides]
    )


def read_state_dict(content: bytes) -> dict[str, np.ndarray]:
    """The tensors of a `.pth` file by name."""
    return {name: as_array(tensor) for name, tensor in items_of(_read_container(content)).items()}


def as_kernel(weight: np.ndarray) -> np.ndarray:
    """(out, in, h, w) as (h, w, in, out); dense weights and 1×1 convolutions as (in, out)."""
    return weight.reshape(weight.shape[:2]).T if math.prod(weight.shape[2:]) == 1 else weight.transpose(2, 3, 1, 0)
