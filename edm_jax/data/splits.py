"""Telling training data from held-out data by the names of folders and files."""

import collections
import posixpath
import re
from collections.abc import Iterable, Sequence

from edm_jax.data.account import Account, listed
from edm_jax.errors import UserError

SPLIT_COLUMNS = ("split", "subset", "partition", "set", "usage")
_SPLIT = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|t10k)(?![a-z])")


def _fold(name: str) -> str:
    """trainA becomes train_a."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_held_out(name: str) -> bool:
    return bool((match := _SPLIT.search(_fold(name))) and not match[1])


def are_named_by_split(names: list[str]) -> bool:
    """Whether one directory has files such as train_0.png and test_0.png, and every file's name gives its split."""
    if not all(_SPLIT.search(_fold(posixpath.basename(name))) for name in names):
        return False
    splits = {(posixpath.dirname(name), is_held_out(posixpath.basename(name))) for name in names}
    return len(splits) > len(dict(splits))


def for_validation(held_out: list[str]) -> list[str]:
    """The validation split if there is one, so that the test split stays unseen."""
    return [name for name in held_out if not re.search("test|t10k", posixpath.basename(name).lower())] or held_out


def files_of_split(names: list[str], held_out: bool, account: Account) -> list[str]:
    """Of files such as train-0.parquet and test-0.parquet, those that are wanted. One split alone is always read."""
    others = [name for name in names if is_held_out(posixpath.basename(name))]
    if len(others) in (0, len(names)):
        return names
    account.has_splits = True
    if held_out:
        return for_validation(others)
    account.pass_over("held out", *others)
    return sorted(set(names) - set(others))


def find_other_splits(cells: Sequence[str], held_out: bool, account: Account) -> list[int]:
    """Returns the rows to skip, given a column in `SPLIT_COLUMNS`. One with other values than splits skips none."""
    splits = sorted(set(cells))
    if not all(_SPLIT.search(_fold(split)) for split in splits):
        return []
    selected = set(files_of_split(splits, held_out, account))
    return [row for row, cell in enumerate(cells) if cell not in selected]


def _group_split_directories(siblings: Iterable[str]) -> list[list[str]]:
    """Groups those whose names differ only in the split: seg_train and seg_test, but not bullet_train and test_tube."""
    groups = collections.defaultdict(list)
    for name in sorted(siblings):
        if _SPLIT.search(_fold(name)):
            groups[_SPLIT.sub("", _fold(name), count=1)].append(name)
    return [names for names in groups.values() if len(names) > 1]


def folders_of_split(names: list[str], held_out: bool, account: Account) -> list[str]:
    """Wherever train/ lies beside test/ or val/, only what is in the one that is wanted."""
    children = collections.defaultdict(set)
    for folder in {posixpath.dirname(name) for name in names}:
        while folder.strip("/"):
            folder, child = posixpath.split(folder)
            children[folder].add(child)
    left_out: list[str] = []
    validation: list[str] = []
    for parent, siblings in sorted(children.items()):
        training: list[str] = []
        for splits in _group_split_directories(siblings):
            held_out_splits = list(filter(is_held_out, splits))
            if len(splits) != len(held_out_splits) + 1:
                shown = listed([posixpath.join(parent, name) for name in splits])
                raise UserError(f"{shown} look like splits, and not one of them is for training. Give the one to read.")
            training += set(splits) - set(held_out_splits)
            validation.append(posixpath.join(parent, for_validation(held_out_splits)[0], ""))
        if training:
            # trainB may have no testB.
            training += [name for name in siblings if re.match("train(ing)?_.$", _fold(name))]
            left_out += [posixpath.join(parent, name, "") for name in sorted(siblings - set(training))]
            account.has_splits = True
    if held_out and validation:
        wanted = tuple(validation)
        return [name for name in names if name.startswith(wanted)]
    account.pass_over("outside the training split", *left_out)
    prefixes = tuple(left_out)
    return [name for name in names if not name.startswith(prefixes)]


def without_split(folder: str, held_out: bool) -> str:
    """cat/train is the class cat, as is cat/val among held-out data. A folder that is only called train is a class."""
    parent, last = posixpath.split(folder)
    is_split = is_held_out(last) if held_out else last.lower() in ("train", "training")
    return parent if parent and is_split else folder
