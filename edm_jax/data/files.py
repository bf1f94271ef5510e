"""Sources with one file for each example: images or .npy files, in a folder or a ZIP file."""

import abc
import io
import zlib

import numpy as np
from PIL import Image

from edm_jax.data import pixels
from edm_jax.data.arrays import array_record
from edm_jax.data.axes import as_examples
from edm_jax.data.label_files import labellings, select_listed_split
from edm_jax.data.source import Options, Record, Source
from edm_jax.data.survey import Survey, stem
from edm_jax.errors import UserError
from edm_jax.formats.rasters import open_image, read_raster
from edm_jax.runtime.files import reading

_IMAGE = "an image that can be used"
# How many images, spread over the source, decide what its 16 bits mean.
_INSPECTED = 256


class EncodedImages(Source):
    """Examples stored as PNG, JPEG and the like.

    Deep images that span over half of 16 bits are pictures, and become 8-bit pixels. Any others are an
    instrument's counts, whose contrast that would erase, and are read as arrays. So are TIFF files with further
    bands or missing values.
    """

    _as_counts = _spans_16_bits = False

    @abc.abstractmethod
    def content(self, index: int) -> bytes: ...

    def settle_depth(self, as_pixels: bool | None) -> None:
        lowest, highest = np.inf, -np.inf
        for index in np.unique(np.linspace(0, len(self) - 1, _INSPECTED).astype(int)).tolist():
            with reading(self.name(index), _IMAGE):
                if not (raster := read_raster(self.content(index), self.name(index))):
                    return
            lowest, highest = min(lowest, raster.values[..., :3].min()), max(highest, raster.values[..., :3].max())
            self._spans_16_bits = raster.is_picture and lowest >= 0 and lowest + 2**15 <= highest < 2**16
            # With a no-data tag, any later file may have missing values.
            if not raster.is_picture or (self._spans_16_bits and not raster.has_nodata_tag):
                break
        if raster and raster.is_picture and raster.stored_dtype.itemsize == 1:
            return
        self._as_counts = not self._spans_16_bits if as_pixels is None else not as_pixels
        depth = "Deep images keep their counts, as arrays" if self._as_counts else "16-bit images are scaled to 8 bits"
        self.account.note(depth)

    def read(self, index: int) -> Record:
        name = self.name(index)
        with reading(name, _IMAGE):
            raster = read_raster(content := self.content(index), name)
            if raster and self._as_counts:
                return array_record(raster.values, self.label(index))._replace(note=raster.note)
            if raster and not raster.is_picture:
                raise UserError(
                    f"{name} has floats, further bands or no-data cells, so it cannot be read as 8-bit pixels, as the "
                    "other images or the model's are. Convert them to one type, or save them all as .npy files."
                )
            image, is_deep = open_image(content, name), raster and raster.stored_dtype.itemsize > 1
            if raster and is_deep and image.mode == "RGB" and not raster.has_alpha:
                # Some versions of Pillow misread 16-bit colour that is stored in planes.
                profile, image = image.info.get("icc_profile"), Image.fromarray((raster.values // 256).astype(np.uint8))
                image.info["icc_profile"] = profile
            values, converted = pixels.decode(image)
        if self._as_counts or (is_deep and not self._spans_16_bits and 0 < values.max() <= 16):
            raise UserError(
                f"{name} has {'at most 12' if is_deep else 8} bits a channel, which cannot share a scale with the "
                "other images or with the model's. Convert them to one depth."
            )
        note = "Converted to sRGB from a colour profile" * converted
        if image.format == "TIFF" and image.mode == "RGBA":
            note = "In TIFF files, a band that is tagged as alpha is read as transparency"
        # The same bytes in other colours are other data.
        return Record(values, self.label(index), zlib.crc32(content, converted), note)


class _Files(Source):
    """In the order of their names."""

    def __init__(self, survey: Survey, options: Options) -> None:
        super().__init__(survey.account)
        if options.selects_split:
            survey.names = select_listed_split(survey, options.held_out)
        self._survey, self._options = survey, options
        self.stems = None if survey.is_one_file else [stem(name) for name in survey.names]
        if options.labels:
            self.label_with(*labellings(survey, options.held_out))

    def __len__(self) -> int:
        return len(self._survey.names)

    def name(self, index: int) -> str:
        return self._survey.place(self._survey.names[index])

    def content(self, index: int) -> bytes:
        return self._survey.read(self._survey.names[index])


class ImageFiles(_Files, EncodedImages):
    def __init__(self, survey: Survey, options: Options) -> None:
        super().__init__(survey, options)
        self.settle_depth(options.pixels)


class ArrayFiles(_Files):
    def __init__(self, survey: Survey, options: Options) -> None:
        super().__init__(survey, options)
        # Our own samples have their channels last, however their model's data had them.
        self._are_samples = bool(survey.folders_of("samples.json", "samples"))

    def read(self, index: int) -> Record:
        name = self.name(index)
        with reading(name, "a NumPy file of numbers"):
            array = np.load(io.BytesIO(self.content(index)))
        axes = "dhwc"[-array.ndim :] if self._are_samples else self._options.axes.lower().replace("n", "")
        if array.ndim > max(3, len(axes), len(self._options.like)):
            raise UserError(f"{name} has shape {array.shape}. In a folder, each .npy file must hold one example.")
        [example] = as_examples(array[None], axes and f"n{axes}", name, self._options.like)
        return array_record(example, self.label(index))
