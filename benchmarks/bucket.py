"""Reading prepared data and writing logs in a stand-in for Cloud Storage that takes 30 ms a request.

    python -m benchmarks.bucket [SOURCE]

SOURCE, by default the built-in images, is repeated to 40,000 RGB images of 64×64, which count as too large to keep.
Two processes then each take their half of batches of 512. The stand-in runs on the same cores.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import edm_jax as edm
from edm_jax.data import checking, prepare
from edm_jax.data.batches import training_batches
from edm_jax.runtime.files import as_path
from edm_jax.runtime.metrics import MetricsLog
from tests.bucket import serve_bucket

IMAGES, BATCH, STEPS, LATENCY = 40_000, 512, 256, 0.03
checking.MEMORY_BYTES = 2**27


def read(half):
    places = np.array_split(np.arange(BATCH), 2)[half]
    batches = training_batches(edm.read_dataset("gs://bucket/data"), BATCH, 0, places=places)
    # Both start at once, and the time includes their first blocks.
    print(flush=True)
    input()
    start = time.perf_counter()
    count = sum(len(batch["image"]) for batch in itertools.islice(batches, STEPS))
    print(f"process {half}: {count / (time.perf_counter() - start):,.0f} images/s", file=sys.stderr)


def log():
    lines = MetricsLog(as_path("gs://bucket/run"), 0)
    for earlier in (10, 50_000):
        line = {"images": 0, "loss_by_sigma": [[0.1234, 0.12345, 100]] * 20}
        lines.records[:] = [line] * earlier
        start = time.perf_counter()
        for _ in range(10):
            lines.write(line)
        print(f"a line after {earlier:,} others: {100 * (time.perf_counter() - start):.0f} ms")


def main(source="builtin:fashion-mnist"):
    images = edm.read_dataset(source, 64, labels=False).take(np.arange(4000))["image"]
    with tempfile.TemporaryDirectory() as folder, serve_bucket(LATENCY) as (objects, environment):
        prepare.prepare(np.tile(images, (IMAGES // len(images), 1, 1, 3 // images.shape[3])), folder)
        objects |= {f"data/{path.name}": (1, path.read_bytes()) for path in Path(folder).iterdir()}
        os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        os.environ |= environment
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = [
            [sys.executable, "-c", f"from benchmarks import bucket; bucket.{call}"]
            for call in ("read(0)", "read(1)", "log()")
        ]
        readers = [subprocess.Popen(command, **pipes) for command in commands[:2]]
        for reader in readers:
            reader.stdout.readline()
        for reader in readers:
            print(file=reader.stdin, flush=True)
        if any([reader.wait() for reader in readers]):  # noqa: C419
            sys.exit(1)
        subprocess.run(commands[2], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
