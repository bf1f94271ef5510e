"""The name of every built-in choice, for the command line and for stored files, where it is permanent.

Each is imported when it is looked up, so that settings are checked without JAX.
"""

import pkgutil
from typing import Any

_PLACES = {
    "parameterisation": {
        "edm": "diffusion.parameterisations:EDM",
        "vp": "diffusion.parameterisations:VP",
        "ve": "diffusion.parameterisations:VE",
        "iddpm": "diffusion.parameterisations:IDDPM",
        "ddpm": "diffusion.parameterisations:DDPM",
        "v": "diffusion.parameterisations:V",
        "x0": "diffusion.parameterisations:X0",
        "flow": "diffusion.parameterisations:Flow",
    },
    "noise": {
        "lognormal": "diffusion.noise:LogNormal",
        "vp": "diffusion.noise:UniformTime",
        "ve": "diffusion.noise:LogUniform",
        "iddpm": "diffusion.noise:UniformLevel",
    },
    "objective": {"denoising": "diffusion.objectives:Denoising", "consistency": "diffusion.consistency:Consistency"},
    "weight": {
        "c_out": "diffusion.objectives:unit_target_weight",
        "sigma": "diffusion.objectives:inverse_variance_weight",
        "learned": "diffusion.objectives:LearnedWeight",
        "min_snr": "diffusion.objectives:MinSNR",
    },
    "backbone": {"unet": "networks.unet:UNet", "edm2": "networks.edm2:EDM2UNet", "dit": "networks.dit:DiT"},
    "style": {
        "ddpmpp": "networks.styles:DDPMPP",
        "ncsnpp": "networks.styles:NCSNPP",
        "adm": "networks.styles:ADM",
        "ddpm": "networks.styles:DDPM",
    },
    "optimiser": {
        "adam": "training.optimisers:ADAM",
        "radam": "training.optimisers:RADAM",
        "muon": "training.optimisers:MUON",
    },
    "solver": {
        "heun": "sampling.solvers:Heun",
        "euler": "sampling.solvers:Euler",
        "dpmpp": "sampling.multistep:DPMSolverPP",
        "unipc": "sampling.multistep:UniPC",
        "ipndm": "sampling.multistep:IPNDM",
    },
    "grid": {
        "karras": "sampling.grids:karras_grid",
        "vp": "sampling.grids:vp_grid",
        "ve": "sampling.grids:ve_grid",
        "iddpm": "sampling.grids:iddpm_grid",
        "consistency": "sampling.grids:consistency_grid",
    },
    "extractor": {
        "inception": "evaluation.extractors:inception_extractor",
        "dinov2": "evaluation.extractors:dinov2_extractor",
        "pixels": "evaluation.extractors:pixel_extractor",
    },
    "metric": {"precision_recall": "evaluation.neighbours:PrecisionRecall", "copies": "evaluation.neighbours:Copies"},
}


def names(kind: str) -> tuple[str, ...]:
    return tuple(_PLACES[kind])


def lookup(kind: str, name: str) -> Any:
    return pkgutil.resolve_name(f"edm_jax.{_PLACES[kind][name]}")


def name_of(kind: str, value: object) -> str | None:
    """The name of the value's class. None for a user's own, even a subclass of ours."""
    return next((name for name in names(kind) if lookup(kind, name) is type(value)), None)
