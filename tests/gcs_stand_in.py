"""A stand-in for Google Cloud Storage on loopback: enough of its JSON API for the three clients
that a run uses (gcsfs, TensorStore under Orbax, and google-cloud-storage for the lease)."""

import base64
import email
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"


class Storage(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        """Name to (content, generation)."""
        self.sent = {}
        """Name to the bytes of it that were downloaded."""
        self.outage = None
        """The status with which every request fails; 0 drops the connection instead."""
        self.unknown_requests, self.uploads = [], {}
        self.lock, self._generations = threading.Lock(), itertools.count(1)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Tests kill clients in the middle of requests."""

    @property
    def env(self):
        """Sends every client here, with no credentials and no search for any."""
        host = f"127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
        }

    def put(self, name, content):
        self.objects[name] = content, next(self._generations)

    def describe(self, name):
        content, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "metageneration": "1",
            "updated": "2026-01-02T00:00:00.000Z",
            "timeCreated": "2026-01-02T00:00:00.000Z",
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
        }

    def copy_out(self, prefix, folder):
        with self.lock:
            for name, (content, _) in self.objects.items():
                if name.startswith(f"{prefix}/") and not name.endswith("/"):
                    path = folder / name.removeprefix(f"{prefix}/")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
        return folder


def _error(status):
    return status, {"error": {"code": status, "message": f"status {status}"}}, {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        if self.server.outage == 0:
            self.close_connection = True
            return
        with self.server.lock:
            status, content, headers = self._answer(self.command, self.path, body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _answer(self, method, target, body):
        if self.server.outage:
            return _error(self.server.outage)
        url, objects = urlsplit(target), self.server.objects
        query = dict(parse_qsl(url.query))
        if url.path == "/batch/storage/v1":
            return self._batch(body)
        if url.path in self.server.uploads:
            return self._continue_upload(url.path, body)
        match = re.fullmatch(r"(?:/\w+)?/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        if not match:
            self.server.unknown_requests.append(target)
            return _error(400)
        if match[1] != BUCKET:
            return _error(403 if match[1] == "forbidden" else 404)
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
        name = unquote(match[3]) or query.get("name")
        source, is_copy, target_name = (name or "").partition(f"/rewriteTo/b/{BUCKET}/o/")
        if is_copy:
            self.server.put(target_name, objects[source][0])
            return 200, {"done": True, "resource": self.server.describe(target_name)}, {}
        if method == "GET" and not name:
            return self._list(query)
        if query.get("uploadType") == "multipart":
            metadata, body = self._parts(body)
            name = name or json.loads(metadata)["name"]
        elif query.get("uploadType") == "resumable":
            session = f"/session/{len(self.server.uploads)}"
            self.server.uploads[session] = name or json.loads(body)["name"], bytearray()
            return 200, b"", {"Location": f"http://{self.headers['Host']}{session}"}

        if method != "POST" and name not in objects:
            return _error(404)
        generation = str(objects.get(name, (b"", 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if method == "DELETE":
            del objects[name]
            return 204, b"", {}
        if method == "POST":
            self.server.put(name, body)
        elif query.get("alt") == "media":
            return self._download(name)
        return 200, self.server.describe(name), {}

    def _download(self, name):
        content, generation = self.server.objects[name]
        status, size, headers = 200, len(content), {"x-goog-generation": generation}
        if span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first, last = (span[1], span[2] or size) if span[1] else (size - int(span[2]), size)
            if int(first) >= size:
                return _error(416)
            status, content = 206, content[int(first) : int(last) + 1]
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(content) - 1}/{size}"
        self.server.sent[name] = self.server.sent.get(name, 0) + len(content)
        return status, content, headers

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            within = query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff")
            if within and name.startswith(prefix):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.server.describe(name))
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}, {}

    def _continue_upload(self, session, body):
        name, content = self.server.uploads[session]
        content += body
        if self.headers.get("Content-Range", "").endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        self.server.put(name, bytes(content))
        return 200, self.server.describe(name), {}

    def _parts(self, body):
        message = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}")
        newline = b"\r\n" if b"\r\n" in body[:100] else b"\n"
        parts = (newline + body).split(newline + b"--" + message.get_boundary().encode())[1:-1]
        return [part.split(newline * 2, 1)[1] for part in parts]

    def _batch(self, body):
        replies = ""
        for number, target in enumerate(re.findall(r"DELETE (\S+)", body.decode()), start=1):
            status = self._answer("DELETE", target, b"")[0]
            replies += f"--end\r\nContent-ID: <response-b+{number}>\r\n\r\n"
            replies += f"HTTP/1.1 {status} -\r\n\r\n"
        return 200, f"{replies}--end--".encode(), {"Content-Type": "multipart/mixed; boundary=end"}
