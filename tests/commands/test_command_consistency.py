"""Run every command and the real loader on one table of wheels.

Commands for maintainers and for installers may assign different severities to a defect, but must
detect the same defects.
"""

import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support.fixtures.channels import compute_sha256
from support.fixtures.device_code import build_library, make_cubin, make_fatbin, make_ptx
from support.fixtures.releases import Project

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PYTHON = "{}.{}".format(*sys.version_info)
MACHINE = ("--gpu", "T4", "--driver", "470.82.01")
MODULE = "void PyInit__C(void) {}\n"
CALLS_NEWER = "void newer(void); void call(void) { newer(); }"
POINTERS = (
    '#include <stdio.h>\nstatic int a, *table[] = {&a}; void f(void) { printf("%p", table); }'
)


def make_kernels(arch, name="scale"):
    return make_fatbin(make_cubin(arch, name, toolkit="11.8"), make_ptx(arch, name))


def make_module(*fatbins, source="", **link_options):
    return build_library(
        *fatbins or [make_kernels("sm_75")], source=MODULE + source, **link_options
    )


def make_module_requiring_glibc(version):
    with tempfile.TemporaryDirectory() as directory:
        script, libm = Path(directory, "versions"), Path(directory, "libm.so.6")
        script.write_text(f"{version} {{ global: newer; }};")
        flags = ["-nostdlib", f"-Wl,--version-script={script}"]
        libm.write_bytes(build_library(soname=libm.name, source="void newer(void) {}", flags=flags))
        return make_module(source=CALLS_NEWER, flags=[libm])


def make_files_with_library(name, content, **link_options):
    return {
        "demo/_C.so": make_module(needed=[name], rpath="$ORIGIN", **link_options),
        f"demo/{name}": content,
    }


@dataclass
class WheelCase:
    files: object  # returns the wheel's members
    fault: str | None = None  # the check that every command must name
    loads: bool = True
    regressions: set = field(default_factory=set)  # what `diff` reports against the valid wheel
    optional: bool = False  # the defect is in an optional binary
    machine_only: bool = False  # needs a driver version, unknown to audit and gate


CASES = {
    "sound": WheelCase(lambda: {"demo/_C.so": make_module()}),
    "no image for the GPU": WheelCase(
        lambda: {"demo/_C.so": make_module(make_kernels("sm_80"))},
        "arch-coverage",
        regressions={"gpus"},
    ),
    "a stale object": WheelCase(
        lambda: {
            "demo/_C.so": make_module(make_kernels("sm_75"), make_kernels("sm_80", name="total"))
        },
        "kernel-coverage",
        regressions={"gpus", "kernels"},
    ),
    "a glibc of the future": WheelCase(
        lambda: {"demo/_C.so": make_module_requiring_glibc("GLIBC_2.99")},
        "glibc",
        loads=False,
        regressions={"glibc"},
    ),
    "packed relocations": WheelCase(
        lambda: {"demo/_C.so": make_module(source=POINTERS, flags=["-Wl,-z,pack-relative-relocs"])},
        "glibc",
        loads=None,  # depends on the host's glibc
        regressions={"glibc"},
    ),
    "a module for another Python": WheelCase(
        lambda: {"demo/_C.cpython-37m-x86_64-linux-gnu.so": make_module()}, "python-abi"
    ),
    "a runtime that is newer than the driver": WheelCase(
        lambda: make_files_with_library("libcudart.so.12", build_library(soname="libcudart.so.12")),
        "driver-floor",
        regressions={"drivers"},
        machine_only=True,
    ),
    "a library of the driver": WheelCase(
        lambda: make_files_with_library("libnvcuvid.so.1", build_library(soname="libnvcuvid.so.1")),
        "bundled-driver",
    ),
    "a symbol that its own library lacks": WheelCase(
        lambda: make_files_with_library(
            "libcore.so", build_library(soname="libcore.so"), source=CALLS_NEWER
        ),
        "symbols",
        loads=False,
    ),
    "a plug-in without the GPU": WheelCase(
        lambda: {
            "demo/_C.so": make_module(),
            "demo/libextra.so": build_library(make_kernels("sm_80")),
        },
        "arch-coverage",
        regressions={"gpus"},
        optional=True,
    ),
}
for_each_case = pytest.mark.parametrize("row", CASES.values(), ids=CASES)


@dataclass
class PublishedWheel:
    project: Project
    wheel: Path
    valid_wheel: Path
    index: Path
    prefix: Path


@pytest.fixture
def published_wheel(row, tmp_path):
    """The case's wheel in dist/, a pip index and a prefix, plus a valid wheel for comparison."""
    matrix_settings = {"cuda": "11.8", "python": [PYTHON], "archs": ["sm_75"], "formats": ["wheel"]}
    project = Project.create(tmp_path / "project", **matrix_settings)
    [cell] = project.plan.cells
    valid_wheel = project.write_package(cell, "wheel", files=CASES["sound"].files()).rename(
        tmp_path / "old.whl"
    )
    wheel = project.write_package(cell, "wheel", files=row.files())
    valid_wheel = valid_wheel.rename(tmp_path / wheel.name)
    project.write_results(wheel, cell.archs)
    page = tmp_path / "simple/demo/index.html"
    page.parent.mkdir(parents=True)
    page.write_text(f'<a href="{wheel.as_uri()}#sha256={compute_sha256(wheel)}">{wheel.name}</a>')
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / f"env/lib/python{PYTHON}/site-packages")
    return PublishedWheel(project, wheel, valid_wheel, tmp_path / "simple", tmp_path / "env")


def get_check_names(findings, severity="error"):
    return {finding["check"] for finding in findings if finding["severity"] == severity}


@for_each_case
def test_every_command_finds_the_same_defect(cli, row, published_wheel):
    expected_checks = {row.fault} if row.fault else set()
    verify_report = cli("verify", published_wheel.wheel, "--arch=75", *MACHINE[2:], "--json").json
    assert expected_checks <= get_check_names(verify_report["artifacts"][0]["findings"])
    assert verify_report["verdict"] == ("blocked" if expected_checks else "pass")

    [doctor_report] = cli("doctor", "-p", published_wheel.prefix, *MACHINE, "--json").json[
        "packages"
    ]
    if row.loads is not None:
        assert expected_checks <= get_check_names(
            doctor_report["findings"], "warning" if row.optional else "error"
        )
        assert doctor_report["verdict"] == (
            "blocked" if expected_checks and not row.optional else "pass"
        )

    pin_options = ("--index-url", published_wheel.index, "--python", PYTHON, "--glibc", "2.28")
    pin_report = cli("pin", "demo", *MACHINE, *pin_options, "--json").json
    assert bool(pin_report["spec"]) == (not expected_checks or row.optional)
    assert not row.optional or "libextra.so" in " ".join(pin_report["notes"])

    if not row.machine_only:
        audit_report = cli(
            "audit", published_wheel.index, "demo", "--kind=pip", "--gpu=T4", "--json"
        ).json
        audit_checks = get_check_names(audit_report["packages"][0]["builds"][0]["findings"])
        # A missing arch also omits the manifest's PTX.
        assert audit_checks - {"ptx-fallback"} == expected_checks
        gate_report = cli("gate", "--matrix", published_wheel.project.matrix, "--json").json
        assert expected_checks <= {block["rule"] for block in gate_report["blocks"]}
        assert gate_report["verdict"] == verify_report["verdict"]


@for_each_case
def test_every_command_reports_the_same_requirements(cli, row, published_wheel):
    [verify_report] = cli("verify", published_wheel.wheel, "--arch=75", "--json").json["artifacts"]
    [doctor_report] = cli("doctor", "-p", published_wheel.prefix, *MACHINE, "--json").json[
        "packages"
    ]
    audit_report = cli(
        "audit", published_wheel.index, "demo", "--kind=pip", "--gpu=T4", "--json"
    ).json
    changes = cli(
        "diff", published_wheel.valid_wheel, published_wheel.wheel, "--arch=75", "--json"
    ).json["lost"]

    assert audit_report["packages"][0]["builds"][0]["coverage"] == verify_report["coverage"]
    if not row.optional:
        assert doctor_report["coverage"] == verify_report["coverage"]
        assert doctor_report["min_driver"] == verify_report["min_driver"]
    assert {change["kind"] for change in changes} == row.regressions


@for_each_case
def test_doctor_fails_every_library_that_the_real_loader_rejects(cli, row, published_wheel):
    [module_file] = published_wheel.prefix.glob("lib/*/site-packages/demo/_C*.so")
    argv = [sys.executable, "-S", "-c", "import _ctypes, sys; _ctypes.dlopen(sys.argv[1], 2)"]
    is_loadable = subprocess.run([*argv, module_file], capture_output=True).returncode == 0

    [doctor_report] = cli("doctor", "-p", published_wheel.prefix, *MACHINE, "--json").json[
        "packages"
    ]

    assert row.loads in (None, is_loadable)
    assert is_loadable != bool(
        get_check_names(doctor_report["findings"]) & {"glibc", "symbols", "needed-libs"}
    )


@pytest.mark.parametrize("row", [CASES["sound"]], ids=["sound"])
def test_the_ledger_records_the_glibc_that_diff_and_pin_use(cli, published_wheel):
    assert cli("gate", "--matrix", published_wheel.project.matrix).code == 0
    assert [str(entry.glibc) for entry in published_wheel.project.ledger.entries] == ["2.17"]
