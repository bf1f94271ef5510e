"""Runs one edm_jax job as several CPU processes on 127.0.0.1, to try a cluster's job without the cluster.

python launch/local.py --processes=2 --devices=2 -- --config=demo
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time

# How long the others get to end by themselves once one process has failed.
GRACE_SECONDS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=2, choices=range(1, 65), metavar="N")
    parser.add_argument("--devices", type=int, default=1, choices=range(1, 65), metavar="N", help="in each process")
    parser.add_argument("arguments", nargs="+", help="edm_jax's own, after --")
    options = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(options.devices),
        "EDM_JAX_COORDINATOR": coordinator,
        "EDM_JAX_PROCESSES": str(options.processes),
    }
    command = [sys.executable, "-m", "edm_jax.main", *options.arguments]
    # In sessions of their own, so that Ctrl-C reaches each of them once, from here.
    processes = [
        subprocess.Popen(command, env=environment | {"EDM_JAX_PROCESS": str(index)}, start_new_session=True)
        for index in range(options.processes)
    ]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        passed_on = signal.SIGTERM if number == signal.SIGHUP else number
        signal.signal(number, lambda *_, number=passed_on: [process.send_signal(number) for process in processes])

    deadline, failure = float("inf"), 0
    while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if not failure and (failure := next(filter(None, codes), 0)):
            deadline = time.monotonic() + GRACE_SECONDS
        time.sleep(0.05)
    for process in processes:
        process.kill()
    failure = failure or next(filter(None, codes), 0)
    return 128 - failure if failure < 0 else failure


if __name__ == "__main__":
    sys.exit(main())
