"""The public names, which `edm_jax` itself offers."""

from edm_jax.data.reading import read_dataset
from edm_jax.diffusion.exact import GaussianMixtureDenoiser, IdealDenoiser
from edm_jax.diffusion.guidance import GuidedDenoiser
from edm_jax.diffusion.noise import LogNormal, LogUniform
from edm_jax.diffusion.objectives import Batch, Denoising, Losses, MinSNR, Objective, denoising_loss
from edm_jax.diffusion.parameterisations import DDPM, EDM, IDDPM, VE, VP, X0, Coefficients, Flow, Parameterisation, V
from edm_jax.diffusion.posterior import PosteriorDenoiser
from edm_jax.diffusion.tiles import TiledDenoiser
from edm_jax.errors import UserError
from edm_jax.evaluation.ensemble_scoring import score_ensembles
from edm_jax.evaluation.metrics import Metric
from edm_jax.evaluation.scoring import Score
from edm_jax.evaluation.sweep_result import SweepResult
from edm_jax.inference.sampler_file import TunedSampler, read_tuned
from edm_jax.models.model import Model
from edm_jax.networks.denoiser import Denoiser
from edm_jax.networks.dit import DiT
from edm_jax.networks.edm2 import EDM2UNet
from edm_jax.networks.unet import UNet
from edm_jax.runtime.devices import initialize
from edm_jax.runtime.pictures import image_grid
from edm_jax.sampling.adaptive import sample_adaptive
from edm_jax.sampling.grids import (
    Churn,
    Grid,
    Restart,
    consistency_grid,
    grid_from_levels,
    iddpm_grid,
    karras_grid,
    ve_grid,
    vp_grid,
)
from edm_jax.sampling.inversion import encode, log_likelihood
from edm_jax.sampling.multistep import IPNDM, DPMSolverPP, UniPC
from edm_jax.sampling.samplers import FixedSampler
from edm_jax.sampling.scan import sample
from edm_jax.sampling.solvers import Euler, Heun, Solver, Step
from edm_jax.settings.config import make_config
from edm_jax.settings.distilling import distill
from edm_jax.settings.exporting import export
from edm_jax.settings.models import load, with_ema
from edm_jax.settings.presets import preset
from edm_jax.settings.sampling import tune_sampler
from edm_jax.settings.scoring import evaluate, evaluate_images
from edm_jax.settings.sweeping import sweep
from edm_jax.settings.tasks import bits_per_dim, edit, generate, inpaint, invert, posterior, to_xarray, upscale
from edm_jax.settings.training import train
from edm_jax.training.events import Event

__all__ = [
    "DDPM",
    "EDM",
    "IDDPM",
    "IPNDM",
    "VE",
    "VP",
    "X0",
    "Batch",
    "Churn",
    "Coefficients",
    "DPMSolverPP",
    "Denoiser",
    "Denoising",
    "DiT",
    "EDM2UNet",
    "Euler",
    "Event",
    "FixedSampler",
    "Flow",
    "GaussianMixtureDenoiser",
    "Grid",
    "GuidedDenoiser",
    "Heun",
    "IdealDenoiser",
    "LogNormal",
    "LogUniform",
    "Losses",
    "Metric",
    "MinSNR",
    "Model",
    "Objective",
    "Parameterisation",
    "PosteriorDenoiser",
    "Restart",
    "Score",
    "Solver",
    "Step",
    "SweepResult",
    "TiledDenoiser",
    "TunedSampler",
    "UNet",
    "UniPC",
    "UserError",
    "V",
    "bits_per_dim",
    "consistency_grid",
    "denoising_loss",
    "distill",
    "edit",
    "encode",
    "evaluate",
    "evaluate_images",
    "export",
    "generate",
    "grid_from_levels",
    "iddpm_grid",
    "image_grid",
    "initialize",
    "inpaint",
    "invert",
    "karras_grid",
    "load",
    "log_likelihood",
    "make_config",
    "posterior",
    "preset",
    "read_dataset",
    "read_tuned",
    "sample",
    "sample_adaptive",
    "score_ensembles",
    "sweep",
    "to_xarray",
    "train",
    "tune_sampler",
    "upscale",
    "ve_grid",
    "vp_grid",
    "with_ema",
]
