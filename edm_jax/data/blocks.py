"""Training batches from data that is too large to keep, read in long runs of records.

A batch's places are dealt among a fixed number of lanes, each of which works through blocks of its own. So a
process reads only the blocks of its places, and a batch is the same on any number of processes.
"""

import functools
import math
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from edm_jax.data.dataset import Dataset

# As many hosts as this share a batch with no block read twice.
_MOST_LANES = 64
_THREADS = 8

Examples = dict[str, np.ndarray]


def block_batches(
    dataset: Dataset, size: int, seed: int, first_step: int, places: np.ndarray
) -> Generator[Examples, None, None]:
    """The data must be stored in a random order. Each epoch shuffles the blocks, and the examples in each."""
    length, lanes = dataset.source.block_length, math.gcd(size, _MOST_LANES)
    width, blocks_an_epoch = size // lanes, math.ceil(len(dataset) / length)
    lane, place_in_lane = np.divmod(places.ravel().astype(np.int64), width)

    @functools.lru_cache(maxsize=4)
    def starts(epoch: int) -> np.ndarray:
        return length * np.random.RandomState([seed, epoch]).permutation(blocks_an_epoch)

    def read(number: int) -> Examples:
        epoch, place = divmod(number, blocks_an_epoch)
        indices = starts(epoch)[place] + np.arange(length)
        # The last block is filled up from another, in each epoch a different one.
        indices = np.where(indices < len(dataset), indices, indices - len(dataset) + starts(epoch)[place - 1])
        order = np.random.RandomState([seed, epoch, place]).permutation(length)
        return {key: values[order] for key, values in dataset.take(indices).items()}

    pool = ThreadPoolExecutor(_THREADS)
    reading: dict[int, Future[Examples]] = {}
    try:
        for step in range(first_step, 2**31):
            turn, rows = np.divmod(step * width + place_in_lane, length)
            numbers = turn * lanes + lane
            needed = np.unique(numbers)
            ahead = np.union1d(needed, needed + lanes * math.ceil(width / length)).tolist()
            reading = {number: reading.get(number) or pool.submit(read, number) for number in ahead}
            picked = [(reading[number].result(), row) for number, row in zip(numbers.tolist(), rows, strict=True)]
            stacked = {key: np.stack([block[key][row] for block, row in picked]) for key in picked[0][0]}
            yield {key: values.reshape(*places.shape, *values.shape[1:]) for key, values in stacked.items()}
    finally:
        pool.shutdown(cancel_futures=True)
