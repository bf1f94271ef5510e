"""The commands that wrote files.zip, as a user would repeat them. Paths are relative to the unpacked archive.

The archive records the names and fingerprints of the custom classes below, so they must not be edited.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import edm_jax as edm
from edm_jax.main import main

STOPPED_STEP_COUNT, BATCH_SIZE = 3, 8
BASE_SETTINGS = {
    "train": {"images": 48, "batch": BATCH_SIZE, "log_every": BATCH_SIZE, "snapshot_every": 0, "preview_images": 0},
    "sampler.steps": 3,
    "evaluate.samples": 8,
}
SCHEDULE = {"train": {"learning_rate": 0.01, "rampup": 8, "ema_halflife": 16, "ema_rampup": 0}}
UNET = {"network": {"channels": 4, "multipliers": (1,), "blocks": 1, "attention": ()}}
MUON = {
    "network": UNET["network"] | {"architecture": "edm2", "channels": 8},
    "diffusion": {"loss_weight": "learned", "stratified": True},
    "train": {"optimiser": "muon", "learning_rate": 0, "cooldown": 0.7, "posthoc_ema": True, "snapshot_every": 16},
    "evaluate.extractor": "pixels",
}
DIT = {"network": {"architecture": "dit", "width": 16, "depth": 1, "heads": 2, "patch": 2}}


class PointwiseBackbone(nn.Module):
    """Two dense layers over the channels, for data of any rank. It compiles much faster than a U-Net."""

    width: int = 4

    @nn.compact
    def __call__(self, x, c_noise, labels=None, condition=None, mask=None, dropout_seeds=None):
        hidden = nn.Dense(self.width)(x)
        for features in (c_noise[:, None], None if labels is None else nn.one_hot(labels, 3), condition):
            if features is not None:
                hidden += nn.Dense(self.width)(jnp.expand_dims(features, range(1, 1 + x.ndim - features.ndim)))
        return nn.Dense(x.shape[-1])(nn.silu(hidden))


class PseudoHuberObjective(edm.Objective):
    delta: float = 0.5

    def init(self):
        return {"offset": jnp.zeros(())}

    def __call__(self, denoise, batch, params):
        sigma = edm.LogNormal().quantile(batch.share)
        error = denoise(batch.clean + sigma[:, None, None, None] * batch.noise, sigma) + params["offset"] - batch.clean
        return edm.Losses(jnp.mean(jnp.hypot(error, self.delta) - self.delta, axis=(1, 2, 3)), sigma)


class DampedEulerSolver(edm.Solver):
    step_scale: float = 0.99

    def step(self, step, x, state):
        return x + self.step_scale * (step.t_next - step.t) * step.slope(x, step.t), state


class MeanPixelMetric(edm.Metric):
    sample_count, pixel_sum = 0, 0.0

    def update(self, samples, features):
        self.sample_count += len(samples)
        self.pixel_sum += samples.mean(axis=(1, 2, 3)).sum()

    def result(self):
        return {"mean_pixel": self.pixel_sum / self.sample_count}


class RunCase(NamedTuple):
    source: str
    settings: dict[str, Any] = {}  # noqa: RUF012
    backbone: nn.Module | None = PointwiseBackbone()
    sampling_condition: Any = None
    # If true, the run distills the finished model in teachers/NAME, which the other fields describe.
    is_distillation: bool = False
    schedule: dict[str, Any] = SCHEDULE


RESUMABLE_RUNS = {
    "muon": RunCase("photos", MUON, backbone=None),
    "netcdf": RunCase("sea.nc", UNET | {"data.condition": "data/wind.nc"}, None, "data/wind.nc"),
    "table": RunCase("patients.csv", UNET, backbone=None),
    "latents": RunCase("photos", {"data.codec": "vae", "train.flip": True}),
    "dit": RunCase("photos", DIT, backbone=None),
    "distilled": RunCase("fields.npy", is_distillation=True),
    "custom_objective": RunCase("photos", {"diffusion.objective": PseudoHuberObjective()}),
    "custom_backbone": RunCase("photos", backbone=PointwiseBackbone(width=6)),
    "prepared": RunCase("prepared"),
    # The default warmup is 10 million images, so only a huge learning rate changes the weights measurably.
    "default_rampup": RunCase("photos", schedule={"train.learning_rate": 2000}),
}
# The release misread the values or the pairs of this data.
MISREAD_RUNS = {
    "descending_latitude": RunCase(
        "sea.nc", {"data.condition": "data/wind_descending.nc"}, sampling_condition="data/wind_descending.nc"
    ),
    "valid_range": RunCase("valid_range.nc"),
    "netcdf_splits": RunCase("netcdf_splits"),
    "unsorted_conditions": RunCase("scans", {"data.condition": "data/ages.csv"}, sampling_condition=np.array([[50.0]])),
    "decimal_point": RunCase("semicolons.csv"),
    "tiff_nodata": RunCase("rasters"),
    "ambiguous_axes": RunCase("ecg.npy"),
    "filtered_distillation": RunCase("filtered.csv", is_distillation=True),
}
RUNS = RESUMABLE_RUNS | MISREAD_RUNS
# The runs that have a directory in samples/, with the flags that sampling needs.
SAMPLE_FLAGS = {"muon": ["--seeds=0-1"], "netcdf": ["--condition=data/wind.nc"], "table": ["--seeds=0-3"]}


def make_run_config(case):
    return edm.make_config(BASE_SETTINGS, case.schedule, case.settings, {"data.source": f"data/{case.source}"})


def train_run(name, workdir=None):
    """Starts the run, or resumes it, by default in runs/NAME."""
    case, workdir = RUNS[name], workdir or f"runs/{name}"
    if case.is_distillation:
        teacher = edm.load(f"teachers/{name}", backbone=case.backbone)
        return edm.distill(teacher, workdir, {"train": BASE_SETTINGS["train"]})
    return edm.train(make_run_config(case), workdir, backbone=case.backbone)


def load_model(name):
    return edm.load(f"runs/{name}", backbone=RUNS[name].backbone)


def generate_samples(name, model):
    return edm.generate(model, range(12), condition=RUNS[name].sampling_condition)


def write_sample_directory(name, *flags):
    return main(["--mode=sample", f"--model=runs/{name}", f"--out=samples/{name}", *SAMPLE_FLAGS[name], *flags])


def sweep_samplers():
    return edm.sweep("runs/muon", {"sweep": {"solver": ["euler", "heun"], "steps": [2, 3]}}, "sweeps/samplers")


def sweep_training():
    axes = {"sweep.train.learning_rate": [0.01, 0.02], "evaluate.extractor": "pixels"}
    return edm.sweep(None, edm.make_config(make_run_config(RunCase("photos", UNET)), axes), "sweeps/training")


def sweep_custom_components():
    axes = {"network.architecture": PointwiseBackbone(), "sweep.seed": [0, 1], "evaluate.extractor": "pixels"}
    config = edm.make_config(make_run_config(RunCase("photos")), axes)
    return edm.sweep(None, config, "sweeps/custom", samplers={"damped": DampedEulerSolver()}, metrics=[MeanPixelMetric])


SWEEPS = {"samplers": sweep_samplers, "training": sweep_training, "custom": sweep_custom_components}
