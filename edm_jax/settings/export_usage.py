"""Which settings take effect in an export."""

from edm_jax.models.model import Model
from edm_jax.networks.dit import DiT
from edm_jax.settings.config import Settings
from edm_jax.settings.models import is_distilled
from edm_jax.settings.usage import Exclusion, declare_usage, report_unused_settings


def report_export_settings(model: Model, settings: Settings) -> None:
    is_guidable = isinstance(model.backbone, DiT) and model.space.codec.is_latent
    usage = declare_usage(
        "sampler.ema sampler.sigma_* sampler.steps sampler.guidance data.codec",
        Exclusion(is_distilled(model), "sampler.sigma_min", "a distilled model steps to σ = 0"),
        Exclusion(not is_distilled(model), "sampler.steps sampler.sigma_mid", "the pipeline's caller chooses the steps"),
        Exclusion(not is_guidable, "sampler.guidance", "only diffusers' DiTPipeline applies guidance"),
    )  # fmt: skip
    report_unused_settings(settings, usage, "export", model.config)
