"""What each mode of the command line does. Each imports only what it needs, to start sooner."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from edm_jax.cli.request import Request
from edm_jax.data.conditions import NO_LABEL, Vector
from edm_jax.models.model import Model
from edm_jax.runtime.cluster import first_then_all, is_first_process, on_first_process
from edm_jax.runtime.devices import initialize
from edm_jax.runtime.downloads import is_url
from edm_jax.runtime.files import as_path
from edm_jax.runtime.progress import say
from edm_jax.settings.config import make_config, merge_overrides, section, with_origin
from edm_jax.settings.models import load_with
from edm_jax.settings.presets import run_name
from edm_jax.settings.stated import Origin, stated
from edm_jax.settings.usage import declare_usage, report_unused_settings

if TYPE_CHECKING:
    from edm_jax.inference.generation import Job
    from edm_jax.inference.inputs import Given


def _load(request: Request) -> Model:
    return first_then_all(lambda: load_with(request.model or "", request.settings))


def _run_folder(request: Request) -> epath.Path | None:
    """Results belong with a run, if --model is one."""
    name = request.model if len(request.flags.model or ()) == 1 else None
    is_run = name and not name.startswith(("hf:", "http:", "https:")) and (as_path(name) / "run.json").exists()
    return as_path(name) if name and is_run else None


def _print(result: object) -> None:
    if is_first_process():
        print(result)


def _train(request: Request) -> None:
    from edm_jax.settings.training import inherited_settings, train

    flags = request.flags
    model = _load(request) if flags.model else None
    # Unless it is given a whole config, fine-tuning goes on with the model's own.
    own = inherited_settings(model, stated(request.settings)) if model and not request.is_whole else {}
    workdir = flags.workdir or f"runs/{run_name(flags.config) if flags.config else 'finetune'}"
    train(merge_overrides(with_origin(own, Origin.INHERITED), request.settings), workdir, model=model)


def _distill(request: Request) -> None:
    from edm_jax.settings.distilling import distill

    workdir = request.flags.workdir or (_run_folder(request) or as_path("runs")) / "distilled"
    distill(_load(request), workdir, request.settings)
    say(f"Use it with --model={workdir} --config.sampler.steps=1 or 2")


def _get_output_directory(request: Request) -> epath.Path:
    return as_path(request.flags.out or "out")


def _resume_precision(request: Request, model: Model, config: ConfigDict) -> ConfigDict:
    from edm_jax.cli.output import get_resumed_precision

    precision = get_resumed_precision(_get_output_directory(request), model, config.precision)
    return make_config(config, {"precision": precision})


def _write(request: Request, model: Model, config: ConfigDict, job: "Job", label: str | None) -> None:
    from edm_jax.cli.output import claimed_folder, describe_inputs, result_names
    from edm_jax.cli.sample_files import one_file_for, write_all, write_each
    from edm_jax.settings.sampling import provenance

    mode, folder, names = request.flags.mode, _get_output_directory(request), result_names(job.inputs)
    number = label and int(model.space.classes.numbers(label)[0])
    space = None if mode == "invert" else job.space
    file = space and one_file_for(space)
    made = {"mode": mode, "class": number, "inputs": describe_inputs(job.inputs, bool(file))} | provenance(
        model, config
    )
    with claimed_folder(folder, made, names):
        batches = (results.values for results in job.stream())
        if space and file:
            write_all(folder / file, job.inputs, batches, space)
        else:
            write_each(folder, names, batches, space)
    what = ("sample" if space else "noise") + "s" * (job.count > 1) + " and grid.png" * bool(space)
    say(f"Wrote {job.count:,} {what} to {folder / file if file else folder}.")


def _as_inverted(noise: epath.Path, model: Model) -> tuple[dict[str, Any], str | None]:
    """The sampler and the class that lead back to the images, if this model wrote the noise."""
    from edm_jax.cli.output import RECORD, read_provenance

    record = noise / RECORD if noise.is_dir() else noise.parent / RECORD
    made = read_provenance(record.parent) if record.exists() else {}
    if (made.get("mode"), made.get("model")) != ("invert", model.fingerprint):
        return {}, None
    label = None if made["class"] in (None, NO_LABEL) else model.space.class_names[made["class"]]
    # A guide is recorded by its fingerprint, so it must be given again.
    return {key: value for key, value in section(made, "sampler.").items() if key != "sampler.guide"}, label


def _given(request: Request, model: Model, label: str | None) -> "Given":
    """A vector may be written out, as in --condition=0.5,7."""
    from edm_jax.inference.inputs import Given

    condition = request.flags.condition
    if condition and isinstance(model.space.condition, Vector):
        with contextlib.suppress(ValueError):
            condition = np.array([[float(entry) for entry in condition.split(",")]])
    return Given(request.seeds, label, condition, request.flags.members)


def _sample(request: Request) -> None:
    from edm_jax.inference.generation import sampling_job
    from edm_jax.settings.sampling import sampling_from
    from edm_jax.settings.tasks import sampling_config

    model, flags = _load(request), request.flags
    settings, label = _as_inverted(as_path(flags.noise), model) if flags.noise else ({}, None)
    label = flags.label or label
    overrides = merge_overrides(with_origin(settings, Origin.INHERITED), request.settings)
    config = _resume_precision(request, model, sampling_config(model, overrides, bool(flags.noise)))
    job = sampling_job(sampling_from(model, config), _given(request, model, label), flags.noise)
    _write(request, model, config, job, label)


def _task(request: Request) -> None:
    from edm_jax.cli.output import result_names
    from edm_jax.settings.tasks import task_config, task_job

    model, flags = _load(request), request.flags
    config, given = task_config(flags.mode, model, request.settings), _given(request, model, flags.label)
    config = _resume_precision(request, model, config)
    job = task_job(flags.mode, model, config, given, flags.images, flags.mask)
    if flags.mode != "likelihood":
        return _write(request, model, config, job, flags.label)
    bits = job.values()
    error = f" ± {bits.std(ddof=1) / len(bits) ** 0.5:.4f}" if len(bits) > 1 else ""
    rows = [
        f"{index}\t{value:.4f}\t{name}\n"
        for index, (value, name) in enumerate(zip(bits, result_names(job.inputs), strict=True))
    ]
    _print("".join(rows) + f"mean\t{bits.mean():.4f}{error} bits/dim")


def _prepare(request: Request) -> None:
    from edm_jax.data.prepare import prepare
    from edm_jax.settings.data import exclude_unused_resize

    config = make_config(request.settings)
    usage = declare_usage(
        "data.source data.resolution data.resize data.labels data.axes", exclude_unused_resize(config)
    )
    report_unused_settings(request.settings, usage, "prepare")
    data = config.data
    folder = prepare(data.source, request.flags.out, data.resolution, data.labels, data.axes, data.resize)
    say(f"Use it with --config.data.source={folder}")


def _evaluate(request: Request) -> None:
    from edm_jax.cli.score_file import check_scores_path, write_score
    from edm_jax.settings.scoring import evaluate, evaluate_images

    run = _run_folder(request)
    path = as_path(request.flags.out) if request.flags.out else run and run / "scores.jsonl"
    if path:
        check_scores_path(path)
    if request.flags.images:
        score, seen = evaluate_images(request.flags.images, request.settings), {}
    else:
        model = _load(request)
        score, seen = evaluate(model, request.settings), {"images": model.images_seen}
    _print(score)
    if path and is_first_process():
        write_score(path, score, seen)


def _sweep(request: Request) -> None:
    from edm_jax.settings.sweeping import sweep

    flags, run = request.flags, _run_folder(request)
    name = run_name(flags.config) if flags.config else "sweep"
    folder = as_path(flags.out or (run or as_path("runs")) / "sweeps" / name)
    # Other lists on the command line have commas, so users write this one with them too.
    models = [
        part
        for name in flags.model or ()
        for part in ([name] if is_url(name) or as_path(name).exists() else name.split(","))
    ]
    _print(sweep(models, request.settings, folder))


def _tune(request: Request) -> None:
    from edm_jax.inference.sampler_file import check_replaceable
    from edm_jax.settings.sampling import tune_sampler

    model = _load(request)
    name, run = f"tuned-{request.flags.evaluations}.json", _run_folder(request)
    path = as_path(request.flags.out or (run / name if run else name))
    check_replaceable(path)
    tuned = tune_sampler(model, request.flags.evaluations, request.settings)
    on_first_process(lambda: tuned.save(path))
    _print(tuned)
    say(f"Use it with --config.sampler.tuned={path}")


def _export(request: Request) -> None:
    from edm_jax.settings.exporting import export

    export(_load(request), request.flags.out, request.settings)


def run(request: Request) -> None:
    initialize()
    modes = {
        "train": _train,
        "distill": _distill,
        "sample": _sample,
        "evaluate": _evaluate,
        "sweep": _sweep,
        "tune": _tune,
        "prepare": _prepare,
        "export": _export,
    }
    modes.get(request.flags.mode, _task)(request)
