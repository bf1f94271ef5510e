"""Joins sources by identity: examples by their keys, and cells and channels by their coordinates.

Position is used only where a side has no identity.
"""

from edm_jax.data.alignment.examples import align_examples
from edm_jax.data.alignment.grids import Match, PermutedSource, align_grid
from edm_jax.data.source import Source
from edm_jax.errors import UserError


def align_source(source: Source, reference: Source, description: str, *, broadcasts: bool = False) -> Source:
    """Returns `source` with the examples and the axis directions of `reference`, or raises `UserError`.

    Args:
        description: what messages call the examples of `source`, such as "masks".
        broadcasts: whether a single example on either side serves all those of the other.
    """
    if isinstance(reference, PermutedSource):
        source = _follow_reordering(source, reference, description)
    source = align_grid(source, reference.metadata, Match.SAME_REGION)
    is_single = any(len(each) == 1 and not each.stems for each in (source, reference))
    return source if broadcasts and is_single else align_examples(source, reference, description)


def _follow_reordering(source: Source, reference: PermutedSource, description: str) -> Source:
    """A mask without coordinates was drawn on the stored cells. Any other such field could be in either order."""
    metadata, size = source.metadata, source.read(0).image.shape[:-1]
    located_dims = {dim for each in metadata.coordinates for dim in each.dims} if metadata else set()
    located_axes = [axis for axis, dim in enumerate(metadata.dims if metadata else ()) if dim in located_dims]
    indices = {axis: order for axis, order in reference.axis_indices.items() if size and axis not in located_axes}
    if indices and (description != "masks" or size != reference.read(0).image.shape[:-1]):
        raise UserError(
            f"{reference.name(0)} has its cells in another order than the model's data, and the {description} have "
            "no coordinates that say which order is theirs. Give them as NetCDF or xarray data with coordinates."
        )
    return PermutedSource(source, indices) if indices else source
