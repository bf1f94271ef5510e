"""The TPU and Slurm scripts, against recording stand-ins for gcloud, srun and scontrol."""

import datetime
import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.helpers import ROOT

ARGUMENTS = [
    "--config=cifar",
    "--workdir=gs://bucket/a run",
    '--config.data.source=it\'s $(touch ran); `touch ran` "é" \\ & \n*',
]

# Runs remote commands in a folder that stands for the workers. Each job ends as the next entry of `plan` says.
GCLOUD = """
import json, os, pathlib, shutil, subprocess, sys, time
home, arguments = pathlib.Path(os.environ["POD"]), sys.argv[3:]
with open(home / "calls", "a") as calls:
    print(json.dumps(arguments), file=calls)
plan, worker = json.loads(os.environ["PLAN"]), home / "worker"
fate = plan[min(len(plan), (home / "calls").read_text().count("uv pip install")) - 1]
endings = {"dead": "os.kill(os.getppid(), 9)", "moved": "sys.exit(0)", "unreachable": "sys.exit(0)"}
match arguments[1]:
    case "create":
        worker.mkdir()
    case "delete":
        shutil.rmtree(worker)
    case "scp":
        shutil.copy(arguments[2], worker)
    case "describe":
        waiting, lost = not (worker / "asked").exists(), (worker / "job/exit-status").exists() and fate == 143
        (worker / "asked").touch()
        print("WAITING_FOR_RESOURCES" if waiting else "SUSPENDED" if lost else "ACTIVE")
    case "ssh":
        command = next(a for a in arguments if a.startswith("--command="))[10:]
        if "uv pip install" in command:
            python = worker / "job/.venv/bin/python"
            python.parent.mkdir(parents=True, exist_ok=True)
            python.write_text(f"#!{sys.executable}\\nimport json, os, sys\\nprint(json.dumps(sys.argv[1:]), flush=True)\\n" + endings.get(fate, f"sys.exit({fate})"))
            python.chmod(0o755)
        elif fate == "unreachable" and "--worker=0" in arguments:
            sys.exit(255)
        else:
            if fate == "moved" and "--worker=0" in arguments:
                # The new host has no job. The old one has ended first, so that no question sees half of it.
                subprocess.run(["flock", "job/running", "rm", "-r", "job"], cwd=worker, check=True)
            sys.exit(subprocess.run(["bash", "-c", command], cwd=worker).returncode)
"""


def stand_in(folder, name, source):
    (folder / name).write_text(f"#!{sys.executable}\n{source}")
    (folder / name).chmod(0o755)


def run_script(name, folder, *arguments, **variables):
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "POD": str(folder)} | variables
    return subprocess.run(
        [ROOT / "launch" / name, *arguments], env=environment, cwd=folder, capture_output=True, text=True, timeout=120
    )


def tpu(folder, *arguments, plan=(0,), agent="import sys; sys.exit(2)"):
    stand_in(folder, "gcloud", GCLOUD)
    stand_in(folder, "ssh-add", agent)
    pod = {
        "HOME": str(folder),
        "TPU_NAME": "pod",
        "TPU_ZONE": "zone",
        "TPU_TYPE": "v5litepod-32",
        "TPU_SPOT": "1",
        "TPU_POLL_SECONDS": "0.01",
    }
    return run_script("tpu.sh", folder, *arguments, PLAN=json.dumps(plan), **pod)


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def test_a_preempted_pod_is_replaced_and_arguments_arrive_unchanged(tmp_path):
    result = tpu(tmp_path, "all", *ARGUMENTS, plan=(143, 0))
    assert result.returncode == 0 and "was preempted" in result.stderr, result.stderr
    issued = calls(tmp_path)
    assert issued[0] == [
        *("queued-resources", "create", "pod", "--node-id=pod", "--accelerator-type=v5litepod-32"),
        *("--runtime-version=v2-alpha-tpuv5-lite", "--spot", "--zone=zone"),
    ]
    changes = [call for call in issued if call[1] != "describe" and "--worker=0" not in call]
    setup = ["create", "scp", "ssh", "ssh", "ssh"]
    assert [call[1] for call in changes] == [*setup, "delete", *setup]
    assert all("--worker=all" in call for call in changes if call[1] in ("scp", "ssh"))
    assert changes[5] == ["queued-resources", "delete", "pod", "--force", "--quiet", "--zone=zone"]
    assert json.loads((tmp_path / "worker/job/log.txt").read_text()) == ["-m", "edm_jax.main", *ARGUMENTS]
    assert (tmp_path / "worker/job/configs/cifar.py").exists() and not list(tmp_path.rglob("ran"))


def test_every_install_is_limited_to_the_same_past_releases(tmp_path, monkeypatch):
    def get_cutoff():
        assert tpu(tmp_path, "install").returncode == 0
        *_, option, value = shlex.split(calls(tmp_path)[-1][4])
        assert option == "--exclude-newer"
        return datetime.datetime.fromisoformat(value)

    (tmp_path / "worker").mkdir()
    assert get_cutoff() == get_cutoff() < datetime.datetime.now(datetime.UTC)
    monkeypatch.setenv("TPU_PACKAGES_DATE", "2026-11-05")
    assert get_cutoff() == datetime.datetime(2026, 11, 5)


def test_the_notebook_keeps_the_installed_jax_and_adds_no_plugin(monkeypatch):
    source = "".join(json.loads((ROOT / "launch/colab.ipynb").read_text())["cells"][1]["source"])
    commands = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "jax_plugins" or None)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(source.replace('REPOSITORY = ""', 'REPOSITORY = "file:///source"'), {})
    [command] = commands
    assert [word for word in command[1:] if "jax" in word] == [f"{name}=={version(name)}" for name in ("jax", "jaxlib")]


def test_a_job_that_fails_is_not_started_again(tmp_path):
    result = tpu(tmp_path, "all", *ARGUMENTS, plan=(1,))
    assert result.returncode == 1 and "ended with status 1" in result.stderr
    assert [call[1] for call in calls(tmp_path)].count("create") == 1


@pytest.mark.parametrize("fate", ["dead", "moved"])
def test_a_job_that_vanishes_is_started_again_on_the_same_pod(tmp_path, fate):
    result = tpu(tmp_path, "all", *ARGUMENTS, plan=(fate, 0))
    assert result.returncode == 0 and f"The job is {fate}" in result.stderr, result.stderr
    assert [call[1] for call in calls(tmp_path)].count("create") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "message"), [("dead", "vanished 6 times"), ("unreachable", "not answered 30 times")])
def test_nothing_is_waited_for_for_ever(tmp_path, fate, message):
    result = tpu(tmp_path, "all", *ARGUMENTS, plan=(fate,))
    assert result.returncode == 1 and message in result.stderr and "is billed" in result.stderr


def test_an_agent_without_gclouds_key_is_found_before_the_pod_is_requested(tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/google_compute_engine").touch()
    refused = tpu(tmp_path, "all", *ARGUMENTS, agent="import sys; sys.exit(1)")
    assert refused.returncode == 1 and "ssh-add" in refused.stderr and not (tmp_path / "calls").exists()
    takes_keys = "import sys; print('added', *sys.argv[1:]); sys.exit(sys.argv[1].startswith('-'))"
    assert f"added {tmp_path}/.ssh/google_compute_engine" in tpu(tmp_path, "create", agent=takes_keys).stdout


@pytest.mark.parametrize(
    ("arguments", "is_kept"),
    [
        ("--mode=sample --model=gs://b/run", False),
        ("--mode=inpaint --model=gs://b/run --out=gs://b/out", True),
        ("--mode=evaluate --model=gs://b/run", True),
        ("--mode=tune --model=gs://b/run --out=tuned.json", False),
        ("--mode=sweep --model=gs://b/one --model=gs://b/two", False),
        ("--mode=sweep --config=sweeps/table2 --out=gs://b/table", True),
    ],
)
def test_results_must_end_up_in_a_bucket(tmp_path, arguments, is_kept):
    assert (tpu(tmp_path, "--dry-run", "run", *arguments.split()).returncode == 0) == is_kept


def test_a_dry_run_only_prints_and_a_local_workdir_is_refused(tmp_path):
    result = tpu(tmp_path, "--dry-run", "all", *ARGUMENTS)
    assert result.returncode == 0 and result.stderr.count("gcloud compute tpus") == 5
    assert "--worker=0" in tpu(tmp_path, "--dry-run", "logs").stderr
    refused = tpu(tmp_path, "all", "--config=cifar", "--model=gs://bucket/start")
    assert refused.returncode == 1 and "gs://BUCKET" in refused.stderr and not (tmp_path / "calls").exists()


@pytest.mark.parametrize("status", [0, 1, 143])
def test_slurm_passes_arguments_on_and_requeues_only_after_sigterm(tmp_path, status):
    record = "import json, sys\nprint(json.dumps(sys.argv[1:]), file=open('calls', 'a'))\n"
    stand_in(tmp_path, "srun", f"{record}sys.exit({status})")
    stand_in(tmp_path, "scontrol", record)
    array = {"SLURM_ARRAY_TASK_ID": "3", "SLURM_ARRAY_TASK_MIN": "1", "SLURM_ARRAY_TASK_COUNT": "4"}
    assert (
        run_script("slurm.sh", tmp_path, *ARGUMENTS, SLURM_JOB_ID="7", SLURM_ARRAY_JOB_ID="7", **array).returncode
        == status
    )
    started, *rest = calls(tmp_path)
    assert started[-6:] == ["edm_jax.main", *ARGUMENTS, "--config.sweep.jobs=4", "--config.sweep.job=2"]
    assert rest == [["requeue", "7_3"]] * (status == 143)
