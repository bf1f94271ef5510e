"""Distinguishes an intact file that uses an unimplemented feature from a damaged one."""

from collections.abc import Iterator
from contextlib import contextmanager

from edm_jax.errors import UserError
from edm_jax.runtime.files import PathLike, reading


@contextmanager
def wrap_import_errors(path: PathLike, description: str) -> Iterator[None]:
    """Like `reading`, but reports a `NotImplementedError` by its cause and not as damage."""
    with reading(path, description):
        try:
            yield
        except NotImplementedError as error:
            raise UserError(f"{path} cannot be imported: {error}.") from error
