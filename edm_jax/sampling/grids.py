"""The noise levels that a sampler visits, precomputed in NumPy float64 (EDM, Table 1)."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypedDict, Unpack

import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from edm_jax.diffusion.node import Node
from edm_jax.diffusion.parameterisations import Parameterisation, iddpm_levels
from edm_jax.diffusion.schedules import VP_SAMPLING_T_MIN, LinearSchedule, Schedule, VESchedule, VPSchedule
from edm_jax.errors import UserError

SCHEDULES: dict[str, Callable[[float, float], Schedule]] = {
    "linear": lambda sigma_min, sigma_max: LinearSchedule(),
    "ve": lambda sigma_min, sigma_max: VESchedule(),
    "vp": VPSchedule.spanning,
}
SCALINGS = ("none", "vp")


@dataclasses.dataclass(frozen=True)
class Churn:
    """S_churn, S_tmin, S_tmax and S_noise of Algorithm 2: how much noise to add back, and where."""

    amount: float = 0.0
    sigma_min: float = 0.0
    sigma_max: float = math.inf
    noise: float = 1.0

    def raised(self, levels: np.ndarray) -> np.ndarray:
        """σ̂ = (1 + γ) σ."""
        gamma = min(self.amount / len(levels), math.sqrt(2) - 1)
        return levels * (1 + gamma * ((self.sigma_min <= levels) & (levels <= self.sigma_max)))


@dataclasses.dataclass(frozen=True)
class Restart:
    """Restart sampling (Xu et al. 2023): after crossing a range of σ, jump back and cross it again."""

    repeats: int = 0
    sigma_min: float = 0.06
    sigma_max: float = 1.0

    def visits(self, levels: np.ndarray) -> np.ndarray:
        """The index of the level at which each step starts."""
        steps = np.arange(len(levels))
        if not self.repeats:
            return steps
        inside = steps[(self.sigma_min <= levels) & (levels <= self.sigma_max)]
        if len(inside) < 2:
            raise UserError(
                f"Restart needs two levels between σ = {self.sigma_min:g} and {self.sigma_max:g}. "
                "Widen that range, or take more steps."
            )
        return np.concatenate([steps[: inside[-1]], np.tile(inside[:-1], self.repeats), steps[inside[-1] :]])


class Grid(Node):
    """N steps. Step i arrives at `sigmas[i]`, adds noise up to `raised[i]`, and falls to `sigmas[i + 1]`."""

    sigmas: np.ndarray
    raised: np.ndarray
    # The deviation of the noise that each step adds, or None if no step adds any.
    fresh_noise: np.ndarray | None
    # How many steps directly before each one lie on the same ODE trajectory.
    history: np.ndarray
    # t(raised[i]) and t(sigmas[i + 1]).
    start_times: np.ndarray
    end_times: np.ndarray
    schedule: Schedule
    # Whether the state is scaled by VP's s(t) = 1 / √(σ² + 1).
    scaled: bool = struct.field(pytree_node=False)

    def __len__(self) -> int:
        return len(self.raised)


class GridOptions(TypedDict, total=False):
    """What every grid takes besides its own levels.

    parameterisation: the model's, to cut the range to what it supports and to snap the levels.
    schedule: "linear" (the default), "ve" or "vp".  scaling: "none" (the default) or "vp".
    """

    parameterisation: Parameterisation
    schedule: str
    scaling: str
    churn: Churn
    restart: Restart


def grid_from_levels(
    levels: ArrayLike, sigma_range: tuple[float, float] | None = None, **options: Unpack[GridOptions]
) -> Grid:
    """A grid through any positive levels, and then 0. Levels that coincide are visited once.

    The VP schedule is fitted to `sigma_range`, by default that of the levels.
    """
    schedule_name, scaling = options.get("schedule", "linear"), options.get("scaling", "none")
    if unknown := set(options) - set(GridOptions.__annotations__):
        raise TypeError(f"Unknown grid options: {sorted(unknown)}")
    if schedule_name not in SCHEDULES or scaling not in SCALINGS:
        raise UserError(f"The schedule must be one of {list(SCHEDULES)} and the scaling one of {list(SCALINGS)}.")
    levels = np.asarray(levels, np.float64)
    if not (levels.size and np.all(np.isfinite(levels) & (levels > 0))):
        raise UserError("A grid needs at least one level, and its levels must be positive and finite.")
    snap, churn = options.get("parameterisation", Parameterisation()).snap, options.get("churn", Churn())

    levels = np.unique(snap(levels))[::-1]
    visits = options.get("restart", Restart()).visits(levels)
    raised = snap(churn.raised(levels))[visits]
    sigmas = np.append(levels, 0)[np.append(0, visits + 1)]
    fresh_noise = churn.noise * np.sqrt(raised**2 - sigmas[:-1] ** 2)
    steps = np.arange(len(visits))
    schedule = SCHEDULES[schedule_name](*(sigma_range or (levels[-1], levels[0])))
    return Grid(
        sigmas=sigmas,
        raised=raised,
        fresh_noise=fresh_noise if fresh_noise.any() else None,
        history=steps - np.maximum.accumulate(steps * (raised > sigmas[:-1])),
        start_times=schedule.time(raised),
        # t_N is 0 by definition: with a negative β_min, t(0) is not.
        end_times=np.append(schedule.time(sigmas[1:-1]), 0),
        schedule=schedule,
        scaled=scaling == "vp",
    )


def rising(grid: Grid) -> Grid:
    """The same levels from the lowest to the highest, with σ(t) = t."""
    if len(grid) < 2 or grid.fresh_noise is not None:
        raise UserError("Running from data to noise needs at least two steps, and no churn or restarts.")
    levels = grid.sigmas[-2::-1]
    starts, ends = levels[:-1], levels[1:]
    return Grid(levels, starts, None, np.arange(len(starts)), starts, ends, LinearSchedule(), scaled=False)


def _spaced_grid(
    spacing: Callable[[np.ndarray, float, float], np.ndarray],
    steps: int,
    sigma_min: float,
    sigma_max: float,
    options: GridOptions,
) -> Grid:
    """`spacing(i / (N − 1), σ_min, σ_max)` gives the levels, once the range is cut to the model's."""
    if steps < 1:
        raise UserError(f"A sampler needs at least 1 step, not {steps}.")
    lowest, highest = options.get("parameterisation", Parameterisation()).sigma_range
    low, high = max(sigma_min, lowest), min(sigma_max, highest)
    if not 0 < low < high < math.inf:
        raise UserError(
            f"σ from {sigma_min:g} to {sigma_max:g} is no range to sample: sigma_min must be positive "
            f"and below sigma_max, and the model supports {lowest:g} to {highest:g}."
        )
    return grid_from_levels(spacing(np.linspace(0, 1, steps), low, high), (low, high), **options)


def karras_grid(
    steps: int, sigma_min: float = 0.002, sigma_max: float = 80.0, rho: float = 7.0, **options: Unpack[GridOptions]
) -> Grid:
    """σ_i = (σ_max^(1/ρ) + i / (N − 1) · (σ_min^(1/ρ) − σ_max^(1/ρ)))^ρ  (Eq. 5)."""

    def spacing(fraction: np.ndarray, low: float, high: float) -> np.ndarray:
        # Relative to σ_max, so that the first level is exact and a churn range can end on it.
        return np.maximum(high * (1 + fraction * ((low / high) ** (1 / rho) - 1)) ** rho, low)

    return _spaced_grid(spacing, steps, sigma_min, sigma_max, options)


def consistency_grid(
    steps: int, sigma_mid: float = 0.8, sigma_max: float = 80.0, parameterisation: Parameterisation | None = None
) -> Grid:
    """For a distilled model, with `Euler`: each step falls to 0, and the next starts with fresh noise.

    The later steps divide σ_mid / 4 to 4 σ_mid evenly in ln σ, and are left out unless below σ_max.
    """
    if steps < 1 or not 0 < min(sigma_mid, sigma_max) <= max(sigma_mid, sigma_max) < math.inf:
        raise UserError("A sampler needs at least 1 step, and levels that are positive and finite.")
    parameterisation = parameterisation or Parameterisation()
    later = sigma_mid * 4 ** np.linspace(1, -1, 2 * steps - 1)[1::2]
    levels = parameterisation.snap(np.clip([sigma_max, *later[later < sigma_max]], *parameterisation.sigma_range))
    zeros = np.zeros_like(levels)
    return Grid(
        sigmas=np.append(levels[0], zeros),
        raised=levels,
        fresh_noise=np.append(0, levels[1:]),
        history=zeros.astype(int),
        start_times=levels,
        end_times=zeros,
        schedule=LinearSchedule(),
        scaled=False,
    )


_VP_SIGMA_MIN, _VP_SIGMA_MAX = map(float, VPSchedule().sigma(np.array([VP_SAMPLING_T_MIN, 1])))


def vp_grid(
    steps: int, sigma_min: float = _VP_SIGMA_MIN, sigma_max: float = _VP_SIGMA_MAX, **options: Unpack[GridOptions]
) -> Grid:
    """Equal steps in the time of a VP schedule."""

    def spacing(fraction: np.ndarray, low: float, high: float) -> np.ndarray:
        return VPSchedule.spanning(low, high).sigma(1 + fraction * (VP_SAMPLING_T_MIN - 1))

    return _spaced_grid(spacing, steps, sigma_min, sigma_max, options)


def ve_grid(steps: int, sigma_min: float = 0.02, sigma_max: float = 100.0, **options: Unpack[GridOptions]) -> Grid:
    """Equal steps in ln σ."""
    return _spaced_grid(
        lambda fraction, low, high: high * (low / high) ** fraction, steps, sigma_min, sigma_max, options
    )


def iddpm_grid(steps: int, sigma_min: float = 0.002, sigma_max: float = 81.0, **options: Unpack[GridOptions]) -> Grid:
    """Equal steps through iDDPM's table of levels."""

    def spacing(fraction: np.ndarray, low: float, high: float) -> np.ndarray:
        table = iddpm_levels()[(low <= iddpm_levels()) & (iddpm_levels() <= high)]
        if not table.size:
            raise UserError(f"iDDPM has no level between σ = {low:g} and {high:g}. Widen the range.")
        return table[np.round((len(table) - 1) * fraction).astype(int)]

    return _spaced_grid(spacing, steps, sigma_min, sigma_max, options)
