"""A stand-in for Google Cloud Storage on 127.0.0.1: the part of its JSON API that our libraries use.

Like the real one it has no folders, and an object appears only when its upload ends.
"""

import contextlib
import email
import http.server
import itertools
import json
import threading
import time
from urllib.parse import parse_qsl, unquote, urlsplit

_TIME = "2020-01-01T00:00:00.000Z"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        # Clients drop requests whose answer they no longer need.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def reply(self, status, content=b"", **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), "Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def describe(self, name):
        generation, content = self.server.objects[name]
        numbers = {"generation": str(generation), "metageneration": "1", "size": str(len(content))}
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "updated": _TIME, **numbers}

    def store(self, name, content):
        self.server.objects[name] = next(self.server.numbers), content
        self.reply(200, self.describe(name))

    def listing(self, prefix, delimiter):
        names = [name for name in sorted(self.server.objects) if name.startswith(prefix)]
        deeper = {name for name in names if delimiter and "/" in name[len(prefix) :]}
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        self.reply(200, {"items": [self.describe(name) for name in names if name not in deeper], "prefixes": folders})

    def download(self, name):
        generation, content = self.server.objects[name]
        if "Range" not in self.headers:
            return self.reply(200, content, x_goog_generation=generation)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = range(len(content))[
            slice(int(first), int(last or len(content)) + 1) if first else slice(-int(last), None)
        ]
        place = f"bytes {part.start}-{part.stop - 1}/{len(content)}"
        self.reply(206, content[part.start : part.stop], x_goog_generation=generation, Content_Range=place)

    def upload(self, query, body):
        uploads = self.server.uploads
        if "upload_id" in query:
            uploads[query["upload_id"]] += body
            if self.headers.get("Content-Range", "").endswith("*"):
                return self.reply(308, Range=f"bytes=0-{len(uploads[query['upload_id']]) - 1}")
            return self.store(query["name"], uploads.pop(query["upload_id"]))
        if query["uploadType"] == "resumable":
            uploads[number := str(next(self.server.numbers))] = b""
            return self.reply(200, {}, Location=f"{self.server.url}{self.path}&upload_id={number}")
        self.store(query["name"], body)

    def answer(self):
        address, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.latency)
        self.server.traffic.append(len(body))
        query, objects = dict(parse_qsl(address.query)), self.server.objects
        if query.get("uploadType") == "multipart":
            message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            fields, body = (part.get_payload(decode=True) for part in message.get_payload())
            query |= json.loads(fields)
        name, _, moved_to = map(unquote, address.path.partition("/o/")[2].partition("/moveTo/o/"))
        name = name or query.get("name")
        with self.server.lock:
            generation = str(objects[name][0] if name in objects else 0)
            if query.get("ifGenerationMatch", generation) != generation:
                self.reply(412)
            elif address.path.startswith("/upload/"):
                self.upload(query, body)
            elif address.path.rstrip("/").endswith("/b/bucket/o"):
                self.listing(query.get("prefix", ""), query.get("delimiter"))
            elif address.path.endswith("/b/bucket"):
                self.reply(200, {"kind": "storage#bucket", "name": "bucket"})
            elif name not in objects:
                self.reply(404, {"error": {"code": 404, "message": "No such object"}})
            elif moved_to:
                self.store(moved_to, objects.pop(name)[1])
            elif self.command == "DELETE":
                del objects[name]
                self.reply(204)
            elif query.get("ifGenerationNotMatch") == generation:
                self.reply(304)
            elif query.get("alt") == "media":
                self.download(name)
            else:
                self.reply(200, self.describe(name))

    do_GET = do_POST = do_PUT = do_DELETE = answer


@contextlib.contextmanager
def serve_bucket(latency=0, traffic=None):
    """Serves gs://bucket. Gives its objects, and the environment that sends every client there and nowhere else.

    Each request takes `latency` seconds more, and adds the size of what it uploads to the list `traffic`.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        server.url, server.objects, server.uploads = f"http://{host}", {}, {}
        server.numbers, server.lock, server.block_on_close = itertools.count(1), threading.Lock(), False
        server.latency, server.traffic = latency, [] if traffic is None else traffic
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoints = ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "TENSORSTORE_GCS_HTTP_URL")
        environment = {
            **dict.fromkeys(endpoints, server.url),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
            # No client may find the developer's own credentials.
            "CLOUDSDK_CONFIG": "/nonexistent",
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        yield server.objects, environment
        server.shutdown()
