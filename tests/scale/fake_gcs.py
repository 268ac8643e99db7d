"""A stand-in for Cloud Storage's JSON API on the loopback interface.

Like the real one it has no folders and cannot append. It also refuses to copy, compose or move.
"""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse
import uuid

PAGE = 1000  # The most objects in one answer to a listing.


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match = re.fullmatch(
            r"(/upload|/download)?/storage/v1/b/bucket(/o)?(?:/([^/]*))?", url.path
        )
        self.server.before_answer(self.query)
        with self.server.lock:
            self.server.requests.append(self.path)
            if not match:
                self.server.refused.append(f"{self.command} {url.path}")
                answer = self.error(400)
            elif match[1] == "/upload":
                answer = self.upload()
            elif match[3]:
                answer = self.access(urllib.parse.unquote(match[3]))
            else:
                answer = (200, self.listing() if match[2] else {"name": "bucket"}, {})
        status, body, headers = answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def error(self, status):
        return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}

    def describe(self, name):
        contents, generation = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(contents)),
            "generation": generation,
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(contents).digest()).decode(),
            **dict.fromkeys(["timeCreated", "updated"], "2020-01-01T00:00:00.000Z"),
        }

    def is_outdated(self, name):
        generation = self.server.objects.get(name, (b"", "0"))[1]
        return self.query.get("ifGenerationMatch", generation) != generation

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and name >= self.query.get("startOffset", ""):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and "delimiter" in self.query:
                    folders.add(f"{prefix}{first}/")
                elif name < self.query.get("endOffset", "\uffff"):
                    items.append(self.describe(name))
        start = int(self.query.get("pageToken", 0))
        end = start + min(int(self.query.get("maxResults", PAGE)), PAGE)
        page = {"items": items[start:end], "prefixes": [] if start else sorted(folders)}
        more = {"nextPageToken": str(end)} if end < len(items) else {}
        return {"kind": "storage#objects", **page, **more}

    def access(self, name):
        if name not in self.server.objects or self.is_outdated(name):
            return self.error(412 if name in self.server.objects else 404)
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        contents, generation = self.server.objects[name]
        if self.query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if self.query.get("alt") != "media":
            return 200, self.describe(name), {}
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, contents, headers
        start = int(wanted[1]) if wanted[1] else max(len(contents) - int(wanted[2]), 0)
        if start >= len(contents):
            return self.error(416)
        part = contents[start : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        span = f"bytes {start}-{start + len(part) - 1}/{len(contents)}"
        return 206, part, headers | {"Content-Range": span}

    def upload(self):
        name, contents = self.query.get("name"), self.body
        if self.query.get("uploadType") == "resumable":
            self.server.uploads[session := uuid.uuid4().hex] = bytearray()
            query = urllib.parse.urlencode({"name": name, "session": session})
            return 200, b"", {"Location": f"{self.server.url}/upload/storage/v1/b/bucket/o?{query}"}
        if "session" in self.query:
            (received := self.server.uploads[self.query["session"]]).extend(contents)
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            contents = bytes(received)
        elif self.query.get("uploadType") == "multipart":
            parts = contents.split(b"\n" + contents.partition(b"\n")[0])
            description, contents = (part.split(b"\n\n", 1)[1] for part in parts[:2])
            name = json.loads(description)["name"]
        if self.is_outdated(name):
            return self.error(412)
        self.server.put(name, contents)
        return 200, self.describe(name), {}


class Store(http.server.ThreadingHTTPServer):
    """Holds gs://bucket. `objects` maps names to contents and generations.

    `requests` has the path and query of each request so far.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.refused = {}, {}, []
        self.lock, self.generations = threading.Lock(), itertools.count(1)
        self.requests = []

    def before_answer(self, query):
        """A test may replace this, to hold requests up."""

    def put(self, name, contents):
        self.objects[name] = contents, str(next(self.generations))

    def handle_error(self, request, client_address):
        pass  # A client that is killed leaves its connections broken.

    @property
    def env(self):
        """Sends every client here, and keeps them from looking for credentials or metadata."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "EPATH_USE_TF": "0",
            **dict.fromkeys(
                ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"],
                self.url.removeprefix("http://"),
            ),
        }


@contextlib.contextmanager
def serving():
    with Store() as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()
