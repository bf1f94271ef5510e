"""Compiles training and sampling for GPUs that need not be here, and checks that each fits its card's memory.

    make compile-gpus PRESETS="cifar custom@256"

It needs JAX's CUDA plugin, which that target installs. PRESET@SIZE sets the resolution, and case:NAME is a workload
of benchmarks.accelerator. The figures are the compiler's counts, for kernels that it could not time: no program is run.
"""

import argparse
import contextlib
import dataclasses
import os
import sys
import time
from typing import NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
# Triton's products are off, as after `edm.initialize`. Kernels that will not run need no optimising.
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_enable_triton_gemm=false --xla_gpu_disable_gpuasm_optimizations=true --xla_backend_optimization_level=0"
)

import jax
import numpy as np
from jax.experimental import topologies

import edm_jax as edm
from benchmarks.accelerator.cases import CASES
from benchmarks.kernels import traffic
from edm_jax.data.conditions import Classes, Field
from edm_jax.data.space import DataSpace
from edm_jax.inference.generation import draw
from edm_jax.runtime import platform
from edm_jax.runtime.memory import Need
from edm_jax.runtime.spread import AXIS, Layout, Spread
from edm_jax.settings.models import outline_model
from edm_jax.settings.recipe import recipe_from
from edm_jax.settings.sampling import sampling_from
from edm_jax.training.state import TrainState
from edm_jax.training.stepper import Stepper

GIB, KIB = 2**30, 2**10
# Of a card's memory, JAX takes this much by default.
JAX_SHARE = 0.75


class Card(NamedTuple):
    name: str
    count: int
    memory: int
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    threads_per_core: int
    shared_memory: int
    bandwidth: int

    @property
    def limit(self):
        return int(JAX_SHARE * self.memory)

    def devices(self):
        facts = {
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "core_count": self.cores,
            "fpus_per_core": self.units_per_core,
            "threads_per_core_limit": self.threads_per_core,
            "shared_memory_per_core": self.shared_memory,
            "shared_memory_per_block_optin": self.shared_memory,
            "shared_memory_per_block": 48 * KIB,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "registers_per_core_limit": 64 * KIB,
            "registers_per_block_limit": 64 * KIB,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "l2_cache_size": (50 if self.capability[0] == 9 else 4) * 2**20,
            "clock_rate_ghz": 1.98 if self.capability[0] == 9 else 1.59,
            "cuda_compute_capability": "{{major: {} minor: {}}}".format(*self.capability),
        }
        described = " ".join(f"{name}: {value}" for name, value in facts.items())
        target = f'gpu_device_info {{{described}}} platform_name: "CUDA" dnn_version_info {{major: 9 minor: 24}}'
        return topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{self.count}").devices


_H100 = Card("H100", 1, 84_978_434_048, (9, 0), 132, 128, 2048, 227 * KIB, 3352 * 10**9)
_T4 = Card("T4", 1, 15 * GIB, (7, 5), 40, 64, 1024, 64 * KIB, 320 * 10**9)
CARDS = {card.name: card for card in (_H100, _H100._replace(name="8xH100", count=8), _T4)}


def _shapes_on_devices(layout, tree):
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(layout.devices), AXIS), jax.P())
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda x: x.update(sharding=everywhere), shapes)


@contextlib.contextmanager
def pretending(card):
    """Makes edm_jax choose as it would on that card. Gives the list of programs whose memory it then asks about."""
    devices, programs, need_of = card.devices(), [], Need.of
    facts = {"name": "gpu", "compute_capability": card.capability[0], "memory_limit": card.limit}
    with (
        mock.patch.multiple(platform, **{name: lambda fact=fact: fact for name, fact in facts.items()}),
        mock.patch.object(jax, "devices", lambda: devices),
        # JAX asks the real device whether cuDNN's attention supports wide heads.
        mock.patch(
            "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability",
            lambda required: card.capability >= tuple(map(int, required.split("."))),
        ),
        mock.patch.object(Layout, "replicate", _shapes_on_devices),
        mock.patch.object(Need, "of", lambda lowered, *options: programs.append(lowered) or need_of(lowered, *options)),
    ):
        yield programs
    # Layers that were traced for one card must not serve another.
    jax.clear_caches()


def outline(preset):
    if preset.startswith("case:"):
        case = CASES[preset.removeprefix("case:")]
        config = edm.make_config(edm.preset(case.preset), case.settings, {"train.batch": case.batch_size})
        return outline_model(config, DataSpace(case.shape, classes=Classes(tuple(map(str, range(10))))))
    name, _, size = preset.partition("@")
    config = edm.preset(name)
    side = int(size or config.data.resolution or (28 if name == "demo" else 32))
    classes = (1000 if name.startswith(("imagenet", "edm2")) else 10) * config.data.labels
    small = side // config.data.upscale
    shape, field = (side, side, 1 if name == "demo" else 3), Field((small, small, 3)) if small < side else None
    # The network's share of the work, with Stable Diffusion's latents.
    shape = (side // 8, side // 8, 4) if config.data.codec else shape
    config.data.codec = ""
    return outline_model(config, DataSpace(shape, classes=Classes(tuple(map(str, range(classes)))), condition=field))


def _examples(space, indices):
    examples = {"image": np.zeros((len(indices), *space.shape), np.uint8), "label": np.zeros(len(indices), np.int32)}
    if space.condition:
        examples["condition"] = np.zeros((len(indices), *space.condition.shape), np.uint8)
    return examples


def _training(model):
    recipe = recipe_from(model)
    stepper = Stepper(model, recipe)
    state = stepper.layout.replicate(
        jax.eval_shape(lambda v: TrainState.start(v, recipe).stack(recipe), model.variables)
    )
    stepper.compile(state, lambda indices: _examples(model.space, indices))
    arguments = stepper.arguments(jax.tree.map(lambda x: x[stepper.wanted * 0], _examples(model.space, [0])))
    size = f"{stepper.layout.size} × {stepper.layout.rounds}"
    return stepper.mapped.lower(state, *arguments), recipe.precision, size


def _sampling(model, programs):
    def load(indices):
        inputs = model.space.packed(_examples(model.space, indices))
        return {key: x for key, x in inputs.items() if key != "image"} | {"seeds": np.uint32(indices)}

    model = dataclasses.replace(model, variables=jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model.variables))
    sampling = sampling_from(model, model.config)
    spread = Spread(draw, sampling.pipeline, 2**16, sampling.device_batch())
    spread.fit_memory(load)
    return programs[-1], sampling.precision, str(spread.layout.size)


def row(preset, card, work):
    """The table's cells, and whether the program fits."""
    start = time.perf_counter()
    with pretending(card) as programs:
        model = outline(preset)
        try:
            lowered, precision, size = _training(model) if work == "training" else _sampling(model, programs)
        except edm.UserError as error:
            return [preset, card.name, work, "", str(error)], False
        tried, need = len(programs), sum(Need.of(lowered))
        counts, moved = traffic(lowered.compile().as_text())
    memory = f"{need / GIB:.1f} ({need / card.memory:.0%})"
    gigabytes = f"{moved.total() / 1e9:.1f} ({moved['other'] / 1e9:.1f})"
    timing = f"{time.perf_counter() - start:.0f} ({tried})"
    return [preset, card.name, work, precision, size, memory, counts.total(), gigabytes, timing], need <= card.limit


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--work", nargs="+", choices=["training", "sampling"], default=["training", "sampling"])
    options, all_fit = parser.parse_args(), True
    columns = "preset, card, work, precision, batch × rounds, GiB (of the card), kernels, GB moved (outside libraries), s (tries)"
    print("| " + columns.replace(", ", " | ") + " |\n" + "|---" * 9 + "|")
    for preset in options.presets:
        for card in options.cards:
            for work in options.work:
                cells, fits = row(preset, CARDS[card], work)
                all_fit &= fits
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    sys.exit(0 if all_fit else "Not everything fits.")


if __name__ == "__main__":
    main()
