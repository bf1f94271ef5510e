import functools
import gc
import http.server
import os
import tempfile
import threading
from pathlib import Path

from tests import compilation

# Before JAX starts. One compilation cache serves all tests and the programs that they start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
compilation.enable_fast_compilation()
_COMPILED = tempfile.TemporaryDirectory(prefix="edm_jax_compiled")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _COMPILED.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# As in the command line. With the default, garbage collection takes up to a fifth of the time of tracing.
gc.set_threshold(50_000)

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

import edm_jax as edm  # noqa: E402
from tests import helpers  # noqa: E402

edm.initialize()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Exempts the imported modules from garbage collection."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["EDM_JAX_CACHE"] = str(tmp_path_factory.mktemp("session_cache"))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's own caches."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("EDM_JAX_CACHE", str(folder))
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder / "tfds"))
    return folder


@pytest.fixture(autouse=True)
def _optimize_if_heavy(request, monkeypatch):
    is_light = not request.node.get_closest_marker("heavy")
    if not is_light:
        compilation.restore_default_compilation(monkeypatch)
    jax.config.update("jax_disable_most_optimizations", is_light)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module", autouse=True)
def _room_for_programs():
    """Each compiled step takes hundreds of the 65,530 memory maps that Linux allows a process."""
    if Path("/proc/self/maps").read_text().count("\n") > 30_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def fixtures():
    if "EDM_JAX_FIXTURES" not in os.environ:
        pytest.skip("EDM_JAX_FIXTURES is not set")
    return Path(os.environ["EDM_JAX_FIXTURES"])


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """24 images of 8×8 in two classes."""
    return helpers.write_images(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def run(tmp_path_factory, photos):
    """The workdir of a finished run of six steps. Tests must not change it."""
    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    edm.train(helpers.tiny_config(photos, {"train.snapshot_every": 24, "train.preview_images": 4}), workdir)
    return workdir


@pytest.fixture(scope="session")
def model():
    """A small conditional model with random weights throughout."""
    return helpers.random_model()


@pytest.fixture
def server(tmp_path_factory):
    """Serves the files in `server.folder` at `server.url`, and counts `server.requests`."""
    folder, requests = tmp_path_factory.mktemp("served"), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as served:
        served.folder, served.requests, served.url = folder, requests, f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()
