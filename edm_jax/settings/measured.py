"""What is measured of arrays before training, said aloud, and the settings that follow from it."""

from ml_collections import ConfigDict

from edm_jax.data.account import listed
from edm_jax.data.axes import SPATIAL
from edm_jax.data.codecs import Standardised
from edm_jax.data.crops import as_trained, largest_distance
from edm_jax.data.dataset import Dataset
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.runtime.progress import say
from edm_jax.settings.config import filled_in

# Twenty deviations of the data.
_LEAST_SIGMA_MAX = 10.0
_MOST_SHOWN = 12


def _units(codec: Standardised) -> str:
    mean, deviation = (listed([f"{value:.5g}" for value in row], _MOST_SHOWN) for row in (codec.mean, codec.deviation))
    limits = [
        f"{'−∞' if low is None else f'{low:g}'} to {'∞' if high is None else f'{high:g}'}"
        for low, high in zip(codec.lowest, codec.highest, strict=True)
    ]
    around = " around each cell's own mean" * bool(codec.pattern)
    return f"mean {mean}; deviation {deviation}{around}; limits {listed(limits, _MOST_SHOWN)}"


def _layout(space: DataSpace) -> str:
    names, codec = space.metadata.dims if space.metadata else SPATIAL[len(space.size)], space.codec
    facts = [
        f" Periodic: {', '.join(names[axis] for axis in space.periodic)}." if space.periodic else "",
        f" Always missing: {codec.absent.values.mean():.1%} of the cells." if codec.absent else "",
        " Gaps are left out of the loss." if codec.has_varying_gaps else "",
    ]
    return "".join(facts)


def _check_transforms(settings: ConfigDict, space: DataSpace) -> None:
    has_gaps = space.codec.has_gaps or (space.condition and space.condition.codec.has_gaps)
    if settings.augment and (len(space.size) != 2 or has_gaps or space.periodic):
        raise UserError(
            "train.augment warps pictures, so it needs two axes, no gaps and no periodic axis. Set it to 0."
        )
    if settings.flip and not space.size:
        raise UserError("A table has no axis to mirror. Set train.flip=false.")


def with_measurements(config: ConfigDict, dataset: Dataset) -> ConfigDict:
    """Arrays get a σ_max of their own, as 80 suits only small photographs."""
    _check_transforms(config.train, space := dataset.space)
    if not isinstance(space.codec, Standardised):
        return config
    origin = "as set" if config.sampler.sigma_max else "as measured"
    if not config.sampler.sigma_max:
        reach = max(largest_distance(as_trained(dataset)), _LEAST_SIGMA_MAX)
        config = filled_in(config, {"sampler.sigma_max": float(f"{reach:.3g}")})
    say(
        f"Measured for each channel: {_units(space.codec)}. σ_max is {config.sampler.sigma_max:g}, {origin}.{_layout(space)}"
    )
    return config
