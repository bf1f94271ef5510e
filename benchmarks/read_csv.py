"""Measures the CPU time and peak memory of reading a CSV table: python -m benchmarks.read_csv MEGABYTES."""

import argparse
import io
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import edm_jax as edm
from edm_jax.data.opening import open_source
from edm_jax.data.source import Options


def write_table(path: Path, byte_count: float, column_count: int, missing_fraction: float) -> None:
    """Repeats one block of rows, so that writing takes little time and memory."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1000, column_count))
    values[rng.random(values.shape) < missing_fraction] = np.nan
    np.savetxt(buffer := io.StringIO(), values, fmt="%.6f", delimiter=",")
    block = buffer.getvalue().replace("nan", "")
    with path.open("w") as file:
        file.write(",".join(f"x{index}" for index in range(column_count)) + "\n")
        file.writelines([block] * round(byte_count / len(block)))


def get_peak_megabytes() -> float:
    # macOS counts bytes, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float, help="the size of the file")
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--missing", type=float, default=0, help="the fraction of cells that are empty")
    parser.add_argument("--parse-only", action="store_true", help="skip the pass that checks and measures the rows")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        write_table(path, 1e6 * arguments.megabytes, arguments.columns, arguments.missing)
        baseline, start = get_peak_megabytes(), time.process_time()
        row_count = len(open_source(path, Options()) if arguments.parse_only else edm.read_dataset(path))
        print(
            f"{path.stat().st_size / 1e6:.0f} MB of text, {8 * row_count * arguments.columns / 1e6:.0f} MB as float64: "
            f"{time.process_time() - start:.1f} CPU seconds, "
            f"peak memory {get_peak_megabytes():.0f} MB, of which {baseline:.0f} MB before reading."
        )


if __name__ == "__main__":
    main()
