import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from scipy import stats

import edm_jax as edm
from edm_jax.evaluation.held_out import held_out_loss
from edm_jax.runtime.files import read_lines
from edm_jax.settings.data import training_data, validation_data
from tests.gaussian import Fields, train_briefly
from tests.helpers import normal, pixels, tiny_config

SPLITS = {"train": pixels(6, 8, 8, 1), "val": pixels(4, 8, 8, 1, seed=1), "test": pixels(2, 8, 8, 1, seed=2)}


def png(image):
    Image.fromarray(image[..., 0]).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def labels_of(images):
    return np.arange(len(images)) % 2


def folders(root, pattern="{split}/{label}/{index}.png"):
    for split, images in SPLITS.items():
        for index, (image, label) in enumerate(zip(images, labels_of(images), strict=True)):
            path = root / pattern.format(split=split, label=label, index=index)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(png(image))
    return root


def classes_first(root):
    return folders(root, "{label}/{split}/{index}.png")


def one_table(root):
    rows = [f"{split}/{index}.png,{index % 2}\n" for split in SPLITS for index in range(len(SPLITS[split]))]
    (folders(root, "{split}/{index}.png") / "metadata.csv").write_text("file_name,label\n" + "".join(rows))
    return root


def shards(root):
    for split, images in SPLITS.items():
        table = pa.table({"image": list(map(png, images)), "label": labels_of(images)})
        parquet.write_table(table, root / f"{split}-00000.parquet")
    return root


def idx(root):
    for name, images in (("train", SPLITS["train"]), ("t10k", SPLITS["val"])):
        for kind, array in (("images-idx3", images[..., 0]), ("labels-idx1", np.uint8(labels_of(images)))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            (root / f"{name}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    return root


def npz(root):
    arrays = {f"x_{s}": images for s, images in SPLITS.items()} | {f"y_{s}": labels_of(x) for s, x in SPLITS.items()}
    np.savez(root / "data.npz", **arrays, allow_pickle=False)
    return root / "data.npz"


def held_out(source, *layers, given=None):
    config = tiny_config(source, *layers)
    return validation_data(config, given, None, training_data(config))


@pytest.mark.parametrize("write", [folders, classes_first, one_table, shards, idx, npz])
def test_a_sources_own_validation_split_is_held_out(tmp_path, write):
    found = held_out(write(tmp_path), {"data.axes": "nhwc"}).take(np.arange(4))
    expected = zip(map(bytes, SPLITS["val"]), labels_of(SPLITS["val"]), strict=True)
    assert sorted(zip(map(bytes, found["image"]), found["label"], strict=True)) == sorted(expected)


def test_only_a_named_source_must_fit(tmp_path, capsys):
    source = folders(tmp_path / "data")
    assert held_out(source, {"data.validation": "None"}) is None
    assert len(held_out(source, {"data.validation": source / "test"})) == 2
    assert len(held_out(source, {"train.validation_images": 3})) == 3
    for given, message in [
        (source / "train", "are the training examples"),
        (SPLITS["val"], "must be in the training classes"),
        ({"images": normal(2, 8, 8, 1), "labels": [0, 1]}, "are arrays of shape"),
    ]:
        with pytest.raises(edm.UserError, match=message):
            held_out(source, given=given)
    (source / "val/0").rename(source / "val/other")
    assert held_out(source) is None and "No validation loss" in capsys.readouterr().err


@pytest.mark.slow
def test_the_held_out_loss_of_an_exact_denoiser_is_the_least_possible(tmp_path):
    fields = Fields(length=1)
    model = fields.model(tmp_path)
    variances = np.linalg.eigvalsh(fields.covariance) * float(model.space.codec.unit[0]) ** 2
    squares = stats.lognorm.ppf((np.arange(4000) + 0.5) / 4000, 1.2, scale=np.exp(-1.2))[:, None] ** 2
    expected = np.mean((squares + 0.25) / (0.25 * squares) * variances * squares / (variances + squares))
    assert held_out_loss(edm.read_dataset(fields.draw(1024, seed=1)), 1024, model) == pytest.approx(expected, rel=0.01)


def test_every_line_has_it_in_the_training_datas_units_and_it_changes_no_weight(tmp_path):
    data, settings, events = normal(64, 8, 8, 1), {"train": {"images": 16, "validation_images": 64}}, []
    model = train_briefly(data, tmp_path / "a", settings, validation=10 + data, callbacks=[events.append])
    assert model.fingerprint == train_briefly(data, tmp_path / "b", settings).fingerprint
    logged = [line["validation_loss"] for line in read_lines(tmp_path / "a/metrics.jsonl")]
    assert logged == [held_out_loss(edm.read_dataset(10 + data), 64, event.model) for event in events]
    assert logged[-1] > 10 * held_out_loss(edm.read_dataset(data), 64, model)
    with_it, without = (np.asarray(Image.open(tmp_path / name / "loss.png").convert("RGB"))[:, :500] for name in "ab")
    assert [(picture == (255, 127, 14)).all(axis=-1).any() for picture in (with_it, without)] == [True, False]
