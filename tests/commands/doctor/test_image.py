"""`doctor --image`: formats, registries, layers, and the container that the image starts."""

import base64
import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import pytest

from cudagate.analysis.image import file_tree
from cudagate.analysis.image.file_tree import build_image_tree
from cudagate.repositories.oci import image as oci_image
from cudagate.repositories.oci.registry import Reference
from support.fixtures.container_images import (
    DIRECTORY,
    PASSWORD,
    REFRESH_TOKEN,
    USER,
    HardLink,
    Symlink,
    build_layout,
    copy_image,
    run_registry,
    run_umoci,
)
from support.fixtures.cuda_stacks import (
    build_driver,
    build_kernel_library,
    build_module,
    make_call_source,
    make_definition_source,
)
from support.fixtures.device_code import build_library
from support.fixtures.packages import make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

LIB = "usr/lib/x86_64-linux-gnu"
CUDA_LIB = "usr/local/cuda-12.4/lib64"
PATH = "PATH=/opt/venv/bin:/usr/bin"


@cache
def build_libc(release):
    names = {f"GLIBC_{release}": "since_release", "GLIBC_2.2.5": "__cxa_finalize"}
    source = make_definition_source(*names.values())
    return build_library(soname="libc.so.6", source=source, versions=names, flags=["-nostdlib"])


def make_base_layer():
    return {
        f"{LIB}/libc.so.6": build_libc("2.28"),
        "lib": Symlink("usr/lib"),
        "usr/bin/python3.7": "",
        "usr/bin/python3": Symlink("python3.7"),
        "usr/local/cuda": Symlink("/usr/local/cuda-12.4"),
        "etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf\n",
    }


def make_package_layer(directory, module, name="ops", prefix="opt/venv"):
    with zipfile.ZipFile(make_wheel(directory, {f"{name}/_C.so": module}, name=name)) as wheel:
        site = f"{prefix}/lib/python3.7/site-packages"
        return {f"{site}/{member}": wheel.read(member) for member in wheel.namelist()}


def make_venv_layer(directory, module, name="ops", prefix="opt/venv"):
    return make_package_layer(directory, module, name, prefix) | {
        f"{prefix}/pyvenv.cfg": "home = /usr/bin\n",
        f"{prefix}/bin/python": Symlink("/usr/bin/python3"),
    }


@pytest.fixture
def build_image(tmp_path):
    def build(module, *layers, variables=(), options=()):
        layers = (make_base_layer() | make_venv_layer(tmp_path, module), *layers)
        return build_layout(
            tmp_path / "image", *layers, variables=(PATH, *variables), options=options
        )

    return build


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    """An image whose last layer replaces an sm_70 module with an sm_80 one."""
    directory = tmp_path_factory.mktemp("layout")
    layers = [make_venv_layer(directory, build_module(arch)) for arch in ("sm_70", "sm_80")]
    return build_layout(directory / "image", make_base_layer(), {}, {}, *layers, variables=[PATH])


@pytest.fixture(scope="module")
def registry(tmp_path_factory, layout):
    with run_registry(tmp_path_factory.mktemp("registry")) as running_registry:
        running_registry.push(layout, "public/ops:1", "--format=v2s2")
        running_registry.push(layout, "team/ops:1")
        yield running_registry


@pytest.fixture(autouse=True)
def no_stored_logins(monkeypatch):
    for name in ("REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "DOCKER_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def doctor(cli):
    def run_doctor(image, *arguments, machine="A100:550"):
        return cli("doctor", "--image", image, "--machine", machine, "--json", *arguments)

    return run_doctor


def get_causes(result):
    assert result.code in (0, 1), result.out
    return [cause["check"] for cause in result.json["causes"]]


def assert_last_layer_is_judged(doctor, image):
    result = doctor(image, "--machine", "V100:550")
    assert [entry["verdict"] for entry in result.json.get("machines", ())] == ["pass", "blocked"], (
        result.out
    )


def write_login_file(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def make_auths(host, password=PASSWORD):
    return {"auths": {host: {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}}}


def read_manifest(layout, index=0):
    descriptor = json.loads((layout / "index.json").read_text())["manifests"][index]
    return json.loads(get_blob_path(layout, descriptor).read_text())


def get_blob_path(layout, descriptor):
    return layout / "blobs" / descriptor["digest"].replace(":", "/")


# Formats


@pytest.mark.parametrize(
    ("destination", "options"),
    [
        ("docker-archive:copy:ops:1", []),
        ("oci-archive:copy", []),
        ("oci:copy:latest", ["--dest-compress-format=zstd"]),
    ],
)
def test_each_format_gives_the_same_verdict(doctor, layout, destination, options):
    copy_image(f"oci:{layout}", destination, *options)
    assert_last_layer_is_judged(doctor, "copy")


@pytest.mark.parametrize("has_index", [True, False])
def test_an_archive_of_docker_25_has_both_manifests(doctor, layout, has_index):
    shutil.copytree(layout, "saved")
    manifest = read_manifest(layout)
    config, *layers = (
        str(get_blob_path(Path(), descriptor))
        for descriptor in (manifest["config"], *manifest["layers"])
    )
    Path("saved/manifest.json").write_text(json.dumps([{"Config": config, "Layers": layers}]))
    if not has_index:
        Path("saved/index.json").write_text('{"schemaVersion": 2, "manifests": null}')
    with tarfile.open("saved.tar.gz", "w:gz") as archive:
        archive.add("saved", ".")
    assert_last_layer_is_judged(doctor, "saved.tar.gz")


def test_an_archive_is_read_from_a_pipe(layout):
    copy_image(f"oci:{layout}", "docker-archive:saved.tar")
    argv = [sys.executable, "-m", "cudagate", "doctor", "--image", "-", "--machine", "V100:550"]
    process = subprocess.run(
        argv, input=gzip.compress(Path("saved.tar").read_bytes()), capture_output=True
    )
    assert (process.returncode, b"arch-coverage" in process.stdout) == (1, True)


def test_one_of_several_images_is_selected_by_name(doctor, layout):
    shutil.copytree(layout, "two")
    build_layout("two", make_base_layer(), tag="base")
    result = doctor("two")
    assert (result.code, "latest, base" in result.json["fix"]) == (2, True)
    assert [doctor(f"two:{tag}").code for tag in ("latest", "base", "other")] == [0, 3, 2]


def test_a_multi_platform_index_is_resolved_by_platform(doctor, layout, registry):
    shutil.copytree(layout, directory := Path("multi"))
    build_layout(directory, make_base_layer(), tag="arm", options=["--architecture=arm64"])
    amd64, arm64 = json.loads((directory / "index.json").read_text())["manifests"]
    manifests = [
        {**descriptor, "annotations": {}, "platform": {"os": "linux", "architecture": architecture}}
        for descriptor, architecture in ((arm64, "arm64"), (amd64, "amd64"))
    ]
    media_type = "application/vnd.oci.image.index.v1+json"
    index = json.dumps(
        {"schemaVersion": 2, "mediaType": media_type, "manifests": manifests}
    ).encode()
    descriptor = {"mediaType": media_type, "size": len(index)}
    descriptor["digest"] = f"sha256:{hashlib.sha256(index).hexdigest()}"
    get_blob_path(directory, descriptor).write_bytes(index)
    (directory / "index.json").write_text(
        json.dumps({"schemaVersion": 2, "manifests": [descriptor]})
    )

    for image in (directory, registry.push(directory, "public/multi:1", "--all")):
        assert doctor(image, "--platform", "linux/amd64").code == 0
        assert doctor(image, "--platform", "arm64").json["image"]["platform"] == "linux/arm64"
        assert "linux/arm64, linux/amd64" in doctor(image, "--platform", "s390x").json["fix"]


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("part", ["layer", "config"])
def test_a_blob_that_differs_from_its_digest_is_refused(doctor, layout, part, is_cached):
    shutil.copytree(layout, directory := Path("corrupt"))
    assert not is_cached or doctor(directory).code == 0
    manifest = read_manifest(directory)
    path = get_blob_path(
        directory, manifest["layers"][-1] if part == "layer" else manifest["config"]
    )
    content = bytearray(path.read_bytes())
    content[5] ^= 1  # in a gzip header, the time stamp
    path.write_bytes(content)
    result = doctor(directory)
    assert (result.code, f"expected sha256:{path.name}" in result.json["error"]) == (3, True)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"", "not a valid tar archive"),
        (b"text" * 500, "not a valid tar archive"),
        (b"\x1f\x8b\x08" + bytes(50), "gzip data is corrupt"),
        (bytes(10240), "lists no image"),
    ],
    ids=["empty", "text", "gzip", "no-manifest"],
)
def test_a_file_that_is_no_image_is_refused(doctor, content, expected_error):
    Path("input").write_bytes(content)
    result = doctor("input")
    assert (result.code, expected_error in result.json["error"]) == (3, True)


def test_a_missing_path_is_not_taken_for_a_reference(doctor, monkeypatch):
    monkeypatch.setattr(oci_image, "Registry", None)
    assert [doctor(path).code for path in ("app.tar", "./app", "app.tar.gz:1")] == [3, 3, 3]


def test_a_digest_is_validated_before_it_becomes_a_path(doctor):
    Path("layout").mkdir()
    Path("layout/index.json").write_text('{"manifests": [{"digest": "sha256:../../x", "size": 1}]}')
    assert "is not a sha256" in doctor("layout").json["error"]


def test_an_image_over_the_file_limit_is_refused(doctor, layout, monkeypatch):
    monkeypatch.setattr(file_tree, "MAX_ENTRY_COUNT", 10)
    result = doctor(layout)
    assert (result.code, "limit of 10 files" in result.json["error"]) == (3, True)


def test_a_corrupt_cache_entry_is_rebuilt(doctor, layout, tmp_path):
    doctor(layout)
    for path in (paths := list(tmp_path.glob("cache/cudagate/layers/*/layer.sqlite"))):
        path.write_bytes(path.read_bytes()[:5000])
    assert len(paths) == 4
    assert_last_layer_is_judged(doctor, layout)


# Registries


@pytest.mark.parametrize(
    ("text", "expected_url", "expected_tag"),
    [
        ("python", "https://registry-1.docker.io/v2/library/python", "latest"),
        ("python:3", "https://registry-1.docker.io/v2/library/python", "3"),
        ("nvidia/cuda:12.4.1-base", "https://registry-1.docker.io/v2/nvidia/cuda", "12.4.1-base"),
        ("docker://registry.invalid/a/b/c:1", "https://registry.invalid/v2/a/b/c", "1"),
        ("builder:5000/app", "https://builder:5000/v2/app", "latest"),
        ("localhost:5000/app", "http://localhost:5000/v2/app", "latest"),
        ("https://localhost/app", "https://localhost/v2/app", "latest"),
    ],
)
def test_a_reference_is_parsed_as_docker_does(text, expected_url, expected_tag):
    reference = Reference.parse(text)
    assert (reference.base_url, reference.tag) == (expected_url, expected_tag)


def test_a_public_image_needs_no_login_and_its_layers_are_downloaded_once(doctor, registry):
    image = f"{registry.host}/public/ops:1"
    assert "--max-download" in doctor(image, "--max-download", "0").json["fix"]
    assert_last_layer_is_judged(doctor, image)
    assert doctor(image, "--max-download", "0").code == 0
    assert "name and tag" in doctor(f"{registry.host}/public/ops:2").json["fix"]


@pytest.mark.parametrize("store", ["docker", "podman", "identity-token", "helper"])
def test_a_private_image_is_pulled_with_the_stored_login(doctor, registry, store, monkeypatch):
    image, path = f"{registry.host}/team/ops:1", Path.home() / ".docker/config.json"
    assert f"docker login {registry.host}" in doctor(image).json["fix"]
    if store == "docker":
        write_login_file(path, make_auths(f"https://{registry.host}/v1/"))
        (Path.home() / ".netrc").write_text("machine 127.0.0.1 login other password other\n")
    elif store == "podman":
        write_login_file(
            Path.home() / ".config/containers/auth.json", make_auths(f"{registry.host}/team")
        )
    elif store == "identity-token":
        write_login_file(path, {"auths": {registry.host: {"identitytoken": REFRESH_TOKEN}}})
    else:
        output = json.dumps({"Username": USER, "Secret": PASSWORD})
        helper = Path("docker-credential-tests").absolute()
        helper.write_text(
            f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {registry.host}' ] && echo '{output}'\n"
        )
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{helper.parent}:{os.environ['PATH']}")
        write_login_file(path, {"credsStore": "tests"})
    assert doctor(image).code == 0


def test_basic_authentication_and_a_wrong_password(doctor, layout, tmp_path):
    with run_registry(tmp_path, "htpasswd") as registry:
        image, path = registry.push(layout, "ops:1"), Path.home() / ".docker/config.json"
        write_login_file(path, make_auths(registry.host, "wr0ng"))
        result = doctor(image)
        assert (result.code, "401" in result.out, "wr0ng" in result.out) == (3, True, False)
        write_login_file(path, make_auths(registry.host))
        assert doctor(image).code == 0


def test_a_layer_that_the_registry_has_corrupted_is_refused(doctor, registry):
    directory = build_layout(Path("image"), {"etc/unique": "only in this image"})
    image = registry.push(directory, "public/corrupt:1")
    digest = read_manifest(directory)["layers"][0]["digest"].partition(":")[2]
    (path,) = registry.storage.rglob(f"blobs/sha256/*/{digest}/data")
    path.write_bytes(path.read_bytes()[:5] + b"\1" + path.read_bytes()[6:])
    assert f"expected sha256:{digest}" in doctor(image).json["error"]


# Layers


def test_the_tree_equals_what_umoci_unpacks():
    lower_layer = {
        **dict.fromkeys(["a/gone.py", "a/kept.py", "opaque/old.py", "opaque/sub/old.py"], "lower"),
        **dict.fromkeys(["tree/x/y.py", "tree0/z.py", "was_directory/x.py", "was_file"], "lower"),
        "usr/lib/libc.py": "lower",
        "lib": Symlink("usr/lib"),
        "lib64": Symlink("/usr/lib"),
        "source.py": "lower",
        "linked.py": HardLink("source.py"),
    }
    upper_layer = {
        "a/.wh.gone.py": "",
        "opaque/sub": DIRECTORY,
        "opaque/sub/new.py": "upper",
        "opaque/.wh..wh..opq": "",
        ".wh.tree": "",
        "was_directory": Symlink("a"),
        "was_file": DIRECTORY,
        "lib/through_link.py": "upper",
        "lib64": DIRECTORY,
        "lib64/.wh..wh..opq": "",
        "source.py": "upper",
        "./a/from_lower.py": HardLink("usr/lib/libc.py"),
        "../../outside.py": "upper",
    }
    build_layout("image", lower_layer, upper_layer)
    run_umoci("raw", "unpack", "--rootless", "--image", "image:latest", "root")
    with oci_image.open_image("image", None) as image:
        tree = build_image_tree(image, 0)

    for directory, _, _ in Path("root").walk():
        tree_directory = "/" + "/".join(directory.parts[1:])
        entries = {path.name: path for path in directory.iterdir()}
        assert set(tree.list_directory(tree_directory)) == set(entries), directory
        for name, path in entries.items():
            tree_path = os.path.join(tree_directory, name)
            if path.is_symlink():
                assert tree.read_link(tree_path) == os.readlink(path)
            elif path.is_file():
                assert tree.read_bytes(tree_path) == path.read_bytes()
    assert tree.is_file("/outside.py") and not Path("../../outside.py").exists()


# The container


@pytest.mark.parametrize(
    ("files", "variables", "arguments", "expected_causes"),
    [
        ({}, [], [], ["needed-libs"]),
        ({}, ["LD_LIBRARY_PATH=/usr/local/cuda/lib64"], [], []),
        ({}, [], ["--image-env", "LD_LIBRARY_PATH=/usr/local/cuda/lib64"], []),
        ({"etc/ld.so.conf.d/cuda.conf": "/usr/local/cuda/lib64 # CUDA\n"}, [], [], []),
    ],
)
def test_the_search_path_is_the_images(
    doctor, build_image, files, variables, arguments, expected_causes
):
    cublas = build_kernel_library("sm_80", soname="libcublas.so.12")
    layer = {f"{CUDA_LIB}/libcublas.so.12.4": cublas, **files}
    if not files:  # otherwise ldconfig creates the link
        layer[f"{CUDA_LIB}/libcublas.so.12"] = HardLink(f"{CUDA_LIB}/libcublas.so.12.4")
    image = build_image(build_module(needed=("libcublas.so.12",)), layer, variables=variables)
    assert get_causes(doctor(image, *arguments)) == expected_causes


def test_the_glibc_is_the_images(doctor, build_image):
    source, libc = make_call_source("since_release"), build_libc("2.34")
    image = build_image(build_module(source=source, against=(libc,), flags=("-nostdlib",)))
    assert get_causes(doctor(image)) == ["glibc"]


def test_the_python_on_path_selects_the_environment(doctor, build_image, tmp_path):
    image = build_image(
        build_module(), make_venv_layer(tmp_path, build_module("sm_70"), "old", "opt/old")
    )
    result = doctor(image)
    assert (result.code, result.json["image"]["left_out"]) == (0, ["/opt/old"])
    assert doctor(image, "--prefix", "/opt/old").code == 1
    assert doctor(image, "--prefix", "/opt/none").code == 2
    # /usr/bin/python3 has no CUDA package, so every environment is checked.
    packages = doctor(image, "--image-env", "PATH=/usr/bin").json["packages"]
    assert sorted(package["name"] for package in packages) == ["old", "ops"]


def test_the_user_site_of_the_images_user_is_checked(doctor, tmp_path):
    layer = make_package_layer(tmp_path, build_module(), prefix="home/app/.local")
    layer["etc/passwd"] = "app:x:1000:1000::/home/app:/bin/sh\n"
    image = build_layout("image", make_base_layer() | layer, options=["--config.user=1000"])
    assert [package["name"] for package in doctor(image).json["packages"]] == ["ops"]


def test_a_compiled_entry_point_is_checked(doctor):
    layer = make_base_layer() | {"app/server": build_kernel_library("sm_70")}
    options = ["--config.entrypoint=./server", "--config.workingdir=/app"]
    assert get_causes(doctor(build_layout("image", layer, options=options))) == ["arch-coverage"]


@pytest.mark.parametrize(
    ("variables", "expected_causes"),
    [
        # The runtime enables it only for an older driver on a listed branch.
        ([], [[], ["bundled-driver"], ["driver-floor"], []]),
        (["LD_LIBRARY_PATH=/usr/local/cuda/compat"], [[], *[["bundled-driver"]] * 3]),
        ([f"LD_LIBRARY_PATH=/{LIB}:/usr/local/cuda/compat"], [*[["driver-floor"]] * 3, []]),
    ],
)
def test_a_forward_compatibility_driver_loads_as_the_runtime_decides(
    doctor, build_image, variables, expected_causes
):
    compat = "usr/local/cuda-12.4/compat"
    layer = {f"{compat}/libcuda.so.580.65.06": build_driver("580.65.06", (535,))}
    image = build_image(build_module(toolkit="13.0"), layer, variables=variables)
    fleet = ["--machine=RTX3090:535", "--machine=A100:555", "--machine=A100:590"]
    machines = doctor(image, *fleet, machine="A100:535").json["machines"]
    assert [
        [cause["check"] for cause in entry["causes"]][-1:] for entry in machines
    ] == expected_causes


def test_a_driver_in_the_system_directory_wins_only_if_it_is_newer(doctor, build_image):
    image = build_image(build_module(), {f"{LIB}/libcuda.so.550.54.14": build_driver("550.54.14")})
    assert get_causes(doctor(image, machine="RTX3090:570")) == []
    assert get_causes(doctor(image, machine="RTX3090:535")) == ["bundled-driver"]


def test_an_unsatisfied_requirement_blocks_even_without_packages(doctor):
    image = build_layout("image", {}, variables=["NVIDIA_REQUIRE_CUDA=cuda>=12.8"])
    assert get_causes(doctor(image)) == ["container-runtime"]
    assert doctor(image, machine="A100:570").code == 3
