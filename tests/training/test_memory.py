"""Micro-batches from the compiler's figure. The CPU's compiler gives one too, so it stands in for a card's."""

import math
import types

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edm_jax as edm
from edm_jax.runtime import platform
from edm_jax.runtime.memory import USABLE_SHARE, Need
from edm_jax.runtime.spread import Layout, Spread
from tests.gaussian import train_briefly
from tests.helpers import flat_weights, normal


@given(st.integers(1, 4096), st.integers(1, 4096), st.integers(0, 300), st.floats(0.1, 500), st.booleans())
def test_the_search_fills_the_memory_and_never_overflows_it(batch, guess, gradients, each, refuses):
    limit, tried = 1000 / USABLE_SHARE, []

    def need_of(layout):
        tried.append(layout.size)
        need = Need(100, gradients + each * layout.size)
        return Need(0, math.inf) if refuses and sum(need) > 1000 else need

    layout = Layout(batch, ("one device",), 1, batch).at_most(guess).fitted(need_of, limit)
    assert len(tried) == len(set(tried)) <= (13 if refuses else 6)
    assert layout.rounds * layout.size >= batch
    assert sum(need_of(layout)) <= 1000 and (layout.rounds == 1 or sum(need_of(layout)) > 400)


def test_what_cannot_fit_at_all_is_refused_with_its_size():
    with pytest.raises(edm.UserError, match=r"has 9\.0 GiB .* one example at a time needs 11\.0 GiB"):
        Layout.of(8, 8).fitted(lambda layout: Need(10 * 2**30, layout.size * 2**30), 10 * 2**30)


@pytest.mark.parametrize("status", ["RESOURCE_EXHAUSTED", "INTERNAL"])
def test_only_a_compiler_out_of_memory_counts_as_too_large(status):
    def refuse(options):
        raise jax.errors.JaxRuntimeError(f"{status}: no")

    lowered = types.SimpleNamespace(compile=refuse)
    if status == "INTERNAL":
        with pytest.raises(jax.errors.JaxRuntimeError):
            Need.of(lowered)
    else:
        assert Need.of(lowered).scratch == math.inf


def test_sampling_takes_smaller_batches_where_a_run_holds_the_memory(monkeypatch):
    monkeypatch.setattr(platform, "memory_limit", lambda: 2**30)
    monkeypatch.setattr(platform, "bytes_in_use", lambda: 2**30 - 2**20)
    x = normal(64, 2**14)
    spread = Spread(lambda _, x: jax.numpy.sort(x)[:, 0], None, 64, 32)
    np.testing.assert_array_equal(spread(x), x.min(axis=1))
    assert 2 <= spread.layout.size < 2**20 // x[0].nbytes


@pytest.mark.slow
def test_a_run_compiles_the_size_that_fits_once_and_learns_the_same(tmp_path, monkeypatch, caplog):
    data, settings = normal(64, 32, 32, 1), {"train": {"batch": 64, "images": 128}}
    expected, needs, need_of = train_briefly(data, tmp_path / "plain", settings), [], Need.of
    monkeypatch.setattr(platform, "memory_limit", lambda: 2**30)
    monkeypatch.setattr(Need, "of", lambda *arguments: needs.append(need_of(*arguments)) or needs[-1])
    with jax.log_compiles():
        model = train_briefly(data, tmp_path / "fitted", settings)
    assert len(needs) == 2 and needs[1].scratch > 2 * needs[0].scratch
    assert sum(line.startswith("Compiling") and ",32,32,1]" in line for line in caplog.messages) == 2
    np.testing.assert_allclose(flat_weights(model), flat_weights(expected), atol=1e-5)
