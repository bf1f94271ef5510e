"""What goes with each sample besides its noise: a seed, a class, a condition, an image or a mask."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from edm_jax.data.account import listed
from edm_jax.data.alignment import align_source
from edm_jax.data.alignment.examples import align_examples
from edm_jax.data.alignment.grids import align_to_model
from edm_jax.data.conditions import NO_LABEL
from edm_jax.data.dataset import Dataset
from edm_jax.data.opening import open_source
from edm_jax.data.source import Options, Source
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.inference.columns import Column, condition_column
from edm_jax.limits import MAX_SEED, MAX_SEEDS
from edm_jax.runtime.files import PathLike, is_path

Labels: TypeAlias = int | str | Sequence[int | str] | np.ndarray | None
Images: TypeAlias = np.ndarray | PathLike
Seeds: TypeAlias = int | Iterable[int] | None


# By name. One that is shorter than "seeds" gives each of its rows to an equal run of them.
Inputs: TypeAlias = dict[str, np.ndarray | Column]


def rows_for(places: np.ndarray, rows: int, seeds: int) -> np.ndarray:
    """Which of an input's rows serves the seed at each of these places."""
    return places * rows // seeds


def take(inputs: Inputs, indices: np.ndarray) -> dict[str, np.ndarray]:
    count = len(inputs["seeds"])
    return {name: values[rows_for(indices % count, len(values), count)] for name, values in inputs.items()}


def checked_seeds(seeds: int | Iterable[int]) -> np.ndarray:
    if isinstance(seeds, range) and seeds[MAX_SEEDS:]:
        raise UserError(f"At most {MAX_SEEDS:,} seeds can be sampled at once.")
    array = np.atleast_1d(np.asarray(seeds if isinstance(seeds, numbers.Number | np.ndarray) else list(seeds)))  # type: ignore[arg-type]
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size or array.min() < 0 or array.max() > MAX_SEED:
        raise UserError(f"Seeds must be one or more whole numbers from 0 to {MAX_SEED}.")
    return array.astype(np.uint32)


def _golden_fractions(seeds: np.ndarray) -> np.ndarray:
    """Multiples of the golden ratio, of which any run is spread evenly over [0, 1)."""
    return (seeds * np.uint32(0x9E3779B9)) / 2**32


def drawn_labels(space: DataSpace, seeds: np.ndarray) -> np.ndarray:
    """Each seed's own class. Classes come as often as the training data had them."""
    cumulative = np.cumsum(space.classes.counts or np.ones(len(space.classes)))
    return np.searchsorted(cumulative / cumulative[-1], _golden_fractions(seeds), side="right").astype(np.int32)


def open_input(data: Images, space: DataSpace, role: str, partner: Source | None = None) -> Source:
    """Opens "images" or a "condition" in the layout of the model's data."""
    form = space.condition if role == "condition" and space.condition else space
    options = Options(title=f"the {role}", is_condition=role == "condition", selects_split=False).expecting(form)
    source = open_source(data, options.with_partner(partner) if partner else options)
    if source.conditions:
        source.account.pass_over(f"not the {role}", "conditions")
    return align_to_model(source, form, space.has_places)


def align_inputs(space: DataSpace, condition: Images | None, **sources: Source) -> dict[str, Source]:
    """Returns these sources and the condition, aligned with the first. A single file or example serves all."""
    space.check_conditioned(condition is not None)
    first = next(iter(sources.values()), None)
    if condition is not None:
        sources["condition"] = open_input(condition, space, "condition", first)
    if first is None:
        return sources
    for role in list(sources)[1:]:
        sources[role] = align_source(sources[role], first, f"{role}s", broadcasts=True)
    several = [role for role, source in sources.items() if len(source) > 1 or source.stems]
    if several and sources[several[0]] is not first:
        sources |= {role: align_examples(sources[role], sources[several[0]], f"{role}s") for role in several[1:]}
    return sources


def make_inputs(space: DataSpace, seeds: Seeds, labels: np.ndarray | None, given: Inputs) -> Inputs:
    """Adds seeds and classes to inputs that are lined up. Without `seeds`, input i gets seed i."""
    count = max(map(len, given.values()), default=0)
    checked = checked_seeds(range(count or 64) if seeds is None else seeds)
    if count and len(checked) % count:
        raise UserError(f"There are {count:,} inputs for {len(checked):,} seeds. Give each input as many seeds.")
    if labels is not None and len(labels) not in (1, count, len(checked)):
        raise UserError(f"There are {len(labels)} of labels for {len(checked)} seeds. Give one, or one for each seed.")
    inputs = given | {"seeds": checked}
    if space.class_names:
        inputs["labels"] = drawn_labels(space, checked) if labels is None else labels
    return inputs


def _read_labels(space: DataSpace, sources: dict[str, Source]) -> np.ndarray | None:
    """Returns the classes in an input table's class column, if it gives any and the model takes them."""
    source = next((each for each in sources.values() if any(each.label_cells or ())), None)
    if not (source and source.label_cells and space.classes):
        return None
    if "" in source.label_cells and list(space.nulls) != ["labels"]:
        raise UserError(
            f"{source.name(source.label_cells.index(''))} has no class, which this model needs. Give it one."
        )
    return space.classes.numbers([cell or NO_LABEL for cell in source.label_cells])


class Given(NamedTuple):
    """What a caller gave for the samples."""

    seeds: Seeds = None
    labels: Labels = None
    condition: Images | None = None
    # In place of seeds: how many samples each input gets.
    members: int | None = None

    def _seeds(self, columns: Inputs) -> Seeds:
        if self.members is None:
            return self.seeds
        if self.seeds is not None or not isinstance(self.members, numbers.Integral) or self.members < 1:
            raise UserError("Give either seeds, or members as a whole number from 1.")
        return range(self.members * max(map(len, columns.values()), default=1))

    def grouped(self, values: Any) -> Any:
        """With `members`, as (inputs, members, …)."""
        if not self.members:
            return values
        if isinstance(values, np.ndarray):
            return values.reshape(-1, self.members, *values.shape[1:])
        return [np.stack(values[start : start + self.members]) for start in range(0, len(values), self.members)]

    def inputs(
        self, space: DataSpace, sources: dict[str, Source], columns: Inputs, draws_classes: bool = False
    ) -> Inputs:
        """`sources` come from `align_inputs`. A class that is drawn would pull a given image towards it."""
        if space.condition and "condition" not in columns:
            field = condition_column(sources["condition"], space, space.condition, is_path(self.condition))
            columns = columns | {"condition": field}
        labels = _read_labels(space, sources) if self.labels is None else space.classes.numbers(self.labels)
        if labels is None and space.classes and not draws_classes:
            # Training drops the class only together with a vector.
            if list(space.nulls) != ["labels"]:
                raise UserError(
                    "This model is class-conditional, so it needs the images' class: --label, or `labels=`."
                )
            labels = np.array([space.classes.null], np.int32)
        return make_inputs(space, self._seeds(columns), labels, columns)


def spread_rows(seeds: np.ndarray, count: int) -> np.ndarray:
    """A row for each seed. Any run of seeds is spread evenly, and `count` of them take each row once."""
    ranks = np.argsort(np.argsort(_golden_fractions(np.arange(count, dtype=np.uint32))))
    return ranks[seeds % np.uint32(count)]


def conditions_of(space: DataSpace, data: Dataset, rows: np.ndarray) -> Inputs:
    """The conditions and the classes of these examples."""
    inputs: Inputs = {}
    if condition := space.condition:
        inputs["condition"] = Column(len(rows), lambda at: condition.codec.packed(data.take(rows[at])["condition"]))
    if space.class_names:
        if data.class_names != space.class_names:
            raise UserError(f"This needs data in the model's classes, {listed(space.class_names, 10)}.")
        inputs["labels"] = Column(len(rows), lambda at: data.take(rows[at])["label"])
    return inputs


def typical_inputs(space: DataSpace, seeds: Iterable[int], data: Dataset | None) -> Inputs:
    """For previews, scores and tuning. Conditions, and their classes, come from the data."""
    if not (condition := space.condition):
        return make_inputs(space, seeds, None, {})
    found, checked = data.space.condition if data else None, checked_seeds(seeds)
    if not (data and found) or (found.shape, found.is_pixels) != (condition.shape, condition.is_pixels):
        raise UserError(f"This needs data with conditions of shape {condition.shape}. Check the data.* settings.")
    return {"seeds": checked} | conditions_of(space, data, spread_rows(checked, len(data)))
