"""Choosing the length of the weight average after the run, from the averages stored in its snapshots."""

import dataclasses
from typing import Any

import numpy as np
from etils import epath
from flax import traverse_util

from edm_jax.diffusion.power_ema import TRACKED_LENGTHS, mixing_weights
from edm_jax.errors import UserError
from edm_jax.models.folder import AVERAGES, run_of, snapshots_in
from edm_jax.models.model import Model
from edm_jax.runtime.files import reading
from edm_jax.runtime.tensors import read_tensors

# A snapshot whose share in the mix is below this changes no float32 weight, and is not read.
_NEGLIGIBLE = 1e-9


def _stored_averages(model: Model) -> dict[int, epath.Path]:
    """By images seen: the files of the model itself and of the run's snapshots before it."""
    if model.folder is None or not (model.folder / AVERAGES).exists():
        raise UserError("sampler.ema needs a run that was trained with train.posthoc_ema=true, with its snapshots.")
    snapshots = snapshots_in(run_of(model.folder))
    earlier = {images: folder for images, folder in snapshots.items() if images < model.images_seen}
    return {images: folder / AVERAGES for images, folder in (earlier | {model.images_seen: model.folder}).items()}


def reconstructed(model: Model, length: float) -> Model:
    """The model whose weights are the power-function average of this length, σ_rel."""
    files = _stored_averages(model)
    times, lengths = np.repeat(list(files), len(TRACKED_LENGTHS)), TRACKED_LENGTHS * len(files)
    weights = mixing_weights(times, lengths, model.images_seen, length).reshape(len(files), -1)
    total: dict[str, Any] = dict.fromkeys(traverse_util.flatten_dict(model.variables["params"], sep="/"), 0)
    for (images, path), shares in zip(files.items(), weights, strict=True):
        if np.abs(shares).max() > _NEGLIGIBLE:
            with reading(path, f"the run's weight averages at {images:,} images"):
                stored = read_tensors(path)
                if stored["images_seen"] != images:
                    raise ValueError("the run has moved on since this model was loaded")
                for name in total:
                    for tracked, share in zip(TRACKED_LENGTHS, shares, strict=True):
                        total[name] += share * stored[f"{tracked}/{name}"].astype(np.float64)
    params = traverse_util.unflatten_dict({name: np.asarray(sum_, np.float32) for name, sum_ in total.items()}, sep="/")
    return dataclasses.replace(model, variables=model.variables | {"params": params}, folder=None)
