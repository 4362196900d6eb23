"""The Hugging Face Hub on loopback: the files of commits, and the faults that a test plans."""

import contextlib
import hashlib
import shutil
import tempfile
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from huggingface_hub import constants, file_download, hf_hub_url


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = Path(tempfile.mkdtemp(prefix="hub-cache-"))
        self.revisions = {}
        """For each model, the commit of each branch, tag and commit."""
        self.files = {}
        """For each commit, the content of each file."""
        self.fault = lambda method, revision, file: None
        """Gives a request's fault: an HTTP status, "drop", "stall", "cut" or None."""
        self.closing = threading.Event()

    def push(self, name, files, branch="main"):
        commit = hashlib.sha1(f"{name} {len(self.files)}".encode()).hexdigest()
        self.files[commit] = dict(files)
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit

    def empty_cache(self):
        """As on a new host."""
        for folder in self.cache.iterdir():
            shutil.rmtree(folder, ignore_errors=True)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        revision = urllib.parse.unquote(revision)
        fault = hub.fault(self.command, revision, file)
        commit = hub.revisions.get(name, {}).get(revision)
        if fault == "stall":
            hub.closing.wait()
        elif fault == "drop":
            pass
        elif isinstance(fault, int):
            self._answer(fault, {})
        elif name not in hub.revisions:
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
        elif commit is None:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif file not in hub.files[commit]:
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            content = hub.files[commit][file]
            etag = hashlib.sha1(content).hexdigest()
            self._answer(200, {"X-Repo-Commit": commit, "ETag": etag}, len(content))
            if self.command == "GET" and fault != "cut":
                self.wfile.write(content)

    do_HEAD = do_GET

    def _answer(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running():
    """A hub that this process's client asks, with an empty cache and no pause between retries."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    address = {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
    settings = address | {
        "ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(hub.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    try:
        with (
            mock.patch.multiple(constants, **settings),
            mock.patch.multiple(file_download, create=True, **address),  # for clients before 1.0
            mock.patch("huggingface_hub.utils._http.time"),
            mock.patch("huggingface_hub.file_download.time"),
            mock.patch("jaxrl.models.hf.download._pauses", side_effect=lambda: iter([0, 0])),
        ):
            assert hf_hub_url("a/b", "c").startswith(hub.url), "The client would ask the real hub."
            yield hub
    finally:
        hub.closing.set()
        hub.shutdown()
        hub.server_close()
        shutil.rmtree(hub.cache)


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
