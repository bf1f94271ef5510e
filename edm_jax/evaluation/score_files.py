"""Score logs and the images beside them: how they are written, and recognized later as ours."""

import glob
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from edm_jax.runtime.files import read_lines, write_atomically
from edm_jax.runtime.ownership import require_ownership
from edm_jax.runtime.pictures import png_bytes

# An image can be saved into any directory, with no record beside it, so a PNG text chunk names its writer.
_SOFTWARE = "edm_jax"
_FIRST_TAGGED_VERSION = 3


def read_scores(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the score records of a JSON Lines file, which may be anyone's."""
    records = [] if path.is_dir() else read_lines(path)
    return [record for record in records if isinstance(record, dict) and {"version", "extractor"} <= record.keys()]


def is_score_log(path: epath.Path) -> bool:
    """Also true of a log that a crash left empty, or truncated in its first line."""
    if path.is_dir():
        return False
    return bool(read_scores(path)) if read_lines(path) else path.read_bytes()[:2] in (b"", b'{"')


def is_tagged_image(path: epath.Path) -> bool:
    try:
        return not path.is_dir() and Image.open(io.BytesIO(path.read_bytes())).info.get("Software") == _SOFTWARE
    except UnidentifiedImageError:
        return False


def require_image_ownership(directory: epath.Path, names: Iterable[str], suffix: str) -> None:
    """Checks NAME`suffix`.png for each name. Untagged images are ours if an earlier release wrote their log."""

    def is_ours(path: epath.Path) -> bool:
        records = read_scores(directory / f"{suffix.removeprefix('-') or 'scores'}.jsonl")
        return is_tagged_image(path) or any(record["version"] < _FIRST_TAGGED_VERSION for record in records)

    patterns = [glob.escape(f"{name}{suffix}.png") for name in names]
    require_ownership(directory, patterns, is_ours, description="a score's image")


def write_images(directory: epath.Path, images: Mapping[str, np.ndarray], suffix: str) -> None:
    require_image_ownership(directory, images, suffix)
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Software", _SOFTWARE)
    for name, image in images.items():
        Image.open(io.BytesIO(png_bytes(image))).save(buffer := io.BytesIO(), "PNG", pnginfo=tags)
        write_atomically(directory / f"{name}{suffix}.png", buffer.getvalue())
