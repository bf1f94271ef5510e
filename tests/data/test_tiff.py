"""TIFF files keep their bands, precision, orientation and missing values."""

import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import edm_jax as edm
from edm_jax.data.masks import Masks
from edm_jax.data.opening import open_source
from edm_jax.data.source import Options


def make_values(dtype, band_count, high=100, seed=0):
    return np.random.default_rng(seed).uniform(1, high, (6, 8, band_count)).astype(dtype)


def write_tiff(path, values, nodata=None, orientation=1, planar=False, photometric="minisblack", **options):
    tags = [(274, "H", 1, orientation)] + [(42113, "s", 0, nodata)] * (nodata is not None)
    if values.shape[2] > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    stored = (np.moveaxis(values, -1, 0) if planar else values).squeeze()
    tifffile.imwrite(path, stored, photometric=photometric, extratags=tags, **options)


@pytest.mark.parametrize(
    ("dtype", "tag", "marker"),
    [
        ("f4", "-9999", -9999),
        ("f4", "-3.40282e+38", np.finfo("f4").min),
        ("f4", "-99.9", -99.9),
        ("f8", "nan", np.nan),
        ("i2", "-32768", -32768),
        ("u2", "65535", 65535),
        ("u1", "0", 0),
    ],
)
def test_nodata_is_missing(dtype, tag, marker, tmp_path):
    values = np.stack([make_values(dtype, 1, seed=seed) for seed in range(2)])
    expected = values.astype(np.float32)
    values[1, 2, 3], expected[1, 2, 3] = marker, np.nan
    for index, image in enumerate(values):
        write_tiff(tmp_path / f"{index}.tif", image, tag)
    dataset = edm.read_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.take([0, 1])["image"], expected)
    assert ("no-data are missing" in dataset.remarks) == (tag != "nan")


@pytest.mark.parametrize(
    ("dtype", "band_count", "photometric", "high"),
    [("u2", 4, "rgb", 4000), ("u2", 4, "rgb", 60_000), ("u1", 4, "minisblack", 255), ("f4", 7, "minisblack", 9)],
)
def test_all_bands_are_kept(dtype, band_count, photometric, high, tmp_path):
    write_tiff(tmp_path / "a.tif", values := make_values(dtype, band_count, high), photometric=photometric)
    dataset = edm.read_dataset(tmp_path)
    np.testing.assert_array_equal(dataset[0]["image"], values)
    assert f"all {band_count} bands are kept" in dataset.remarks


def test_float64_keeps_its_precision(tmp_path):
    write_tiff(tmp_path / "a.tif", values := 1e9 + make_values("f8", 1))
    np.testing.assert_array_equal(edm.read_dataset(tmp_path)[0]["image"], values)


def orient_with_pillow(values, orientation):
    planes = [Image.fromarray(plane) for plane in np.moveaxis(values.astype(np.float32), -1, 0)]
    for plane in planes:
        plane.getexif()[274] = orientation
    return np.stack([ImageOps.exif_transpose(plane) for plane in planes], axis=-1)


@pytest.mark.parametrize("seed", range(24))
def test_the_storage_layout_changes_no_value(seed, tmp_path):
    rng = np.random.default_rng(seed)
    values = make_values(rng.choice(["<u2", ">u2", "<i4", ">f4"]), rng.integers(1, 6), 4000, seed)
    options = {"compression": [None, "lzw", "zlib"][seed % 3], "tile": [None, (16, 16)][rng.integers(2)]}
    write_tiff(tmp_path / "a.tif", values, None, seed % 8 + 1, rng.random() < 0.5, bigtiff=seed > 15, **options)
    np.testing.assert_array_equal(edm.read_dataset(tmp_path)[0]["image"], orient_with_pillow(values, seed % 8 + 1))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_overviews_are_skipped_and_a_mask_page_marks_missing_cells(dtype, tmp_path):
    values = make_values(dtype, 1)[..., 0]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(values)
        writer.write(values[::2, ::2], subfiletype=1)
    np.testing.assert_array_equal(edm.read_dataset(tmp_path)[0]["image"][..., 0], values)
    tifffile.imwrite(tmp_path / "a.tif", values > 50, append=True, subfiletype=4, photometric="mask")
    np.testing.assert_array_equal(edm.read_dataset(tmp_path)[0]["image"][..., 0], np.where(values > 50, values, np.nan))


@pytest.mark.parametrize(("dtype", "high"), [("u1", 255), ("u2", 65535)])
@pytest.mark.parametrize("planar", [False, True])
def test_pictures_stay_pixels_with_the_checksum_of_their_bytes(dtype, high, planar, tmp_path):
    write_tiff(tmp_path / "a.tif", values := make_values(dtype, 3, high), "0", planar=planar, photometric="rgb")
    record = open_source(tmp_path, Options()).read(0)
    np.testing.assert_array_equal(record.image, (values // (1 + high // 256)).astype(np.uint8), strict=True)
    assert record.checksum == zlib.crc32((tmp_path / "a.tif").read_bytes())


def test_an_opaque_alpha_channel_is_not_a_band(tmp_path):
    values = make_values("u2", 4, 4000)
    values[..., 3] = 65535
    write_tiff(tmp_path / "a.tif", values, photometric="rgb")
    record = open_source(tmp_path, Options()).read(0)
    assert record.checksum == zlib.crc32(values[..., :3].astype(np.float32).tobytes()) and not record.note


def test_bands_beside_pictures_are_an_error(tmp_path):
    write_tiff(tmp_path / "a.tif", make_values("u1", 3), photometric="rgb")
    write_tiff(tmp_path / "b.tif", make_values("u1", 4))
    with pytest.raises(edm.UserError, match=r"b\.tif has floats, further bands or no-data cells"):
        edm.read_dataset(tmp_path)


def test_a_mask_does_not_paint_its_nodata_cells(tmp_path):
    values = np.zeros((6, 8, 1), np.uint8)
    values[0], values[1] = 1, 255
    write_tiff(tmp_path / "mask.tif", values, "255")
    np.testing.assert_array_equal(Masks(open_source(tmp_path, Options())).read(0).image, values == 1)


def test_a_16_bit_png_is_turned_upright(tmp_path):
    content, exif = imagecodecs.png_encode(values := make_values("u2", 3, 4000)), Image.Exif()
    exif[274] = 6
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    (tmp_path / "a.png").write_bytes(content[:33] + chunk + content[33:])
    np.testing.assert_array_equal(edm.read_dataset(tmp_path)[0]["image"], np.rot90(values, -1))
