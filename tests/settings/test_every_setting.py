"""Every setting, given explicitly in every mode, either changes the work that the mode starts or is reported."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import optax
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.cli import commands, request
from edm_jax.models.building import initialised
from edm_jax.sampling.multistep import FittedSolver
from edm_jax.settings import sweeping
from edm_jax.settings.config import merge_overrides, with_origin
from edm_jax.settings.models import outline_model
from edm_jax.settings.stated import Origin
from edm_jax.settings.table import SAMPLER_AXES, SETTINGS, TRAINING_AXES, checked
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import TINY, contents, normal, pixels, random_model, tiny_config, write_images, write_vae
from tests.settings.probes import install_probes, intercept, raising

# For each setting, a value that differs from its value in any scenario.
VALUES = {
    "seed": 5,
    "precision": "float16",
    "data.source": "other.npz",
    "data.validation": "validation.npz",
    "data.resolution": 4,
    "data.resize": "adm",
    "data.labels": False,
    "data.axes": "nwhc",
    "data.variables": ("t2m",),
    "data.given": ("msl",),
    "data.periodic": ("w",),
    "data.anomalies": "true",
    "data.crop": 4,
    "data.condition": "other.npz",
    "data.codec": "vae",
    "data.latent_scaling": "edm2",
    "data.upscale": 2,
    "network.architecture": "ncsnpp",
    "network.channels": 6,
    "network.multipliers": (1, 1),
    "network.blocks": 2,
    "network.attention": (8,),
    "network.width": 8,
    "network.depth": 2,
    "network.heads": 2,
    "network.patch": 4,
    "diffusion.parameterisation": "v",
    "diffusion.sigma_data": 0.7,
    "diffusion.objective": "consistency",
    "diffusion.noise": "ve",
    "diffusion.p_mean": 0.3,
    "diffusion.p_std": 0.9,
    "diffusion.loss_weight": "sigma",
    "diffusion.gamma": 2.0,
    "diffusion.first_divisor": 3.0,
    "diffusion.last_divisor": 32.0,
    "diffusion.stages": 3,
    "diffusion.huber": 0.1,
    "diffusion.per_gap": True,
    "diffusion.follow_teacher": True,
    "diffusion.stratified": True,
    "train.images": 96,
    "train.batch": 4,
    "train.micro_batch": 2,
    "train.optimiser": "radam",
    "train.beta2": 0.9,
    "train.learning_rate": 0.02,
    "train.weight_decay": 0.1,
    "train.rampup": 16,
    "train.decay_after": 16,
    "train.cooldown": 0.25,
    "train.ema_halflife": 32,
    "train.ema_rampup": 0.5,
    "train.ema_length": 0.1,
    "train.posthoc_ema": True,
    "train.label_dropout": 0.3,
    "train.dropout": 0.3,
    "train.augment": 0.2,
    "train.flip": True,
    "train.clip_norm": 2.0,
    "train.deterministic": True,
    "train.max_skipped": 3,
    "train.log_every": 16,
    "train.validation_images": 3,
    "train.callbacks": (print,),
    "train.checkpoint_every": 16,
    "train.checkpoint_minutes": 2.0,
    "train.keep_checkpoints": 5,
    "train.snapshot_every": 16,
    "train.preview_every": 16,
    "train.preview_images": 5,
    "sampler.ema": 0.07,
    "sampler.solver": "unipc",
    "sampler.steps": 7,
    "sampler.grid": "ve",
    "sampler.rho": 3.0,
    "sampler.sigma_min": 0.05,
    "sampler.sigma_mid": 1.5,
    "sampler.sigma_max": 6.0,
    "sampler.start": "mean",
    "sampler.schedule": "ve",
    "sampler.scaling": "vp",
    "sampler.alpha": 0.5,
    "sampler.churn": 0.5,
    "sampler.churn_min": 3.0,
    "sampler.churn_max": 3.0,
    "sampler.churn_noise": 1.1,
    "sampler.restarts": 2,
    "sampler.restart_min": 0.001,
    "sampler.restart_max": 50.0,
    "sampler.tolerance": 0.01,
    "sampler.guidance": 3.0,
    "sampler.guide": f"photos_run/snapshots/{8:012d}",
    "sampler.guidance_min": 0.5,
    "sampler.guidance_max": 5.0,
    "sampler.tuned": "tuned.json",
    "sampler.iterations": 5,
    "sampler.size": (12, 12),
    "sampler.overlap": 0.7,
    "sampler.batch": 3,
    "evaluate.extractor": "inception",
    "evaluate.metrics": ("copies",),
    "evaluate.weights": "weights.pth",
    "evaluate.samples": 6,
    "evaluate.members": 2,
    "evaluate.first_seed": 9,
    "evaluate.reference": "other.npz",
    "evaluate.every": 16,
    "evaluate.after_training": True,
    "sweep.snapshots": "all",
    "sweep.repeats": 2,
    "sweep.jobs": 3,
    "sweep.job": 1,
    "sweep.variants": ({"name": "short", "steps": 2},),
    "sweep.runs": ({"name": "slow", "train.learning_rate": 1e-5},),
}
AXES = {f"sweep.{name}": key for name, key in SAMPLER_AXES.items()} | {f"sweep.{key}": key for key in TRAINING_AXES}

MODEL, IMAGES = "--model=photos_run", "--images=photo.png"
SAMPLE, EVALUATE = f"--mode=sample {MODEL}", f"--mode=evaluate {MODEL}"
TRAINING = {"data.source": "photos.npz", "network.architecture": Pointwise(), "train.dropout": 0, "sampler.steps": 18}
SAMPLER_KEYS = r"sampler\.|precision|data.codec"
SCORING_KEYS = r"evaluate\.|data\."
# A multistep solver multiplies and divides by s(t), which changes its program and not its result.
SCHEDULE_KEYS = "sampler.(schedule|scaling)"
# In a reference, it crops only image files that differ in size.
CROP = "data.crop"


class Scenario(NamedTuple):
    flags: str
    # A regular expression for the settings that are tried one at a time.
    keys: str
    # Inherited, as from a preset, so that only the setting under test is reported.
    settings: dict = {}  # noqa: RUF012
    # Replacements for `VALUES`.
    values: dict = {}  # noqa: RUF012
    # Settings for which a change of the program and a report do not exclude each other. Each use gives the reason.
    exempt: str = "$"


# In the first scenario of each mode, the settings that do not match `keys` are tried together: all must be reported.
MODES = {
    "sample": Scenario(SAMPLE, SAMPLER_KEYS),
    "inpaint": Scenario(f"--mode=inpaint {MODEL} {IMAGES} --mask=mask.png", SAMPLER_KEYS, exempt=SCHEDULE_KEYS),
    "upscale": Scenario(f"--mode=upscale {MODEL} --images=small.png", SAMPLER_KEYS, exempt=SCHEDULE_KEYS),
    # The flag --sigma takes precedence over a config's sampler.sigma_max.
    "edit": Scenario(f"--mode=edit {MODEL} {IMAGES} --sigma=5", SAMPLER_KEYS, exempt="sampler.sigma_max"),
    "invert": Scenario(f"--mode=invert {MODEL} {IMAGES}", SAMPLER_KEYS),
    "likelihood": Scenario(f"--mode=likelihood {MODEL} {IMAGES}", SAMPLER_KEYS),
    "tune": Scenario(f"--mode=tune {MODEL} --out=new.json", SAMPLER_KEYS),
    "export": Scenario("--mode=export --model=exportable --out=exported", SAMPLER_KEYS),
    "prepare": Scenario(
        "--mode=prepare --out=prepared", r"data\.", {"data": {"source": "photos.npz", "resolution": 2}}
    ),
    "evaluate": Scenario(EVALUATE, f"{SAMPLER_KEYS}|{SCORING_KEYS}", exempt=CROP),
    "train": Scenario("", "(?!sweep)", TINY | TRAINING | {"network.architecture": "ddpmpp"}),
    "distill": Scenario(
        f"--mode=distill {MODEL}",
        "(?!sweep|network)",
        values={"diffusion.objective": "denoising", "diffusion.follow_teacher": False, "diffusion.stratified": False},
        # This backbone is passed dropout seeds, and ignores them.
        exempt="train.dropout",
    ),
    "sweep": Scenario(
        f"--mode=sweep {MODEL}", rf"{SAMPLER_KEYS}|{SCORING_KEYS}|sweep\.", TRAINING | {"sweep.repeats": 3}, exempt=CROP
    ),
}
VARIATIONS = {
    "everything enabled": Scenario(
        SAMPLE,
        r"sampler\.(churn_|restart_|guid|overlap)",
        {"sampler": {"churn": 1, "restarts": 1, "guidance": 2, "size": (16, 16)}},
    ),
    "tuned": Scenario(SAMPLE, r"sampler\.(?!tuned)", {"sampler.tuned": "tuned.json"}),
    "rk45": Scenario(SAMPLE, r"sampler\.", {"sampler.solver": "rk45"}),
    "multistep on another grid": Scenario(
        SAMPLE, r"sampler\.(alpha|rho|sc)", {"sampler": {"solver": "dpmpp", "grid": "vp"}}, exempt=SCHEDULE_KEYS
    ),
    "complete sampler": Scenario(
        SAMPLE, r"sampler\.", {"sampler.solver": edm.FixedSampler(edm.karras_grid(3), edm.Heun())}
    ),
    "distilled": Scenario("--mode=sample --model=distilled", r"sampler\."),
    "inception": Scenario(EVALUATE, "evaluate.weights", {"evaluate.extractor": "inception"}),
    "reference": Scenario(EVALUATE, r"data\.", {"evaluate": {"reference": "validation.npz", "metrics": ()}}, exempt=CROP),
    "ensembles": Scenario(EVALUATE, f"{SCORING_KEYS}|sampler.size", {"evaluate.members": 4}, exempt=CROP),
    "images": Scenario(
        "--mode=evaluate --images=validation.npz", SCORING_KEYS, {"data.source": "photos.npz", "evaluate.extractor": "pixels"}, exempt=CROP
    ),
    "custom objects": Scenario(
        "",
        r"network\.|diffusion\.|train\.(learn|ramp|decay|cool|beta|weight|clip)",
        TINY | TRAINING | {"train.optimiser": optax.sgd(0.1), "diffusion.objective": edm.Denoising(edm.LogUniform(), edm.MinSNR())},
    ),
    "resized image files": Scenario("", r"data\.(resize|axes|crop)", TINY | TRAINING | {"data": {"source": "images", "resolution": 4}}),
    "dit": Scenario("", r"network\.(?!arch)", TINY | TRAINING | {"network.architecture": "dit", "network.depth": 1}),
    "automatic levels": Scenario(
        "", "network.attention", TINY | TRAINING | {"network.architecture": "edm2", "network.multipliers": ()}
    ),
    "other recipe": Scenario(
        "",
        r"diffusion\.(p_|gamma|sigma)|train\.(ema|label|valid|preview)",
        TINY | TRAINING | {
            "data": {"labels": False, "validation": "validation.npz"},
            "diffusion": {"parameterisation": "ddpm", "loss_weight": "min_snr"},
            "train.ema_length": 0.05,
            "train.preview_images": 4,
        },
    ),
    "fine-tuning": Scenario(MODEL, r"network\.|diffusion\.(param|sigma|p_)|data.latent"),
    "distilled arrays": Scenario(
        "--mode=distill --model=arrays_run", r"data\.(periodic|anomalies)", {"data.source": "arrays.npy"}
    ),
    "sweep in jobs": Scenario(f"--mode=sweep {MODEL}", "sweep.job$", {"sweep.jobs": 2}),
    "sweep of runs": Scenario(
        "--mode=sweep",
        r"sweep\.(network|diffusion\.(param|sigma))|evaluate\.(every|after)",
        TINY | TRAINING | {"sweep.seed": (0,)},
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Returns a directory with the files that the scenarios name, and the models by name."""
    directory = tmp_path_factory.mktemp("settings")
    for seed, name in enumerate(["photos", "other", "validation"]):
        np.savez(directory / f"{name}.npz", images=pixels(8, 8, 8, 3, seed=seed), labels=np.arange(8) % 2)
    Image.fromarray(pixels(8, 8, 3)).save(directory / "photo.png")
    Image.fromarray(np.eye(8, dtype=bool)).save(directory / "mask.png")
    Image.new("RGB", (4, 4), "teal").save(directory / "small.png")
    write_vae(directory / "vae")
    write_images(directory / "images", 4)
    settings = {"images": 16, "posthoc_ema": True, "snapshot_every": 8, "label_dropout": 0.1}
    model = train_briefly(
        None,
        directory / "photos_run",
        {"train": settings, "data.source": directory / "photos.npz", "sampler.steps": 18},
    )
    # A config that repeats a model's own settings is not reported, and `VALUES` has no other value for this one.
    model = dataclasses.replace(model, config=edm.make_config(model.config, {"train.posthoc_ema": False}))
    tuned = edm.TunedSampler(edm.karras_grid(2), FittedSolver(normal(2, 3)), model.fingerprint, {})
    tuned.save(directory / "tuned.json")
    consistency = {"diffusion.objective": "consistency", "sampler": {"grid": "consistency", "solver": "euler"}}
    np.save(directory / "arrays.npy", normal(8, 8, 8, 3))
    arrays_space = edm.read_dataset(directory / "arrays.npy").space
    return directory, {
        "arrays_run": initialised(outline_model(tiny_config("", TRAINING), arrays_space), 0),
        "photos_run": model,
        "distilled": dataclasses.replace(model, config=edm.make_config(model.config, consistency)),
        "exportable": random_model({"network.architecture": "ddpm"}, classes=()),
    }


@pytest.fixture
def run_scenario(workspace, monkeypatch, capsys, tmp_path):
    """Returns a function from a scenario and a config file's settings to the described work and the report."""
    directory, models = workspace
    monkeypatch.chdir(directory)
    install_probes(monkeypatch)
    for module in (commands, sweeping):
        monkeypatch.setattr(module, "load_with", lambda name, settings: models[name])

    def run(scenario, settings):
        config = merge_overrides(with_origin(scenario.settings, Origin.INHERITED), settings)
        monkeypatch.setattr(request, "read_config", lambda name: (config, False))
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        flags = [re.sub("^--out=", f"--out={output}/", flag) for flag in scenario.flags.split()]
        parsed = request.parse_request(["--config=demo", *flags])
        if parsed.flags.mode == "prepare":
            monkeypatch.setattr("edm_jax.data.prepare.prepare", raising(lambda source, out, *rest: (source, rest)))
        parsed.flags.workdir, parsed.flags.out = str(output), parsed.flags.out or f"{output}.jsonl"
        capsys.readouterr()
        try:
            work = intercept(commands.run, parsed)
        except edm.UserError as error:
            return None, str(error)
        if parsed.flags.mode == "export":
            work = {path.relative_to(output): content for path, content in contents(output).items()}
        return work, " ".join(line for line in capsys.readouterr().err.splitlines() if "no effect" in line)

    return run


def get_value(scenario, key):
    return (get_value(scenario, AXES[key]),) if key in AXES else (VALUES | scenario.values)[key]


def is_named(key, report):
    return bool(re.search(rf"(?<![\w.]){re.escape(key)}(, [\w.]+)* ha(s|ve) no effect", report))


def test_every_setting_has_a_value_and_every_mode_a_scenario():
    assert VALUES.keys() | AXES.keys() == SETTINGS.keys()
    assert all(checked(key, value) == value for key, value in VALUES.items())
    assert MODES.keys() == request._MODES.keys()


@pytest.mark.parametrize(
    "name", [name if name == "sample" else pytest.param(name, marks=pytest.mark.slow) for name in MODES | VARIATIONS]
)
def test_a_setting_changes_the_work_or_is_reported(run_scenario, name):
    scenario = (MODES | VARIATIONS)[name]
    baseline, report = run_scenario(scenario, {})
    assert baseline and not report
    assert run_scenario(scenario, {}) == (baseline, ""), "Descriptions must be reproducible."

    faults = {}
    for key in (key for key in SETTINGS if re.match(scenario.keys, key)):
        work, report = run_scenario(scenario, {key: get_value(scenario, key)})
        is_stored_default = name in ("train", "distill") and key.startswith(("sampler.", "evaluate."))
        if work is None or re.match(scenario.exempt, key):
            continue
        if work == baseline and not is_named(key, report):
            faults[key] = "is ignored silently"
        elif work != baseline and is_named(key, report) and not is_stored_default:
            faults[key] = f"changes the work, but: {report}"
    assert not faults

    if name in MODES:
        others = {key: get_value(scenario, key) for key in SETTINGS if not re.match(scenario.keys, key)}
        work, report = run_scenario(scenario, others)
        assert work is not None, report
        assert not [key for key in others if not is_named(key, report)]
        assert work == baseline
