import json
from compression import zstd
from pathlib import Path

import pytest

from support.fixtures.channels import (
    add_conda,
    add_wheel,
    build_ops_library,
    compute_sha256,
    edit_repodata,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

V100 = ("--gpu", "V100", "--driver", "470.82.01")
JETSON = ("sm_35", "sm_53", "sm_62", "sm_72")


@pytest.fixture
def run_pin(cli, server):
    return lambda *arguments, package="ops": cli(
        "pin", package, "--channel", server.url, *V100, *arguments
    )


@pytest.fixture
def run_pin_on_index(cli, server):
    url = f"{server.url}/simple"
    return lambda *arguments: cli("pin", "ops", "--index-url", url, *V100, "--json", *arguments)


def test_verifies_newest_first_until_one_is_compatible_and_caches_results(run_pin, server):
    add_conda(server.directory, "1.0.0")
    compatible_build = add_conda(server.directory, "1.9.0")
    incompatible_build = add_conda(server.directory, "1.10.0", JETSON)
    result = run_pin("--json").json
    assert (result["spec"], result["evidence"]) == ("ops=1.9.0=h1_0", "static")
    assert result["sha256"] == compute_sha256(compatible_build)
    assert result["rejected"][0]["reason"] == "has no code for Tesla V100 (sm_70)"
    assert run_pin("--json").json == result
    assert server.downloads == [incompatible_build.name, compatible_build.name]


def test_a_corrupt_cache_entry_triggers_a_new_download(run_pin, server, tmp_path):
    add_conda(server.directory, "1.0.0")
    first_output = run_pin().out
    (entry,) = (tmp_path / "cache/cudagate/facts").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert run_pin().out == first_output
    assert len(server.downloads) == 2


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"build": "cpu_0"}, "is not a CUDA build"),
        ({"depends": ["python >=2.7,<2.8.0a0"]}, "is for Python 2.7"),
        ({"depends": ["python 3.1.*"]}, "does not install on CPython 3.10"),
        ({"depends": ["cuda-version >=13,<14"]}, "is for CUDA 13.0, which no longer supports"),
        ({"depends": ["cuda-version >=12.6,<13"]}, "requires driver 525.60.13"),
        ({"build": "cuda126h4727808_0"}, "requires driver 525.60.13"),
        ({"constrains": ["__cuda >=11.8"]}, "requires driver 520.61.05"),
        ({"depends": ["__cuda_arch >=7.5"]}, "requires __cuda_arch >=7.5"),
        ({"depends": ["__glibc >=2.28"]}, "requires a newer glibc than 2.17"),
        ({"depends": ["package_has_been_revoked"]}, "is revoked"),
    ],
)
def test_metadata_excludes_a_build_without_a_download(run_pin, server, metadata, reason):
    add_conda(server.directory, "1.0.0", **metadata)
    run = run_pin("--python", "3.10", "--glibc", "2.17")
    assert (run.code, server.downloads) == (1, [])
    assert reason in run.out


def test_exact_pins_in_metadata_do_not_exclude_a_build(run_pin, server):
    add_conda(server.directory, "1.0.0", depends=["python 3.7.4", "cudatoolkit 10.2.89"])
    assert run_pin("--python", "3.7").code == 0


def test_the_minimum_driver_of_the_binary_is_reported(run_pin, server):
    add_conda(server.directory, "1.0.0", ["sm_70"], toolkit="12.4")
    assert run_pin("--json").json["would_fit"] == [
        "with driver 525.60.13 or newer, ops-1.0.0-h1_0.conda is compatible"
    ]


def test_a_newer_driver_is_not_suggested_for_a_build_known_not_to_support_the_gpu(
    cli, run_pin, server
):
    add_conda(server.directory, "1.0.0", ["sm_75"], build="cuda126_0")
    assert "may be compatible (it was not verified)" in run_pin().out
    assert "has code for sm_75." in cli("pin", "ops", "-c", server.url, "--machine", "V100:550").out
    assert run_pin("--json").json["would_fit"] == []


def test_a_wrong_minimum_glibc_blocks_only_on_an_older_machine(run_pin, server):
    memcpy_source = "void *memcpy(); void copy(void *a, void *b, long n) { memcpy(a, b, n); }"
    files = {"lib/libops.so": build_ops_library("sm_70", source=memcpy_source)}
    add_conda(server.directory, "1.0.0", files=files, depends=["__glibc >=2.5"])
    assert "# requires glibc 2.14" in run_pin().out
    assert [run_pin("--glibc", glibc).code for glibc in ("2.12", "2.17")] == [1, 0]


def test_prefers_cubins_to_jit_within_a_version(run_pin, server):
    add_conda(server.directory, "1.0.0", build="cubins")
    add_conda(server.directory, "1.0.0", ["sm_61", "compute_61"], build="ptx", build_number=1)
    assert run_pin("--json").json["spec"] == "ops=1.0.0=cubins"


def test_follows_conda_version_order_and_the_requested_range(run_pin, server):
    for version in ("1.0.0", "1.1.0rc1", "1.1.0", "1.1.0.dev3"):
        add_conda(server.directory, version)
    assert run_pin("--json").json["spec"] == "ops=1.1.0=h1_0"
    assert run_pin("--json", package="ops<1.1.0").json["spec"] == "ops=1.1.0.dev3=h1_0"  # pip: rc1
    assert run_pin("--json", package="ops=1.0").json["spec"] == "ops=1.0.0=h1_0"
    assert run_pin(package="ops>=>1").code == 2


def test_verifies_the_package_format_that_an_installer_prefers(run_pin, server):
    add_conda(server.directory, "1.0.0", suffix=".tar.bz2")
    add_conda(server.directory, "1.0.0", JETSON)
    assert run_pin().code == 1


def test_a_removed_file_is_not_selected(run_pin, server):
    add_conda(server.directory, "1.0.0")
    removed_package = add_conda(server.directory, "2.0.0")
    edit_repodata(
        server.directory, lambda repodata: repodata.update(removed=[removed_package.name])
    )
    assert run_pin("--json").json["spec"] == "ops=1.0.0=h1_0"


def test_reads_the_zst_form_and_a_base_url(run_pin, server):
    package = add_conda(server.directory, "1.0.0")
    edit_repodata(
        server.directory, lambda data: data["info"].update(base_url=f"{server.url}/pool/")
    )
    (server.directory / "pool").mkdir()
    package.rename(server.directory / "pool" / package.name)
    repodata_path = server.directory / "linux-64/repodata.json"
    Path(f"{repodata_path}.zst").write_bytes(zstd.compress(repodata_path.read_bytes()))
    repodata_path.unlink()
    assert run_pin().code == 0


@pytest.mark.parametrize(
    ("url_suffix", "response", "expected_message"),
    [
        ("linux-64/repodata.json", 500, "returned 500"),
        ("linux-64/repodata.json", b"<html>Sign in</html>", "not a package index"),
        ("repodata.json", 404, "is not a conda channel"),
        ("2.0.0-h1_0.conda", "stall", "timed out"),
        ("2.0.0-h1_0.conda", 404, "lists ops-2.0.0-h1_0.conda, and does not have it"),
        ("2.0.0-h1_0.conda", b"other bytes", "and lists it as"),
    ],
)
def test_a_failing_server_is_an_error_and_never_an_older_build(
    run_pin, server, monkeypatch, url_suffix, response, expected_message
):
    add_conda(server.directory, "1.0.0")
    assert run_pin().code == 0
    add_conda(server.directory, "2.0.0")
    server.responses[url_suffix] = response
    if response == "stall":
        monkeypatch.setenv("CUDAGATE_HTTP_TIMEOUT", "0.5")
    run = run_pin()
    assert (run.code, run.out) == (3, "")
    assert expected_message in run.err


def test_an_old_record_is_checked_by_its_md5(run_pin, server):
    package = add_conda(server.directory, "1.0.0")
    edit_repodata(server.directory, lambda data: data["packages.conda"][package.name].pop("sha256"))
    server.responses[package.name] = b"other bytes"
    assert "with md5" in run_pin().err
    server.responses.clear()
    assert [run_pin("--json").json["sha256"] for _ in range(2)] == [compute_sha256(package)] * 2
    assert len(server.downloads) == 2


def test_stops_at_the_download_limit(run_pin, server):
    add_conda(server.directory, "1.0.0")
    run = run_pin("--max-download", "0.0000001")
    assert (run.code, server.downloads) == (3, [])


@pytest.mark.parametrize("kind", ["password", "token", "netrc", "index"])
def test_configured_credentials_are_used_and_never_shown_or_stored(
    cli, server, tmp_path, monkeypatch, kind
):
    add_conda(server.directory / "team", "1.0.0")
    add_wheel(server.directory, "1.0.0")
    base_url, source_options = server.url, ["--channel"]
    if kind == "token":
        server.token, base_url = "s3cret", f"{base_url}/t/s3cret"
    elif kind == "netrc":
        server.login = "me:s3cret"
        (tmp_path / "home/.netrc").write_text("machine 127.0.0.1 login me password s3cret")
    else:
        server.login, base_url = "me:s3cret", base_url.replace("//", "//me:s3cret@")
    (tmp_path / "home/.condarc").write_text(f"channels:\n  - {base_url}/team\n")
    if kind == "index":
        source_options = ["--index-url"]
        monkeypatch.setenv("PIP_INDEX_URL", f"{base_url}/simple")
        monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
        monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    runs = [cli("pin", "ops", *V100, *source_options, *options) for options in ([], ["--json"])]
    server.responses = {"repodata.json.zst": 500, "ops/": 500}
    runs.append(cli("pin", "ops", *V100, *source_options))
    assert [run.code for run in runs] == [0, 0, 3]
    assert not any("s3cret" in run.out + run.err for run in runs)
    cached_files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not any(b"s3cret" in bytes(path) + path.read_bytes() for path in cached_files)


def test_a_channel_name_is_resolved_with_channel_alias_and_printed_unchanged(cli, server, tmp_path):
    add_conda(server.directory / "team", "1.0.0")
    (tmp_path / "home/.condarc").write_text(f"channel_alias: {server.url}\n")
    assert cli("pin", "ops", *V100, "-c", "team").out.endswith("-c team ops=1.0.0=h1_0\n")


def test_an_html_index_respects_yanks_tags_and_requires_python(run_pin_on_index, server):
    compatible_wheel = add_wheel(server.directory, "1.0", tag="cp36-abi3-manylinux2014_x86_64")
    add_wheel(server.directory, "2.0", yanked="")
    add_wheel(server.directory, "3.0", tag="py3-none-linux_x86_64", requires_python=">=3.8")
    add_wheel(server.directory, "4.0", tag="cp27-cp27mu-linux_x86_64")
    add_wheel(server.directory, "5.0", tag="cp37-cp37m-manylinux2014_aarch64")
    add_wheel(server.directory, "6.0", tag="cp37-cp37m-musllinux_1_2_x86_64")
    add_wheel(server.directory, "7.0+cpu")
    add_wheel(server.directory, "8.0rc1")
    result = run_pin_on_index("--python", "3.7").json
    assert result["install"].endswith(f"ops==1.0 --hash=sha256:{compute_sha256(compatible_wheel)}")
    assert [rejection["reason"] for rejection in result["rejected"]] == [
        "is not a CUDA build",
        "is for Python 2.7",
        "is for Python 3.8 or newer",
        "is yanked",
    ]
    assert server.downloads == [compatible_wheel.name]


def serve_json_page(server, version="1.1", **overrides):
    wheels = sorted((server.directory / "wheels").iterdir())
    files = [
        {
            "filename": wheel.name,
            "url": f"/wheels/{wheel.name}",
            "hashes": {"sha256": compute_sha256(wheel)},
        }
        for wheel in wheels
    ]
    files[-1].update(overrides)
    page = json.dumps({"meta": {"api-version": version}, "name": "ops", "files": files}).encode()
    server.responses["/ops/"] = lambda headers: page if "v1+json" in headers["Accept"] else 406


def test_a_json_index_is_requested_and_parsed(run_pin_on_index, server):
    add_wheel(server.directory, "1.0")
    add_wheel(server.directory, "2.0")
    serve_json_page(server, yanked="no sm_70")
    result = run_pin_on_index().json
    assert (result["spec"], result["rejected"][0]["reason"]) == ("ops==1.0", "is yanked (no sm_70)")


@pytest.mark.parametrize(
    ("page_overrides", "expected_message"),
    [
        ({"version": "2.0"}, "version 2.0 of the index API"),
        ({"hashes": None}, "is not a page of a pip index"),
        ({"hashes": {"sha256": "0" * 64}}, "and lists it as 000"),
        ({"url": "file:///no/such/ops.whl"}, "has no HTTP URL"),
    ],
)
def test_an_invalid_index_page_is_an_error(
    run_pin_on_index, server, page_overrides, expected_message
):
    add_wheel(server.directory, "1.0")
    serve_json_page(server, **page_overrides)
    run = run_pin_on_index()
    assert run.code == 3
    assert expected_message in run.json["error"]
