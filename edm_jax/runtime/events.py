"""TensorBoard's event file."""

import contextlib
import os
import re
import time
import uuid
from typing import Any

import numpy as np
from etils import epath

from edm_jax.runtime.files import is_local

# In a bucket each flush uploads the whole file, so one is ended after this long and another begun.
_FILE_SECONDS = 120


class EventLog:
    """Writes in the caller's thread. The library's own thread dies of one failed write, and its caller then hangs."""

    def __init__(self, folder: epath.Path, images: int) -> None:
        self._folder, self._begun_at = folder, time.monotonic()
        self._writer: Any = None
        # TensorBoard then hides the events from this step on, which will be taken again.
        self._first_step = images + 1

    def _write(self, images: int, *summaries: Any) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # Slow to import.
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        try:
            if self._writer is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._writer = EventsWriter(os.fspath(self._folder / "events"), f".{uuid.uuid4().hex[:6]}")
            if self._first_step:
                start = SessionLog(status=SessionLog.START)
                self._writer.write_event(Event(wall_time=time.time(), step=self._first_step, session_log=start))
                self._first_step = 0
            for summary in summaries:
                self._writer.write_event(Event(wall_time=time.time(), step=images, summary=summary))
            if is_local(self._folder):
                self._writer.flush()
            elif time.monotonic() - self._begun_at > _FILE_SECONDS:
                self._begun_at = time.monotonic()
                self.close()
        # A bucket's client has exceptions of its own.
        except Exception as error:
            # Nothing can be read past half a record, so the next event starts a new file.
            self.close()
            raise OSError(f"{self._folder}: {error}") from error

    def write_scalars(self, values: dict[str, float], images: int) -> None:
        from tensorboardX import summary

        names = (re.sub(r"\W+", "_", name, flags=re.ASCII) for name in values)
        self._write(images, *map(summary.scalar, names, values.values()))

    def write_image(self, name: str, image: np.ndarray, images: int) -> None:
        from tensorboardX import summary

        self._write(images, summary.image(name, image, dataformats="HWC"))

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(Exception):
                writer.close()
