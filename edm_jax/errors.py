"""The one exception that means "your input, not our bug"."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a setting, a path or a file. The message names the cause and the remedy."""


def suggestion(name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [k for k in known if k.endswith(f".{name}")] or difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""
