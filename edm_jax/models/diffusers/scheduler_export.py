"""A parameterisation as a diffusers scheduler."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from edm_jax import registry
from edm_jax.diffusion.parameterisations import VP, Bounded, Parameterisation, iddpm_levels
from edm_jax.errors import UserError

_STEPS = 1000
# Lower levels would be lost in a table of β, which diffusers keeps in float32.
_LOWEST_LEVEL = 0.01
# The table entries for each step of a distilled model. With one, a β would be too near 1 for float32.
_TIMESTEPS_PER_STEP = 10


class Retiming(NamedTuple):
    """Timesteps of diffusers, the c_noise that each stands for, and their weights in a least-squares fit."""

    timesteps: np.ndarray
    c_noise: np.ndarray
    weights: np.ndarray | float = 1.0


class Scheduler(NamedTuple):
    config: dict[str, Any]
    # None if the timesteps equal c_noise.
    retiming: Retiming | None = None
    # The network's output there is ours times this, and our signal is theirs times that.
    output_sign: float = 1
    signal_scale: float = 1
    # False if the parameterisation fixes the range of σ.
    uses_sigma_range: bool = False
    # The arguments of a pipeline's call that set its steps.
    step_arguments: Mapping[str, Any] = {"num_inference_steps": 50}


def _table(levels: np.ndarray, prediction: str, is_latent: bool) -> dict[str, Any]:
    alpha_bar = 1 / (1 + np.append(0, levels) ** 2)
    betas = 1 - alpha_bar[1:] / alpha_bar[:-1]
    schedule = {"beta_schedule": "linear", "beta_start": round(betas[0], 12), "beta_end": round(betas[-1], 12)}
    is_linear = np.allclose(betas, np.linspace(betas[0], betas[-1], len(betas)), rtol=1e-7, atol=0)
    return {
        "_class_name": "DDIMScheduler" if is_latent else "DDPMScheduler",
        "num_train_timesteps": len(levels),
        "prediction_type": prediction,
        "clip_sample": not is_latent,
        **(schedule if is_linear else {"trained_betas": betas.tolist()}),
    }


def _tabulated(prediction: str, limits: tuple[float, float], is_latent: bool, unit: float = 1) -> Scheduler:
    """For a network that takes ln σ / 4, and data whose deviation is `unit`."""
    lowest, highest = max(limits[0], _LOWEST_LEVEL * unit), limits[1]
    timesteps = np.linspace(0, _STEPS - 1, 4 * _STEPS)
    c_noise = np.log(np.geomspace(lowest, highest, len(timesteps))) / 4
    levels = np.geomspace(lowest, highest, _STEPS) / unit
    return Scheduler(
        _table(levels, prediction, is_latent), Retiming(timesteps, c_noise), signal_scale=unit, uses_sigma_range=True
    )


def _levels(parameterisation: Any) -> np.ndarray | None:
    """The σ at which c_noise is 0, 1, 2 and so on, if it counts levels."""
    if isinstance(parameterisation, VP):
        return parameterisation.schedule.sigma(np.linspace(0, 1, _STEPS).clip(parameterisation.t_min))
    return getattr(parameterisation, "levels", iddpm_levels()[::-1])


def build_scheduler(parameterisation: Parameterisation, limits: tuple[float, float], is_latent: bool) -> Scheduler:
    """`limits` are the lowest and the highest σ of sampling, for a parameterisation that leaves them open."""
    inner: Any = parameterisation.original if isinstance(parameterisation, Bounded) else parameterisation
    match kind := registry.name_of("parameterisation", inner):
        case "edm" if is_latent:
            # Their latent pipelines start from unit noise. In units of σ_data, EDM's network predicts −v.
            return _tabulated("v_prediction", limits, is_latent, inner.sigma_data)._replace(output_sign=-1)
        case "edm":
            ends = {"sigma_min": limits[0], "sigma_max": limits[1]}
            return Scheduler(
                {"_class_name": "EDMDPMSolverMultistepScheduler", "sigma_data": inner.sigma_data} | ends,
                uses_sigma_range=True,
            )
        case "flow":
            config = {"_class_name": "DPMSolverMultistepScheduler", "prediction_type": "flow_prediction"}
            t = np.linspace(0, 1, 4 * _STEPS)
            retiming = None if inner.time_scale == _STEPS else Retiming(_STEPS * t, inner.time_scale * t)
            return Scheduler(config | {"use_flow_sigmas": True}, retiming)
        case "ddpm" | "iddpm" | "vp" | "v" | "x0":
            usual = "epsilon" if inner is parameterisation else "v_prediction"
            prediction = {"v": "v_prediction", "x0": "sample"}.get(kind, usual)
            if (levels := _levels(inner)) is None:
                return _tabulated(prediction, limits, is_latent)
            return Scheduler(_table(levels, prediction, is_latent))
    raise UserError(f"diffusers has no scheduler for this model's parameterisation, {kind or type(inner).__name__}.")


def _build_cm_scheduler(sigmas: np.ndarray, sigma_data: float) -> Scheduler:
    """For EDM's coefficients. Its `timesteps` argument indexes a Karras grid, here fine enough to hold any σ."""
    # diffusers subtracts sigma_min from σ in c_skip and c_out, so it must be negligible.
    count, rho, sigma_min = 100_000, 7, 1e-6
    config = {"_class_name": "CMStochasticIterativeScheduler", "num_train_timesteps": count, "rho": rho}
    config |= {"sigma_min": sigma_min, "sigma_max": sigmas[0], "sigma_data": sigma_data, "clip_denoised": False}
    roots = sigmas ** (1 / rho)
    indices = np.rint((count - 1) * (roots[0] - roots) / (roots[0] - sigma_min ** (1 / rho))).astype(int)
    # The fit must be exact at `sigmas`. The other levels keep the network usable with other steps.
    c_noise = np.log(np.append(sigmas, np.geomspace(_LOWEST_LEVEL, sigmas[0], _STEPS))) / 4
    retiming = Retiming(1000 * c_noise, c_noise, np.append(np.ones(len(sigmas)), np.full(_STEPS, 1e-4)))
    arguments = {"num_inference_steps": None, "timesteps": indices[::-1].tolist()}
    return Scheduler(config, retiming, uses_sigma_range=True, step_arguments=arguments)


def _build_lcm_scheduler(base: Scheduler, sigmas: np.ndarray, c_noise: np.ndarray) -> Scheduler:
    """For the coefficients of a β table. It visits evenly spaced timesteps, so the table has `sigmas` at those."""
    step_count = len(sigmas)
    timesteps = _TIMESTEPS_PER_STEP * np.arange(1, step_count + 1) - 1
    log_sigmas = np.log(np.append(sigmas[-1] / 2, sigmas[::-1]) / base.signal_scale)
    table = np.exp(np.interp(np.arange(timesteps[-1] + 1), np.append(0, timesteps), log_sigmas))
    config = _table(table, base.config["prediction_type"], is_latent=False) | {"clip_sample": False}
    # diffusers raises an error for more than original_inference_steps. The large scaling turns its own c_skip off.
    config |= {"_class_name": "LCMScheduler", "original_inference_steps": step_count, "timestep_scaling": 1000}
    return base._replace(
        config=config,
        retiming=Retiming(timesteps, c_noise[::-1]),
        uses_sigma_range=True,
        step_arguments={"num_inference_steps": step_count},
    )


def build_consistency_scheduler(parameterisation: Parameterisation, sigmas: np.ndarray, is_latent: bool) -> Scheduler:
    """Returns a scheduler that evaluates a distilled model at each of `sigmas`, with fresh noise between them.

    With flow matching, diffusers' pipelines can take only the first of these steps.
    """
    base = build_scheduler(parameterisation, (_LOWEST_LEVEL, sigmas[0]), is_latent)
    if base.config.get("use_flow_sigmas"):
        # The first timestep is t = 0.999, or σ = 999, and the shift multiplies σ.
        config = base.config | {"flow_shift": sigmas[0] / (_STEPS - 1)}
        return base._replace(config=config, uses_sigma_range=True, step_arguments={"num_inference_steps": 1})
    if "sigma_data" in base.config:
        return _build_cm_scheduler(sigmas, base.config["sigma_data"])
    return _build_lcm_scheduler(base, sigmas, np.asarray(parameterisation.coefficients(jnp.asarray(sigmas)).c_noise))
