import json
import shutil
from pathlib import Path

import numpy as np


def enter_archive(archive, directory, monkeypatch):
    """Unpacks `archive` into `directory`, makes that the working directory, and returns the release's results."""
    shutil.unpack_archive(archive, directory)
    monkeypatch.chdir(directory)
    return np.load("expected.npz")


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_samples(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(np.float64(actual), expected, atol=1 if actual.dtype == np.uint8 else 2e-3)
