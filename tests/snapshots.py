"""Writes files in the layouts of NVIDIA's snapshots and of PyTorch, without either."""

import dataclasses
import io
import pickle
import re

import numpy as np


@dataclasses.dataclass
class Named:
    """Pickled as a call of `name`, or without arguments as the global itself."""

    name: str
    arguments: tuple | None = None


@dataclasses.dataclass
class Persistent:
    reference: tuple


class _Pickler(pickle._Pickler):
    def persistent_id(self, value):
        return value.reference if isinstance(value, Persistent) else None

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, Named):
            return super().save(value, save_persistent_id)
        if id(value) in self.memo:
            return self.write(self.get(self.memo[id(value)][0]))
        module, _, name = value.name.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        if value.arguments is not None:
            self.save(value.arguments)
            self.write(pickle.REDUCE)
            if id(value) not in self.memo:
                self.memoize(value)


def dumps(value):
    _Pickler(buffer := io.BytesIO(), protocol=4).dump(value)
    return buffer.getvalue()


def _flat_file(value, arrays):
    data = b"".join(array.size.to_bytes(8, "little") + array.astype("<f4").tobytes() for array in arrays.values())
    return b"".join(map(dumps, [0x1950A86A20F9469CFC6C, 1001, {}, value, list(arrays)])) + data


def _storage(key, array):
    return Persistent(("storage", Named("torch.FloatStorage"), key, "cpu", array.size, None))


def _view(storage, shape):
    strides = tuple(int(np.prod(shape[i + 1 :])) for i in range(len(shape)))
    return Named("torch._utils._rebuild_tensor_v2", (storage, 0, shape, strides, False, {}))


def tensor(array, shape=None):
    blob = _flat_file(_storage("0", array), {"0": array})
    return _view(Named("torch.storage._load_from_bytes", (blob,)), shape or array.shape)


def state_dict_file(arrays):
    return _flat_file({name: _view(_storage(name, array), array.shape) for name, array in arrays.items()}, arrays)


def module(class_name, parameters=(), children=(), **attributes):
    state = {"_parameters": dict(parameters), "_buffers": {}, "_modules": dict(children), **attributes}
    record = {"type": "class", "version": 6, "module_src": "raise SystemExit", "class_name": class_name, "state": state}
    return Named("torch_utils.persistence._reconstruct_persistent_obj", (record,))


_RENAMED = {
    "embedding/label": "map_label", "embedding/dense0": "map_layer0", "embedding/dense1": "map_layer1",
    "in_conv": "enc/8x8_conv", "middle": "dec/8x8_in", "encoder0": "enc/8x8", "decoder0": "dec/8x8",
    "out_norm": "dec/8x8_aux_norm", "out_conv": "dec/8x8_aux_conv", "shortcut": "skip",
    "attention/norm": "norm2", "attention/qkv": "qkv", "attention/out": "proj", "scale": "weight", "kernel": "weight",
}  # fmt: skip


def snapshot(model):
    """A one-level DDPM++ of 8×8 images, as NVIDIA would have saved it."""
    tree = {}
    for name, array in model.tensors.items():
        *path, leaf = re.sub("|".join(_RENAMED), lambda match: _RENAMED[match[0]], name).split("/")[2:]
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        if path[-1] == "qkv":
            array = array.reshape(3, -1, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)
        node = tree
        for part in path:
            node = node.setdefault(part, {})
        node[leaf] = tensor(array)

    def build(node):
        children = {name: build(child) for name, child in node.items() if isinstance(child, dict)}
        parameters = {name: child for name, child in node.items() if name not in children}
        return module("Layer", parameters, children | {"absent": None}, num_heads=1)

    return dumps({"ema": module("EDMPrecond", children={"model": build(tree)}, img_resolution=8, sigma_data=0.5)})
