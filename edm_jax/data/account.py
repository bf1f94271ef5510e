"""What a source held besides its examples, and what was done to them, for the user to read."""

import collections
from collections.abc import Sequence


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first few, on one line whatever they contain."""
    return ", ".join(name if name.isprintable() else repr(name) for name in names[:most]) + ", …" * (len(names) > most)


class Account:
    def __init__(self) -> None:
        self._names: dict[str, list[str]] = collections.defaultdict(list)
        # Whether the source has both a training split and a held-out one.
        self.has_splits = False

    def note(self, event: str, *names: str) -> None:
        self._names[event].extend(names)

    def pass_over(self, reason: str, *names: str) -> None:
        if names:
            self.note(f"Passed over, as {reason}", *names)

    def __str__(self) -> str:
        return " ".join(
            f"{event}: {listed(names)}{f' ({len(names):,} in all)' * (len(names) > 3)}." if names else f"{event}."
            for event, names in self._names.items()
        )
