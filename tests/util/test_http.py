import base64
import hashlib
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cudagate.packages.reader import read_artifacts
from cudagate.util import http
from support.fixtures.fatbins import make_cubin, make_fatbin
from support.fixtures.packages import make_wheel
from support.fixtures.system_programs import require_program

BODY = b"0123456789" * 100
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Sends the server's queued responses in order, and then repeats the last one."""

    def do_GET(self):
        self.server.seen.append(self.headers)
        responses = self.server.responses
        response = responses.pop(0) if len(responses) > 1 else responses[0]
        if response == "silence":
            self.server.over.wait(10)
            return
        status, headers, body = response
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server(monkeypatch, tmp_path):
    monkeypatch.setattr(http, "INITIAL_BACKOFF", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    servers = []

    def start_mock_server(*responses, tls_context=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.responses, server.seen, server.over = list(responses), [], threading.Event()
        server.url = f"http{'s' * bool(tls_context)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start_mock_server
    for server in servers:
        server.over.set()
        server.shutdown()
        server.server_close()


def test_a_download_succeeds_after_a_503_a_truncated_body_and_a_redirect(start_server, tmp_path):
    truncated_response = (200, {"Content-Length": 5000}, b"x" * 2000)
    server = start_server(
        (503, {}, b""), truncated_response, (302, {"Location": "/moved"}, b""), (200, {}, BODY)
    )
    assert http.download_file(f"{server.url}/a", tmp_path / "a", SHA256) == SHA256
    assert (tmp_path / "a").read_bytes() == BODY


def test_a_wrong_sha256_leaves_no_file(start_server, tmp_path):
    with pytest.raises(http.HttpError, match=f"has sha256 {SHA256}, expected 00"):
        http.download_file(f"{start_server((200, {}, BODY)).url}/a#sha256=00", tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


def test_404_is_not_retried(start_server):
    server = start_server((404, {}, b""))
    assert http.fetch_if_exists(server.url, {"Accept": "text/html"}) is None
    assert [headers["Accept"] for headers in server.seen] == ["text/html"]


def test_an_unresponsive_server_times_out(start_server, monkeypatch):
    monkeypatch.setenv("CUDAGATE_HTTP_TIMEOUT", "0.05")
    with pytest.raises(http.HttpError, match=r"4 attempts.*timed out"):
        http.fetch_document(start_server("silence").url)


def test_a_challenge_is_ignored_after_a_redirect_to_another_origin(start_server):
    challenge_response = (401, {"WWW-Authenticate": "Basic"}, b"")
    storage_server = start_server(challenge_response)
    for location, expected_challenge in (("/moved", "Basic"), (storage_server.url, "")):
        server = start_server((307, {"Location": location}, b""), challenge_response)
        with pytest.raises(http.HttpError, match="401") as exc_info:
            http.stream_response(server.url, {}, list)
        assert exc_info.value.challenge == expected_challenge


def test_credentials_are_sent_but_not_printed_or_forwarded(start_server, tmp_path):
    target_server = start_server((403, {}, b""))
    redirecting_server = start_server((302, {"Location": target_server.url}, b""))
    with pytest.raises(http.HttpError, match="403") as exc_info:
        http.fetch_document(
            redirecting_server.url.replace("//", "//me:secret@") + "/t/secret/a?sig=secret"
        )
    assert (
        redirecting_server.seen[0]["Authorization"]
        == f"Basic {base64.b64encode(b'me:secret').decode()}"
    )
    assert "Authorization" not in target_server.seen[0]
    assert "secret" not in str(exc_info.value)

    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    with pytest.raises(http.HttpError):
        http.fetch_document(target_server.url)
    assert target_server.seen[1]["Authorization"] == redirecting_server.seen[0]["Authorization"]


@pytest.mark.toolchain
def test_a_certificate_must_be_trusted(start_server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    file_options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    openssl = require_program("openssl", "openssl")
    subprocess.run([openssl, *request.split(), *file_options], check=True, capture_output=True)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate, key)
    url = start_server((200, {}, BODY), tls_context=tls_context).url
    with pytest.raises(http.HttpError, match="REQUESTS_CA_BUNDLE"):
        http.fetch_document(url)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert http.fetch_document(url).content == BODY


def test_file_urls_are_read(tmp_path):
    (tmp_path / "é a").write_bytes(BODY)
    assert http.fetch_document((tmp_path / "é a").as_uri()).content == BODY
    assert http.fetch_if_exists((tmp_path / "absent").as_uri()) is None


def test_a_url_and_a_local_path_produce_the_same_inventory(start_server, tmp_path):
    wheel = make_wheel(tmp_path, {"a.fatbin": make_fatbin(make_cubin("sm_70"))}, version="1+cu118")
    url = (
        f"{start_server((200, {}, wheel.read_bytes())).url}/{wheel.name.replace('+', '%2B')}?key=1"
    )
    remote_inventory, local_inventory, missing_artifact = read_artifacts(
        [url, wheel, f"{start_server((404, {}, b'')).url}/a.whl"]
    )
    assert remote_inventory == local_inventory
    assert (missing_artifact.file, "404" in missing_artifact.cause) == ("a.whl", True)
