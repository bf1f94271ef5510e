import itertools

import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.data import checking, prepare
from edm_jax.data.batches import training_batches
from edm_jax.main import main
from tests.gaussian import train_briefly
from tests.helpers import contents, normal, tiny_config, write_images


def test_a_prepared_source_holds_the_same_examples_and_trains_the_same_model(run, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_BYTES", 10 * 8 * 8 * 3)
    command = ["--mode=prepare", f"--config.data.source={photos}", f"--out={tmp_path / 'data'}"]
    assert main(command) == 0 and len(list(tmp_path.glob("data/*array_record*"))) == 3
    prepared, original = edm.read_dataset(tmp_path / "data"), edm.read_dataset(photos)
    assert prepared.space == original.space
    np.testing.assert_equal(prepared.take(np.arange(24)), original.take(np.arange(24)))
    assert edm.train(tiny_config(tmp_path / "data"), tmp_path / "run").fingerprint == edm.load(run).fingerprint

    before = contents(tmp_path / "data")
    assert main(command) == 1 and contents(tmp_path / "data") == before


@pytest.mark.parametrize("memory", [2**20, 100], ids=["small", "large"])
def test_grey_and_colour_mix_and_an_interrupted_preparation_can_be_repeated(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(checking, "MEMORY_BYTES", memory)
    source = write_images(tmp_path / "source", 3, size=(9, 12), classes=())
    Image.new("L", (20, 20), 77).save(source / "0.png")
    (source / "z.png").write_text("damaged")
    with pytest.raises(edm.UserError, match=r"z.png is damaged"):
        prepare.prepare(source, tmp_path / "data", resolution=8)
    (source / "z.png").unlink()
    prepared = edm.read_dataset(prepare.prepare(source, tmp_path / "data", resolution=8))
    ours, theirs = (data.take(np.arange(4))["image"] for data in (prepared, edm.read_dataset(source, 8)))
    assert ours.shape == theirs.shape and sorted(map(bytes, ours)) == sorted(map(bytes, theirs))


def test_arrays_need_no_preparing(tmp_path):
    with pytest.raises(edm.UserError, match="need no preparing"):
        prepare.prepare(normal(2, 8, 8, 3), tmp_path)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Too large to keep: 250 images that hold their own number, sorted by class, in 3 shards and blocks of 5."""
    monkeypatch.setattr(checking, "MEMORY_BYTES", 100)
    monkeypatch.setattr(prepare, "SHARD_BYTES", 99 * 64)
    monkeypatch.setattr(prepare, "BLOCK_BYTES", 5 * 64)
    numbers = np.arange(250, dtype=np.uint8)
    data = {"images": np.broadcast_to(numbers[:, None, None, None], (250, 8, 8, 1)), "labels": numbers // 125}
    return prepare.prepare(data, tmp_path / "large")


@pytest.mark.parametrize("size", [10, 7, 50])
def test_blocks_give_fair_epochs_that_resume_and_that_processes_share(large, size):
    dataset = edm.read_dataset(large)

    def batches(count, *arguments):
        taken = list(itertools.islice(training_batches(dataset, size, 3, *arguments), count))
        assert all((batch["label"] == batch["image"][..., 0, 0, 0] // 125).all() for batch in taken)
        return np.array([batch["image"][..., 0, 0, 0] for batch in taken])

    whole = batches(500 // size)
    first, second = whole.ravel()[:250], whole.ravel()[250:]
    assert dataset.images is None and len(set(first)) == 250 and (first[:100] != second[:100]).mean() > 0.9
    # Neighbours in a block are of one class no more often than chance.
    assert 0.35 < np.mean(np.diff(dataset.take(np.arange(250))["label"]) == 0) < 0.65
    places = np.array([[size - 1, 2]])
    np.testing.assert_array_equal(batches(4, 3, places), whole[3:7, places])


@pytest.mark.slow
def test_a_run_on_blocks_resumes_exactly(large, tmp_path):
    train_briefly(large, tmp_path / "resumed", {"train.images": 24})
    resumed, whole = (train_briefly(large, tmp_path / name, {"train.images": 96}) for name in ("resumed", "whole"))
    assert resumed.fingerprint == whole.fingerprint


def test_shuffled_data_keeps_its_partners(large):
    rows = np.broadcast_to(np.arange(250, dtype=np.uint8)[:, None, None, None], (250, 8, 8, 1))
    for images, conditions in [(large, rows), (rows, large), (large, large)]:
        pairs = edm.read_dataset(images, condition=conditions).take(np.arange(250))
        np.testing.assert_array_equal(pairs["image"], pairs["condition"])
    with pytest.raises(edm.UserError, match="only all of it"):
        edm.read_dataset(f"tfds:{large}:train[:9]", condition=rows[:9])
