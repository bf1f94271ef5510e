import io
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.data import checking
from edm_jax.data.batches import training_batches
from tests.helpers import pixels, write_images


def everything(dataset):
    return dataset.take(np.arange(len(dataset)))


def test_a_folder_and_its_zip_give_the_same_images_in_name_order(photos, tmp_path):
    folder, archive = edm.read_dataset(photos), edm.read_dataset(shutil.make_archive(tmp_path / "a", "zip", photos))
    assert folder.class_names == archive.class_names == ("cat", "dog")
    assert folder.fingerprint == archive.fingerprint
    written = pixels(24, 8, 8, 3)
    for dataset in (folder, archive):
        np.testing.assert_array_equal(everything(dataset)["image"], [*written[::2], *written[1::2]])
        assert [dataset[i]["label"] for i in (0, -1)] == [0, 1]


def test_data_too_large_for_memory_is_read_as_needed(photos, monkeypatch):
    held = edm.read_dataset(photos, resolution=4)
    monkeypatch.setattr(checking, "MEMORY_BYTES", 10)
    streamed = edm.read_dataset(photos, resolution=4)
    assert streamed.images is None
    np.testing.assert_equal(everything(streamed), everything(held))


def test_a_folder_as_people_have_it(tmp_path):
    grey = Image.new("RGB", (20, 12), (102, 102, 102))
    files = {
        "a.JPG": "RGB",
        "b.png": "L",
        "c.png": "LA",
        "d.PNG": "RGBA",
        "e.gif": "P",
        "f.jpeg": "CMYK",
        "größe 猫.webp": "RGB",
    }
    for index, (name, mode) in enumerate(files.items()):
        grey.resize((12 + 5 * index, 30 - index)).convert(mode).save(tmp_path / name)
    (tmp_path / "__MACOSX").mkdir()
    for stray in ("__MACOSX/._a.JPG", "._b.png", ".DS_Store", "notes.txt", "Thumbs.db"):
        (tmp_path / stray).write_text("not an image")
    dataset = edm.read_dataset(tmp_path, resolution=8)
    assert len(dataset) == 7 and dataset.shape == (8, 8, 3) and not dataset.class_names
    np.testing.assert_allclose(everything(dataset)["image"], 102, atol=2)


def test_resizing_crops_the_centre_and_antialiases(tmp_path):
    image = np.zeros((64, 128), np.uint8)
    image[:, 24:104:2] = 254
    Image.fromarray(image).save(tmp_path / "stripes.png")
    np.testing.assert_allclose(edm.read_dataset(tmp_path, resolution=8)[0]["image"], 127, atol=4)


def test_exif_orientation_and_16_bits_are_respected(tmp_path):
    ramp = np.linspace(0, 65535, 32).astype(np.uint16).reshape(4, 8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(ramp).copy()).save(tmp_path / "ramp.png", exif=exif)
    np.testing.assert_array_equal(edm.read_dataset(tmp_path)[0]["image"][..., 0], np.rint(ramp / 257))


@pytest.mark.parametrize(
    ("text", "encoding", "labels"),
    [
        ('{"labels": [["x/000.png", 2], ["x/001.png", 0]]}', "utf-8", [1, 0]),
        ('{"labels": [["x\\\\001.png", 0], ["x\\\\000.png", 2]]}', "utf-8-sig", [1, 0]),
        ('{"Labels": {"./x/000.png": "b", "x/001.png": "a"}}\r\n', "utf-16", [1, 0]),
        ('{"labels": null}', "utf-8", None),
        ("null", "utf-8-sig", None),
    ],
)
def test_dataset_json_is_read_as_meant(tmp_path, text, encoding, labels):
    write_images(tmp_path, 2, classes=("x",))
    (tmp_path / "dataset.json").write_text(text, encoding)
    np.testing.assert_equal(everything(edm.read_dataset(tmp_path)).get("label"), labels)


def _billion_pixels():
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 32_000, 32_000) + buffer.getvalue()[24:29]
    return buffer.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + buffer.getvalue()[33:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cat/bad.png", b"\x89PNG broken", "bad.png is damaged"),
        ("cat/huge.png", _billion_pixels(), "huge.png.*1024000000 pixels"),
        ("dataset.json", b"{", "dataset.json is damaged"),
        ("dataset.json", json.dumps({"labels": [["cat/000.png", 0]]}).encode(), "no class for cat/002.png"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (write_images(tmp_path, 4) / name).write_bytes(content)
    with pytest.raises(edm.UserError, match=message):
        edm.read_dataset(tmp_path)


def test_empty_missing_and_uneven_sources_are_named(tmp_path):
    with pytest.raises(edm.UserError, match="holds no images"):
        edm.read_dataset(tmp_path)
    with pytest.raises(edm.UserError, match="nowhere does not exist"):
        edm.read_dataset(tmp_path / "nowhere")
    Image.new("RGB", (9, 8)).save(write_images(tmp_path, 2) / "dog/wide.png")
    with pytest.raises(edm.UserError, match=r"wide.png is 9×8.*data.resolution"):
        edm.read_dataset(tmp_path)


def test_batches_cover_each_epoch_and_depend_only_on_seed_and_step(photos):
    dataset = edm.read_dataset(photos)

    def first(count, seed=0, **options):
        batches = training_batches(dataset, 16, seed, **options)
        return np.stack([next(batches)["image"] for _ in range(count)])

    epochs = first(3).reshape(2, 24, -1)
    for epoch in epochs:
        np.testing.assert_array_equal(np.unique(epoch, axis=0), np.unique(dataset.images.reshape(24, -1), axis=0))
    assert not np.array_equal(*epochs) and not np.array_equal(first(1), first(1, seed=1))
    np.testing.assert_array_equal(first(1, first_step=2, places=np.array([[3], [9]]))[0, :, 0], first(3)[2, [3, 9]])


def test_the_built_in_data_is_balanced_fashion_mnist():
    space = edm.read_dataset("builtin:fashion-mnist").space
    assert space.shape == (28, 28, 1) and space.classes.counts == (400,) * 10 and space.class_names[8] == "bag"
