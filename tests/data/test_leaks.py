"""Held-out data and the product's own results never become training examples."""

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.settings.data import training_data, validation_data
from tests.data.grids import make_field, read_values
from tests.helpers import normal, pixels, tiny_config, write_images


def read_held_out(source, validation=None):
    config = tiny_config(source)
    return validation_data(config, validation, None, training_data(config))


def test_netcdf_files_are_split_by_their_names(tmp_path):
    fields = {name: make_field(seed=seed) for seed, name in enumerate(["train", "val", "test"])}
    for name, field in fields.items():
        field.to_netcdf(tmp_path / f"{name}.nc")
    np.testing.assert_array_equal(read_values(edm.read_dataset(tmp_path))[..., 0], fields["train"])
    np.testing.assert_array_equal(read_values(read_held_out(tmp_path))[..., 0], fields["val"])


def test_only_the_training_directories_of_two_domains_are_read(tmp_path):
    for seed, name in enumerate(["trainA", "trainB", "testA", "testB"]):
        write_images(tmp_path / name, 2, classes=(), seed=seed)
    dataset = edm.read_dataset(tmp_path)
    assert dataset.class_names == ("trainA", "trainB")
    np.testing.assert_array_equal(read_values(dataset), np.r_[pixels(2, 8, 8, 3), pixels(2, 8, 8, 3, seed=1)])


def test_files_of_one_directory_are_split_by_their_names(tmp_path):
    for seed, name in enumerate(["train_0", "train_1", "test_0"]):
        np.save(tmp_path / f"{name}.npy", normal(6, 6, seed=seed))
    assert edm.read_dataset(tmp_path).source.stems == ["train_0", "train_1"]


def test_a_subset_of_the_source_is_not_held_out_data(tmp_path):
    images = write_images(tmp_path, classes=())
    with pytest.raises(edm.UserError, match="5 of 5 held-out examples of the array are also training examples"):
        read_held_out(images, pixels(24, 8, 8, 3)[3:8])


def test_a_table_larger_than_the_validation_sample_is_not_its_own_held_out_data(tmp_path):
    np.savetxt(path := tmp_path / "table.csv", normal(3000, 2), delimiter=",", header="a,b", comments="")
    with pytest.raises(edm.UserError, match="are also training examples"):
        read_held_out(path, path)


def test_a_mapped_source_is_compared_by_its_checksums(tmp_path):
    np.save(tmp_path / "fields.npy", fields := normal(20, 6, 6))
    with pytest.raises(edm.UserError, match="4 of 4 held-out examples"):
        read_held_out(tmp_path / "fields.npy", fields[:4])


def test_chance_duplicates_are_counted(tmp_path, capsys):
    np.save(tmp_path / "fields.npy", fields := normal(20, 6, 6))
    assert len(read_held_out(tmp_path / "fields.npy", np.r_[fields[:1], normal(7, 6, 6, seed=1)])) == 8
    assert "1 of 8 held-out examples of the array are also training examples" in capsys.readouterr().err


def test_discrete_data_repeats_itself_without_a_leak(tmp_path):
    np.savez(tmp_path / "bits.npz", normal(200, 3) > 0)
    assert len(read_held_out(tmp_path / "bits.npz", normal(8, 3, seed=1) > 0)) == 8


def test_samples_beside_the_arrays_are_not_examples(tmp_path):
    for directory, count in [("scans", 12), ("out", 8)]:
        (tmp_path / directory).mkdir()
        for index in range(count):
            np.save(tmp_path / directory / f"{index:06d}.npy", normal(6, 6, 1, seed=index))
    (tmp_path / "out/samples.json").write_text('{"format": "edm_jax.samples", "version": 3}')
    dataset = edm.read_dataset(tmp_path)
    assert len(dataset) == 12
    assert dataset.class_names == ()


def test_a_tables_column_of_splits_selects_its_rows(tmp_path):
    (path := tmp_path / "table.csv").write_text("x,Split\n0.5,train\n1.5,test\n2.5,val\n3.5,train\n")
    np.testing.assert_array_equal(read_values(edm.read_dataset(path)), [[0.5], [3.5]])
    np.testing.assert_array_equal(read_values(read_held_out(path)), [[2.5]])


def test_a_metadata_tables_column_of_splits_selects_the_files(tmp_path):
    rows = "file_name,split\n000.png,test\n001.png,train\n002.png,train\n"
    (write_images(tmp_path, 3, classes=()) / "metadata.csv").write_text(rows)
    np.testing.assert_array_equal(read_values(edm.read_dataset(tmp_path)), pixels(3, 8, 8, 3)[1:])
    np.testing.assert_array_equal(read_values(read_held_out(tmp_path)), pixels(3, 8, 8, 3)[:1])
