"""Start-up, the input pipeline, PNG writing and peak memory, through the real command line where there is one.

python -m benchmarks.overheads [startup image pipeline scoring preparing netcdf netcdf_compression cifar modes]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.cases import DDPM

_RANDOM = np.random.default_rng(0)
_SMALL = ["--config.network.channels=8", "--config.network.multipliers=1", "--config.sampler.steps=2"]
_QUIET = ["--config.train.preview_images=0", "--config.evaluate.after_training=false"]
_DIFFUSERS = """
import sys, diffusers
diffusers.DDIMPipeline.from_pretrained(sys.argv[1])(num_inference_steps=35).images[0].save(sys.argv[2])
"""
_WRITE_NETCDF = """
import sys, numpy, xarray
values = numpy.random.default_rng(0).standard_normal((int(sys.argv[1]), 64, 64), "f4")
encoding = {"values": {"zlib": "zlib" in sys.argv}}
xarray.DataArray(values, dims=("time", "y", "x"), name="values").to_netcdf(sys.argv[2], encoding=encoding)
"""
_TIME_BATCHES = """
import resource, sys, time, numpy, xarray, edm_jax
read_dataset, start = edm_jax.read_dataset, time.process_time()
dataset, opened = read_dataset(sys.argv[1]), time.process_time()
for seed in range(20):
    dataset.take(numpy.random.default_rng(seed).integers(len(dataset), size=64))
anonymous = [line.split()[1] for line in open("/proc/self/status") if line.startswith("RssAnon")]
print(
    f"{opened - start:.1f} CPU s to open and check, {(time.process_time() - opened) / 20:.3f} for a batch of 64; "
    f"{int(anonymous[0]) / 2**20:.2f} GiB allocated, peak {resource.getrusage(0).ru_maxrss / 2**20:.2f} with mapped files"
)
"""


def _measure(title, *flags, until=None, program=("-m", "edm_jax.main")):
    """Prints the seconds until the program ends, or until it has written the file `until`, and its peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *program, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while until and not (until.exists() and until.stat().st_size) and time.perf_counter() - start < 600:
        time.sleep(0.02)
    if until:
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    failed = " (exit status not 0)" if status and not until else ""
    print(f"{title}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB{failed}", flush=True)


def _write_images(directory, count, shape=(32, 32, 3)):
    directory.mkdir()
    for index in range(count):
        Image.fromarray(_RANDOM.integers(0, 256, shape, np.uint8)).save(directory / f"{index}.png", compress_level=1)
    return directory


def measure_startup(directory):
    _measure("--help", "--help")
    _measure("a bad setting", "--config=cifar", "--config.train.bacth=1")
    for name in ("cold", "cached"):
        flags = ["--config=demo", f"--workdir={directory / name}", "--config.train.log_every=1"]
        _measure(f"first demo step, {name}", *flags, until=directory / name / "metrics.jsonl")


def measure_first_image(directory):
    """From nothing to one PNG file, with 35 evaluations on both sides."""
    for name in ("cold", "cached"):
        _measure(f"one image, {name}", "--mode=sample", f"--model=hf:{DDPM}", "--seeds=0", f"--out={directory / name}")
        _measure(f"diffusers, {name}", DDPM, directory / f"{name}.png", program=("-c", _DIFFUSERS))


def measure_pipeline(directory):
    import edm_jax as edm
    from edm_jax.cli.sample_files import write_each
    from edm_jax.data.batches import training_batches
    from edm_jax.runtime.files import as_path

    images = _RANDOM.integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    batches = training_batches(edm.read_dataset(images), 512, 0)
    next(batches)
    start = time.perf_counter()
    count = sum(len(next(batches)["image"]) for _ in range(400))
    print(f"input pipeline: {count / (time.perf_counter() - start):,.0f} images/s")
    start = time.perf_counter()
    write_each(as_path(directory), range(5000), [images[:5000]], None)
    print(f"writing PNG files: {5000 / (time.perf_counter() - start):,.0f} images/s", flush=True)


def measure_scoring(directory):
    # With the final score, so that the reference statistics are cached for both measurements.
    _measure("a small run", "--config=demo", f"--workdir={directory}", "--config.train.images=64", *_SMALL)
    for count in (1000, 10_000, 50_000):
        _measure(f"scoring {count:,}", "--mode=evaluate", f"--model={directory}", f"--config.evaluate.samples={count}")


def measure_preparing(directory):
    for count in (3000, 30_000):
        source, out = _write_images(directory / str(count), count), directory / f"prepared{count}"
        _measure(f"preparing {count:,}", "--mode=prepare", f"--config.data.source={source}", f"--out={out}")
    # The first of these fills the compilation cache.
    for run, count in enumerate((3000, 3000, 30_000)):
        flags = [
            f"--workdir={directory}/run{run}",
            f"--config.data.source={directory}/prepared{count}",
            *_SMALL,
            *_QUIET,
        ]
        _measure(f"training from {count:,}", "--config=demo", "--config.train.images=3000", *flags)


def measure_netcdf(directory):
    """The files are written by another process, whose memory the measured ones would otherwise start from."""
    for run, count in enumerate((6000, 6000, 60_000)):
        subprocess.run([sys.executable, "-c", _WRITE_NETCDF, str(count), path := directory / f"{count}.nc"], check=True)
        flags = [f"--workdir={directory}/run{run}", f"--config.data.source={path}", "--config.train.images=640"]
        title = f"training from {path.stat().st_size / 1e6:,.0f} MB"
        _measure(title, "--config=custom", *flags, "--config.network.multipliers=1,1", _SMALL[0], *_QUIET)


def measure_netcdf_compression(directory):
    """Times shuffled batches from NetCDF files, uncompressed and with xarray's default zlib chunks."""
    for count in (11_660, 116_600):
        for compression in ("none", "zlib"):
            path = directory / "data.nc"
            subprocess.run([sys.executable, "-c", _WRITE_NETCDF, str(count), path, compression], check=True)
            print(f"{count * 64 * 64 * 4 / 1e6:,.0f} MB, compression {compression}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", _TIME_BATCHES, path], stderr=subprocess.DEVNULL, check=True)


def measure_cifar(directory):
    """Memory does not depend on the batch, which is taken in micro-batches."""
    source = os.environ.get("SOURCE") or _write_images(directory / "data", 64)
    flags = [f"--config.data.source={source}", "--config.train.images=32", "--config.train.batch=32"]
    _measure(
        "configs/cifar.py",
        "--config=configs/cifar.py",
        f"--workdir={directory}/run",
        *flags,
        "--config.train.preview_images=4",
    )


def measure_modes(directory):
    """With the demo's network: one input cold and again, then 64 with what that has left in the cache."""
    _measure("a short run", "--config=demo", f"--workdir={directory}/run", "--config.train.images=32", *_QUIET)
    model, many = f"--model={directory}/run", _write_images(directory / "images", 64, (28, 28))
    one = _write_images(directory / "image", 1, (28, 28))
    Image.fromarray(np.tri(28, dtype=bool)).save(directory / "mask.png")
    extras = {"inpaint": [f"--mask={directory}/mask.png"], "edit": ["--sigma=1"], "invert": [], "likelihood": []}
    for size, images, seeds in [("one, cold", "0.png", "0"), ("one", "0.png", "0"), ("64", "", "0-63")]:
        out = f"--out={directory}/{size}"
        _measure(f"sample, {size}", "--mode=sample", model, f"--seeds={seeds}", f"{out}/sample")
        source = f"--config.data.source={many if size == '64' else one}"
        _measure(f"prepare, {size}", "--mode=prepare", source, f"{out}/prepare")
        for mode, flags in extras.items():
            written = [] if mode == "likelihood" else [f"{out}/{mode}"]
            _measure(f"{mode}, {size}", f"--mode={mode}", model, f"--images={many / images}", *flags, *written)
    more = f"--out={directory}/more"
    _measure("sample, 100 with other steps", "--mode=sample", model, "--seeds=0-99", "--config.sampler.steps=9", more)
    _measure("tune, 4 evaluations", "--mode=tune", model, "--evaluations=4")
    _measure("evaluate, 500", "--mode=evaluate", model)
    _measure("sweep, 3 step counts", "--mode=sweep", model, "--config.sweep.steps=4,6,8")


CASES = {
    "startup": measure_startup,
    "image": measure_first_image,
    "pipeline": measure_pipeline,
    "scoring": measure_scoring,
    "preparing": measure_preparing,
    "netcdf": measure_netcdf,
    "netcdf_compression": measure_netcdf_compression,
    "cifar": measure_cifar,
    "modes": measure_modes,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["EDM_JAX_CACHE"] = f"{scratch}/cache"
            CASES[name](Path(scratch))
