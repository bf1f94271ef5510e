"""Checks of further data against a model's training data: held-out examples, and those to distil on."""

import dataclasses
import math
import zlib

import numpy as np

from edm_jax.data.account import listed
from edm_jax.data.checking import fingerprint_of
from edm_jax.data.dataset import Dataset
from edm_jax.data.form import Form
from edm_jax.data.opening import Data, title_of
from edm_jax.data.reading import Reader
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.runtime.progress import say

# Public data sets repeat a few examples between their splits.
_MAX_DUPLICATE_FRACTION = 0.02


def _kind(form: Form | None) -> str:
    return f"{'pixels' if form.is_pixels else 'arrays'} of shape {form.shape}" if form else "absent"


def _fits(held_out: Form | None, training: Form | None) -> bool:
    """Grey pixels serve as coloured ones."""
    if held_out and training and held_out.is_pixels and training.is_pixels:
        return held_out.shape in (training.shape, (*training.shape[:2], 1))
    return _kind(held_out) == _kind(training)


def _require_fit(actual: DataSpace, expected: DataSpace, subject: str, has_any_gaps: bool = False) -> None:
    """`subject` has a placeholder for "examples" or "conditions"."""
    pairs = {"examples": (actual, expected), "conditions": (actual.condition, expected.condition)}
    for role, (form, expected_form) in pairs.items():
        description = subject.replace("{}", role, 1)
        if not _fits(form, expected_form):
            raise UserError(f"{description} are {_kind(form)}, and those for training {_kind(expected_form)}.")
        may_have_gaps = (expected_form and expected_form.codec.has_gaps) or (has_any_gaps and role == "examples")
        if form and form.codec.has_gaps and not may_have_gaps:
            raise UserError(f"{description} have missing values, and those for training have none.")


def adopt_normalization(dataset: Dataset, teacher: DataSpace, title: str) -> Dataset:
    """Returns `dataset` with the normalization of the model that is distilled on it, whose weights depend on that."""
    measured, teacher = dataset.space, teacher.of_pictures
    _require_fit(measured, teacher, f"The {{}} of {title}")
    space = dataclasses.replace(teacher, classes=measured.classes, tile=measured.tile)
    if teacher.has_units_of(measured):
        return dataclasses.replace(dataset, space=space)
    dataset.source.account.note("The normalization is the teacher's, and is not measured again")
    fingerprint = fingerprint_of(f"{dataset.fingerprint} as the teacher's".encode(), dataset.shape)
    return dataclasses.replace(dataset, space=space, fingerprint=fingerprint)


def read_validation(reader: Reader, data: Data, space: DataSpace, most: int, has_any_gaps: bool = False) -> Dataset:
    """Up to `most` examples of `data`, from its validation or test split if it has splits, in a model's `space`."""
    title, options = title_of(data), reader.options._replace(labels=bool(space.classes), held_out=True)
    held_out = (
        reader._replace(options=options, anomalies=False).with_expected(space).read(data, space.class_names, most)
    )
    if space.tile and len(held_out.space.size) == len(space.size):
        space = space.resized(held_out.space.size)
    _require_fit(held_out.space, space, f"The held-out {{}} of {title}", has_any_gaps)
    if space.metadata and (metadata := held_out.space.metadata):
        # Another region has other cell areas.
        space = dataclasses.replace(space, metadata=metadata)
    if held_out.class_names != space.class_names:
        raise UserError(
            f"The held-out examples of {title} must be in the training classes, {listed(space.class_names, 10)}. "
            f"Theirs are {listed(held_out.class_names, 10) or 'not given'}."
        )
    return dataclasses.replace(held_out, space=space)


def _hash_examples(dataset: Dataset, dtype: type[np.generic], shape: tuple[int, ...]) -> np.ndarray:
    """Returns checksums of the decoded values, which do not depend on the file format."""
    examples = dataset.images if dataset.images is not None else (dataset[i]["image"] for i in range(len(dataset)))
    if dataset.shape != shape:
        examples = (np.broadcast_to(example, shape) for example in examples)
    return np.array([zlib.crc32(np.ascontiguousarray(example, dtype).data) for example in examples])


def require_disjoint(held_out: Dataset, training: Dataset, held_out_name: str) -> None:
    """Raises `UserError` if `held_out` repeats more training examples than chance explains, and logs any others."""
    if held_out.fingerprint == training.fingerprint:
        raise UserError(f"The held-out examples of {held_out_name} are the training examples.")
    if training.images is not None and held_out.space.size == training.space.size:
        shape = max(held_out.shape, training.shape)
        hashes = [_hash_examples(data, training.space.codec.dtype, shape) for data in (held_out, training)]
    elif held_out.checksums is not None and training.checksums is not None:
        hashes = [held_out.checksums, training.checksums]
    else:
        return
    distinct, counts = np.unique(hashes[1], return_counts=True)
    shared_count, total = int(np.isin(hashes[0], distinct).sum()), len(held_out)
    # Discrete data repeats itself. A new example is a duplicate about as often as a training example is.
    chance = counts[counts > 1].sum() / len(training)
    expected_count = total * chance + 4 * math.sqrt(total * chance * (1 - chance))
    summary = f"{shared_count:,} of {total:,} held-out examples of {held_out_name} are also training examples"
    if shared_count > expected_count + max(_MAX_DUPLICATE_FRACTION * total, min(1, total - 1)):
        raise UserError(f"{summary}. Remove them from one of the sources, or set data.validation=none.")
    if shared_count:
        say(f"{summary}.")
