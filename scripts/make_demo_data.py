"""Writes edm_jax/data/fashion_mnist.npz: the first 400 training images of each class.

Usage: python scripts/make_demo_data.py FOLDER, where FOLDER holds Fashion-MNIST's .gz files.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    images = read_idx(folder / "train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
    labels = read_idx(folder / "train-labels-idx1-ubyte.gz", 8)
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:400] for label in range(10)]))
    target = Path(__file__).parents[1] / "edm_jax/data/fashion_mnist.npz"
    np.savez_compressed(target, images=images[chosen], labels=labels[chosen], class_names=CLASSES)
