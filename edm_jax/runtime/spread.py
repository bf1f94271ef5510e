"""Spreading examples over all devices, of all processes."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.backend import register_backend_cache

from edm_jax.runtime import platform
from edm_jax.runtime.memory import Need, size_that_fits
from edm_jax.runtime.progress import report_compilation

Tree = TypeVar("Tree")
# From indices to those examples, stacked.
Load: TypeAlias = Callable[[np.ndarray], Any]

AXIS = "devices"
# At most one padding example for this many real ones.
_EXAMPLES_PER_PADDING = 10


def choose_batch_size(example_count: int, device_count: int, max_batch_size: int) -> int:
    """Returns the batch size per device that takes the fewest batches, with padding of at most a tenth.

    Each size is a compiled program. `max_batch_size` is preferred, and then the multiple of the highest power of two,
    so that similar counts share one. If `example_count` cannot be divided among the devices within that bound, no
    device gets more examples than the busiest one must.
    """
    min_slots = math.ceil(example_count / device_count)
    max_slots = max(min_slots, (example_count + example_count // _EXAMPLES_PER_PADDING) // device_count)
    batch_count = math.ceil(min_slots / max_batch_size)
    while math.ceil(min_slots / batch_count) * batch_count > max_slots:
        batch_count += 1
    sizes = range(math.ceil(min_slots / batch_count), min(max_batch_size, max_slots // batch_count) + 1)
    return max_batch_size if max_batch_size in sizes else max(sizes, key=lambda size: size & -size)


@dataclasses.dataclass(frozen=True)
class Layout:
    """`count` examples as (devices, rounds, size). Places past `count` are padding."""

    count: int
    devices: tuple[Any, ...]
    rounds: int
    size: int

    @classmethod
    def of(cls, count: int, most: int, most_devices: int | None = None) -> "Layout":
        """The fewest rounds of at most `most` examples a device, with the least padding."""
        devices = sorted(jax.devices(), key=lambda device: device.process_index)
        # In a cluster, every process must take part.
        devices = devices[:count][:most_devices] if jax.process_count() == 1 else devices
        return cls(count, tuple(devices), 1, count).at_most(most)

    @classmethod
    def of_batches(cls, expected: int, most: int) -> "Layout":
        """One batch, to be repeated until `expected` examples are done."""
        devices = cls.of(expected, most).devices
        size = choose_batch_size(expected, len(devices), most)
        return cls(len(devices) * size, devices, 1, size)

    def at_most(self, most: int) -> "Layout":
        rounds = math.ceil(self.count / (len(self.devices) * most))
        return dataclasses.replace(self, rounds=rounds, size=math.ceil(self.count / (len(self.devices) * rounds)))

    def fitted(self, need_of: Callable[["Layout"], Need], limit: int, most: float = math.inf) -> "Layout":
        """With large rounds that need no more than `limit` bytes a device. The search starts from this one."""

        def even(size: int) -> int:
            return self.at_most(int(min(size, most))).size

        return self.at_most(size_that_fits(lambda size: need_of(self.at_most(size)), even, self.size, limit))

    @property
    def local_devices(self) -> list[Any]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    def local_places(self, rounds: int) -> np.ndarray:
        """The places that this process fills, as (its devices, rounds, size)."""
        places = np.arange(len(self.devices) * rounds * self.size).reshape(-1, rounds, self.size)
        return places[[self.devices.index(device) for device in self.local_devices]]

    def replicate(self, tree: Tree) -> Tree:
        """Puts a copy on each device once, where `pmap` would otherwise send it on every call."""
        mesh = jax.sharding.Mesh(np.array(self.local_devices), AXIS)
        placed: Tree = jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))
        return placed


@functools.cache
def _mapped(function: Callable[[Any, Any], Any], devices: tuple[Any, ...]) -> Any:
    """Cached, so that equal shapes are compiled once however many `Spread`s ask."""
    if jax.process_count() == 1:
        return jax.pmap(function, in_axes=(None, 0), devices=devices)

    def gathered(shared: Any, batch: Any) -> Any:
        return lax.all_gather(function(shared, batch), AXIS)

    return jax.pmap(gathered, AXIS, in_axes=(None, 0), out_axes=None, devices=devices)


@functools.cache
def _get_memory_needs() -> dict[Any, Need]:
    """Returns the memory need of each compiled program, which JAX would derive from its HLO on every request."""
    return {}


# `jax.clear_caches` drops the programs, so it must drop these entries too.
register_backend_cache(_get_memory_needs, "edm_jax memory needs")

# By the id of an array that is still alive, and the devices.
_REPLICAS: dict[tuple[int, tuple[Any, ...]], Any] = {}


def _replicate_once(layout: Layout, tree: Tree) -> Tree:
    """`layout.replicate(tree)`, which reuses the replicas of JAX arrays, such as a model's weights, across calls."""
    leaves, structure = jax.tree.flatten(tree)
    keys = [(id(leaf), layout.devices) for leaf in leaves]
    missing = {key: leaf for key, leaf in zip(keys, leaves, strict=True) if key not in _REPLICAS}
    replicas = dict(zip(missing, layout.replicate(list(missing.values())), strict=True))
    for key, leaf in missing.items():
        # NumPy arrays are mutable. An array that is its own replica would never be released.
        if isinstance(leaf, jax.Array) and replicas[key] is not leaf:
            _REPLICAS[key] = replicas[key]
            weakref.finalize(leaf, _REPLICAS.pop, key, None)
    replicated: Tree = jax.tree.unflatten(structure, [_REPLICAS.get(key, replicas.get(key)) for key in keys])
    return replicated


@contextlib.contextmanager
def _pause_bar(bar: Any) -> Iterator[None]:
    """Excludes exactly this block from a progress bar's rate, and keeps the time of any work before it."""
    if bar is None or bar.disable:
        yield
        return
    start_seconds = bar.format_dict["elapsed"]
    yield
    paused_seconds = bar.format_dict["elapsed"] - start_seconds
    bar.start_t += paused_seconds
    bar.last_print_t += paused_seconds
    # The pause counts towards the delay. Otherwise a bar that a log message has drawn could be left at 0%.
    bar.delay = max(0, bar.delay - paused_seconds)


class Spread:
    """Runs `function(shared, batch)`, which treats each example on its own, on any number of them.

    It is compiled for one batch size, which suits `expected` examples and the device's memory. Each process loads only
    its shard, and all of them receive all results. `pack` prepares each batch on the host. `description` names the
    program in the log, and the progress `bar` excludes its compilation. With `on_host`, which needs a single process,
    it runs on the CPU and not on the accelerators.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        shared: Any,
        expected: int,
        most: int,
        pack: Callable[[Any], Any] = lambda batch: batch,
        *,
        description: str = "the network",
        bar: Any = None,
        on_host: bool = False,
    ) -> None:
        self.layout = Layout.of_batches(expected, most)
        if on_host:
            self.layout = Layout(self.layout.size, (platform.host_device(),), 1, self.layout.size)
        self._expected, self._pack, self._description, self._bar = expected, pack, description, bar
        self._is_fitted, self._is_compiled = on_host, False
        self._mapped, self._shared = _mapped(function, self.layout.devices), _replicate_once(self.layout, shared)

    def _batch(self, layout: Layout, first: int, count: int, load: Load) -> Any:
        indices = np.minimum(first + layout.local_places(1)[:, 0], count - 1)
        return jax.tree.map(lambda x: x.reshape(*indices.shape, *x.shape[1:]), self._pack(load(indices.ravel())))

    def _with_batch_size(self, size: int) -> Layout:
        return dataclasses.replace(self.layout, count=len(self.layout.devices) * size, size=size)

    def _compile_batch(self, batch: Any) -> Need:
        """JAX keeps the program for the calls that follow."""
        leaves, structure = jax.tree.flatten((self._shared, batch))
        key, needs = (self._mapped, structure, *((x.shape, x.dtype) for x in leaves)), _get_memory_needs()
        if key not in needs:
            with report_compilation(self._description), _pause_bar(self._bar):
                need = Need.of(self._mapped.lower(self._shared, batch))
            # A compilation that ran out of memory may succeed later.
            if math.isinf(need.scratch):
                return need
            needs[key] = need
        return needs[key]

    def fit_memory(self, load: Load) -> None:
        """On an accelerator, makes the batch smaller if the compiler says that it must be."""
        if self._is_fitted or not (limit := platform.memory_limit()):
            return

        def get_need(size: int) -> Need:
            return self._compile_batch(self._batch(self._with_batch_size(size), 0, 1, load))

        def choose_size(max_size: int) -> int:
            return choose_batch_size(self._expected, len(self.layout.devices), min(max_size, self.layout.size))

        shared_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._shared))
        # Such as a run's state, during its previews. The shared weights are in use already, and count as a need.
        others = max(0, platform.bytes_in_use() - shared_bytes)
        self.layout = self._with_batch_size(size_that_fits(get_need, choose_size, self.layout.size, limit - others))
        self._is_fitted = self._is_compiled = True

    def _dispatch_batch(self, first: int, count: int, load: Load) -> Callable[[], Any]:
        batch = self._batch(self.layout, first, count, load)
        if not self._is_compiled:
            self._compile_batch(batch)
            self._is_compiled = True
        result = self._mapped(self._shared, batch)
        return lambda: jax.tree.map(lambda y: np.asarray(y).reshape(-1, *y.shape[2:])[: count - first], result)

    def _dispatch_batches(self, count: int, load: Load) -> Iterator[Callable[[], Any]]:
        self.fit_memory(load)
        return (self._dispatch_batch(first, count, load) for first in range(0, count, self.layout.count))

    def stream(self, count: int, load: Load) -> Iterator[Any]:
        """The results in order, a batch at a time. `load(indices)` gives those examples, stacked."""
        batches = self._dispatch_batches(count, load)
        # The devices work on the next batch while the caller handles this one.
        running = next(batches)
        for following in batches:
            yield running()
            running = following
        yield running()

    def __call__(self, batch: Any) -> Any:
        return _concatenate(self.stream(*_make_loader(batch)))

    def dispatch(self, batch: Any) -> Callable[[], Any]:
        """Enqueues all of `batch` on the devices. The returned function waits for the results, on any thread."""
        pending = list(self._dispatch_batches(*_make_loader(batch)))
        return lambda: _concatenate(get_result() for get_result in pending)


def _make_loader(batch: Any) -> tuple[int, Load]:
    return len(jax.tree.leaves(batch)[0]), lambda indices: jax.tree.map(lambda x: x[indices], batch)


def _concatenate(batches: Iterator[Any]) -> Any:
    return jax.tree.map(lambda *results: np.concatenate(results), *batches)
