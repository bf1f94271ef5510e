"""Training batches, shuffled and prefetched by grain."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from edm_jax.data.blocks import block_batches
from edm_jax.data.crops import Crops, Examples
from edm_jax.data.dataset import Dataset


def training_batches(
    data: Examples, size: int, seed: int, first_step: int = 0, places: np.ndarray | None = None
) -> Generator[dict[str, np.ndarray], None, None]:
    """Endless batches from freshly shuffled epochs. A batch depends only on the seed and its step.

    Only the examples at `places` within each batch are read, and they come back in that shape.
    """
    wanted = np.arange(size) if places is None else places
    dataset = data if isinstance(data, Dataset) else data.dataset
    if dataset is data and dataset.source.block_length:
        yield from block_batches(dataset, size, seed, first_step, wanted)
        return
    import grain  # It imports Orbax, which only training needs.

    order = grain.MapDataset.range(len(dataset if isinstance(data, Crops) else data)).shuffle(seed).repeat()

    def read(step: int) -> dict[str, np.ndarray]:
        numbers = [step * size + place for place in wanted.ravel().tolist()]
        if isinstance(data, Crops):
            examples = data.drawn([order[n // data.sharing] for n in numbers], [(seed, n) for n in numbers])
        else:
            examples = data.take([order[n] for n in numbers])
        return {key: values.reshape(*wanted.shape, *values.shape[1:]) for key, values in examples.items()}

    # Indexing an array in memory needs no more than one thread; decoding files does.
    threads = 1 if dataset.images is not None and not dataset.is_ragged else 8
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    steps = grain.MapDataset.range(first_step, 2**31).map(read)
    with closing(iter(steps.to_iter_dataset(options))) as batches:
        yield from batches
