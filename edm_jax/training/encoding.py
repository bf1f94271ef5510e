"""Encoding a data set once, into the cache, from wherever an earlier attempt stopped."""

import dataclasses
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jax import Array

from edm_jax.data.checking import fingerprint_of
from edm_jax.data.codecs import SIGNAL_DEVIATION, Pixels
from edm_jax.data.dataset import Dataset
from edm_jax.data.encoded import Encoded, LatentFile
from edm_jax.errors import UserError
from edm_jax.models.diffusers.vae import Scaling
from edm_jax.models.latents import BoundEncoder, Latents, device_batch, run_coder
from edm_jax.runtime.cluster import share, together
from edm_jax.runtime.files import cache_folder, cause_of
from edm_jax.runtime.progress import progress_bar, say
from edm_jax.runtime.spread import Spread

_VERSION, _MEASURED, _THREADS = 1, 1024, 8


def _encode(encoder: BoundEncoder, batch: dict[str, Array]) -> tuple[Array, Array]:
    return run_coder(encoder, Pixels().unpacked(batch["image"])), batch["label"]


def _file_for(dataset: Dataset, codec: Latents, mirrored: bool) -> LatentFile:
    # Labels that are read with their images are kept with their latents.
    facts = _VERSION, dataset.fingerprint, codec.black, mirrored, dataset.labels is None and dataset.class_names
    name = f"{codec.checksum}-{fingerprint_of(repr(facts).encode(), dataset.shape)}"
    *size, channels = codec.signal_shape(dataset.shape)
    return LatentFile(os.fspath(cache_folder("latents") / name), len(dataset), (*size, 2, channels))


def _write(file: LatentFile, first: int, moments: np.ndarray, labels: np.ndarray) -> None:
    if not np.isfinite(moments).all():
        raise UserError("The VAE gives latents that are not finite.")
    try:
        file.write(first, moments, labels)
    except OSError as error:
        raise UserError(
            f"Could not keep the latents in {file.path}: {cause_of(error)}. Make room, or set EDM_JAX_CACHE."
        ) from error


def _records(dataset: Dataset, codec: Latents, mirrored: bool) -> np.ndarray:
    """In a cluster, each process encodes a share, and each keeps them all."""
    file = _file_for(dataset, codec, mirrored)
    done = first = min(share(together(file.sound_records)))
    if not (left := len(dataset) - first):
        return file.mapped()

    def load(places: np.ndarray) -> dict[str, Any]:
        parts = list(pool.map(dataset.take, np.array_split(first + places, min(_THREADS, len(places)))))
        images = np.concatenate([part["image"] for part in parts])
        labels = np.concatenate([part.get("label", np.zeros(len(part["image"]), np.int32)) for part in parts])
        return {"image": images[:, :, ::-1] if mirrored else images, "label": labels}

    say(f"Encoding {left:,} {'mirror ' * mirrored}images{f', after {first:,} that were kept' * bool(first)}.")
    spread = Spread(_encode, codec.encoder, left, device_batch(math.prod(dataset.space.size)))
    with ThreadPoolExecutor(_THREADS) as pool, progress_bar("Encoding", left) as bar:
        for moments, labels in spread.stream(left, load):
            together(functools.partial(_write, file, done, moments, labels))
            done += len(labels)
            bar.update(len(labels))
    return file.mapped()


def _measured(codec: Latents, records: np.ndarray) -> Latents:
    """Each channel at mean 0 and deviation 0.5. Draws from the posteriors also have those posteriors' variance."""
    chosen = records[np.unique(np.linspace(0, len(records) - 1, _MEASURED).astype(int))]
    means, deviations = chosen["moments"].reshape(-1, 2, len(codec.scale)).swapaxes(0, 1).astype(np.float64)
    deviation = np.sqrt(means.var(axis=0) + np.mean(deviations**2, axis=0))
    scaling = Scaling.of(means.mean(axis=0), deviation, SIGNAL_DEVIATION)
    return dataclasses.replace(codec, scale=scaling.scale, bias=scaling.bias)


def encoded(dataset: Dataset, codec: Latents, with_mirrors: bool = False, measures: bool = False) -> Encoded:
    """A VAE does not mirror its latents with its input, so mirror images are encoded too."""
    files = [_records(dataset, codec, mirrored) for mirrored in (False, True)[: 1 + with_mirrors]]
    if measures:
        # The hosts' caches may differ in their rounding.
        codec = _measured(codec, files[0])
        scale, bias = share([codec.scale, codec.bias])[0]
        codec = dataclasses.replace(codec, scale=tuple(scale), bias=tuple(bias))
    return Encoded(dataset, files, codec)
