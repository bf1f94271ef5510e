"""`gs://` paths, through the real client libraries."""

import os
import sys

import pytest

import edm_jax as edm
from tests.bucket import serve_bucket
from tests.helpers import call, cli, flat_weights, launch, relative_error, tiny_flags

pytestmark = pytest.mark.slow


@pytest.fixture
def objects(monkeypatch):
    with serve_bucket() as (stored, environment):
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield stored


def test_a_cluster_resumes_a_run_whose_data_and_workdir_are_in_a_bucket(objects, photos, run, tmp_path):
    cli("--mode=prepare", f"--config.data.source={photos}", "--out=gs://bucket/photos")
    settings = {"train.checkpoint_every": 8, "train.keep_checkpoints": 2}
    cli(*tiny_flags("gs://bucket/photos", "gs://bucket/run", settings, {"train.images": 24}))
    # As a kill in the middle of a save leaves it.
    del objects["run/checkpoints/3/commit_success.txt"]

    resumed = launch(*tiny_flags("gs://bucket/photos", "gs://bucket/run", settings))
    assert "Resuming from the checkpoint at 16 images" in resumed.stderr
    assert {name.split("/")[2] for name in objects if name.startswith("run/checkpoints/")} == {"5", "6"}
    assert objects["run/metrics.jsonl"][1].count(b"\n") == 6
    for name in ("model.json", "weights.safetensors"):
        (tmp_path / name).write_bytes(objects[f"run/model/{name}"][1])
    assert relative_error(flat_weights(edm.load(tmp_path)), flat_weights(edm.load(run))) < 1e-4

    for name in [name for name in objects if name.startswith("run/checkpoints/6/") and "/d/" in name]:
        objects[name] = (objects[name][0], bytes(len(objects[name][1])))
    assert "Checkpoint 6 is damaged" in cli(*tiny_flags("gs://bucket/photos", "gs://bucket/run", settings)).stderr

    cli("--mode=sweep", "--model=gs://bucket/run", "--config.sweep.rho=3,7")
    assert objects["run/sweeps/sweep/results-0.jsonl"][1].count(b"\n") == 2


LOG = """
from edm_jax.runtime.files import as_path
from edm_jax.runtime.metrics import MetricsLog

log = MetricsLog(as_path("gs://bucket/run"), 0)
for images in range(100, 160):
    log.write({"images": images})
log.keep()
"""


def test_a_log_line_costs_the_same_however_long_the_run():
    with serve_bucket(traffic=(uploads := [])) as (objects, environment):
        call(sys.executable, "-c", LOG, env=os.environ | environment | {"GOOGLE_APPLICATION_CREDENTIALS": ""})
    *lines, whole = [size for size in uploads if size]
    assert max(lines) == max(lines[: len(lines) // 3]) < whole
    assert objects["run/metrics.jsonl"][1].count(b"\n") == 60
    assert objects["run/metrics-latest.jsonl"][1].endswith(b'{"images": 159}\n')
