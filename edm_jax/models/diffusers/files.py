"""The parts of a diffusers folder or hub repository: their configurations and their weights."""

import dataclasses
import itertools
import json
import os
import posixpath
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath

from edm_jax.errors import UserError
from edm_jax.runtime.downloads import HubLocation, download_from_hub
from edm_jax.runtime.files import as_path, reading
from edm_jax.runtime.torch_files import read_state_dict
from edm_jax.runtime.unsupported import wrap_import_errors

INDEX, CONFIG, SCHEDULER, WEIGHTS = (
    "model_index.json",
    "config.json",
    "scheduler_config.json",
    "diffusion_pytorch_model",
)
# Class names by index, for the pipelines that cannot hold them in their index file.
LABELS = "id2label.json"
_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
# The most exact first, each in one file or in shards.
_WEIGHT_FILES = [
    f"{WEIGHTS}{variant}{shard}.{kind}"
    for variant, kind, shard in itertools.product(("", ".fp16", ".bf16"), ("safetensors", "bin"), ("", "-*-of-?????"))
]


@dataclasses.dataclass(frozen=True)
class Config:
    """A configuration, over diffusers' defaults for what a file may leave out."""

    path: epath.Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: epath.Path) -> Self:
        with reading(path, "a diffusers configuration"):
            return cls(path, dict(json.loads(path.read_bytes())))

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def require(self, key: str, *implemented: Any) -> None:
        if self.values.get(key, implemented[0]) not in implemented:
            known = " or ".join(map(repr, implemented))
            raise UserError(f"{self.path} sets {key} to {self[key]!r}, which is not implemented; only {known} is.")

    def over(self, defaults: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, values={**defaults, **self.values})

    def checked(self, free: Mapping[str, Any], limited: Mapping[str, tuple[Any, ...]], unused: set[str]) -> Self:
        """`free` settings have defaults. `limited` ones have their implemented values, the default first."""
        for key, implemented in limited.items():
            self.require(key, *implemented)
        known = {*free, *limited, *unused}
        if unknown := [key for key in self.values if key not in known and not key.startswith("_")]:
            raise UserError(
                f"{self.path} sets {unknown[0]}, which is not implemented. "
                "If that key does not change what the network predicts, delete it from the file."
            )
        return self.over({**free, **{key: implemented[0] for key, implemented in limited.items()}})


def _read_tensors(path: epath.Path) -> dict[str, np.ndarray]:
    with wrap_import_errors(path, "a network's weights"):
        if path.suffix == ".bin":
            return read_state_dict(path.read_bytes())
        views = dict(safetensors.deserialize(path.read_bytes()))
        if unknown := {view["dtype"] for view in views.values()} - _TYPES.keys():
            raise NotImplementedError(f"it has {min(unknown)} tensors, and only {', '.join(_TYPES)} are implemented")
        return {name: np.frombuffer(v["data"], _TYPES[v["dtype"]]).reshape(v["shape"]) for name, v in views.items()}


@dataclasses.dataclass(frozen=True)
class Folder:
    path: epath.Path
    # Weights on the hub are fetched once they are asked for.
    hub_location: HubLocation | None = None

    @classmethod
    def open(cls, source: str) -> Self:
        """`source` is a directory, or hf:OWNER/NAME[/SUBFOLDER][@REVISION]."""
        if not source.startswith("hf:"):
            return cls(as_path(source))
        name = source.removeprefix("hf:")
        patterns = [CONFIG, INDEX, LABELS, f"*/{CONFIG}", f"*{SCHEDULER}"]
        return cls(download_from_hub(name, patterns), HubLocation.parse(name))

    @property
    def source(self) -> str:
        """The name that opens this directory from any working directory."""
        return f"hf:{self.hub_location}" if self.hub_location else os.fspath(self.path)

    def open_parent(self) -> Self:
        if not (location := self.hub_location):
            return self.open(os.fspath(self.path.parent))
        return self.open(f"hf:{location._replace(subfolder=posixpath.dirname(location.subfolder))}")

    def first_of(self, *parts: str) -> str | None:
        """The first of these subfolders that has a configuration. "" is the folder itself."""
        return next((part for part in parts if (self.path / part / CONFIG).exists()), None)

    def config(self, part: str) -> Config:
        return Config.read(self.path / part / CONFIG)

    def tensors(self, part: str) -> dict[str, np.ndarray]:
        """In float32."""
        if self.hub_location:
            download_from_hub(str(self.hub_location), *([posixpath.join(part, name)] for name in _WEIGHT_FILES))
        for pattern in _WEIGHT_FILES:
            if files := list((self.path / part).glob(pattern)):
                named = itertools.chain.from_iterable(_read_tensors(file).items() for file in files)
                return {name: tensor.astype(np.float32, copy=False) for name, tensor in named}
        raise UserError(f"{self.path / part} has no weights: no {WEIGHTS}.safetensors, and no {WEIGHTS}.bin.")
