"""Several processes working as one. With a single process, all of this does nothing."""

import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from edm_jax.errors import UserError
from edm_jax.runtime.files import as_path, reading

Result = TypeVar("Result")


def _give_up(seconds: int) -> None:
    print(
        f"Error: Not all processes joined the cluster within {seconds} s. Check that each was started and can "
        "reach the coordinator, or raise EDM_JAX_CLUSTER_TIMEOUT.",
        file=sys.stderr,
        flush=True,
    )
    # JAX's own timeout would abort the process, with pages of output.
    os._exit(1)


def _whole_number(name: str, default: str = "") -> int:
    if not (text := os.environ.get(name, default)).isdecimal():
        raise UserError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)


def cluster_timeout() -> int:
    return _whole_number("EDM_JAX_CLUSTER_TIMEOUT", "300")


def _count_tpu_processes() -> int:
    """Reads the variables in JAX's order of precedence."""
    if path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        with reading(path, "the list of addresses that TPU_PROCESS_ADDRESSES_PATH names"):
            addresses = as_path(path).read_text()
    else:
        addresses = os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES", ""))
    return len(addresses.split(","))


def _get_local_rank() -> tuple[int, int] | None:
    """Returns this process's index on its node and the node's process count, under Open MPI or Slurm."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return _whole_number("OMPI_COMM_WORLD_LOCAL_RANK"), _whole_number("OMPI_COMM_WORLD_LOCAL_SIZE")
    # "2(x3),1" means three nodes with two tasks each, and then a node with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return (_whole_number("SLURM_LOCALID"), task_counts[_whole_number("SLURM_NODEID")]) if task_counts else None


def _select_gpus() -> list[int] | None:
    """Returns this process's part of the visible GPUs, or None to leave the choice to JAX.

    JAX would take only the GPU of the local rank. That leaves GPUs idle if a node has fewer processes than GPUs,
    and does not exist if the launcher shows each process only its own.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ or not (local_rank := _get_local_rank()):
        return None
    gpu_count, (rank, process_count) = len(visible.split(",")), local_rank
    # With --gpu-bind=none, a task of --gpus-per-task sees all GPUs of its node.
    is_bound = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(gpu_count)
    if is_bound or gpu_count == 1:
        return list(range(gpu_count))
    if gpu_count % process_count:
        raise UserError(
            f"This node's {gpu_count} GPUs cannot be divided equally among its {process_count} processes. "
            "Start one process for each GPU or for each node, or set JAX_LOCAL_DEVICE_IDS."
        )
    gpus_per_process = gpu_count // process_count
    return list(range(rank * gpus_per_process, (rank + 1) * gpus_per_process))


def _cluster_options() -> dict[str, Any] | None:
    """Detection can ask a cloud's metadata server, so it is used only where the environment shows a cluster."""
    coordinator = os.environ.get("EDM_JAX_COORDINATOR", "")
    if coordinator not in ("", "auto"):
        return {
            "coordinator_address": coordinator,
            "num_processes": _whole_number("EDM_JAX_PROCESSES"),
            "process_id": _whole_number("EDM_JAX_PROCESS"),
            "cluster_detection_method": "deactivate",
            # A job on one machine must not listen on its other addresses.
            "coordinator_bind_address": coordinator if coordinator.startswith(("127.", "localhost:")) else None,
        }
    tasks = max(_whole_number(name, "1") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    is_cluster = coordinator or tasks > 1 or _count_tpu_processes() > 1
    return {"local_device_ids": _select_gpus()} if is_cluster else None


def join_cluster() -> None:
    if jax.distributed.is_initialized() or (options := _cluster_options()) is None:
        return
    seconds = cluster_timeout()
    watchdog = threading.Timer(seconds, _give_up, [seconds])
    watchdog.start()
    try:
        jax.distributed.initialize(**options, initialization_timeout=seconds + 30)
    finally:
        watchdog.cancel()
    # JAX now swallows SIGTERM, for a notice of preemption that nothing here reads. Training sets its own handler.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def is_first_process() -> bool:
    return jax.process_index() == 0


def share(value: Any) -> list[Any]:
    """Every process's JSON `value`, in the order of the processes. All of them must call this. Arrays may come as lists."""
    if jax.process_count() == 1:
        return [value]
    content = np.frombuffer(json.dumps(value, default=np.ndarray.tolist).encode(), np.uint8)
    # Rounded up, so that few different sizes are ever compiled.
    size = 1 << max(10, int(multihost_utils.process_allgather(np.int32(len(content))).max()).bit_length())
    padded = np.pad(content, (0, size - len(content)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def on_all_processes(condition: bool) -> bool:
    return all(share(condition))


def together(action: Callable[[], Result]) -> Result:
    """Runs `action` on every process. If it fails on one, it fails on all, so that none is left waiting."""
    if jax.process_count() == 1:
        return action()
    try:
        result = action()
    except (UserError, OSError) as error:
        share(str(error))
        raise
    for index, failure in enumerate(share(None)):
        if failure is not None:
            raise UserError(f"Process {index}: {failure}")
    return result


def first_then_all(action: Callable[[], Result]) -> Result:
    """For an action that may fill a cache which the hosts share, and must not do so all at once."""
    early = together(lambda: [action()] if is_first_process() else [])
    return together(lambda: early[0] if early else action())


def on_first_process(action: Callable[[], Any]) -> Any:
    """Runs `action` once, and gives every process its JSON result, or its failure."""
    return share(together(action if is_first_process() else lambda: None))[0]
