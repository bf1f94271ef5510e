"""A sampler fitted to one model, and its file. docs/formats.md describes it."""

import dataclasses
import glob
from typing import Any

import numpy as np

from edm_jax.errors import UserError
from edm_jax.models.model import Model
from edm_jax.runtime.files import PathLike, as_path, read_record, reading, write_record
from edm_jax.runtime.ownership import is_record, require_ownership
from edm_jax.sampling.grids import Grid, grid_from_levels
from edm_jax.sampling.multistep import FittedSolver

KIND, VERSION = "tuned_sampler", 2


@dataclasses.dataclass(frozen=True)
class TunedSampler:
    """What `tune_sampler` gives: a `grid` and a `solver` for one model, with their `errors` beside other samplers'."""

    grid: Grid = dataclasses.field(repr=False)
    solver: FittedSolver = dataclasses.field(repr=False)
    # The fingerprint of the model.
    model: str
    # By sampler: the RMS distance to the accurate solution, on noise that was not fitted.
    errors: dict[str, float]
    # The sampler settings that shaped its trajectories, as far as they are known.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        rows = [f"  {error:.4f}  {name}" for name, error in self.errors.items()]
        return "\n".join(["RMS distance to the accurate solution, on noise that was not fitted:", *rows])

    def check_use(self, model: Model, settings: dict[str, Any], name: PathLike = "This sampler") -> None:
        if self.model != model.fingerprint:
            raise UserError(
                f"{name} was tuned for another model ({self.model}, not {model.fingerprint}). "
                "Tune one for this model with --mode=tune."
            )
        for key, value in settings.items():
            if self.settings.get(key, value) != value:
                raise UserError(
                    f"{name} was tuned with sampler.{key}={self.settings[key]}, not {value}. Set that, or tune again."
                )

    def save(self, path: PathLike) -> None:
        """Writes the file that `sampler.tuned` takes."""
        check_replaceable(path)
        fields = {"model": self.model, "errors": self.errors, "settings": self.settings}
        fields["levels"] = self.grid.sigmas[:-1].tolist()
        write_record(as_path(path), KIND, VERSION, fields | {"weights": self.solver.weights.tolist()})


def check_replaceable(path: PathLike) -> None:
    """A tuned sampler may replace an earlier one, and nothing else."""
    file = as_path(path)
    require_ownership(
        file.parent,
        [glob.escape(file.name)],
        lambda existing: is_record(existing, KIND),
        description="a tuned sampler",
        remedy="Choose another file name.",
    )


def read_tuned(path: PathLike, model: Model) -> TunedSampler:
    """Opens a tuned sampler's file. One that was tuned for another model is refused."""
    record = read_record(as_path(path), KIND, VERSION)
    with reading(path, "a tuned sampler"):
        grid, weights = grid_from_levels(record["levels"]), np.array(record["weights"], np.float64)
        if weights.shape != (len(grid), len(grid) + 1) or not np.isfinite(weights).all():
            raise ValueError("its weights do not fit its levels")
        settings = {"start": "zero"} if record["version"] == 1 else record["settings"]
        tuned = TunedSampler(grid, FittedSolver(weights), record["model"], record["errors"], settings)
    tuned.check_use(model, {}, path)
    return tuned
