import bz2
import hashlib
import random
import zipfile

import pytest

from cudagate.binary.reader import read_binary
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.packages import reader as reading
from cudagate.packages.archives import members
from cudagate.packages.inventory import ArtifactKind, UnreadableArtifact
from cudagate.packages.metadata import Manifest
from cudagate.packages.reader import read_artifact, read_artifacts
from support.fixtures.device_code import build_library, corrupt_container, make_cubin, make_fatbin
from support.fixtures.packages import make_conda, make_wheel

HEADER = "#define CUDNN_MAJOR 7\n#define CUDNN_MINOR 6\n#define CUDNN_PATCHLEVEL 5\n"
MANIFEST = Manifest(
    cell="cuda102_py37",
    cuda=Version.from_parts(10, 2),
    python=Version.from_parts(3, 7),
    cubins=(Arch(70),),
    ptx=(),
    min_drivers={Arch(70): Version.parse("440.33")},
)


@pytest.mark.network
@pytest.mark.toolchain
def test_every_format_produces_the_same_inventory(write_package, ops_library, tmp_path):
    files = {"./é x/ops": ops_library, "include/cudnn.h": HEADER, "empty.py": ""}
    path = write_package(files, manifest=MANIFEST)
    inventory = read_artifact(path)
    (tmp_path / "ops").write_bytes(ops_library)
    assert inventory.binaries == (read_binary(tmp_path / "ops", "é x/ops"),)
    assert inventory.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (inventory.name, inventory.version, inventory.manifest) == ("demo", "1.0", MANIFEST)
    assert inventory.members >= {"é x/ops", "include/cudnn.h", "empty.py"}
    assert inventory.cudnn_headers == {"include/cudnn.h": Version.from_parts(7, 6, 5)}


@pytest.mark.network
@pytest.mark.toolchain
def test_a_large_member_is_decompressed_in_parallel_and_spooled(write_package, monkeypatch):
    monkeypatch.setattr(reading, "_LARGE_FILE_SIZE", 1 << 20)
    monkeypatch.setattr(members, "_MIN_PARALLEL_SIZE", 0)
    fatbins = [make_fatbin(make_cubin("sm_80", [f"k{n}"], padding=1 << 20)) for n in range(9)]
    data = build_library(
        *fatbins, needed=["liba.so"], sections={".noise": random.Random(0).randbytes(9999)}
    )
    (binary,) = read_artifact(write_package({"lib/big.so": data})).binaries
    assert [container.images[0].kernels for container in binary.fatbins] == [
        {f"k{n}"} for n in range(9)
    ]
    assert (binary.host.needed, binary.faults) == (("liba.so",), ())


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2])
def test_other_zip_compression_methods_are_read(tmp_path, ops_library, method):
    assert read_artifact(
        make_wheel(tmp_path, {"a.so": ops_library}, compression=method)
    ).device_binaries


def test_wheel_metadata_is_parsed(tmp_path):
    tag, requires = "py2.py3-none-manylinux1_x86_64", ['torch>=2; extra == "a"']
    path = make_wheel(
        tmp_path, {}, name="a-b", version="1+cu118", tag=tag, build="2", requires=requires
    )
    wheel = read_artifact(path).wheel
    assert (wheel.name, wheel.version, wheel.build) == ("a-b", "1+cu118", "2")
    assert wheel.tags == ("py2-none-manylinux1_x86_64", "py3-none-manylinux1_x86_64")
    assert wheel.requires_dist == tuple(requires)


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("suffix", [".conda", ".tar.bz2"])
def test_conda_metadata_and_links_are_parsed(tmp_path, ops_library, suffix):
    path = make_conda(
        tmp_path,
        {"lib/liba.so.1": ops_library, "info/test/libtest.so": ops_library},
        build="cuda102_0",
        depends=["cudnn >=7.6"],
        constrains=["__cuda >=10.2"],
        links={"lib/liba.so": "liba.so.1"},
        hard_links={"bin/copy.so": "lib/liba.so.1"},
        host=["python 3.7.12 h0_0", "cudnn 7.6.5.32 h0_1"],
        index={"timestamp": 1_500_000_000},
        suffix=suffix,
    )
    inventory = read_artifact(path)
    conda = inventory.conda
    assert (conda.build, conda.subdir, conda.timestamp) == ("cuda102_0", "linux-64", 1.5e12)
    assert (conda.depends, conda.constrains) == (("cudnn >=7.6",), ("__cuda >=10.2",))
    assert conda.host_cudnn == Version.from_parts(7, 6, 5)
    assert inventory.links == {"lib/liba.so": "liba.so.1", "bin/copy.so": "../lib/liba.so.1"}
    assert inventory.members == {"lib/liba.so.1", *inventory.links}
    assert [binary.path for binary in inventory.binaries] == ["lib/liba.so.1"]


def test_the_host_cudnn_of_a_rattler_build_recipe(tmp_path):
    recipe = """finalized_dependencies:
  build:
    resolved:
    - fn: cudnn-1.0-h_0.conda
  host:
    resolved:
    - build: h_0
      fn: libcudnn-dev-9.10.1.4-h_0.conda
"""
    path = make_conda(tmp_path, {"info/recipe/rendered_recipe.yaml": recipe})
    assert read_artifact(path).conda.host_cudnn == Version.from_parts(9, 10, 1)


@pytest.mark.network
@pytest.mark.toolchain
def test_unread_members_are_listed(write_package, ops_library):
    files = {
        "vendor/inner.whl": b"PK",
        "lib/mac.so": b"\xcf\xfa\xed\xfe" + bytes(60),
        "lib/empty.so": b"",
        "lib/libc.so": "/* GNU ld script */ GROUP ( libc.so.6 )",
        "data/MZ.bin": b"MZ" + bytes(99),
        "tests/damaged": ops_library[:100],
    }
    inventory = read_artifact(write_package(files))
    assert inventory.binaries == ()
    unread_paths = [unread.path for unread in inventory.unread]
    assert unread_paths == ["lib/empty.so", "lib/mac.so", "tests/damaged", "vendor/inner.whl"]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "corrupt_library",
    [corrupt_container, lambda data: data[:-100], lambda data: bytes(9) + data[9:]],
)
def test_a_corrupt_library_in_a_valid_archive_has_a_parse_error(
    write_package, ops_library, corrupt_library
):
    assert (
        read_artifact(write_package({"lib/ops.so": corrupt_library(ops_library)}))
        .binaries[0]
        .faults
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_member_paths_and_links_never_access_the_file_system(tmp_path, ops_library, monkeypatch):
    (working_directory := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(working_directory)
    (tmp_path / "outside.so").write_bytes(ops_library)
    files = {"../escape.so": ops_library, f"{tmp_path}/absolute.so": ops_library}
    package = make_conda(
        working_directory, files, links={"lib/link.so": str(tmp_path / "outside.so")}
    )
    initial_paths = set(tmp_path.rglob("*"))
    assert {binary.path for binary in read_artifact(package).binaries} == set(files)
    assert set(tmp_path.rglob("*")) == initial_paths


@pytest.mark.network
@pytest.mark.toolchain
def test_a_directory_of_packages_yields_one_inventory_per_package(tmp_path, ops_library):
    packages = [
        make_wheel(tmp_path, {"a.so": ops_library}),
        make_conda(tmp_path / "linux-64", {"a.so": ops_library}),
    ]
    (tmp_path / "repodata.json").write_text("{}")
    assert [inventory.file for inventory in read_artifacts([tmp_path])] == [
        path.name for path in packages
    ]


@pytest.mark.network
@pytest.mark.toolchain
def test_an_unpacked_package_is_one_artifact(tmp_path, ops_library):
    tree = tmp_path / "tree"
    zipfile.ZipFile(make_wheel(tmp_path, {"p/a.so": ops_library}, manifest=MANIFEST)).extractall(
        tree
    )
    (tmp_path / "far.so").write_bytes(ops_library)
    (tree / "p/far.so").symlink_to(tmp_path / "far.so")
    (tree / "p/near.so").symlink_to("a.so")
    (tree / "p/loop").symlink_to("..")
    (inventory,) = read_artifacts([tree])
    assert (inventory.kind, inventory.name) == (ArtifactKind.DIRECTORY, "demo")
    assert [binary.path for binary in inventory.device_binaries] == ["p/a.so", "p/far.so"]
    assert inventory.links == {"p/near.so": "a.so", "p/loop": ".."}
    assert inventory.manifest == MANIFEST


def test_an_empty_directory_is_unreadable(tmp_path):
    (result,) = read_artifacts([tmp_path])
    assert isinstance(result, UnreadableArtifact)
    assert "no package and no binary" in result.cause


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("padding", [0, 10240])
def test_bzip2_in_several_streams_and_with_padding(tmp_path, ops_library, monkeypatch, padding):
    monkeypatch.setattr(members, "_MIN_PARALLEL_SIZE", 0)
    path = make_conda(tmp_path, {"a.so": ops_library}, suffix=".tar.bz2")
    tar = bz2.decompress(path.read_bytes())
    path.write_bytes(bz2.compress(tar[:5000]) + bz2.compress(tar[5000:]) + bytes(padding))
    assert read_artifact(path).device_binaries
