"""A small conda channel behind a real HTTP server on loopback, and a user with an empty cache."""

import base64
import functools
import hashlib
import io
import json
import os
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cudagate.repositories.conda.local_channel import index_channel
from cudagate.repositories.conda.package import SUBDIR
from cudagate.util import http


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    for name in list(os.environ):
        if name.upper().startswith(("CONDA", "XDG_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(http, "INITIAL_BACKOFF", 0)
    yield home
    http.get_session.cache_clear()


class ChannelServer:
    """Conda channels in `directory`, served over HTTP.

    `faults` maps a file name to the failures to inject, one per request.
    """

    def __init__(self, directory):
        self.directory, self.requests, self.faults, self.password = directory, [], {}, None
        self.stalled, self.resume = threading.Event(), threading.Event()
        self.url = None

    def add(self, name, version="1", *, channel="conda-forge", files=None, links=(), **index):
        files = files or {f"share/{name}.txt": f"{name} {version} from {channel}"}
        index = dict(name=name, version=version, build="0", build_number=0, subdir=SUBDIR, **index)
        paths = [_make_path_entry(path, text.encode()) for path, text in files.items()]
        paths += [{"_path": path, "path_type": "softlink"} for path in dict(links)]
        members = {
            **files,
            "info/index.json": json.dumps(index),
            "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
        }
        target = self.directory / channel / SUBDIR / f"{name}-{version}-0.tar.bz2"
        target.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(target, "w:bz2") as archive:
            for path, text in members.items():
                member = tarfile.TarInfo(path)
                member.size, member.mode, member.mtime = len(text.encode()), 0o755, 1_600_000_000
                archive.addfile(member, io.BytesIO(text.encode()))
            for path, destination in dict(links).items():
                member = tarfile.TarInfo(path)
                member.type, member.linkname = tarfile.SYMTYPE, destination
                archive.addfile(member)
        index_channel(self.directory / channel)
        return target

    def list_downloads(self):
        return [path.rpartition("/")[2] for path in self.requests if path.endswith(".tar.bz2")]

    def serve(self, tls=None):
        handler = functools.partial(_Handler, self, directory=self.directory)
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        self._server = server
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.resume.set()
        self._server.shutdown()
        self._server.server_close()


def _make_path_entry(path, content):
    entry = {"_path": path, "path_type": "hardlink", "size_in_bytes": len(content)}
    if b"/placeholder" in content:
        entry |= {"prefix_placeholder": "/placeholder", "file_mode": "text"}
    return {**entry, "sha256": hashlib.sha256(content).hexdigest()}


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, channel_server, *args, **options):
        self.channel_server = channel_server
        super().__init__(*args, **options)

    def log_message(self, *args):
        pass

    def do_GET(self):
        channel_server = self.channel_server
        channel_server.requests.append(self.path)
        expected_authorization = (
            f"Basic {base64.b64encode(f'me:{channel_server.password}'.encode()).decode()}"
        )
        if channel_server.password and self.headers["Authorization"] != expected_authorization:
            return self.send_error(401)
        failure_modes = channel_server.faults.get(self.path.rpartition("/")[2])
        if not failure_modes:
            return super().do_GET()
        failure_mode = failure_modes.pop(0)
        if failure_mode == "busy":
            return self.send_error(503)
        content = b"<html>Log in</html>" if failure_mode == "login" else self._read_content()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(
            {"garble": content[::-1], "login": content}.get(failure_mode, content[:50])
        )
        if failure_mode == "stall":
            channel_server.stalled.set()
            channel_server.resume.wait(60)
        return None

    def _read_content(self):
        return (self.channel_server.directory / self.path.lstrip("/")).read_bytes()


@pytest.fixture
def channel_server(tmp_path, monkeypatch):
    """A mock conda-forge with `app` 1, which depends on `lib`, and `lib` 1 and 2."""
    server = ChannelServer(tmp_path / "site")
    server.add("lib", "1")
    server.add("lib", "2")
    server.add("app", depends=["lib"])
    server.serve()
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", server.url)
    yield server
    server.stop()
