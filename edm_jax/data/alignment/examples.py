"""Decides which example of one source goes with which of another."""

import itertools
import posixpath
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from edm_jax.data.alignment.file_names import generate_name_keys, get_row_numbers
from edm_jax.data.alignment.keys import (
    DATE_PRECISIONS,
    TIME,
    format_date,
    normalize_key_name,
    parse_dates,
    parse_identifiers,
)
from edm_jax.data.source import Reordered, Source
from edm_jax.data.survey import kind_of, normalised
from edm_jax.errors import UserError

# One key for each example of the reference, and one for each of the other source.
KeyPair: TypeAlias = tuple[Sequence[Hashable], Sequence[Hashable]]
# Such a column must match the files. Any other must if it matches half of them.
_IDENTIFYING_NAME = re.compile(r".*(id|file|filename|path)|image|imagename")


class _Mismatch(NamedTuple):
    unmatched_count: float
    description: str


def _join(
    key_pairs: Iterable[KeyPair], source: Source, reference: Source, allows_extras: bool
) -> list[int] | _Mismatch:
    """Returns the index in `source` of each reference example under the first keys that match, or the nearest miss."""
    mismatch = _Mismatch(np.inf, f"Several examples beside {source.name(0)} or {reference.name(0)} share a key")
    for reference_keys, keys in key_pairs:
        if list(reference_keys) == list(keys) and (allows_extras or len(set(keys)) == len(keys)):
            return list(range(len(keys)))
        indices = {key: index for index, key in enumerate(keys)}
        has_repeats = len(set(reference_keys)) < len(reference_keys)
        order = [indices.get(key, -1) for key in reference_keys]
        extras = sorted(set(range(len(keys))) - set(order))
        # Numbers that restart in each file repeat on one side and leave extras on the other.
        if len(indices) < len(keys) or (has_repeats and (extras or not allows_extras)):
            continue
        unmatched = [(reference, index) for index, partner in enumerate(order) if partner < 0]
        unmatched += [] if allows_extras else [(source, index) for index in extras]
        if not unmatched:
            return order
        if len(unmatched) < mismatch.unmatched_count:
            mismatch = _Mismatch(len(unmatched), f"{unmatched[0][0].name(unmatched[0][1])} has no partner")
    return mismatch


def _generate_column_keys(names: Sequence[tuple[str, str]], source: Source, reference: Source) -> Iterator[KeyPair]:
    """Yields the rows of the paired key columns `names`, with dates at ever lower precision."""
    identifiers: list[list[Sequence[Hashable]]] = [[], []]
    dates = None
    for pair in names:
        columns = [(each.keys[name], each.name(0)) for each, name in zip((reference, source), pair, strict=True)]
        parsed = [parse_dates(*column) if normalize_key_name(pair[0]) == TIME else None for column in columns]
        if parsed[0] and parsed[1] and not dates:
            dates = parsed[0], parsed[1]
        else:
            for side, (values, _) in zip(identifiers, columns, strict=True):
                side.append(parse_identifiers(values))
    for precision in DATE_PRECISIONS if dates else (0,):
        periods = [[date[:precision] for date in side] for side in dates or ()]
        if any(len(set(coarse)) < len(set(exact)) for coarse, exact in zip(periods, dates or (), strict=True)):
            return
        rows = [list(zip(*identifiers[side], *periods[side : side + 1], strict=True)) for side in (0, 1)]
        yield rows[0], rows[1]


def _get_names(source: Source, key_name: str) -> Sequence[str]:
    """Returns the file stems of `source`, or else the key column `key_name` written as stems."""
    if source.stems:
        return source.stems
    values = source.keys[key_name]
    if normalize_key_name(key_name) == TIME and (dates := parse_dates(values, source.name(0))):
        return list(map(format_date, dates))
    names = [normalised(str(value)) for value in values.tolist()]
    return [name if kind_of(name) == "other" else posixpath.splitext(name)[0] for name in names]


def _get_identifying_names(source: Source) -> list[str]:
    """Returns the names of the keys that say more than the rows' positions."""
    positions = np.arange(len(source)).astype(str)
    return [name for name, values in source.keys.items() if name != "index" and (values.astype(str) != positions).any()]


def _join_by_identity(source: Source, reference: Source) -> tuple[list[int], str] | None:
    """Returns the order and the name of the key that gave it, or None if the sources share no kind of key."""
    names = {normalize_key_name(name): name for name in source.keys}
    shared = [(name, names[key]) for name in reference.keys if (key := normalize_key_name(name)) in names]
    # Each attempt is (the key's name, its values, whether it must match).
    attempts: list[tuple[str, Iterable[KeyPair], bool]] = []
    if shared := [pair for pair in shared if pair[0] != "index"] or shared:
        key_name = " and ".join(name for _, name in shared)
        columns = ((reference.keys[first].astype(str), source.keys[second].astype(str)) for first, second in shared)
        if source.keys is reference.keys or all(itertools.starmap(np.array_equal, columns)):
            return list(range(len(source))), key_name
        attempts = [(key_name, _generate_column_keys(shared, source, reference), True)]
    elif source.stems and reference.stems:
        order = _join(generate_name_keys(reference.stems, source.stems), source, reference, allows_extras=False)
        if isinstance(order, _Mismatch):
            raise UserError(f"{order.description}. Partners must share a name or a number, as 7.jpg and 7_mask.png do.")
        return order, "file name"
    elif source.stems or reference.stems:
        for name in _get_identifying_names(reference if source.stems else source):
            pairs = generate_name_keys(_get_names(reference, name), _get_names(source, name))
            attempts.append((name, pairs, bool(_IDENTIFYING_NAME.fullmatch(normalize_key_name(name)))))
    elif source.keys and reference.keys:
        # Keys with different names, such as patient and subject_id, are one key if they hold the same values.
        for pair in itertools.product(_get_identifying_names(reference), _get_identifying_names(source)):
            attempts.append((pair[1], _generate_column_keys([pair], source, reference), False))
    failure = ""
    for name, key_pairs, is_required in sorted(attempts, key=lambda attempt: not attempt[2]):
        order = _join(key_pairs, source, reference, allows_extras=True)
        if not isinstance(order, _Mismatch):
            return order, name
        if not failure and (is_required or order.unmatched_count <= len(reference) / 2):
            failure = f"{order.description}, going by {name}"
    if failure:
        raise UserError(f"{failure}. Give both sides the same values there, or drop it from one to pair by position.")
    return None


def _align_unshuffled(source: Source, reference: Source, description: str) -> Source:
    if joined := _join_by_identity(source, reference):
        order, key_name = joined
    elif len(reference) != len(source):
        raise UserError(
            f"There are {len(reference):,} examples and {len(source):,} {description}. Each example needs one."
        )
    else:
        by_row = {row: index for index, row in enumerate(get_row_numbers(source))}
        order, key_name = [by_row[row] for row in get_row_numbers(reference)], "position"
    is_unchanged = order == list(range(len(source)))
    if not is_unchanged or (not joined and any(each.keys for each in (source, reference))):
        unused_count = len(source) - len(set(order))
        source.account.note(
            f"The {description} were matched by {key_name}"
            + f", and {unused_count:,} are not used" * bool(unused_count)
        )
    return source if is_unchanged else Reordered(source, order)


def _get_original_indices(source: Source) -> np.ndarray:
    if source.earlier_places is None:
        raise UserError(
            f"The data with {source.name(0)} was shuffled when it was prepared, so only all of it can be matched."
        )
    return source.earlier_places


def align_examples(source: Source, reference: Source, description: str) -> Source:
    """Returns `source` in the order of `reference`. Data that was shuffled when prepared counts in its original order."""
    if source.block_length:
        if reference.block_length and np.array_equal(_get_original_indices(reference), _get_original_indices(source)):
            return source
        source = Reordered(source, np.argsort(_get_original_indices(source)).tolist())
    source = _align_unshuffled(source, reference, description)
    return Reordered(source, _get_original_indices(reference).tolist()) if reference.block_length else source
