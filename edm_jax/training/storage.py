"""Orbax, set up for one process that stores NumPy arrays, and to fail with one exception and no more."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


async def _all_of(transfers: Iterable[Awaitable[Any]]) -> list[Any]:
    results = await asyncio.gather(*transfers, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Waits for every array. Orbax's own gives up at the first failure, and each other then prints a traceback."""

    async def _background_serialize(self, values: Any, infos: Any, args: Any = None) -> None:
        write = super()._background_serialize
        await _all_of(write([value], [info], [arg]) for value, info, arg in zip(values, infos, args, strict=True))

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        read, args = super().deserialize, args or [ocp.RestoreArgs()] * len(infos)
        return [array for [array] in await _all_of(read([info], [arg]) for info, arg in zip(infos, args, strict=True))]


@contextmanager
def checkpointer() -> Iterator[Any]:
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    handlers = ocp.type_handlers.create_type_handler_registry((np.ndarray, _PatientHandler()))
    # Orbax logs pages about a failure that its caller reports in a line.
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=handlers)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as made:
            yield made
    finally:
        logger.setLevel(level)
