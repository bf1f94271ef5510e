"""A TFDS builder for CIFAR-10 (Krizhevsky 2009). The stock one needs TensorFlow to prepare."""

import os
import tarfile
from collections.abc import Iterator
from typing import Any

import tensorflow_datasets as tfds
from PIL import Image

from edm_jax.data.classic import cifar_batch
from edm_jax.runtime.downloads import download

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"

_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_SPLITS = {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]}


class EdmJaxCifar10(tfds.core.GeneratorBasedBuilder):  # type: ignore[misc]
    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {"image": tfds.features.Image(shape=(32, 32, 3)), "label": tfds.features.ClassLabel(names=_CLASSES)}
        return tfds.core.DatasetInfo(
            builder=self,
            description="CIFAR-10, from the binary archive.",
            features=tfds.features.FeaturesDict(features),
            homepage="https://www.cs.toronto.edu/~kriz/cifar.html",
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        with tarfile.open(os.fspath(download(URL, SHA256))) as archive:
            files = {os.path.basename(m.name): file.read() for m in archive if (file := archive.extractfile(m))}
        return {split: self._generate_examples(b"".join(files[n] for n in names)) for split, names in _SPLITS.items()}

    def _generate_examples(self, records: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (image, label) in enumerate(zip(*cifar_batch("batch.bin", records), strict=True)):
            yield index, {"image": Image.fromarray(image), "label": int(label)}
