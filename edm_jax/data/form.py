"""The shape, the units and the names of one kind of array."""

import dataclasses
from typing import Any, Self

from jax.typing import ArrayLike

from edm_jax.data.codecs import Codec, Pixels, Standardised
from edm_jax.data.metadata import Metadata


@dataclasses.dataclass(frozen=True)
class Form:
    """The (*spatial axes, channels) and the units of an example, or of what conditions one."""

    shape: tuple[int, ...]
    codec: Codec = dataclasses.field(default_factory=Pixels)
    _: dataclasses.KW_ONLY
    metadata: Metadata | None = None
    # The spatial axes that wrap around, counted from 0.
    periodic: tuple[int, ...] = ()

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[:-1]

    @property
    def channels(self) -> list[tuple[str, str]]:
        """Each one's name and units."""
        unnamed = [(f"channel_{number}", "") for number in range(self.shape[-1])]
        return self.metadata.channels if self.metadata else unnamed

    @property
    def is_pixels(self) -> bool:
        return isinstance(self.codec, Pixels)

    def to_signal(self, values: ArrayLike) -> Any:
        return self.codec.to_signal(values)

    def from_signal(self, x: ArrayLike) -> Any:
        return self.codec.from_signal(x)

    def stored(self) -> dict[str, Any]:
        """As a model folder has it. Pixels have no mean."""
        metadata = self.metadata and self.metadata.stored()
        return {"shape": self.shape, "mean": (), "periodic": self.periodic, "metadata": metadata} | self.codec.stored()

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Self:
        units = {f.name: fields[f.name] for f in dataclasses.fields(Standardised) if f.name in fields}
        codec = Standardised(**units) if fields["mean"] else Pixels()
        metadata = fields["metadata"] and Metadata.from_stored(fields["metadata"])
        return cls(fields["shape"], codec, metadata=metadata, periodic=fields["periodic"])

    def agrees_with(self, other: "Form | None") -> bool:
        return other is not None and self.shape == other.shape and self.codec.agrees_with(other.codec)
