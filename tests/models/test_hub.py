"""`hf:` sources, with the real client in its own process and a hub on 127.0.0.1."""

import hashlib
import http.server
import json
import os
import re
import select
import subprocess
import sys
import threading
import urllib.parse

import pytest
import safetensors.numpy

import edm_jax as edm
from tests import snapshots
from tests.helpers import ROOT, contents, random_model, write_vae

pytestmark = pytest.mark.slow

# The client reads its address and its cache directory when it is imported.
CLIENT = """
import sys, edm_jax as edm
for line in sys.stdin:
    try:
        model = edm.load(line.strip())
        print(model.fingerprint, flush=True)
    except edm.UserError as error:
        print(error, flush=True)
"""


def compute_commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.repositories[name][branch][path]`."""

    def log_message(self, *_):
        pass

    def reply(self, status, body, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_GET(self):
        self.server.is_answering.wait()
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        name, action, revision, path = re.fullmatch(pattern, urllib.parse.urlparse(self.path).path).groups()
        if name not in self.server.repositories:
            return self.reply(401, {}, {"X-Error-Code": "RepoNotFound"})
        branches = self.server.repositories[name]
        revisions = branches | {compute_commit(files): files for files in branches.values()}
        if not (files := revisions.get(urllib.parse.unquote(revision or "main"))):
            return self.reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        etags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            return self.reply(200, [{"type": "file", "path": p, "size": len(files[p]), "oid": etags[p]} for p in files])
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.reply(200, {"id": name, "sha": compute_commit(files), "siblings": siblings})
        if name.endswith("gated"):
            return self.reply(401, {}, {"X-Error-Code": "GatedRepo"})
        self.server.requested_files.add(f"{name}/{path}")
        return self.reply(200, files[path], {"ETag": f'"{etags[path]}"', "X-Repo-Commit": compute_commit(files)})

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories, server.requested_files, server.is_answering = {}, set(), threading.Event()
        server.is_answering.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def load(hub, tmp_path_factory):
    """Returns the function that gives a source's fingerprint or error message, and what was written to stderr."""
    home = tmp_path_factory.mktemp("hf_home")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGINGFACE_"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment, "cwd": ROOT, "text": True}
    with (
        open(home / "stderr", "w") as writer,
        open(home / "stderr") as reader,
        subprocess.Popen([sys.executable, "-c", CLIENT], stderr=writer, **options) as client,
    ):

        def load_source(source, timeout=200):
            print(source, file=client.stdin, flush=True)
            assert select.select([client.stdout], [], [], timeout)[0], f"{source} did not open within {timeout} s"
            return client.stdout.readline().strip(), reader.read()

        yield load_source
        client.kill()


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The files and the fingerprint of two latent pipelines."""
    settings, result = {"network.architecture": "ddpm", "diffusion.parameterisation": "ddpm"}, []
    for seed in range(2):
        directory = tmp_path_factory.mktemp("pipeline")
        edm.export(random_model(settings, shape=(4, 4, 2), classes=(), seed=seed), directory)
        write_vae(directory / "vae")
        files = {path.relative_to(directory).as_posix(): content for path, content in contents(directory).items()}
        result.append((files, edm.load(directory).fingerprint))
    return result


def test_a_revision_and_a_subfolder_can_be_named(hub, load, versions):
    (first, first_fingerprint), (second, second_fingerprint) = versions
    nested = first | {f"models/large/{path}": content for path, content in second.items()}
    hub.repositories["owner/nested"] = {"main": first, "refs/pr/1": second, "v2": nested}
    assert load("hf:owner/nested")[0] == load("hf:owner/nested@v2")[0] == first_fingerprint
    for suffix in ("@refs/pr/1", f"@{compute_commit(second)}", "/models/large@v2", "/models/large/unet@v2"):
        assert load(f"hf:owner/nested{suffix}")[0] == second_fingerprint
    assert "no branch, tag or commit v3" in load("hf:owner/nested@v3")[0]
    assert "hf:owner/nested/small has no small/config.json" in load("hf:owner/nested/small")[0]


def test_a_gated_or_private_repository_says_to_log_in(hub, load, versions):
    hub.repositories["owner/gated"] = {"main": versions[0][0]}
    assert re.search("is gated: request access .* `hf auth login`", load("hf:owner/gated")[0])
    assert re.search("Check the name.* If it is private, log in", load("hf:owner/absent")[0])


def test_only_the_most_exact_weights_are_fetched_and_bin_files_cause_no_warning(hub, load, versions):
    files, fingerprint = dict(versions[0][0]), versions[0][1]
    tensors = safetensors.numpy.load(files.pop("unet/diffusion_pytorch_model.safetensors"))
    files["unet/diffusion_pytorch_model.bin"] = snapshots.state_dict_file(tensors)
    files["unet/diffusion_pytorch_model.fp16.safetensors"] = b"not fetched"
    hub.repositories["owner/bin"] = {"main": files}
    assert load("hf:owner/bin")[0] == fingerprint
    assert load("hf:owner/bin") == (fingerprint, "")
    assert not any("fp16" in path for path in hub.requested_files)


def test_a_cached_model_follows_the_hub_and_opens_in_time_while_it_does_not_answer(hub, load, versions):
    for files, fingerprint in versions:
        hub.repositories["owner/cached"] = {"main": files}
        assert load("hf:owner/cached")[0] == fingerprint
    hub.is_answering.clear()
    try:
        assert load("hf:owner/cached", timeout=10)[0] == fingerprint
    finally:
        hub.is_answering.set()
