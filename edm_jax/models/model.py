"""A trained model: a network, its weights, and all that is needed to use them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from flax import traverse_util
from jax.typing import ArrayLike

from edm_jax import registry
from edm_jax.data.cells import without_cells
from edm_jax.data.space import DataSpace
from edm_jax.diffusion.parameterisations import Parameterisation
from edm_jax.diffusion.tiles import TiledDenoiser
from edm_jax.errors import UserError
from edm_jax.models.backbones import Needs, described_backbone
from edm_jax.models.descriptions import CUSTOM, described_parameterisation, probed_coefficients
from edm_jax.models.folder import (
    DESCRIPTION,
    fingerprint_of,
    read_description,
    read_weights,
    require_model_ownership,
    write_folder,
)
from edm_jax.networks.backbone import Backbone
from edm_jax.networks.denoiser import BoundDenoiser, Denoiser, Variables
from edm_jax.networks.unet import UNet
from edm_jax.runtime import platform
from edm_jax.runtime.files import PathLike, as_path

_BASE_BATCH_SIZE, _MAX_BATCH_GROWTH = 256, 4


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `train` and `load` give.

    Attributes:
        backbone, variables, parameterisation: the network, its averaged weights and the coefficients around it.
        space: the data's `shape` and `class_names`, with `to_signal` and `from_signal` for the network's units.
        config: the settings that it was trained with. Sampling and scoring start from them.
        images_seen: how long it was trained.
        folder: where it is stored, if anywhere.
    """

    backbone: nn.Module = dataclasses.field(repr=False)
    variables: Variables = dataclasses.field(repr=False)
    parameterisation: Parameterisation = dataclasses.field(repr=False)
    space: DataSpace
    # Only `settings/` looks into this. A reader leaves the stored record here, for `load` to make a config of.
    config: Any = dataclasses.field(default=None, repr=False)
    images_seen: int = 0
    folder: epath.Path | None = dataclasses.field(default=None, repr=False)
    precision: str = dataclasses.field(default="auto", repr=False)
    # What a user's own backbone was fitted to, if it was.
    needs: Needs | None = dataclasses.field(default=None, repr=False)
    # Whether that backbone's fields are part of its identity. Version 1 of the folder did not record them.
    knows_fields: bool = dataclasses.field(default=True, repr=False)

    def denoiser(
        self,
        labels: ArrayLike | Sequence[int | str] | None = None,
        condition: ArrayLike | None = None,
        precision: str | None = None,
    ) -> BoundDenoiser | TiledDenoiser:
        """The callable pytree `(x, sigma) -> x0`, in the network's units (see `space.to_signal`).

        `labels` is one class or one for each example. `condition` is a batch in its own units.
        Here the precision `auto` is float32, which suits any use.
        """
        self.space.check_conditioned(condition is not None)
        if labels is not None:
            labels = self.space.classes.numbers(labels)
        if condition is not None and self.space.condition:
            condition = self.space.condition.codec.packed(condition)
        precision = platform.precision_for(precision or self.precision, usual="float32")
        denoise = over_the_domain(bound(self, precision), self.space.of_signals, device_batch(self))
        return denoise.given(**self.space.encoded({"labels": labels, "condition": condition}))

    def save(self, folder: PathLike) -> None:
        """Writes a model folder. A folder that holds another model is refused."""
        path = as_path(folder)
        require_model_ownership(path, _stored(self)[1])
        held = fingerprint_of(read_description(path), read_weights(path)) if (path / DESCRIPTION).exists() else None
        if held not in (None, self.fingerprint):
            raise UserError(f"{path} already holds another model. Choose another folder, or delete that one.")
        write_model(self, path)

    @functools.cached_property
    def _on_device(self) -> Variables:
        # Eagerly even inside a trace, whose values must not outlive it in this cache.
        with jax.ensure_compile_time_eval():
            placed: Variables = jax.device_put(self.variables)
        return placed

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        """The weights, by names like "params/backbone/in_conv/kernel"."""
        flat = traverse_util.flatten_dict(self.variables, sep="/")
        return {name: np.asarray(flat[name], order="C") for name in sorted(flat)}

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.variables["params"]))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two models only if they denoise alike. Stored in tuned samplers and results."""
        return fingerprint_of(*_stored(self))


def list_custom_components(model: Model) -> list[Any]:
    """Returns the backbone and the parameterisation, if they are custom. `fingerprint` does not cover their code."""
    backbone = [] if registry.name_of("backbone", model.backbone) else [model.backbone]
    is_custom = described_parameterisation(model.parameterisation)["kind"] == CUSTOM
    return [*backbone, model.parameterisation] if is_custom else [*backbone]


def sampling_precision(model: Model, setting: str) -> str:
    """A custom backbone gets no float16 under `auto`, as its layers might turn an overflow into a finite value."""
    return platform.precision_for(setting, usual="float16" if isinstance(model.backbone, Backbone) else "tensorfloat32")


def get_fallback_precision() -> str:
    """Returns the fastest precision on this device that has float32's range and at least float16's mantissa."""
    return platform.precision_for("auto", usual="tensorfloat32")


def module_of(model: Model, precision: str) -> Denoiser:
    return Denoiser(model.backbone, precision, model.space.of_crops.periodic)


def bound(model: Model, precision: str) -> BoundDenoiser:
    """The denoiser, yet to be given its conditions."""
    return BoundDenoiser(module_of(model, precision), model._on_device, model.parameterisation)


def over_the_domain(denoise: Any, space: DataSpace, at_once: int, overlap: float = 0.25) -> Any:
    """In tiles, if the network knows only those."""
    return (
        denoise
        if space.tile in ((), space.size)
        else TiledDenoiser(denoise, space.tile, overlap, space.periodic, at_once)
    )


def _stored(model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its description and its tensors, among which are the data's means, gaps and coordinates."""
    data, of_the_data = without_cells(model.space.stored())
    description = {
        "network": described_backbone(model.backbone, model.needs, model.knows_fields),
        "parameterisation": described_parameterisation(model.parameterisation),
        "data": data,
        "images_seen": model.images_seen,
    }
    return description, model.tensors | of_the_data


def write_model(model: Model, folder: epath.Path, averages: dict[str, Variables] | None = None) -> None:
    """`averages` are parameters by σ_rel."""
    description, tensors = _stored(model)
    description |= model.config.stored(folder)
    if description["parameterisation"]["kind"] == CUSTOM:
        description["coefficients"] = probed_coefficients(model.parameterisation)
    write_folder(folder, description, tensors, traverse_util.flatten_dict(averages or {}, sep="/"))


def training_bytes(model: Model) -> int:
    """What a device needs besides activations: the weights six times over."""
    return 24 * model.parameter_count


def activation_bytes(model: Model) -> int:
    """Roughly, for one example in a float32 training step. A user's own network is taken to be like CIFAR-10's."""
    network = model.backbone if hasattr(model.backbone, "activation_bytes") else UNet()
    # An accelerator's compiler keeps fewer of them.
    return network.activation_bytes(*model.space.of_crops.size) // (1 if platform.is_cpu() else 2)


def bundle(model: Model) -> int:
    """How many rows of a table, or short series, are as much work as a small image."""
    size = model.space.of_crops.size
    return min(128, max(1, 1024 // math.prod(size))) if len(size) < 2 else 1


def device_batch(model: Model, with_gradients: bool = False) -> int:
    """The most images that one device should sample at once. Without gradients, only skip connections are kept."""
    each, together = activation_bytes(model) // (1 if with_gradients else 4), bundle(model)
    # On an accelerator, a network smaller than CIFAR-10's takes a larger batch for the same kernel launches.
    size_ratio = min(_MAX_BATCH_GROWTH, UNet().activation_bytes(32, 32) // max(1, 2 * activation_bytes(model)))
    max_batch_size = _BASE_BATCH_SIZE * max(together, 2 ** int(math.log2(max(1, size_ratio))))
    return platform.batch_that_fits(each, 8 * model.parameter_count, max_batch_size, together)
