"""A diffusers scheduler as a parameterisation. Every class and key is implemented, irrelevant to it, or an error."""

import numpy as np

from edm_jax.diffusion.parameterisations import DDPM, EDM, X0, Flow, Parameterisation, V, ddpm_levels
from edm_jax.errors import UserError
from edm_jax.models.diffusers.files import Config

_MAX_TIMESTEPS = 100_000
# Where a table ends in pure noise, diffusers' own samplers take this ᾱ.
_MIN_ALPHA_BAR = 2**-24
_PREDICTING = {"epsilon": DDPM, "v_prediction": V, "sample": X0}

# Class names, without "Scheduler". A file that names no class is read as a table of betas.
_BETA_CLASSES = {
    "", "DDPM", "DDPMParallel", "DDIM", "DDIMParallel", "DDIMInverse", "DEISMultistep", "DPMSolverMultistep",
    "DPMSolverMultistepInverse", "DPMSolverSinglestep", "DPMSolverSDE", "EulerDiscrete", "EulerAncestralDiscrete",
    "HeunDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete", "LMSDiscrete", "PNDM", "RePaint", "SASolver", "UnCLIP",
    "UniPCMultistep",
}  # fmt: skip
_EDM_CLASSES = {"EDMEuler", "EDMDPMSolverMultistep"}
_FLOW_CLASSES = {"FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete"}
_DISTILLED_CLASSES = {"CMStochasticIterative", "LCM", "TCD", "SCM", "FlowMatchLCM"}

_DEFAULTS = {
    "num_train_timesteps": 1000, "beta_start": 1e-4, "beta_end": 0.02, "trained_betas": None, "sigma_data": 0.5,
    "prediction_type": "epsilon", "predict_epsilon": True, "rescale_betas_zero_snr": False, "use_flow_sigmas": False,
    "sigma_min": None, "sigma_max": None,
}  # fmt: skip
# The implemented values, with the default first.
_LIMITED = {"timestep_type": ("discrete", "continuous"), "invert_sigmas": (False,), "snr_shift_scale": (1,)}
# These choose diffusers' grid, solver or clipping, and leave the denoiser as it is.
_SAMPLER_KEYS = {
    "algorithm_type", "base_image_seq_len", "base_shift", "clip_sample", "clip_sample_range", "corrector_order",
    "disable_corrector", "dynamic_thresholding_ratio", "eta", "euler_at_final", "final_sigmas_type", "flow_shift",
    "interpolation_type", "lambda_min_clipped", "lower_order_final", "max_image_seq_len", "max_shift",
    "noise_sampler_seed", "original_inference_steps", "predict_x0", "predictor_order", "rho", "sample_max_value",
    "set_alpha_to_one", "shift", "shift_terminal", "sigma_schedule", "skip_prk_steps", "solver_order", "solver_p",
    "solver_type", "steps_offset", "stochastic_sampling", "tau_func", "tensor_format", "thresholding",
    "time_shift_type", "timestep_spacing", "timestep_values", "use_beta_sigmas", "use_dynamic_shifting",
    "use_exponential_sigmas", "use_karras_sigmas", "use_lu_lambdas", "variance_type",
}  # fmt: skip


def _betas(config: Config) -> np.ndarray:
    if config["trained_betas"] is not None:
        return np.array(config["trained_betas"], np.float64)
    if "beta_schedule" not in config.values:
        raise UserError(f"{config.path} has neither beta_schedule nor trained_betas. Add that of the model's training.")
    config.require("beta_schedule", "linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid")
    first, last, count = config["beta_start"], config["beta_end"], config["num_train_timesteps"]
    if count > _MAX_TIMESTEPS:
        raise UserError(f"{config.path} sets num_train_timesteps to {count:,}, and the limit is {_MAX_TIMESTEPS:,}.")
    match config["beta_schedule"]:
        case "squaredcos_cap_v2":
            alpha_bar = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999)
        case "scaled_linear":
            return np.linspace(first**0.5, last**0.5, count) ** 2
        case "sigmoid":
            return first + (last - first) / (1 + np.exp(-np.linspace(-6, 6, count)))
    return np.linspace(first, last, count)


def _ending_in_noise(levels: np.ndarray) -> np.ndarray:
    """√ᾱ is shifted and stretched to end at 0 (Lin et al. 2024)."""
    root = 1 / np.sqrt(1 + levels**2)
    alpha_bar = (root[0] * (root - root[-1]) / (root[0] - root[-1])) ** 2
    return np.sqrt(1 / np.append(alpha_bar[:-1], min(_MIN_ALPHA_BAR, alpha_bar[-2] / 2)) - 1)


def _read_class(config: Config) -> str:
    class_name: str = config.values.get("_class_name", "")
    kind = class_name.removeprefix("Flax").removesuffix("Scheduler")
    if kind not in _BETA_CLASSES | _EDM_CLASSES | _FLOW_CLASSES:
        cause = "samples a distilled model, and only denoisers can be imported"
        raise UserError(
            f"{config.path} has the class {class_name}, which "
            f"{cause if kind in _DISTILLED_CLASSES else 'is not implemented'}. "
            "If the network was trained with another scheduler, put that one there."
        )
    return kind


def _compute_sigmas(config: Config) -> np.ndarray:
    sigmas = ddpm_levels(_betas(config))
    if not (np.isfinite(sigmas).all() and (np.diff(sigmas, prepend=0) > 0).all()):
        raise UserError(f"The betas of {config.path} must be above 0 and below 1.")
    return _ending_in_noise(sigmas) if config["rescale_betas_zero_snr"] else sigmas


def read_scheduler(config: Config) -> tuple[Parameterisation, dict[str, float]]:
    """Returns the parameterisation, and the `sampler.*` settings of a σ range that it does not hold itself."""
    kind = _read_class(config)
    config = config.checked(_DEFAULTS, _LIMITED, _SAMPLER_KEYS | {"beta_schedule"})
    sigma_range = {f"sampler.{key}": config[key] for key in ("sigma_min", "sigma_max") if config[key]}
    if kind in _FLOW_CLASSES or (config["use_flow_sigmas"] and config["prediction_type"] == "flow_prediction"):
        return Flow(float(config["num_train_timesteps"])), {}
    if kind in _EDM_CLASSES:
        config.require("prediction_type", "epsilon")
        return EDM(config["sigma_data"]), sigma_range
    if config["use_flow_sigmas"] or config["prediction_type"] == "flow_prediction":
        raise UserError(
            f"{config.path} must set both use_flow_sigmas and prediction_type 'flow_prediction', or neither."
        )
    config.require("prediction_type", *_PREDICTING)
    sigmas = _compute_sigmas(config)
    # Only in this combination does diffusers pass ln σ / 4 to the network, in place of the table's index.
    if (kind, config["timestep_type"], config["prediction_type"]) == ("EulerDiscrete", "continuous", "v_prediction"):
        return V(), {"sampler.sigma_min": float(sigmas[0]), "sampler.sigma_max": float(sigmas[-1])} | sigma_range
    return _PREDICTING[config["prediction_type"] if config["predict_epsilon"] else "sample"](sigmas), {}
