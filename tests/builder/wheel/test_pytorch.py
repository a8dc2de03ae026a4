"""Run the real uv and pip on small wheels named torch."""

import hashlib
import zipfile

import pytest

from cudagate.builder.lock import Lock, LockedWheel
from cudagate.builder.wheel.pytorch import install_torch, solve_torch
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan
from cudagate.util.errors import CannotCheckError


def add_wheel(directory, name, version, *requires):
    path, dist_info = (
        directory / f"{name}-{version}-py3-none-any.whl",
        f"{name}-{version}.dist-info",
    )
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", version)
        wheel.writestr(
            f"{dist_info}/METADATA",
            "\n".join(headers + [f"Requires-Dist: {requirement}" for requirement in requires]),
        )
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr(f"{dist_info}/RECORD", "")
    return path


@pytest.fixture
def cell(tmp_path, monkeypatch):
    for version in ("2.13.0", "2.13.0+cpu", "2.14.0"):
        add_wheel(tmp_path, "torch", version, "setuptools")
    add_wheel(tmp_path, "setuptools", "1.0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "matrix.yaml").write_text(
        "package: {name: ops, version: 1}\ncuda: 13.0\npython: 3.12\narchs: sm_80\n"
        "axes: {torch: 2.13}\nformats: wheel"
    )
    return make_plan(load_matrix(tmp_path / "matrix.yaml")).cells[0]


def test_the_cell_torch_is_locked_and_installed_and_not_its_cpu_build(tmp_path, cell):
    lock = Lock(tmp_path / "matrix.lock")
    lock.wheels["key"] = solve_torch(cell)
    lock.write_file()
    assert str(tmp_path) not in lock.file.read_text()
    site = tmp_path / "prefix/lib/python3.12/site-packages"
    (site / "setuptools-80.0-py3.12.egg-info").mkdir(parents=True)
    install_torch(Lock.from_file(lock.file).wheels["key"], cell, tmp_path / "prefix")
    assert (site / "torch/__init__.py").read_text() == "2.13.0"
    assert not (site / "setuptools").exists()


def test_a_wheel_with_a_hash_mismatch_is_rejected(tmp_path, cell):
    locked_wheel = LockedWheel("torch-2.13.0-py3-none-any.whl", hashlib.sha256().hexdigest(), 0)
    with pytest.raises(CannotCheckError, match="and the lock has torch-2"):
        install_torch([locked_wheel], cell, tmp_path / "prefix")
