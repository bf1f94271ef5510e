"""Measures sample quality against training time: each recipe trains for the same number of seconds.

    python -m benchmarks.time_to_quality train paper:0.001 muon adam:0.05 --seconds=150 --data=TRAIN --held-out=TEST
    python -m benchmarks.time_to_quality score --data=TRAIN --held-out=TEST --extractor=dinov2=hf:facebook/dinov2-small

A run is RECIPE or RECIPE:LEARNING_RATE. The runs of one command compile in parallel, each in an equal fraction of the
device's memory, and then train one at a time. `score` compares the samples of every run in --out with the held-out
images, and an equal number of training images too, whose score is the floor. Finished work is not repeated.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import edm_jax as edm

# About 28 million parameters in either architecture.
NETWORK = {"channels": 128, "multipliers": (1, 2, 2), "blocks": 2, "attention": (16,)}
SAMPLER = {"solver": "ipndm", "steps": 16}
LOG_RECORD_COUNT, CALIBRATION_STEP_COUNT = 10, 200
# Functions from the run's length in images to its settings.
RECIPES = {
    # The paper's warmup is longer than these runs, which are also too short to gain from dropout or augmentation.
    "paper": lambda image_count: {"train": {"rampup": image_count // 10, "dropout": 0}},
    "muon": lambda image_count: edm.preset("fast"),
    "adam": lambda image_count: edm.make_config(edm.preset("fast"), {"train.optimiser": "adam"}),
}
SPAWN = multiprocessing.get_context("spawn")


def make_run_config(run, step_count, options):
    recipe, _, learning_rate = run.partition(":")
    image_count = step_count * options.batch
    training = {"images": image_count, "log_every": image_count // LOG_RECORD_COUNT, "preview_images": 0}
    # An explicit micro-batch keeps the step independent of the process's memory fraction.
    training |= {"batch": options.batch, "micro_batch": options.batch}
    training |= {"learning_rate": float(learning_rate)} if learning_rate else {}
    data = {"source": options.data, "validation": options.held_out}
    settings = {"seed": options.seed, "network": NETWORK, "train": training, "data": data}
    return edm.make_config(RECIPES[recipe](image_count), settings, options.settings)


def create_process_pool(process_count):
    # JAX reads this as a worker starts its backend. The remainder is for the workers' CUDA contexts.
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{0.85 / process_count:.3f}"
    return ProcessPoolExecutor(process_count, SPAWN, initializer=edm.initialize)


def time_training(run, step_count, result_path, options, compiled_barrier, device_lock):
    """Trains, and writes the timings to `result_path` and the model beside it.

    The first log interval shares the device, so `seconds` counts its images at the
    throughput of the other intervals, which have the device alone. Validation is not timed.
    """
    config, records = make_run_config(run, step_count, options), []
    with tempfile.TemporaryDirectory() as workdir, contextlib.ExitStack() as exclusive_use:

        def record_metrics(event):
            records.append(event.metrics)
            if len(records) == 1:
                compiled_barrier.wait()
                exclusive_use.enter_context(device_lock)
            elif event.images == config.train.images:
                exclusive_use.close()

        try:
            model = edm.train(config, workdir, callbacks=[record_metrics])
        except BaseException:
            # The other workers would otherwise wait for this one for ever.
            compiled_barrier.abort()
            raise
        model.save(result_path.with_name("model"))
    first, last = records[0], records[-1]
    throughput = (last["images"] - first["images"]) / (last["seconds"] - first["seconds"])
    result = {
        "device": jax.devices()[0].device_kind,
        "parameters": model.parameter_count,
        "images": last["images"],
        "images_per_second": throughput,
        "seconds": last["images"] / throughput,
        "skipped_steps": last["skipped"],
        "held_out_losses": [record["validation_loss"] for record in records],
    }
    result_path.write_text(json.dumps(result))
    print(result_path.parent.name, json.dumps(result), flush=True)


def train_runs(jobs, options):
    """`jobs` maps each result path to its (run, step count)."""
    pending = {path: job for path, job in jobs.items() if not path.exists()}
    if not pending:
        return
    with SPAWN.Manager() as manager, create_process_pool(len(pending)) as pool:
        shared = options, manager.Barrier(len(pending)), manager.Lock()
        for future in [pool.submit(time_training, *job, path, *shared) for path, job in pending.items()]:
            future.result()


def train_for_equal_time(options):
    """The schedules depend on the run's length in images, so short runs first measure each recipe's throughput."""
    recipes = {run: run.partition(":")[0] for run in options.runs}
    calibrations = {recipe: options.out / "calibration" / recipe / "timing.json" for recipe in recipes.values()}
    train_runs({path: (recipe, CALIBRATION_STEP_COUNT) for recipe, path in calibrations.items()}, options)
    jobs = {}
    for run, recipe in recipes.items():
        throughput = json.loads(calibrations[recipe].read_text())["images_per_second"]
        name = f"{options.seconds:g}s-{run.replace(':', '-')}-seed{options.seed}"
        jobs[options.out / name / "timing.json"] = run, round(options.seconds * throughput / options.batch)
    train_runs(jobs, options)


def generate_samples(directory, options):
    model = edm.load(directory / "model")
    config = edm.make_config(model.config, {"precision": options.precision})
    return edm.generate(dataclasses.replace(model, config=config), range(options.samples), **SAMPLER)


def score_images(images, result_path, options):
    scores = {}
    for extractor, _, weights in (text.partition("=") for text in options.extractor):
        settings = {"extractor": extractor, "weights": weights, "reference": options.held_out}
        score = edm.evaluate_images(images, {"evaluate": settings | {"metrics": ["precision_recall"]}})
        scores[extractor] = {score.metric: score.value, score.kernel_metric: score.kernel_value, **score.metrics}
    result_path.write_text(json.dumps(scores))
    print(result_path.relative_to(options.out), json.dumps(scores), flush=True)


def score_floor(result_path, options):
    images = edm.read_dataset(options.data).images
    score_images(np.random.default_rng(0).permutation(images)[: options.samples], result_path, options)


def score_runs(options):
    floor_path, name = (
        options.out / f"floor-{options.samples}.json",
        f"scores-{options.samples}-{options.precision}.json",
    )
    directories = [path.parent for path in sorted(options.out.glob("*/timing.json"))]
    with create_process_pool(options.processes) as pool:
        # The floor caches the reference statistics while the other workers sample.
        floor = None if floor_path.exists() else pool.submit(score_floor, floor_path, options)
        pending = [directory for directory in directories if not (directory / name).exists()]
        samples = {directory / name: pool.submit(generate_samples, directory, options) for directory in pending}
        if floor:
            floor.result()
        for future in [pool.submit(score_images, images.result(), path, options) for path, images in samples.items()]:
            future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    train, score = commands.add_parser("train"), commands.add_parser("score")
    for command, function in ((train, train_for_equal_time), (score, score_runs)):
        command.set_defaults(function=function)
        command.add_argument("--data", required=True, help="the training images: anything that data.source takes")
        command.add_argument("--held-out", required=True, help="the images for the held-out loss and the scores")
        command.add_argument("--out", type=Path, default=Path("runs/time_to_quality"), help="one for each setup")
    train.add_argument("runs", nargs="+", help=f"RECIPE[:LEARNING_RATE], with a recipe of {', '.join(RECIPES)}")
    train.add_argument("--seconds", type=float, required=True, help="the training time of each run")
    train.add_argument("--batch", type=int, default=256)
    train.add_argument("--seed", type=int, default=0)
    train.add_argument("--settings", type=json.loads, default={}, help='overrides, as {"network.channels": 64}')
    score.add_argument("--extractor", action="append", required=True, help="NAME[=WEIGHTS]; may be repeated")
    score.add_argument("--samples", type=int, default=5000)
    score.add_argument("--precision", default="float16", help="of sampling")
    score.add_argument("--processes", type=int, default=1, help="how many runs are scored in parallel")
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
