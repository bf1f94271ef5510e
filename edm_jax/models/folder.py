"""The files of a model folder: model.json and weights.safetensors. docs/formats.md describes them."""

import contextlib
import hashlib
import json
from typing import Any

import numpy as np
from etils import epath

from edm_jax.errors import UserError
from edm_jax.runtime.files import read_record, reading, write_atomically, write_record
from edm_jax.runtime.ownership import is_record, require_ownership
from edm_jax.runtime.tensors import checksum, read_tensors, write_tensors

VERSION = 6
DESCRIPTION, WEIGHTS, AVERAGES = "model.json", "weights.safetensors", "averages.safetensors"


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Models of arrays keep the start that their samples, scores and tuned samplers were made with."""
    is_arrays, values = bool(record["data"]["mean"]), record["config"]
    stated_keys = values.keys() - ({"sampler.sigma_max"} if is_arrays else set())
    start = {"sampler.start": "zero"} if is_arrays else {}
    return record | {"config": values | start, "stated": stated_keys, "relative_paths": {}}


def _from_version_2(record: dict[str, Any]) -> dict[str, Any]:
    has_null = bool(record["data"]["class_names"] and record["config"]["train.label_dropout"])
    return record | {"data": record["data"] | {"has_null_class": has_null}}


def _from_version_3(record: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {"periodic": [], "metadata": None}
    data = record["data"]
    upscale = record["config"].get("data.upscale", 1) if data["condition"] else 1
    condition = data["condition"] and data["condition"] | plain
    return record | {"data": data | plain | {"condition": condition, "upscale": upscale, "tile": []}}


def read_description(folder: epath.Path) -> dict[str, Any]:
    """In today's form."""
    record = read_record(folder / DESCRIPTION, "model", VERSION)
    with reading(folder / DESCRIPTION, "a description of a model"):
        for migrate in (_from_version_1, _from_version_2, _from_version_3)[record["version"] - 1 :]:
            record = migrate(record)
    return record


def read_weights(folder: epath.Path) -> dict[str, np.ndarray]:
    with reading(folder / WEIGHTS, f"the weights that {DESCRIPTION} describes"):
        return read_tensors(folder / WEIGHTS)


def write_folder(
    folder: epath.Path, description: dict[str, Any], weights: dict[str, np.ndarray], averages: dict[str, np.ndarray]
) -> None:
    """The description comes last, so a folder that has one is whole."""
    if averages:
        # Stamped, as a run replaces this file and the description separately.
        write_tensors(folder / AVERAGES, averages | {"images_seen": np.array(description["images_seen"], np.int64)})
    write_tensors(folder / WEIGHTS, weights)
    write_record(folder / DESCRIPTION, "model", VERSION, description)


def require_model_ownership(directory: epath.Path, weights: dict[str, np.ndarray]) -> None:
    """A save that was interrupted, or is under way in another process, leaves these `weights` with no description."""

    def is_ours(path: epath.Path) -> bool:
        if is_record(directory / DESCRIPTION, "model"):
            return True
        with contextlib.suppress(UserError):
            return path.name == WEIGHTS and checksum(read_weights(directory)) == checksum(weights)
        return False

    require_ownership(directory, [DESCRIPTION, WEIGHTS], is_ours, description="part of a model")


def fingerprint_of(description: dict[str, Any], weights: dict[str, np.ndarray]) -> str:
    """Equal for two models only if they denoise alike."""
    digest = hashlib.sha256(json.dumps([description["parameterisation"], description["data"]["shape"]]).encode())
    if "fields" in description["network"]:
        digest.update(json.dumps(description["network"]["fields"]).encode())
    if any(layout := [description["data"][name] for name in ("periodic", "tile")]):
        digest.update(json.dumps(layout).encode())
    if latents := description["data"].get("latents"):
        digest.update(json.dumps(latents).encode())
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].data)
    return digest.hexdigest()[:16]


def snapshots_in(run: epath.Path) -> dict[int, epath.Path]:
    """A run's whole snapshots, oldest first, by the number of images that each had seen."""
    found = (path.parent for path in run.glob(f"snapshots/*/{DESCRIPTION}"))
    return dict(sorted((int(folder.name), folder) for folder in found if folder.name.isdecimal()))


def run_of(folder: epath.Path) -> epath.Path:
    """The workdir that a run's model or snapshot lies in."""
    return folder.parent.parent if folder.parent.name == "snapshots" else folder.parent


def images_seen_by(folder: epath.Path) -> int:
    """0 if the folder describes no model."""
    with contextlib.suppress(UserError):
        return int(read_description(folder)["images_seen"])
    return 0


def holds_model_at(folder: epath.Path, images: int) -> bool:
    """Whether it holds a whole model that has seen this many. Only then are the weights read."""
    with contextlib.suppress(UserError):
        return images_seen_by(folder) == images and bool(read_weights(folder))
    return False


def keep_as_snapshot(run: epath.Path, least_images: int) -> epath.Path | None:
    """Copies a run's model among its snapshots, if it has seen that many images, and returns where."""
    images = images_seen_by(run / "model")
    if images < least_images or not holds_model_at(run / "model", images):
        return None
    folder = run / "snapshots" / f"{images:012d}"
    if not (folder / DESCRIPTION).exists():
        for name in (AVERAGES, WEIGHTS):
            if (run / "model" / name).exists():
                write_atomically(folder / name, (run / "model" / name).read_bytes())
        record = read_record(run / "model" / DESCRIPTION, "model", VERSION)
        if "relative_paths" in record:
            record["relative_paths"] = {key: f"../{path}" for key, path in record["relative_paths"].items()}
        write_record(folder / DESCRIPTION, "model", record.pop("version"), record)
    return folder
