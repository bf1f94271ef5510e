import hashlib
import io
import shutil
import sys
import tarfile

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data import cifar10
from edm_jax.main import main
from edm_jax.settings.table import flatten
from tests.helpers import TINY, as_flags, free_port, pixels

IMAGES = pixels(24, 32, 32, 3)


def write_archive(path):
    """CIFAR-10's binary layout, with four images in each file. Returns its checksum."""
    names = [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]
    records = np.hstack([np.arange(24, dtype=np.uint8)[:, None] % 10, IMAGES.transpose(0, 3, 1, 2).reshape(24, -1)])
    with tarfile.open(path, "w:gz") as archive:
        for name, part in zip(names, np.split(records, 6), strict=True):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = part.size
            archive.addfile(member, io.BytesIO(part.tobytes()))
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def served_cifar(server, monkeypatch):
    monkeypatch.setattr(cifar10, "SHA256", write_archive(server.folder / "cifar-10-binary.tar.gz"))
    monkeypatch.setattr(cifar10, "URL", f"{server.url}/cifar-10-binary.tar.gz")
    return server


def test_cifar_downloads_once_and_reads_back_without_tensorflow(served_cifar, cache):
    train, test = edm.read_dataset("tfds:cifar10"), edm.read_dataset("tfds:cifar10:test")
    assert (len(train), len(test), len(served_cifar.requests)) == (20, 4, 1)
    assert train.class_names[3] == "cat" and "tensorflow" not in sys.modules
    found = {image.tobytes(): label for image, label in zip(train.images, train.labels, strict=True)}
    assert found == {image.tobytes(): index % 10 for index, image in enumerate(IMAGES[:20])}

    # Any prepared data set reads, with no builder of its own.
    shutil.copytree(cache / "tfds/edm_jax_cifar10", cache / "tfds/other")
    np.testing.assert_array_equal(edm.read_dataset("tfds:other:train[:5]").images, train.images[:5])
    with pytest.raises(edm.UserError, match="no split valid"):
        edm.read_dataset("tfds:other:valid")
    with pytest.raises(edm.UserError, match="No prepared data set mnist"):
        edm.read_dataset("tfds:mnist")


@pytest.mark.slow
def test_the_cifar_preset_trains_through_tfds(served_cifar, tmp_path):
    assert main(["--config=configs/cifar.py", f"--workdir={tmp_path}", *as_flags(flatten(TINY))]) == 0
    model = edm.load(tmp_path)
    assert model.space.class_names[0] == "airplane" and model.images_seen == 48 and model.backbone.augment_labels == 9


def test_offline_it_says_which_file_to_put_where(served_cifar, monkeypatch, cache, tmp_path, capsys):
    monkeypatch.setattr(cifar10, "URL", f"http://127.0.0.1:{free_port()}/cifar-10-binary.tar.gz")
    assert main(["--config=configs/cifar.py", f"--workdir={tmp_path}"]) == 1
    place = cache / "downloads/cifar-10-binary.tar.gz"
    assert f"put it at {place}" in capsys.readouterr().err
    shutil.copy(served_cifar.folder / place.name, place)
    assert len(edm.read_dataset("tfds:cifar10")) == 20


def test_a_wrong_download_is_refused_and_not_kept(served_cifar, cache):
    (served_cifar.folder / "cifar-10-binary.tar.gz").write_text("<html>sign in</html>")
    with pytest.raises(edm.UserError, match="checksum is wrong"):
        edm.read_dataset("tfds:cifar10")
    assert not list((cache / "downloads").iterdir())
