"""Worker processes that call functions on request, with a deadline on each reply."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection

from benchmarks.timing import call_function


class WorkerError(Exception):
    """The worker raised an exception, exited, or missed its deadline."""


class Worker:
    def __init__(self, log_path, environment=None):
        self._log_path = log_path
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection, log_path.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(child_connection.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (environment or {}),
                pass_fds=[child_connection.fileno()],
                # `close` kills the process group, which includes compiler subprocesses.
                start_new_session=True,
            )

    def send_request(self, module_name, function_name, *arguments):
        # If the worker has exited, `receive_result` reports it.
        with contextlib.suppress(OSError):
            self._connection.send((module_name, function_name, arguments))

    def receive_result(self, deadline):
        """`deadline` is a value of `time.monotonic()`."""
        try:
            if self._connection.poll(max(0, deadline - time.monotonic())):
                error, result = self._connection.recv()
            else:
                error = "Timed out. Select fewer parts or cases, or raise --timeout."
        except (EOFError, OSError):
            last_lines = self._log_path.read_text(errors="replace").splitlines()[-1:]
            error = f"The process exited. {''.join(last_lines)[:300]}"
        if error:
            raise WorkerError(f"{error} The log is {self._log_path}.")
        return result

    def close(self):
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _serve_requests(connection):
    os.set_inheritable(connection.fileno(), False)
    while True:
        module_name, function_name, arguments = connection.recv()
        try:
            reply = None, call_function(module_name, function_name, *arguments)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", None
        connection.send(reply)


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
