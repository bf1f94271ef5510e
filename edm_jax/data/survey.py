"""The one pass over a folder or ZIP file, after which each file in it is read, passed over by name, or refused."""

import collections
import dataclasses
import os
import posixpath
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from edm_jax.data import pixels
from edm_jax.data.account import Account, listed
from edm_jax.data.splits import are_named_by_split, files_of_split, folders_of_split
from edm_jax.errors import UserError
from edm_jax.runtime.files import reading

KINDS_READ = (
    "These are read: images (PNG, JPEG, WebP, AVIF, BMP, GIF, TIFF, PPM) in a folder or a ZIP file, .npy and .npz "
    "files, NetCDF files, Zarr stores, CSV tables, Parquet files, CIFAR's batches, MNIST's idx files, and TFDS data."
)
_MAX_FILE_BYTES = 2**30
# So many images for each file of another kind could be only its illustrations.
_FEW_IMAGES = 3

_CIFAR_BATCHES = r"(data_batch_\d|test_batch|train)(\.bin)?"
# The first pattern that a file's name fits, in lower case, gives its kind.
_KINDS = {
    "labels": r"dataset\.json|metadata\.(csv|jsonl|parquet)",
    "images": rf".*({'|'.join(map(re.escape, pixels.SUFFIXES))})",
    "arrays": r".*\.npy",
    "netcdf": r".*\.(nc4?|cdf|netcdf)",
    "parquet": r".*\.parquet",
    "cifar": rf"{_CIFAR_BATCHES}|test(\.bin)?|(batches\.)?meta(\.txt)?|fine_label_names\.txt",
    "idx": r".*idx\d-ubyte(\.gz)?",
    # What may well be examples. Training without them would be training on other data than was meant.
    "unread": r".*\.(hei[cf]|hif|jxl|jp2|j2k|psd|exr|hdr|tga|dcm|dng|cr[23]|nef|arw|orf|raf|rw2|zip|tar|tgz|tar\.\w+|7z|rar)",
}
_RUN_FILES = r"(samples|snapshots|model|checkpoints|tensorboard|sweeps)/.*|(samples|loss)\.png"


def normalised(name: str) -> str:
    """One spelling for a path, whichever system wrote it."""
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def kind_of(name: str) -> str:
    lower = posixpath.basename(name).lower()
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, lower, re.DOTALL)), "other")


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file below `folder`, and each hidden folder as a whole. Links are followed, unless in a circle."""
    if (real := folder.resolve()) in ancestors:
        return
    for entry in os.scandir(folder):
        if _is_hidden(entry.name):
            yield Path(entry)
        elif entry.is_symlink() and not os.path.exists(entry):
            raise UserError(f"{entry.path} is a link to {os.readlink(entry)}, which does not exist. Mend or remove it.")
        else:
            yield from _walk(Path(entry), (*ancestors, real)) if entry.is_dir() else [Path(entry)]


@dataclasses.dataclass
class Survey:
    path: Path
    # By their names below `path`.
    files: dict[str, Path | zipfile.ZipInfo]
    archive: zipfile.ZipFile | None = None
    account: Account = dataclasses.field(default_factory=Account)
    # What the examples are stored as, their files in the order of their names, and any files of labels.
    kind: str = ""
    names: list[str] = dataclasses.field(default_factory=list)
    label_files: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_one_file(self) -> bool:
        return self.files.get(self.path.name) == self.path

    def place(self, name: str) -> str:
        return str(self.path) if self.is_one_file else f"{self.path}/{name}"

    def open(self, name: str) -> IO[bytes]:
        file = self.files[name]
        return file.open("rb") if isinstance(file, Path) else self.archive.open(file)  # type: ignore[union-attr]

    def get_size(self, name: str) -> int:
        file = self.files[name]
        return file.stat().st_size if isinstance(file, Path) else file.file_size

    def read(self, name: str) -> bytes:
        if self.get_size(name) > _MAX_FILE_BYTES:
            raise UserError(f"{self.place(name)} is larger than 1 GiB, the limit for one file.")
        with self.open(name) as opened:
            return opened.read()

    def folders_of(self, record: str, kind: str) -> set[str]:
        """The folders in which edm_jax wrote this record."""
        found = (name for name in self.files if posixpath.basename(name) == record)
        return {posixpath.dirname(name) for name in found if f'"edm_jax.{kind}"'.encode() in self.read(name)[:100]}


def _listing(path: Path) -> Survey:
    if path.is_dir():
        return Survey(path, {normalised(str(file.relative_to(path))): file for file in _walk(path)})
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if kind_of(path.name) in ("images", "parquet", "cifar", "idx", "netcdf"):
        return Survey(path, {path.name: path})
    if path.suffix.lower() != ".zip" and not (not path.suffix and zipfile.is_zipfile(path)):
        raise UserError(f"{path} is a kind of file that is not read ({path.suffix or 'no suffix'}). {KINDS_READ}")
    with reading(path, "a ZIP file"):
        archive = zipfile.ZipFile(path)
    return Survey(path, {normalised(file.filename): file for file in archive.infolist() if not file.is_dir()}, archive)


def _without(names: list[str], folders: set[str], reason: str, account: Account) -> list[str]:
    prefixes = tuple(f"{folder}/" for folder in sorted(folders) if folder)
    account.pass_over(reason, *prefixes)
    return [name for name in names if not name.startswith(prefixes)]


def _without_own_output(survey: Survey, names: list[str]) -> list[str]:
    """A run's plots and samples never become data, wherever its workdir lies."""
    runs, samples = survey.folders_of("run.json", "run"), survey.folders_of("samples.json", "samples")
    results = runs | survey.folders_of("best.json", "sweep_best") | survey.folders_of("edm_jax.json", "prepared")
    names = _without(names, results, "results of edm_jax", survey.account)
    if "" in runs:
        survey.account.pass_over("results of edm_jax", *(name for name in names if re.fullmatch(_RUN_FILES, name)))
        names = [name for name in names if not re.fullmatch(_RUN_FILES, name)]
    beside_samples = {posixpath.join(folder, name) for folder in samples for name in ("grid.png", "samples.json")}
    names = [name for name in names if name not in beside_samples]
    # Samples are examples only where there are no others.
    if any(kind_of(name) not in ("labels", "unread", "other") for name in _without(names, samples, "", Account())):
        names = _without(names, samples, "results of edm_jax", survey.account)
    return names


def _kind_of_examples(survey: Survey, kinds: dict[str, list[str]]) -> str:
    found = [kind for kind in ("images", "parquet", "cifar", "idx", "arrays") if kinds[kind]]
    # Beside more examples, arrays are their features or statistics, and a table or two is about them.
    if len(found) > 1 and len(kinds["arrays"]) <= len(kinds[found[0]]):
        found = [kind for kind in found if kind != "arrays"]
    if len(kinds["images"]) > _FEW_IMAGES * max((len(kinds[kind]) for kind in found[1:]), default=0):
        found = ["images"]
    if kinds["netcdf"] and not survey.archive:
        others = [name for kind in found for name in kinds[kind]]
        # Beside NetCDF files, a few others are statistics or figures. Beside more, a small one describes the grid.
        if len(others) <= _FEW_IMAGES * len(kinds["netcdf"]) and not set(found) - {"images", "arrays"}:
            return "netcdf"
        if sum(map(survey.get_size, kinds["netcdf"])) > sum(map(survey.get_size, others)):
            found.append("netcdf")
    if len(found) > 1:
        first, second = (survey.place(kinds[kind][0]) for kind in found[:2])
        raise UserError(f"{first} and {second} hold data of different kinds. Give a source that has only one.")
    if not found:
        held = sorted(name for names in kinds.values() for name in names)
        only = f", only {listed(held)}" if held else ""
        raise UserError(f"{survey.path} holds no images{only}. {survey.account} {KINDS_READ}".replace("  ", " "))
    return found[0]


def survey_of(path: Path, held_out: bool = False) -> Survey:
    survey = _listing(path)
    names = sorted(survey.files)
    if not survey.is_one_file:
        survey.account.pass_over("hidden", *filter(_is_hidden, names))
        visible = _without_own_output(survey, [name for name in names if not _is_hidden(name)])
        names = folders_of_split(visible, held_out, survey.account)
        # A table of classes may lie above the splits.
        names += [name for name in visible if "/" not in name and kind_of(name) == "labels" and name not in names]
    kinds = collections.defaultdict(list)
    for name in names:
        kinds[kind_of(name)].append(name)
    if not any(re.fullmatch(_CIFAR_BATCHES, posixpath.basename(name)) for name in kinds["cifar"]):
        kinds["other"] += kinds.pop("cifar")
    # A camera's raw file beside its JPEG is the same photograph, and an archive beside its folder is unpacked.
    present = {stem(name) for name in kinds["images"]} | {name.partition("/")[0] for name in kinds["images"]}
    unread = [name for name in kinds["unread"] if stem(name).removesuffix(".tar") not in present]
    # CIFAR's and MNIST's files often lie beside the archive that they came in.
    if unread and not (kinds["cifar"] or kinds["idx"]):
        raise UserError(
            f"{path} holds {len(unread):,} of a kind of file that is not read: {listed(unread)}. "
            f"Convert, unpack or move them. {KINDS_READ}"
        )
    survey.kind = _kind_of_examples(survey, kinds)
    survey.names = kinds.pop(survey.kind)
    if survey.kind == "netcdf" or (survey.kind in ("images", "arrays") and are_named_by_split(survey.names)):
        survey.names = files_of_split(survey.names, held_out, survey.account)
    survey.label_files = kinds.pop("labels", []) if survey.kind in ("images", "arrays") else []
    survey.account.pass_over("not examples", *sorted(name for names in kinds.values() for name in names))
    return survey
