"""NVIDIA's `.pkl` snapshots. The source code inside them is never run."""

import dataclasses
import io
from typing import Any

import numpy as np
from etils import epath

from edm_jax.diffusion.parameterisations import EDM, IDDPM, VE, VP, Parameterisation
from edm_jax.errors import UserError
from edm_jax.models.importers.nvidia_edm2 import edm2_model
from edm_jax.models.importers.nvidia_latents import latents_of, published_guidance
from edm_jax.models.importers.nvidia_unet import unet_model
from edm_jax.models.model import Model
from edm_jax.runtime.pickles import NUMPY_GLOBALS, Call, items_of, read_pickle
from edm_jax.runtime.torch_files import TORCH_GLOBALS, as_array
from edm_jax.runtime.unsupported import wrap_import_errors

LICENCE_NOTICE = "Weights published by NVIDIA are licensed CC BY-NC-SA 4.0: non-commercial use only."

_PERSISTENT = "torch_utils.persistence._reconstruct_persistent_obj"
_GLOBALS = {
    *TORCH_GLOBALS,
    _PERSISTENT,
    "torch.nn.modules.container.ModuleDict",
    "dnnlib.util.EasyDict",
    *NUMPY_GLOBALS,
}
_MAX_FILE_BYTES = 8 * 2**30
_MAX_ENTRIES, _MAX_DEPTH = 20_000, 8


@dataclasses.dataclass
class _Network:
    """A module tree, flattened: attributes by module path, and tensors by their published names."""

    attributes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    tensors: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    visited: int = 0

    def add(self, module: Call, path: tuple[str, ...] = ()) -> None:
        record = items_of(module.arguments[0]) if module.name == _PERSISTENT else {"state": module.state}
        state = items_of(record["state"])
        parameters, buffers, children = (items_of(state[key]) for key in ("_parameters", "_buffers", "_modules"))
        self.visited += 1 + len(parameters) + len(buffers) + len(children)
        if self.visited > _MAX_ENTRIES or len(path) > _MAX_DEPTH or sum(map(len, path)) > 200:
            raise ValueError("its modules are too many or nested too deeply")
        state["class"] = record.get("class_name")
        self.attributes[".".join(path)] = state
        for name, tensor in (parameters | buffers).items():
            if tensor is not None:
                self.tensors[".".join((*path, name[:200]))] = as_array(tensor)
        for name, child in children.items():
            if child is not None:
                self.add(child, (*path, name))


def _number(attributes: dict[str, Any], name: str) -> float:
    value = attributes[name]
    if not (isinstance(value, int | float) and 0 < value < 1e6):
        raise ValueError(f"its {name} is not a positive number")
    return float(value)


def _parameterisation(wrapper: dict[str, Any]) -> Parameterisation:
    match wrapper["class"]:
        case "EDMPrecond" | "Precond":
            return EDM(_number(wrapper, "sigma_data"))
        case "VEPrecond":
            return VE()
        case "VPPrecond" if wrapper["M"] == 1000:
            return VP(*(_number(wrapper, name) for name in ("beta_d", "beta_min", "epsilon_t")))
        case "iDDPMPrecond" if (wrapper["M"], wrapper["C_1"], wrapper["C_2"]) == (1000, 0.001, 0.008):
            return IDDPM()
        case "VPPrecond" | "iDDPMPrecond" as name:
            raise NotImplementedError(
                f"its {name} has other constants than the paper's, which are the only ones implemented"
            )
        case str(name):
            raise NotImplementedError(
                f"its wrapper class {name[:40]!r} is not implemented; only EDMPrecond, VPPrecond, VEPrecond, "
                "iDDPMPrecond and EDM2's Precond are"
            )
    raise ValueError("it names no preconditioning")


def _require_known_layers(network: _Network) -> None:
    if not {"model.enc", "unet.enc"} & network.attributes.keys():
        class_name = network.attributes.get("model", network.attributes.get("unet", {})).get("class")
        raise NotImplementedError(
            f"its network class {class_name!r:.40} is not implemented; only SongUNet, DhariwalUNet and EDM2's UNet are"
        )
    if any(path.endswith(("_aux_skip", "_aux_up")) for path in network.attributes):
        raise NotImplementedError("its encoder_type or decoder_type is 'skip', which is not implemented")


def read_snapshot(path: epath.Path, source: str) -> Model:
    """The architecture comes from class names, module names and shapes, as arguments may be missing.

    `source` is the path or the URL that it was asked for by.
    """
    with wrap_import_errors(path, "an NVIDIA snapshot"):
        if (size := path.stat().length) > _MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than 8 GiB, the limit for a snapshot.")
        network, snapshot = _Network(), items_of(read_pickle(io.BytesIO(path.read_bytes()), _GLOBALS))
        if "ema" not in snapshot:
            raise NotImplementedError("it has no `ema` network. Give a network snapshot of EDM or EDM2")
        network.add(snapshot["ema"])
        # Views of one storage could otherwise add up to far more than the file.
        if sum(tensor.nbytes for tensor in network.tensors.values()) > 2 * size:
            raise ValueError("its tensors are larger than the file")
        wrapper = network.attributes[""]
        parameterisation, resolution = _parameterisation(wrapper), int(_number(wrapper, "img_resolution"))
        _require_known_layers(network)
        parts = network.tensors, network.attributes, parameterisation, resolution
        if wrapper["class"] != "Precond":
            return unet_model(*parts)
        latents = latents_of(items_of(snapshot["encoder"].arguments[0])) if snapshot.get("encoder") else None
        if not latents and len(network.tensors["unet.out_conv.weight"]) == 4:
            raise UserError(f"{path} works on latents, and has no `encoder` to say how they were made.")
        return edm2_model(*parts, latents, published_guidance(source))
