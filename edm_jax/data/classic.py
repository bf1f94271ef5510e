"""CIFAR's batches and MNIST's idx files, as their authors publish them. No pickle is run."""

import gzip
import io
import posixpath
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edm_jax.data.account import Account, listed
from edm_jax.data.arrays import ArraySource
from edm_jax.data.source import Options, Source
from edm_jax.data.splits import files_of_split
from edm_jax.data.survey import KINDS_READ, Survey, kind_of
from edm_jax.errors import UserError
from edm_jax.runtime.files import reading
from edm_jax.runtime.pickles import NUMPY_GLOBALS, as_numpy, as_str, items_of, read_pickle

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_MAX_BYTES = 2**30
_CIFAR_PIXELS = 3 * 32 * 32


def cifar_batch(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """(images, labels). CIFAR-100's labels are its fine ones."""
    if name.endswith(".bin"):
        label_bytes = 1 if "batch" in posixpath.basename(name) else 2
        records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _CIFAR_PIXELS)
        rows, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    else:
        batch = items_of(read_pickle(io.BytesIO(content), NUMPY_GLOBALS))
        rows, labels = as_numpy(batch["data"]), as_numpy(batch.get("labels", batch.get("fine_labels")))
    return rows.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels


def _cifar_class_names(name: str, content: bytes) -> list[str]:
    if name.endswith(".txt"):
        return content.decode().split()
    meta = items_of(read_pickle(io.BytesIO(content), NUMPY_GLOBALS))
    return [as_str(each) for each in meta.get("label_names") or meta["fine_label_names"]]


def _cifar(path: Path, files: Mapping[str, bytes], options: Options, account: Account) -> Source:
    metas = [name for name in files if re.search("meta|names", posixpath.basename(name))]
    batches = files_of_split(sorted(files.keys() - metas), options.held_out, account)
    if len({posixpath.dirname(name) for name in batches}) > 1:
        raise UserError(f"{path} holds several sets of CIFAR's batches. Give the folder of one.")
    with reading(path, "CIFAR's batches"):
        images, labels = map(np.concatenate, zip(*(cifar_batch(name, files[name]) for name in batches), strict=True))
        names = _cifar_class_names(metas[0], files[metas[0]]) if metas else []
    source = ArraySource(images, str(path), Options(axes="nhwc"), account)
    return source.labelled(labels, names, str(path)) if options.labels else source


def open_cifar(survey: Survey, options: Options) -> Source:
    return _cifar(survey.path, {name: survey.read(name) for name in survey.names}, options, survey.account)


def open_cifar_archive(path: Path, options: Options) -> Source:
    files: dict[str, bytes] = {}
    others: list[str] = []
    size = 0
    with reading(path, "a tar archive"), tarfile.open(path) as archive:
        for member in archive:
            # Stopping early spares unpacking a large archive of something else.
            if (size := size + member.size) > _MAX_BYTES or len(others) > 100:
                files.clear()
                break
            if member.isfile() and kind_of(member.name) == "cifar":
                files[member.name] = archive.extractfile(member).read()  # type: ignore[union-attr]
            elif not member.isdir():
                others.append(member.name)
    if not files:
        raise UserError(f"{path} is a tar archive, which is not read unless it is CIFAR's. Unpack it. {KINDS_READ}")
    (account := Account()).pass_over("not examples", *others)
    return _cifar(path, files, options, account)


def _idx_array(place: str, content: bytes) -> np.ndarray:
    with reading(place, "an idx file of bytes, of up to 1 GiB"):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MAX_BYTES) if place.endswith(".gz") else content
        if content[:3] != b"\0\0\x08":
            raise ValueError("it starts otherwise")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def open_idx(survey: Survey, options: Options) -> Source:
    """The labels of NAME-images-idx3-ubyte are in NAME-labels-idx1-ubyte, beside it."""
    names = [name for name in survey.names if f"{name}.gz" not in survey.names]
    names = files_of_split(names, options.held_out, survey.account)
    image_files = [name for name in names if "idx3" in name]
    if len(image_files) != 1:
        raise UserError(f"{survey.path} holds {listed(names)}. Give one idx3 file of images.")
    [name] = image_files
    place = survey.place(name)
    source = ArraySource(_idx_array(place, survey.read(name)), place, Options(axes="nhw"), survey.account)
    if not options.labels:
        return source
    partner = re.sub(r"images(.)idx3", r"labels\1idx1", name.removesuffix(".gz"))
    for labels in {partner, f"{partner}.gz"} - {name}:
        if survey.is_one_file and (beside := survey.path.with_name(labels)).exists():
            return source.labelled(_idx_array(str(beside), beside.read_bytes()), (), str(beside))
        if labels in names:
            return source.labelled(_idx_array(survey.place(labels), survey.read(labels)), (), survey.place(labels))
    survey.account.note("No classes, as this is missing", partner)
    return source
