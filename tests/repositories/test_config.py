import ssl
import subprocess

import pytest

from cudagate.repositories.conda.config import get_search_order, resolve_channels
from cudagate.repositories.conda.package_cache import fetch_packages
from cudagate.repositories.conda.solve import solve_environment
from cudagate.util.errors import CannotCheckError, UsageError
from support.fixtures.locked_packages import round_trip_lock
from support.fixtures.system_programs import require_program


@pytest.mark.parametrize(
    ("condarc", "urls"),
    [
        ("channel_alias: https://a.test/c/", ["https://a.test/c/conda-forge"]),
        ("custom_channels: {conda-forge: 'https://b.test'}", ["https://b.test/conda-forge"]),
        ("custom_multichannels: {conda-forge: ['https://c.test/cf']}", ["https://c.test/cf"]),
        ("channels: ['https://d.test/x/conda-forge']", ["https://d.test/x/conda-forge"]),
        ("channel_alias: https://me:${SECRET}@e.test", ["https://me:s3@e.test/conda-forge"]),
        (
            "mirrored_channels: {conda-forge: ['https://f.test/1', 'https://g.test/2']}",
            ["https://f.test/1", "https://g.test/2"],
        ),
    ],
)
def test_condarc_determines_the_channel_urls(home_directory, monkeypatch, condarc, urls):
    monkeypatch.setenv("SECRET", "s3")
    (home_directory / ".condarc").write_text(condarc)
    (channel,) = resolve_channels("conda-forge")
    assert (channel.name, list(channel.urls)) == ("conda-forge", urls)


def test_environment_variables_override_condarc(home_directory, monkeypatch):
    (home_directory / ".condarc").write_text(
        "channel_alias: https://a.test\nchannels: [defaults, one]"
    )
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", "https://b.test")
    monkeypatch.setenv("CONDA_CHANNELS", "two")
    assert [channel.urls[0] for channel in get_search_order(["team"])] == [
        f"https://b.test/{name}" for name in ("team", "conda-forge", "two", "one")
    ]


def test_a_channel_name_contains_no_host_or_token():
    (channel,) = resolve_channels("https://me:pw@a.test/t/tk-123/team/label/dev")
    assert repr(channel) == "Channel(name='team/label/dev')"


def test_two_channels_with_the_same_name_are_rejected():
    with pytest.raises(UsageError, match="'main'"):
        get_search_order(["https://a.test/main", "https://b.test/main"])


@pytest.mark.parametrize("text", ["channels: [https://me:hunter2@a.test", "channels: hunter2"])
def test_an_invalid_condarc_error_includes_the_path_but_not_the_content(home_directory, text):
    (home_directory / ".condarc").write_text(text)
    with pytest.raises(UsageError, match=r"\.condarc") as exc_info:
        get_search_order()
    assert "hunter2" not in str(exc_info.value)


def test_credentials_are_used_and_never_shown_or_stored(channel_server, monkeypatch, tmp_path):
    channel_server.password = "hunter2"
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", channel_server.url.replace("://", "://me:wrong-one@"))
    with pytest.raises(CannotCheckError, match="401") as exc_info:
        solve_environment(["app"])
    assert "wrong-one" not in str(exc_info.value)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", channel_server.url.replace("://", "://me:hunter2@"))
    assert len(fetch_packages(solve_environment(["app"]))) == 2
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in bytes(path) + path.read_bytes()]


def test_a_lock_from_another_host_downloads_from_the_configured_mirror(
    channel_server, home_directory, monkeypatch, tmp_path
):
    locked_packages = round_trip_lock(solve_environment(["app"]), tmp_path)
    (channel_server.directory / "conda-forge").rename(channel_server.directory / "second")
    mirrors = [f"{channel_server.url}/first", f"{channel_server.url}/second"]
    (home_directory / ".condarc").write_text(f"mirrored_channels: {{conda-forge: {mirrors}}}")
    assert len(fetch_packages(locked_packages)) == 2


def test_offline_uses_only_the_cache(channel_server, monkeypatch):
    app, lib = solve_environment(["app"])
    fetch_packages([lib])
    monkeypatch.setenv("CONDA_OFFLINE", "true")
    channel_server.requests.clear()
    assert len(fetch_packages(solve_environment(["lib"]))) == 1
    with pytest.raises(CannotCheckError, match="offline"):
        fetch_packages([app])
    assert channel_server.requests == []


@pytest.mark.toolchain
def test_condarc_configures_the_ca_and_the_client_certificate(
    channel_server, home_directory, monkeypatch
):
    cert, key = home_directory / "cert.pem", home_directory / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    outputs = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    command = [require_program("openssl", "openssl"), *request.split(), *outputs]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    tls.load_verify_locations(cert)
    tls.verify_mode = ssl.CERT_REQUIRED
    channel_server.stop()
    channel_server.serve(tls)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", channel_server.url)
    with pytest.raises(CannotCheckError, match="no secure connection"):
        solve_environment(["app"])
    (home_directory / ".condarc").write_text(
        f"ssl_verify: {cert}\nclient_ssl_cert: {cert}\nclient_ssl_cert_key: {key}"
    )
    assert len(fetch_packages(solve_environment(["app"]))) == 2
