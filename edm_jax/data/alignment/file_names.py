"""Compares file names that differ by prefixes, suffixes and zero padding."""

import posixpath
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

from edm_jax.data.source import Source
from edm_jax.errors import UserError

Words: TypeAlias = tuple[str | int, ...]


def _split_words(stem: str) -> Words:
    """IMG_007 becomes ("img", 7)."""
    return tuple(int(word) if word.isdecimal() else word for word in re.findall(r"\d+|[^\W\d_]+", stem.casefold()))


def _strip_affixes(names: list[Words], kinds: tuple[type, ...]) -> list[Words]:
    """Removes the words of these types that all names have at one position, counted from the start or the end."""
    for _ in ("start", "end"):
        columns = enumerate(zip(*names, strict=False))
        shared = {index for index, words in columns if len(set(words)) == 1 and isinstance(words[0], kinds)}
        names = [tuple(word for index, word in enumerate(name) if index not in shared)[::-1] for name in names]
    return names


def generate_name_keys(
    first: Sequence[str], second: Sequence[str]
) -> Iterator[tuple[Sequence[Hashable], Sequence[Hashable]]]:
    """Yields ever looser keys for two lists of file stems. The numbers in the names must agree in all of them."""
    yield first, second
    for part in (str, posixpath.basename):
        sides = [[_split_words(part(stem)) for stem in stems] for stems in (first, second)]
        yield sides[0], sides[1]
        # 7_mask goes with photo7, and 7x4 with 7.
        plain = [_strip_affixes(names, (str,)) for names in sides]
        yield plain[0], plain[1]
        yield plain[0], _strip_affixes(sides[1], (str, int))
        yield _strip_affixes(sides[0], (str, int)), plain[1]


def get_row_numbers(source: Source) -> list[int]:
    """Returns, for each example, the row of an array that goes with it."""
    rows = list(range(len(source)))
    if not source.stems:
        return rows
    counted = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), stem) for stem in source.stems]
    if counted == sorted(counted):
        return rows
    # Sorted as text, 10 comes before 2. Only files that are numbered without a gap say which row is theirs.
    names = _strip_affixes([_split_words(posixpath.basename(stem)) for stem in source.stems], (str, int))
    for first in (0, 1):
        if set(names) == {(first + row,) for row in rows}:
            return [int(name[0]) - first for name in names]
    raise UserError(
        f"The files beside {source.name(0)} sort otherwise by name than by number, so it is unclear which row of an "
        "array goes with which. Give both as folders, or pad the numbers with zeros."
    )
