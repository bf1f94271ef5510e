"""Which settings and axes take effect in a sweep."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from edm_jax.errors import UserError
from edm_jax.settings.config import Settings
from edm_jax.settings.sweep_plan import Combination
from edm_jax.settings.table import SAMPLER_AXES, TRAINING_AXES
from edm_jax.settings.usage import (
    Exclusion,
    Usage,
    apply_exclusions,
    declare_usage,
    describe_unused,
    get_unused_reason,
    is_disabled,
    is_used,
    merge_usages,
    report_unused_settings,
)

_NO_EFFECT_ON_WEIGHTS = Exclusion(
    True,
    "train.log_every train.checkpoint_* train.keep_checkpoints train.preview_* train.validation_images",
    "it does not change the weights, so all runs would be equal",
)


def _prefix_sampler_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {SAMPLER_AXES[name]: value for name, value in settings.items()}


class SweepUsage:
    """Collects the usage at every point of a sweep. A setting or an axis must take effect at one point at least."""

    def __init__(self, plan: ConfigDict) -> None:
        self._axis_names = {key: f"sweep.{key}" for key in TRAINING_AXES if plan.sweep[key]}
        self._axis_names |= {key: f"sweep.{name}" for name, key in SAMPLER_AXES.items() if plan.sweep[name]}
        self._common_usage = declare_usage("sweep.*")
        # By the description of an axis or a variant: the usage of the settings that it varies.
        self._varied_usages: dict[str, Usage] = {}

    def add_point(self, usage: Usage, run: Combination, sampler: Combination) -> None:
        varied = run.settings | _prefix_sampler_keys(sampler.settings)
        is_overridden = Exclusion(True, " ".join(varied), "the sweep's axes or variants override it")
        self._common_usage = merge_usages(self._common_usage, apply_exclusions(usage, is_overridden))
        usage = apply_exclusions(usage, _NO_EFFECT_ON_WEIGHTS)
        for key, value in varied.items():
            if key in self._axis_names:
                source = f"the axis {self._axis_names[key]}"
            elif is_disabled(key, value):
                continue
            else:
                source = (
                    f"the run {run.axes['run']}" if key in run.settings else f"the variant {sampler.axes['variant']}"
                )
            point_usage = {key: None if is_used(key, usage) else get_unused_reason(key, usage, "sweep")}
            self._varied_usages[source] = merge_usages(self._varied_usages.get(source, {}), point_usage)

    def report(self, overrides: Settings, model_config: ConfigDict | None) -> None:
        """An ineffective axis or variant is an error wherever it was set, because equal points would be ranked."""
        for source, usage in self._varied_usages.items():
            if unused := [key for key, reason in usage.items() if reason]:
                raise UserError(f"In {source}, {describe_unused(unused, usage, 'sweep')} Remove it from the sweep.")
        report_unused_settings(overrides, self._common_usage, "sweep", model_config)
