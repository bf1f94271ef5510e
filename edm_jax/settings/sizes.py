"""The network and the batch that suit the data, for the settings that leave them open."""

import math

from ml_collections import ConfigDict

from edm_jax.limits import MAX_LEVELS
from edm_jax.settings.config import make_config

# By the number of levels. Further ones are added in front, at the base width.
_MULTIPLIERS = {2: (1, 2), 3: (1, 2, 2), 4: (1, 2, 2, 4), 5: (1, 2, 2, 4, 4)}
# By the number of spatial axes: the side of the lowest level, which has about 64 cells, and the batch. In a smaller
# batch of a table's rows, the optimiser takes most of the time.
_LOWEST_SIDE = {1: 32, 2: 8, 3: 4}
_BATCHES = {0: 1024, 1: 64, 2: 64, 3: 16}
_MOST_TOKENS = 256


def suitable_levels(size: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """(multipliers, attending levels). Of a deep network, the last two levels attend. A table has one level."""
    if not size:
        return (1,), ()
    halvings = round(math.log2(math.prod(size) ** (1 / len(size)) / _LOWEST_SIDE[len(size)]))
    levels = min(max(1 + halvings, 2), MAX_LEVELS)
    deepest = _MULTIPLIERS[min(levels, max(_MULTIPLIERS))]
    multipliers = (1,) * (levels - len(deepest)) + deepest
    return multipliers, (levels - 2, levels - 1) if levels > 3 else ()


def suitable_patch(shape: tuple[int, ...], width: int) -> int:
    """The smallest that leaves few enough tokens. A token must still have room for the noise of its cells."""
    *size, channels = shape
    patch = 1
    while math.prod(math.ceil(length / patch) for length in size) > _MOST_TOKENS:
        if (2 * patch) ** len(size) * channels > width:
            break
        patch *= 2
    return patch


def _suitable_width(shape: tuple[int, ...]) -> int:
    """A network much narrower than its data's channels could not pass their noise on."""
    usual = {0: 128, 1: 64, 2: 64, 3: 32}[len(shape) - 1]
    return usual if len(shape) == 3 else min(max(usual, 32 * math.ceil(shape[-1] / 16)), 1024)


def with_sizes(config: ConfigDict, shape: tuple[int, ...]) -> ConfigDict:
    """`shape` is what the network is shown."""
    suitable = {"network.channels": _suitable_width(shape), "train.batch": _BATCHES[len(shape) - 1]}
    return make_config(config, {key: value for key, value in suitable.items() if not config[key]})
