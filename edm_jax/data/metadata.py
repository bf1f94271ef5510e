"""What a file says about its numbers: the names of variables and axes, units, and coordinates."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from edm_jax.data.cells import Cells

Attributes = tuple[tuple[str, Any], ...]
HORIZONTAL_AXES = {"latitude": "Y", "longitude": "X"}
# Names whose meaning is certain without CF attributes. The keys are CF's coordinate types, and one more.
_NAMES_BY_KIND = {
    "latitude": "lat|latitude|grid_latitude|nav_lat",
    "longitude": "lon|longitude|grid_longitude|nav_lon",
    "Y": "y|rlat|south_north|row|rows|h",
    "X": "x|rlon|west_east|col|column|columns|w|width",
    "Z": "z|d|depth|height|altitude|level|lev|plev|pressure|pressure_level|isobaricinhpa|bottom_top",
    "T": "time|valid_time|time_counter|date|year|t",
    "channel": "band|bands|channel|channels|variable|component|modality",
}


def infer_kind(name: str, attributes: Attributes = ()) -> str:
    """Returns the coordinate type that a name or a `standard_name` implies, or ""."""
    names = {name.lower(), dict(attributes).get("standard_name")}
    kind = next((kind for kind, known in _NAMES_BY_KIND.items() if names.intersection(known.split("|"))), "")
    in_degrees = dict(attributes).get("units", "degrees").lower().startswith("deg")
    return kind if in_degrees else HORIZONTAL_AXES.get(kind, kind)


def wrap_degrees(degrees: np.ndarray) -> np.ndarray:
    return (degrees + 180) % 360 - 180


class Variable(NamedTuple):
    name: str
    # As in the file, without those that count examples.
    dims: tuple[str, ...] = ()
    # Those of them that run through channels, such as pressure levels, with their lengths.
    levels: tuple[tuple[str, int], ...] = ()
    attributes: Attributes = ()

    @property
    def units(self) -> str:
        return dict(self.attributes).get("units", "")

    @property
    def channels(self) -> int:
        return math.prod(length for _, length in self.levels)


class Coordinate(NamedTuple):
    name: str
    dims: tuple[str, ...]
    attributes: Attributes
    # Numbers, or names.
    values: Cells | tuple[str, ...]
    # A key of `_NAMES_BY_KIND`, "grid_mapping", or "".
    kind: str = ""

    @property
    def array(self) -> np.ndarray:
        return self.values.values if isinstance(self.values, Cells) else np.array(self.values)

    @property
    def units(self) -> str:
        return dict(self.attributes).get("units", "")

    def expand_to(self, dims: tuple[str, ...]) -> np.ndarray:
        """Returns the values in float64, with one axis for each of `dims`, of length 1 where they do not vary."""
        missing = tuple(dim for dim in dims if dim not in self.dims)
        values = self.array.astype(np.float64)[(..., *[None] * len(missing))]
        return values.transpose([(self.dims + missing).index(dim) for dim in dims])


def spans_globe(longitudes: np.ndarray, axis: int = 0) -> bool:
    """Whether most rows along `axis` circle the globe in equal steps. A tripolar grid's northern rows do not."""
    steps = np.abs(wrap_degrees(longitudes - np.roll(longitudes, 1, axis)))
    length = longitudes.shape[axis]
    return length >= 3 and bool(np.isclose(steps, 360 / length, rtol=0.01).all(axis).mean() >= 0.5)


@dataclasses.dataclass(frozen=True)
class Metadata:
    # Samples are written in it.
    format: Literal["netcdf", "csv"]
    # In the order of the channels.
    variables: tuple[Variable, ...]
    # The names of the spatial axes.
    dims: tuple[str, ...] = ()
    coordinates: tuple[Coordinate, ...] = ()
    # The dimensions that counted the examples. Models before version 6 do not have them.
    example_dims: tuple[str, ...] = ()

    @property
    def channels(self) -> list[tuple[str, str]]:
        """Each channel's name and units."""
        return [
            (variable.name if variable.channels == 1 else f"{variable.name}_{level}", variable.units)
            for variable in self.variables
            for level in range(variable.channels)
        ]

    def along(self, dim: str) -> Coordinate | None:
        return next((each for each in self.coordinates if each.name == dim and each.dims == (dim,)), None)

    def get_kind(self, dim: str) -> str:
        """Returns the coordinate type of a dimension."""
        kinds = [each.kind for each in self.coordinates if each.dims == (dim,) and each.kind]
        return kinds[0] if kinds else infer_kind(dim)

    def get_degrees(self, kind: str) -> list[np.ndarray]:
        """Returns the latitudes or longitudes over the spatial axes: those of one axis first, then any of several."""
        found = [each for each in self.coordinates if each.kind == kind and set() < set(each.dims) <= set(self.dims)]
        return [each.expand_to(self.dims) for each in sorted(found, key=lambda each: len(each.dims))]

    @property
    def global_axes(self) -> tuple[int, ...]:
        """The axes along which longitude circles the globe."""
        longitudes = self.get_degrees("longitude")
        return tuple(axis for axis in range(len(self.dims)) if any(spans_globe(each, axis) for each in longitudes))

    def areas(self) -> np.ndarray:
        """Returns the relative cell areas, which broadcast over the spatial axes, or 1 without a latitude."""
        latitudes, longitudes = self.get_degrees("latitude"), self.get_degrees("longitude")
        areas = np.cos(np.radians(latitudes[0])) if latitudes else np.ones(())
        axes = [axis for axis, length in enumerate(areas.shape) if length > 1]
        if len(axes) == 2 and longitudes and longitudes[0].shape == areas.shape:
            # A curvilinear cell's extent in degrees is the Jacobian. Fill values over land make it jump, hence the cap.
            a, b, c, d = (
                np.gradient(np.unwrap(np.nan_to_num(degrees), axis=axis, period=360), axis=axis)
                for degrees in (latitudes[0], longitudes[0])
                for axis in axes
            )
            areas = np.nan_to_num(areas * np.abs(a * d - b * c))
            areas = np.minimum(areas / (np.median(areas) or 1), 4)
        return np.nan_to_num(areas)

    def without_places(self) -> Self:
        kept = tuple(each for each in self.coordinates if not set(each.dims) & set(self.dims))
        return dataclasses.replace(self, coordinates=kept)

    def stored(self) -> dict[str, Any]:
        coordinates = {str(place): each._asdict() for place, each in enumerate(self.coordinates)}
        return vars(self) | {"variables": [each._asdict() for each in self.variables], "coordinates": coordinates}

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Self:
        def hashable(value: Any) -> Any:
            return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value

        def parts(kind: Any, stored: Any) -> tuple[Any, ...]:
            return tuple(kind(**{name: hashable(value) for name, value in each.items()}) for each in stored)

        stored = fields["coordinates"].values()
        # Models before version 6 have no coordinate types.
        typed = [{"kind": infer_kind(each["name"], each["attributes"])} | each for each in stored]
        variables, example_dims = parts(Variable, fields["variables"]), tuple(fields.get("example_dims", ()))
        return cls(fields["format"], variables, tuple(fields["dims"]), parts(Coordinate, typed), example_dims)
