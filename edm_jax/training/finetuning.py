"""Starting a run from a trained model's weights."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
from flax import traverse_util

from edm_jax.data.account import listed
from edm_jax.data.classes import class_key
from edm_jax.data.conditions import Vector
from edm_jax.data.form import Form
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.models.building import initialised
from edm_jax.models.model import Model
from edm_jax.runtime.progress import say

_CLASS_TENSORS = ("embedding/label/kernel", "embedding/classes")
# A class index, or a WordNet ID such as n01440764.
_CLASS_ID = re.compile(r"\d+|n\d{8}")


def _channels(space: DataSpace) -> str:
    """All that shapes the first and the last layer, and the kernels."""

    def channels(form: Form) -> str:
        kind = ("columns", "channels along 1 axis", "channels", "channels along 3 axes")[len(form.size)]
        return f"{form.shape[-1]} {kind}" + " with gaps" * (form.codec.has_gaps and not isinstance(form, Vector))

    return channels(space.of_signals) + (f" and {channels(space.condition)} of conditioning" if space.condition else "")


def check_channels(start: Model, space: DataSpace) -> None:
    if _channels(space) != _channels(start.space):
        raise UserError(f"The model has {_channels(start.space)} and the data {_channels(space)}; they must agree.")


def _has_imported_names(model: Model) -> bool:
    """Whether its class names come from another library, in whose order a data set's class IDs can be read."""
    names = model.space.class_names
    return bool(names) and not model.images_seen and not any(map(_CLASS_ID.fullmatch, names))


def _match_by_id(ids: Sequence[str], class_count: int) -> list[int | None]:
    """Returns the model's index for each class index, or for each ID of a complete set of WordNet IDs."""
    if all(name.isdecimal() and int(name) < class_count for name in ids):
        return [int(name) for name in ids]
    if len(ids) == class_count and not any(name.isdecimal() for name in ids):
        # ImageNet numbers its classes in the order of their WordNet IDs.
        return np.argsort(np.argsort(ids)).tolist()
    return [None] * len(ids)


def _match_classes(pretrained: Model, names: tuple[str, ...]) -> list[int | None]:
    """Returns the pretrained model's index of each of the data's classes, or None for a new class."""
    old_names = pretrained.space.class_names
    # Classes that have only numbers are taken to be the data's, in order.
    if old_names in (names, tuple(map(str, range(len(names))))):
        return list(range(len(names)))
    if _has_imported_names(pretrained) and all(map(_CLASS_ID.fullmatch, names)):
        return _match_by_id(names, len(old_names))
    exact = {name: index for index, name in enumerate(old_names)}
    by_key = {class_key(name): index for index, name in enumerate(old_names)}
    return [exact.get(name, by_key.get(class_key(name))) for name in names]


def _describe_classes(pretrained: Model, names: Sequence[str]) -> str:
    old_names = pretrained.space.class_names
    return f"The model has {len(old_names):,} classes ({listed(old_names, 4)}), and the data {len(names):,} ({listed(names, 4)})."


def check_same_task(start: Model, space: DataSpace) -> None:
    """For distilling, which keeps what a model has learned and cannot teach it anything else."""
    old, new = (f"shape {each.shape} and {len(each.classes)} classes" for each in (start.space, space))
    if old != new:
        raise UserError(f"The model has {old}, and the data {new}. To distil it on other data, fine-tune it first.")
    matched = _match_classes(start, space.class_names)
    if lost := [name for index, name in enumerate(start.space.class_names) if index not in matched]:
        raise UserError(
            f"{_describe_classes(start, space.class_names)} Distilling would lose {listed(lost, 4)}. "
            "Label the data with the model's class names, or fine-tune the model on this data first."
        )


def _report_classes(pretrained: Model, names: tuple[str, ...], indices: list[int | None]) -> None:
    """Says which classes are kept. Raises `UserError` for class IDs that may or may not mean the model's classes."""
    old_names = pretrained.space.class_names
    if not (old_names and names) or old_names == names:
        return
    new_names = [name for name, index in zip(names, indices, strict=True) if index is None]
    if new_names and _has_imported_names(pretrained) and all(map(_CLASS_ID.fullmatch, names)):
        raise UserError(
            f"{_describe_classes(pretrained, names)} These IDs are neither indices of the model's classes nor one "
            "WordNet ID for each. Label the data with the model's class names or indices to keep its classes, "
            "or with other names to learn new ones."
        )
    kept = [f"{name} from {old_names[index]}" for name, index in zip(names, indices, strict=True) if index is not None]
    for description, entries in (("start from the model's", kept), ("are new to the model", new_names)):
        if entries:
            say(f"{len(entries):,} of the data's {len(names):,} classes {description}: {listed(entries, 4)}.")


def with_weights_of(start: Model, outline: Model, seed: int, is_resuming: bool = False) -> Model:
    """`outline` is the same network, fitted to other data. A class keeps what was learned of it, by name or by ID.

    If `is_resuming`, a checkpoint will replace these weights, so the classes are not checked.
    """
    names, tensors = outline.space.class_names, start.tensors
    shapes = traverse_util.flatten_dict(outline.variables, sep="/")

    @functools.cache
    def initialize_tensors() -> dict[str, np.ndarray]:
        # What is new is a layer for labels. At zero it changes nothing, but weights of unit size cannot be zero.
        return initialised(outline, seed).tensors if getattr(outline.backbone, "has_unit_weights", True) else {}

    def create_tensor(name: str) -> np.ndarray:
        return initialize_tensors().get(name, np.zeros(shapes[name].shape, np.float32))

    if hasattr(start.backbone, "class_rows"):
        indices = _match_classes(start, names)
        if not is_resuming:
            _report_classes(start, names, indices)
        is_new = np.array([index is None for index in indices], bool)
        for name in [name for name in tensors if name.endswith(_CLASS_TENSORS)]:
            learned = tensors.pop(name)
            if not is_new.all():
                rows = start.backbone.class_rows(name, learned, [index or 0 for index in indices])
                tensors[name] = np.where(is_new[:, None], create_tensor(name), rows) if is_new.any() else rows
    new = [name for name in shapes if name not in tensors or tensors[name].shape != shapes[name].shape]
    tensors |= {name: create_tensor(name) for name in new}
    return dataclasses.replace(
        outline, variables=traverse_util.unflatten_dict({name: tensors[name] for name in shapes}, sep="/")
    )
