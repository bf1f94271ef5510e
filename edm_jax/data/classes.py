"""From labels as people write them to numbered classes, and from a class's name back to its number."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from edm_jax.data.account import Account
from edm_jax.errors import UserError

_MAX_CLASSES = 100_000


def as_text(label: Any) -> str:
    """A whole number is written plainly, be it 3.0, 3.000E+00 or 3 000."""
    text = label.decode() if isinstance(label, bytes) else str(label)
    if re.fullmatch(r"[+-]?\d{1,3}(\s\d{3})+", text.strip()):
        return "".join(text.split())
    is_float = re.fullmatch(r"[+-]?\d{1,15}(\.0+|(\.\d+)?[eE]\+[01]\d)", text.strip())
    return str(int(float(text))) if is_float and float(text).is_integer() else text


def _tidied(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def folded(text: str) -> str:
    """Without the differences that a reader would not notice, or not mind."""
    return unicodedata.normalize("NFKC", _tidied(text)).casefold().removesuffix(".")


def class_key(label: Any) -> int | str:
    """Equal for all spellings of one class. A single letter keeps its case, as handwritten a and A differ."""
    text = _tidied(as_text(label))
    if re.fullmatch(r"[+-]?\d{1,18}", text):
        return int(text)
    return folded(text) if len(text) > 1 else text


def label_texts(labels: Sequence[Any], place: str) -> list[str]:
    """Refuses what cannot be a class, such as a gap or a measurement."""
    for index, label in enumerate(labels):
        is_whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
        if not (is_whole or (isinstance(label, str | bytes) and label.strip())):
            raise UserError(
                f"{place} gives example {index} the class {label!r}. A class is a name or a whole number. "
                "Mend it, or set data.labels=false."
            )
    return [as_text(label) for label in labels]


def numbered(texts: Sequence[str], account: Account) -> tuple[list[int], tuple[str, ...]]:
    """Each example's class number, and the names of the classes that occur: numbers in order, then words."""
    spellings = collections.defaultdict(list)
    counts = collections.Counter(texts)
    # The commonest spelling names the class, and of equally common ones the plainest.
    for text in sorted(counts, key=lambda text: (-counts[text], text != folded(text), text)):
        spellings[class_key(text)].append(text)
    if len(spellings) > _MAX_CLASSES:
        raise UserError(f"The data has {len(spellings):,} classes, and the limit is {_MAX_CLASSES:,}.")
    names = {key: _tidied(alike[0]) for key, alike in spellings.items()}
    order = sorted(names, key=lambda key: (0, key) if isinstance(key, int) else (1, names[key]))
    for alike in spellings.values():
        if len(alike) > 1:
            account.note("Taken as one class", " and ".join(map(repr, alike)))
    numbers = {text: number for number, key in enumerate(order) for text in spellings[key]}
    return [numbers[text] for text in texts], tuple(names[key] for key in order)


def numbered_as(texts: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Each example's number among given classes, or None if one is not among them."""
    exact = {name: number for number, name in enumerate(names)}
    alike = {class_key(name): number for number, name in enumerate(names)}
    numbers = {text: exact.get(text, alike.get(class_key(text), -1)) for text in set(texts)}
    return None if -1 in numbers.values() else [numbers[text] for text in texts]
