"""Nothing in a source is dropped or reinterpreted unsaid."""

import gzip
import io
import json
import os
import pickle
import shutil
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageCms
from pyarrow import parquet

import edm_jax as edm
from edm_jax.runtime.pictures import png_bytes
from tests.gaussian import train_briefly
from tests.helpers import normal, pixels, write_images
from tests.released.cases import swapped_profile


def classes_of(dataset):
    return [dataset.class_names[label] for label in dataset.take(np.arange(len(dataset)))["label"]]


def test_a_masked_array_is_treated_as_nan_is():
    fields = normal(4, 8, 8, 1)
    fields[2, 3, 4] = 1e20
    masked = np.ma.masked_greater(fields, 1e19)
    for data in (masked, {"images": masked}, list(masked), {"images": normal(4, 8, 8, 1), "conditions": masked}):
        examples = edm.read_dataset(data).take(range(4))
        assert np.argwhere(np.isnan(examples.get("condition", examples["image"]))).tolist() == [[2, 3, 4, 0]]
    with pytest.raises(edm.UserError, match="gives example 1 the class None"):
        edm.read_dataset({"images": pixels(2, 8, 8), "labels": np.ma.masked_equal([0, -9], -9)})


def png_16(values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(("low", "high"), [(0, 4096), (0, 100), (30_000, 31_000)])
@pytest.mark.parametrize(("suffix", "channels"), [("png", 1), ("tif", 1), ("png", 2), ("png", 3), ("png", 4)])
def test_counts_in_16_bit_files_survive(tmp_path, suffix, channels, low, high):
    counts = np.random.default_rng(0).integers(low, high, (3, 8, 6, channels), np.uint16)
    for index, image in enumerate(counts):
        path = tmp_path / f"{index}.{suffix}"
        Image.fromarray(image[..., 0]).save(path) if channels == 1 else path.write_bytes(png_16(image))
    np.testing.assert_array_equal(edm.read_dataset(tmp_path).images, counts[..., : 1 if channels < 3 else 3])


@pytest.mark.parametrize("name", ["0.png", "z.png"])
def test_counts_beside_8_bit_images_are_refused(tmp_path, name):
    Image.fromarray(np.full((8, 8), 3000, np.uint16)).save(write_images(tmp_path, 2, classes=()) / name)
    with pytest.raises(edm.UserError, match=f"{name} has at most 12 bits"):
        edm.read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("train/cat train/dog test/cat test/dog", ["cat", "dog"]),
        ("set/Training/cat set/Training/dog set/Validation/cat set/unlabelled", ["cat", "dog"]),
        ("cat/train dog/train cat/val dog/val", ["cat", "dog"]),
        ("seg_train/cat seg_train/dog seg_test/cat", ["cat", "dog"]),
        ("bullet_train test_tube", ["bullet_train", "test_tube"]),
        ("bus train", ["bus", "train"]),
        ("train test", []),
    ],
)
def test_splits_are_not_classes_and_only_the_training_one_is_read(tmp_path, folders, classes):
    for seed, folder in enumerate(folders.split()):
        write_images(tmp_path / folder, 1, classes=(), seed=seed)
    dataset = edm.read_dataset(tmp_path)
    assert list(dataset.class_names) == classes
    np.testing.assert_array_equal(dataset.images, [pixels(8, 8, 3, seed=s) for s in range(len(classes) or 1)])


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("metadata.csv", "file_name,label\n000.png,dog\n001.png,cat\n002.png,dog\n", "utf-8"),
        ("Metadata.CSV", "Pets\r\n\r\nLabel;File Name\r\ncat;001.png\r\n;\r\n dog ;000.PNG\r\ndog;./002.png", "utf-8-sig"),
        ("metadata.csv", 'id\tnote\tclass\n000\t"a,\tb"\tdog\n001\t\tcat\n002\t\tdog\n', "utf-16"),
        ("metadata.jsonl", "".join(f'{{"file_name": "00{i}.png", "label": "{c}"}}\n\n' for i, c in enumerate(["dog", "cat", "dog"])), "utf-8"),
    ],
)  # fmt: skip
def test_labels_in_a_metadata_table_are_read(tmp_path, name, text, encoding):
    (write_images(tmp_path / "train", 3, classes=()) / name).write_text(text, encoding)
    (write_images(tmp_path / "test", 1, classes=()) / "metadata.csv").write_text("file_name,label\n000.png,bird")
    assert classes_of(edm.read_dataset(tmp_path)) == ["dog", "cat", "dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,label\n000.png,a\n", "no class for 001.png"),
        ("file_name,label\n000.png,a\n001.png,\n", "no class for 001.png"),
        ("file_name,label\n000.png,a\n001.png,b\n000.png,b", "000.png a second class"),
        ("file_name,label\n000.png,a\n001.png,big, red\n", "more cells than the header"),
        ("file_name,label\n000.png,0.25\n001.png,0.5\n", "class 0.25"),
        ("000.png,a\n001.png,b\n", "no column is called file_name"),
    ],
)
def test_a_table_that_is_unclear_is_refused(tmp_path, text, message):
    (write_images(tmp_path, 2, classes=()) / "metadata.csv").write_text(text)
    with pytest.raises(edm.UserError, match=message):
        edm.read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        (["cat", " cat ", "Cat", "dog"], ("cat", "dog"), [0, 0, 0, 1]),
        (["caf\u00e9", "cafe\u0301", "a", "A"], ("A", "a", "caf\u00e9"), [2, 2, 1, 0]),
        (["cat.", "ｃａｔ", "cat", "dog"], ("cat", "dog"), [0, 0, 0, 1]),
        (["1.500E+03", "1 500", "2", "2.0"], ("2", "1500"), [1, 1, 0, 0]),
        ([True, False, True, True], ("False", "True"), [1, 0, 1, 1]),
        ([1, -1, -1, 1], ("-1", "1"), [1, 0, 0, 1]),
        ([2020.0, 2019.0, 2019.0, 2020.0], ("2019", "2020"), [1, 0, 0, 1]),
        (np.array([b"b", b"a", b"a", b"b"]), ("a", "b"), [1, 0, 0, 1]),
    ],
)
def test_spellings_of_a_class_are_one_and_only_classes_that_occur_exist(labels, names, numbers):
    dataset = edm.read_dataset({"images": pixels(4, 8, 8), "labels": labels})
    assert (dataset.class_names, dataset.labels.tolist()) == (names, numbers)
    assert dataset.space.classes.numbers(list(labels)).tolist() == numbers


def animation(path):
    frames = [Image.fromarray(frame) for frame in pixels(2, 8, 8)]
    frames[0].save(path, save_all=True, append_images=frames[1:])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("IMG_1.HEIC", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic"), "not read: IMG_1.HEIC"),
        ("more.zip", lambda path: shutil.make_archive(path.with_suffix(""), "zip", path.parent), "not read: more.zip"),
        ("film.gif", animation, "film.gif is an animation"),
        ("stack.tif", animation, "stack.tif is an animation or a stack"),
        ("others", lambda path: path.symlink_to("/no/such/place"), "others is a link to /no/such/place"),
    ],
)
def test_what_may_be_examples_is_not_passed_over(tmp_path, name, write, message):
    write(write_images(tmp_path, 3, classes=()) / name)
    with pytest.raises(edm.UserError, match=message):
        edm.read_dataset(tmp_path)


def test_what_only_lies_beside_the_examples_is_passed_over(tmp_path, capsys):
    shutil.make_archive(tmp_path / "train", "zip", write_images(tmp_path / "train", 4, classes=()))
    for stray in ("boxes.parquet", "features.npy", "train/meta.txt"):
        (tmp_path / stray).write_text("")
    np.testing.assert_array_equal(edm.read_dataset(tmp_path).images, pixels(4, 8, 8, 3))
    assert "(4 in all)" in capsys.readouterr().err


def test_an_unknown_key_is_refused_in_a_dict_and_named_in_a_file(tmp_path, capsys):
    with pytest.raises(edm.UserError, match="the key 'lables'"):
        edm.read_dataset({"images": pixels(2, 8, 8), "lables": [0, 1]})
    np.savez(tmp_path / "mnist.npz", x_train=pixels(2, 8, 8), y_train=[4, 7], x_test=pixels(1, 8, 8))
    assert classes_of(edm.read_dataset(tmp_path / "mnist.npz")) == ["4", "7"] and "x_test" in capsys.readouterr().err


def test_one_line_says_what_was_read_and_what_was_passed_over(tmp_path, capsys):
    write_images(tmp_path / "data/train", 4)
    write_images(tmp_path / "data/test", 2)
    for stray in ("notes.txt", ".DS_Store", "train/cat/000.dng"):
        (tmp_path / "data" / stray).write_text("")
    train_briefly(tmp_path / "data", tmp_path / "run")
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Read ")]
    for part in ("4 examples of 8×8×3 in 2 classes (cat, dog)", "test/", "notes.txt", ".DS_Store", "000.dng"):
        assert part in line


def test_a_colour_profile_is_converted_to_srgb(tmp_path):
    image = pixels(8, 8, 3)
    Image.fromarray(image).save(tmp_path / "a.png", icc_profile=swapped_profile(ImageCms))
    Image.fromarray(image).save(
        tmp_path / "b.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )
    np.testing.assert_allclose(edm.read_dataset(tmp_path).images.astype(int), [image[..., ::-1], image], atol=1)


CIFAR, CIFAR_LABELS = pixels(6, 32, 32, 3), [2, 0, 1, 1, 0, 2]


def python_2_batch(rows, labels):
    """As CIFAR's own files are: all text is Python 2's str, and the array is rebuilt by numpy.core."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\x00K\x01\x87R(K\x03"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    state = b"(K\x01K" + bytes([len(rows)]) + b"M\x00\x0c\x86" + dtype + b"\x89" + text(rows.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + state + text(b"labels") + numbers + b"u."


@pytest.mark.parametrize("form", ["python 2", 2, 4, 5, "binary"])
def test_cifars_batches_are_read_loose_and_packed(tmp_path, form):
    (folder := tmp_path / "cifar-10-batches").mkdir()
    for name, part in {"data_batch_1": slice(2), "data_batch_2": slice(2, 4), "test_batch": slice(4, 6)}.items():
        rows, labels = CIFAR[part].transpose(0, 3, 1, 2).reshape(2, -1), CIFAR_LABELS[part]
        if form == "binary":
            (folder / f"{name}.bin").write_bytes(np.column_stack([np.uint8(labels), rows]).tobytes())
        elif form == "python 2":
            (folder / name).write_bytes(python_2_batch(rows, labels))
            np.testing.assert_array_equal(pickle.loads((folder / name).read_bytes(), encoding="bytes")[b"data"], rows)
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": rows, b"labels": labels}, form))
    (folder / "batches.meta").write_bytes(pickle.dumps({b"label_names": [b"plane", b"car", b"bird"]}))
    (folder / "readme.html").write_text("")
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for source in (folder, tmp_path / "cifar.tar.gz", tmp_path):
        dataset = edm.read_dataset(source)
        np.testing.assert_array_equal(dataset.images, CIFAR[:4])
        assert classes_of(dataset) == ["bird", "plane", "car", "car"]


def test_a_batch_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(edm.UserError, match="not on the allow-list"):
        edm.read_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnists_idx_files_are_read(tmp_path, suffix):
    images = pixels(3, 28, 28)
    for name, array in {
        "train-images-idx3": images,
        "train-labels-idx1": np.uint8([5, 0, 4]),
        "t10k-images-idx3": images[:1],
    }.items():
        content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (tmp_path / f"{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    for source in (tmp_path, tmp_path / f"train-images-idx3-ubyte{suffix}"):
        dataset = edm.read_dataset(source)
        np.testing.assert_array_equal(dataset.images[..., 0], images)
        assert classes_of(dataset) == ["5", "0", "4"]


def test_parquet_shards_are_read_as_the_hub_has_them(tmp_path):
    described = {"info": {"features": {"label": {"names": ["plane", "car", "bird"], "_type": "ClassLabel"}}}}
    (tmp_path / "plain_text").mkdir()
    (tmp_path / "README.md").write_text("")
    for name, part in {
        "train-00000-of-00002": slice(2),
        "train-00001-of-00002": slice(2, 4),
        "test-00000-of-00001": slice(4, 6),
    }.items():
        columns = {
            "img": [{"bytes": png_bytes(image), "path": None} for image in CIFAR[part]],
            "label": CIFAR_LABELS[part],
        }
        table = pa.table(columns, metadata={"huggingface": json.dumps(described)})
        parquet.write_table(table, tmp_path / f"plain_text/{name}.parquet")
    dataset = edm.read_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.images, CIFAR[:4])
    assert classes_of(dataset) == ["bird", "plane", "car", "car"]
    assert classes_of(edm.read_dataset(tmp_path / "plain_text/test-00000-of-00001.parquet")) == ["plane", "bird"]


@pytest.mark.parametrize("name", ["fields.h5", "field.grib", "photo.heic", "sheet.xlsx", "photos.tar"])
def test_a_kind_of_file_that_is_not_read_is_not_called_damaged(tmp_path, name):
    with tarfile.open(tmp_path / name, "w") as archive:
        archive.addfile(tarfile.TarInfo("0.png"), io.BytesIO())
    with pytest.raises(edm.UserError, match=r"is not read.*These are read: images") as refusal:
        edm.read_dataset(tmp_path / name)
    assert "damaged" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("workdir", ["runs/custom", "."])
def test_a_runs_own_pictures_never_become_data(tmp_path, monkeypatch, workdir):
    monkeypatch.chdir(write_images(tmp_path, 4, classes=()))
    settings = {"data": {"resolution": 8, "labels": False}, "train.preview_images": 2}
    train_briefly(".", workdir, settings)
    assert (tmp_path / workdir / "samples.png").exists()
    assert train_briefly(".", workdir, settings, {"train.images": 16}).images_seen == 16
    np.testing.assert_array_equal(edm.read_dataset(".").images, pixels(4, 8, 8, 3))
