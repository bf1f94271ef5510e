"""What `initialize` asks of JAX in each launcher's environment. The call is recorded, so nothing is contacted."""

import os

import jax
import pytest

import edm_jax as edm
from edm_jax.runtime.cluster import join_cluster

EIGHT_GPUS = "0,1,2,3,4,5,6,7"


@pytest.fixture
def join(monkeypatch):
    """Returns the function that joins with these variables, and gives JAX's options or None."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "TPU_", "CUDA_", "ROCR_"))]:
        monkeypatch.delenv(name)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))

    def join_with(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        join_cluster()
        return calls[0] if calls else None

    return join_with


def make_slurm_variables(tasks_per_node, local_id, visible, **others):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": tasks_per_node, "SLURM_NODEID": 1}
    return step | {"SLURM_LOCALID": local_id, "CUDA_VISIBLE_DEVICES": visible} | others


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (make_slurm_variables("1(x2)", 0, EIGHT_GPUS), list(range(8))),
        (make_slurm_variables("8(x2)", 5, EIGHT_GPUS), [5]),
        (make_slurm_variables("4,2", 1, EIGHT_GPUS), [4, 5, 6, 7]),
        (make_slurm_variables("8(x2)", 5, "5", SLURM_GPUS_PER_TASK=1), [0]),
        (make_slurm_variables("2(x2)", 1, "2,3", SLURM_GPUS_PER_TASK="h100:2"), [0, 1]),
        (make_slurm_variables("8(x2)", 5, EIGHT_GPUS, SLURM_GPUS_PER_TASK=1), [5]),
        (make_slurm_variables("1(x2)", 0, EIGHT_GPUS, JAX_LOCAL_DEVICE_IDS=3), None),
        ({"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 1, "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [2, 3]),
    ],
    ids=["task per node", "task per GPU", "uneven nodes", "bound", "bound to two", "unbound", "explicit", "Open MPI"],
)  # fmt: skip
def test_the_processes_of_a_node_use_all_its_gpus(join, variables, expected):
    assert join(**variables).get("local_device_ids") == expected


def test_gpus_that_do_not_divide_among_the_tasks_are_an_error(join):
    with pytest.raises(edm.UserError, match="8 GPUs cannot be divided equally among its 3 processes"):
        join(**make_slurm_variables("3(x2)", 0, EIGHT_GPUS))


@pytest.mark.parametrize(
    ("variables", "is_cluster"),
    [
        ({"TPU_PROCESS_ADDRESSES": "127.0.0.1:1,127.0.0.1:2"}, True),
        ({"TPU_PROCESS_ADDRESSES_PATH": "addresses", "TPU_PROCESS_ADDRESSES": "127.0.0.1:1"}, True),
        ({"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}, True),
        ({"TPU_PROCESS_ADDRESSES": "127.0.0.1:1", "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}, False),
        ({}, False),
    ],
)
def test_tpu_variables_are_read_in_jaxs_order(join, tmp_path, monkeypatch, variables, is_cluster):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "addresses").write_text("127.0.0.1:1,127.0.0.1:2\n")
    assert (join(**variables) is not None) == is_cluster
