"""The transformer at other ranks than diffusers has, and convolution and attention in parts."""

import dataclasses

import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data.space import DataSpace
from edm_jax.networks import ops, parts
from edm_jax.settings.models import outline_model
from tests.helpers import normal, random_model, relative_error


@pytest.mark.parametrize("size", [(), (7,), (3, 4, 5)], ids=["table", "series", "volume"])
def test_each_cell_comes_back_where_it_went_in(size):
    """With its gates shut, and its first and last layers passing a patch through, it gives LayerNorm of that."""
    dit, x = edm.DiT(width=32, depth=1, heads=2, patch=2), normal(2, *size, 2)
    shapes = jax.eval_shape(dit.init, jax.random.key(0), x, np.zeros(2))
    params, count = jax.tree.map(lambda like: np.zeros(like.shape, np.float32), shapes)["params"], 2 ** len(size) * 2
    # The constant channels outweigh all others, so that the norm only divides by a known number.
    params["in_dense"] = {"kernel": 1e3 * np.eye(count, 32), "bias": np.append(np.zeros(30), [4e7, -4e7])}
    params["out_dense"]["kernel"] = 1e4 * np.eye(32, count)
    found = jax.jit(dit.apply)({"params": params}, x, np.zeros(2))
    assert np.corrcoef(found.ravel(), x.ravel())[0, 1] > 0.95 and found.shape == x.shape


@pytest.mark.parametrize(
    ("preset", "shape", "sizes"),
    [
        ("demo", (28, 28, 1), (128, 4, 4, 2)),
        ("custom", (32, 32, 4), (256, 8, 4, 2)),
        ("custom", (256, 256, 3), (256, 8, 4, 8)),
    ],
)
def test_a_preset_gives_it_a_size(preset, shape, sizes):
    config = edm.make_config(edm.preset(preset), {"network.architecture": "dit"})
    assert dataclasses.astuple(outline_model(config, DataSpace(shape)).backbone)[:4] == sizes


def test_it_is_stored_whole(tmp_path):
    model = random_model({"network": {"architecture": "dit", "depth": 1}})
    model.save(tmp_path)
    assert (edm.load(tmp_path).backbone, edm.load(tmp_path).fingerprint) == (model.backbone, model.fingerprint)


def test_work_in_parts_gives_the_whole_result(monkeypatch):
    monkeypatch.setattr(parts, "STRIP_BYTES", 1)
    monkeypatch.setattr(parts, "MOST_QUERIES", 8)
    x, kernel, qkv = normal(2, 27, 12, 8), normal(3, 3, 8, 8, seed=1), normal(3, 2, 21, 2, 4)
    for work in (lambda: ops.conv(x, kernel), lambda: ops.attention(*qkv)):
        whole = jax.jit(work)()
        with parts.sparing_memory():
            assert "scan" in str(jax.make_jaxpr(work)()) and relative_error(jax.jit(work)(), whole) < 1e-5
