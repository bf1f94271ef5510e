"""A folder of samples: their names, and the record of how they were made."""

import collections
import contextlib
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from edm_jax.errors import UserError
from edm_jax.inference.columns import Column
from edm_jax.inference.inputs import Inputs, rows_for
from edm_jax.models.model import Model, sampling_precision
from edm_jax.runtime import platform
from edm_jax.runtime.cluster import on_first_process
from edm_jax.runtime.files import changed_keys, read_record, write_record
from edm_jax.runtime.ownership import is_record, list_matches, require_ownership
from edm_jax.runtime.progress import say
from edm_jax.runtime.workdirs import sharing

VERSION = 3
RECORD = "samples.json"
_SAMPLE_FILES = ("*.png", "*.npy", "samples.nc", "samples.csv")


def describe_inputs(inputs: Inputs, in_one_file: bool) -> dict[str, str]:
    """A fingerprint of each input that was read."""
    columns = {name: values for name, values in inputs.items() if isinstance(values, Column)}
    described = {name: column.fingerprint for name, column in columns.items()}
    # With several inputs, which seed goes with which is part of how a file was made.
    if in_one_file or any(len(column) > 1 or column.stems for column in columns.values()):
        described["seeds"] = f"{zlib.crc32(np.asarray(inputs['seeds']).tobytes()):08x}"
    return described


def result_names(inputs: Inputs) -> list[str]:
    """A folder's results are named after its files, and any others after their seeds."""
    seeds = [f"{seed:06d}" for seed in np.asarray(inputs["seeds"]).tolist()]
    stems = next((values.stems for values in inputs.values() if isinstance(values, Column) and values.stems), None)
    if not stems:
        return seeds
    # A ZIP file's names could lead out of the folder.
    safe = ["/".join(part for part in stem.split("/") if part.strip(".")) for stem in stems]
    names = [safe[row] for row in rows_for(np.arange(len(seeds)), len(safe), len(seeds))]
    uses = collections.Counter(name.casefold() for name in [*names, "grid"])
    return [name if uses[name.casefold()] == 1 else f"{name}-{seed}" for name, seed in zip(names, seeds, strict=True)]


def read_provenance(folder: epath.Path) -> dict[str, Any]:
    provenance = read_record(folder / RECORD, "samples", VERSION)
    # Before version 3, the setting was recorded and not what it came to.
    if provenance["precision"] == "auto":
        provenance["precision"] = "float32" if platform.is_cpu() else "bfloat16"
    return {"sampler.start": "zero"} | provenance if provenance["version"] == 1 else provenance


def get_resumed_precision(directory: epath.Path, model: Model, setting: str) -> str:
    """Returns the `precision` setting with which to add samples to `directory`.

    Where `auto` is float16, it yields to the precision that the directory records, as earlier releases chose another.
    """
    if (setting, sampling_precision(model, setting)) != ("auto", "float16"):
        return setting
    recorded: str | None = on_first_process(
        lambda: read_provenance(directory)["precision"] if is_record(directory / RECORD, "samples") else None
    )
    if recorded in (None, "float16") or sampling_precision(model, recorded) != recorded:
        return setting
    say(f"{directory} has samples in {recorded}, so these are computed in it too. A new --out would use float16.")
    return recorded


def _require_samples_ownership(folder: epath.Path, directories: Iterable[epath.Path]) -> None:
    """samples.json is written first, so samples have it beside or above them."""
    has_record = is_record(folder / RECORD, "samples")
    remedy = "Choose another --out, so that images from elsewhere are neither replaced nor mixed with samples."
    for directory in directories:
        require_ownership(directory, [RECORD, *_SAMPLE_FILES], lambda path: has_record, remedy=remedy)


def _claim(folder: epath.Path, provenance: dict[str, Any], directories: Iterable[epath.Path], is_alone: bool) -> None:
    has_samples = any(list_matches(directory, _SAMPLE_FILES) for directory in directories)
    has_record = (folder / RECORD).exists()
    if has_record and (has_samples or not is_alone or any(folder.glob("*/*.png")) or any(folder.glob("*/*.npy"))):
        earlier = read_provenance(folder)
        if changed := changed_keys(earlier, provenance):
            raise UserError(
                f"{folder} is taken by samples made with {changed[0]} = {earlier[changed[0]]}, not "
                f"{provenance[changed[0]]}. Choose another --out, or empty it."
            )
    write_record(folder / RECORD, "samples", VERSION, provenance)


@contextlib.contextmanager
def claimed_folder(folder: epath.Path, provenance: dict[str, Any], names: Sequence[str]) -> Iterator[None]:
    """More seeds may join those made in the same way, even at the same time. Anything else would be mixed or lost."""
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            directories = sorted({folder} | {folder / name.rpartition("/")[0] for name in names})
            _require_samples_ownership(folder, directories)
            stored = json.loads(json.dumps(provenance))
            stack.enter_context(sharing(folder, lambda is_alone: _claim(folder, stored, directories, is_alone)))

        on_first_process(claim)
        yield
