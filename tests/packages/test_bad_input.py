import bz2
import os
import random
import struct
import tarfile
import zipfile
from dataclasses import replace

import pytest

from cudagate.binary import source
from cudagate.packages.archives import members
from cudagate.packages.inventory import Inventory, UnreadableArtifact
from cudagate.packages.reader import read_artifact, read_artifacts
from cudagate.util.errors import CannotCheckError
from support.fixtures.device_code import make_cubin, make_fatbin
from support.fixtures.packages import make_conda, make_tar, make_wheel

FATBIN = make_fatbin(make_cubin("sm_70"))
INDEX_FILES = {"info/index.json": '{"name": "a", "version": "1"}'}


def get_failure_cause(path, data=None):
    if data is not None:
        path.write_bytes(data)
    (result,) = read_artifacts([path])
    assert isinstance(result, UnreadableArtifact)
    assert result.file == path.name
    assert result.fix
    return result.cause


@pytest.mark.parametrize("suffix", ["whl", "conda", "tar.bz2", "so", "a", "o", "fatbin", "cubin"])
def test_empty_and_malformed_files_are_unreadable(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    assert get_failure_cause(path, b"") == "the file is empty"
    assert "corrupt or misnamed" in get_failure_cause(path, bytes(range(256)))
    assert "misnamed: it is a web page" in get_failure_cause(
        path, b"<!DOCTYPE html><title>404</title>"
    )


@pytest.mark.network
@pytest.mark.toolchain
def test_misnamed_files_are_unreadable(tmp_path, ops_library):
    wheel, conda = make_wheel(tmp_path, {}).read_bytes(), make_conda(tmp_path, {}).read_bytes()
    assert "misnamed: it is a zip file" in get_failure_cause(tmp_path / "a.so", wheel)
    assert "misnamed: it is an ELF" in get_failure_cause(tmp_path / "a.whl", ops_library)
    assert "misnamed: it is a .conda package" in get_failure_cause(tmp_path / "a.tar.bz2", conda)
    assert "not a conda package" in get_failure_cause(tmp_path / "a.conda", wheel)
    assert "not a wheel" in get_failure_cause(tmp_path / "a.whl", conda)
    assert "not an artifact" in get_failure_cause(tmp_path / "README.md", b"# hello")


@pytest.mark.network
@pytest.mark.toolchain
def test_truncated_standalone_binaries_are_detected(tmp_path, ops_library):
    assert "truncated" in get_failure_cause(tmp_path / "a.so", ops_library[:-10])
    assert "truncated" in get_failure_cause(tmp_path / "a.cubin", make_cubin("sm_70").payload[:-10])
    assert "past the end" in get_failure_cause(tmp_path / "a.fatbin", FATBIN[:-10])


def test_a_fifo_or_missing_path_is_unreadable(tmp_path):
    os.mkfifo(tmp_path / "pipe.whl")
    assert "not a regular file" in get_failure_cause(tmp_path / "pipe.whl")
    with pytest.raises(CannotCheckError, match=r"absent\.whl: .*No such file"):
        read_artifact(tmp_path / "absent.whl")


@pytest.mark.network
@pytest.mark.toolchain
def test_an_unreadable_artifact_does_not_prevent_reading_the_others(tmp_path, ops_library):
    valid_wheel = make_wheel(tmp_path, {"a.so": ops_library})
    result_types = map(type, read_artifacts([tmp_path / "absent.so", valid_wheel, ""]))
    assert list(result_types) == [UnreadableArtifact, Inventory, UnreadableArtifact]


@pytest.mark.parametrize("parallel_bzip2", [False, True])
def test_truncation_or_a_bit_flip_never_silently_changes_the_inventory(
    write_package, monkeypatch, parallel_bzip2
):
    path, rng = write_package({"a.fatbin": FATBIN, "a.py": "pass\n" * 50}), random.Random(1)
    if parallel_bzip2:
        monkeypatch.setattr(members, "_MIN_PARALLEL_SIZE", 0)
        rng.seed(2)
    data, expected = path.read_bytes(), replace(read_artifact(path), sha256="")
    for size in [*rng.sample(range(len(data)), 20), len(data) - 1]:
        get_failure_cause(path, data[:size])
    for offset in rng.sample(range(len(data)), 120):
        path.write_bytes(
            data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        )
        (result,) = read_artifacts([path])
        assert isinstance(result, UnreadableArtifact) or replace(result, sha256="") == expected


def test_the_crc_of_a_non_binary_member_is_checked(tmp_path):
    path = make_wheel(tmp_path, {"a.py": "original"}, compression=zipfile.ZIP_STORED)
    corrupt_data = path.read_bytes().replace(b"original", b"0riginal")
    assert get_failure_cause(path, corrupt_data).startswith("the member a.py is corrupt: the CRC")


def test_parallel_bzip2_checks_the_stream_crc(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "_MIN_PARALLEL_SIZE", 0)
    path = make_conda(tmp_path, {"noise": random.Random(0).randbytes(250_000)}, suffix=".tar.bz2")
    assert read_artifact(path).members == {"noise"}
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    assert "CRC" in get_failure_cause(path, data)


@pytest.mark.parametrize("header", [b"\xff" * 512, bytes(512), b""])
def test_a_corrupt_tar_inside_valid_bzip2_is_unreadable(tmp_path, header):
    tar = make_tar(INDEX_FILES | {"lib/a.fatbin": FATBIN})
    corrupt_tar = tar[:1024] + header + (tar[1536:] if header else b"")
    expected_cause = "tar header" if header else "truncated"
    assert expected_cause in get_failure_cause(tmp_path / "a.tar.bz2", bz2.compress(corrupt_tar))


@pytest.mark.parametrize(
    "index", ["{", "[]", "[" * 99999, '{"name": "a", "version": "1", "depends": [1]}'], ids=len
)
def test_a_corrupt_index_json_is_unreadable(tmp_path, index):
    data = bz2.compress(make_tar({"info/index.json": index}))
    assert "info/index.json" in get_failure_cause(tmp_path / "a.tar.bz2", data)


def test_an_unreadable_manifest_is_an_error(write_package):
    assert "upgrade cudagate" in get_failure_cause(write_package({}, manifest={"schema": 2}))


def test_a_declared_size_over_the_limit_is_rejected_before_extraction(tmp_path):
    oversized_member = tarfile.TarInfo("bomb")
    oversized_member.size = 65 * source.GiB
    expected_cause = "the expanded size exceeds the limit of 64 GiB"
    assert (
        get_failure_cause(tmp_path / "a.tar.bz2", bz2.compress(oversized_member.tobuf()))
        == expected_cause
    )
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr("bomb", "")
        wheel.infolist()[0].file_size = oversized_member.size
    assert get_failure_cause(tmp_path / "a.whl") == expected_cause


def test_a_member_may_not_exceed_its_declared_size(tmp_path):
    path = make_wheel(tmp_path, {"bomb": bytes(1 << 20)})
    patched_data = path.read_bytes().replace(struct.pack("<I", 1 << 20), struct.pack("<I", 10))
    assert "does not expand to the stated 10 bytes" in get_failure_cause(path, patched_data)


def test_member_count_and_nesting_are_limited(write_package, monkeypatch):
    assert "directory depth exceeds the limit of 128" in get_failure_cause(
        write_package({"a/" * 129 + "b": ""})
    )
    monkeypatch.setattr(source, "MAX_MEMBER_COUNT", 20)
    assert "limit of 20 members" in get_failure_cause(
        write_package({f"{n}.py": "" for n in range(21)})
    )
