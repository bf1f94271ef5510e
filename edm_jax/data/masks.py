"""Masks, as people draw them and as arrays hold them."""

import numpy as np
from PIL import ImageOps

from edm_jax.data.files import EncodedImages
from edm_jax.data.source import Record, Source
from edm_jax.errors import UserError
from edm_jax.formats.rasters import open_image, read_raster
from edm_jax.runtime.files import reading


def _marked(values: np.ndarray) -> np.ndarray:
    return values > max(0, np.nanmax(values) / 2)


def _drawn(layers: np.ndarray, name: str) -> np.ndarray:
    """From RGBA: what is bright, or on a transparent layer what is drawn at all."""
    brightness, alpha = layers[..., :3].max(axis=-1), layers[..., 3]
    if (opaque := _marked(alpha)).all():
        return _marked(brightness)
    shades = brightness[opaque]
    dark, light = np.count_nonzero(shades < 64), np.count_nonzero(shades >= 192)
    if opaque.mean() <= 0.5 or light == shades.size:
        return opaque
    if light and dark + light > 0.9 * shades.size:
        return opaque & _marked(brightness)
    raise UserError(
        f"{name} is mostly opaque, so either that part or the transparent one could be meant. "
        "Make it white where the model should paint, and black elsewhere."
    )


class Masks(Source):
    """Each record is (height, width, 1 or channels), and true where the model paints."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.account)
        self._source, self.stems = source, source.stems
        self.keys, self.metadata, self.index = source.keys, source.metadata, source.index

    def __len__(self) -> int:
        return len(self._source)

    def name(self, index: int) -> str:
        return self._source.name(index)

    def _mask(self, index: int) -> np.ndarray:
        if not isinstance(self._source, EncodedImages):
            return _marked(self._source.read(index).image)
        name = self.name(index)
        with reading(name, "an image that can be used"):
            if (raster := read_raster(content := self._source.content(index), name)) and not raster.has_alpha:
                return _marked(np.nan_to_num(raster.values).max(axis=-1, keepdims=True))
            return _drawn(np.asarray(ImageOps.exif_transpose(open_image(content, name)).convert("RGBA")), name)[
                ..., None
            ]

    def read(self, index: int) -> Record:
        return Record(self._mask(index), label=0, checksum=0)
