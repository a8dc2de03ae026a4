"""Wheel variants: their properties against their bytes, and their selection against uv's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.packages.wheel_variants import (
    VariantMetadata,
    VariantTarget,
    get_variant_label,
    resolve_variant_markers,
)
from support.fixtures.channels import build_ops_library
from support.fixtures.packages import make_wheel
from support.fixtures.wheel_variants import (
    make_nvidia_properties,
    make_variant_metadata,
    make_variant_wheel,
    write_project_page,
)

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

VARIANTS = {
    "volta": make_nvidia_properties("70_real", "80_real", lower="11.0"),
    "hopper": make_nvidia_properties("80_real", "90_real", lower="12.4"),
}


def make_files(*images, toolkit=None):
    return {"ops/libops.so": build_ops_library(*images, toolkit=toolkit)}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Release 1.0 has one plain wheel for sm_70. Release 2.0 has only `VARIANTS`."""
    directory = tmp_path_factory.mktemp("simple") / "ops"
    make_variant_wheel(directory, "volta", VARIANTS["volta"], make_files("sm_70", "sm_80"), "2.0")
    make_variant_wheel(directory, "hopper", VARIANTS["hopper"], make_files("sm_80", "sm_90"), "2.0")
    make_wheel(directory, make_files("sm_70"), name="ops")
    write_project_page(directory, {"2.0": VARIANTS})
    return directory.parent


@pytest.mark.parametrize(
    ("file_name", "expected_label"),
    [
        ("ops-1.0-py3-none-any.whl", ""),
        ("ops-1.0-7-py3-none-any.whl", ""),
        ("ops-1.0-py3-none-any-cu12.8.whl", "cu12.8"),
        ("ops-1.0-7b-cp315-cp315t-linux_x86_64-null.whl", "null"),
    ],
)
def test_a_label_is_distinguished_from_a_build_tag(file_name, expected_label):
    assert get_variant_label(file_name) == expected_label


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ('variant_label == "volta"', True),
        ("'null' != variant_label", True),
        ('variant_label == ""', False),
        ('"nvidia" in variant_namespaces and python_version < "3"', False),
        ('"nvidia::sm_arch" in variant_features', True),
        ('"nvidia :: sm_arch :: 90_real" not in variant_properties', True),
    ],
)
def test_variant_markers_are_resolved(marker, expected):
    text = resolve_variant_markers(f"dep>=1; {marker}", "volta", VARIANTS["volta"])
    assert Requirement(text).marker.evaluate() is expected


@pytest.mark.parametrize(
    ("cuda", "capability"),
    [("10.2", "7.0"), ("11.4", "7.5"), ("12.0", "8.6"), ("12.4", "8.9"), ("12.9", "9.0"),
     ("13.0", "9.0"), ("13.0", "10.3"), ("13.5", "12.1"), ("14.0", "13.0")],
)  # fmt: skip
def test_the_selected_variant_is_the_one_that_uv_installs(tmp_path, cuda, capability):
    variants = {
        "null": {},
        "openblas": {"blas": {"library": ["openblas"]}},
        "cu11": make_nvidia_properties("70_real", lower="11", upper="12"),
        "cu12": make_nvidia_properties("80_real", "90_real", lower="12.0", upper="13"),
        "cu12_ada": make_nvidia_properties("89_real", lower="12.0", upper="13"),
        "cu12_mkl": make_nvidia_properties("90_real", lower="12.0", upper="13")
        | {"blas": {"library": ["mkl"]}},
        "cu13_b": make_nvidia_properties("90_real", "100_real", "120_virtual", lower="13.0"),
        "cu13_a": make_nvidia_properties("90_real", lower="13.0"),
    }
    for label, properties in variants.items():
        make_variant_wheel(tmp_path / "ops", label, properties, {"label.txt": label})
    write_project_page(tmp_path / "ops", {"1.0": variants})
    argv = [find_uv_bin(), "pip", "install", "ops", "--preview-features=wheel-variants", "--quiet"]
    argv += [
        "--no-config",
        "--python",
        sys.executable,
        "--target=site",
        f"--index-url={tmp_path.as_uri()}",
    ]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    variables["NV_VARIANT_PROVIDER_FORCE_CUDA_DRIVER_VERSION"] = cuda
    variables["NV_VARIANT_PROVIDER_FORCE_SM_ARCH"] = capability
    subprocess.run(argv, env=variables, check=True)

    metadata = VariantMetadata.from_document(make_variant_metadata(variants))
    priorities = metadata.rank_labels(VariantTarget(Version.parse(cuda), Arch.parse(capability)))
    assert max(priorities, key=priorities.get) == Path("site/label.txt").read_text()


def get_variant_findings(cli, wheel):
    (artifact,) = cli("verify", wheel, "--json").json["artifacts"]
    findings = (entry for entry in artifact["findings"] if entry["check"] == "wheel-variant")
    return [(entry["severity"], entry["archs"]) for entry in findings]


@pytest.mark.parametrize(
    ("properties", "images", "expected_findings"),
    [
        (make_nvidia_properties("80_real", lower="12.0"), ["sm_80"], []),
        (
            make_nvidia_properties("80_real", "90_real", lower="12"),
            ["sm_80"],
            [("error", ["sm_90"])],
        ),
        (make_nvidia_properties("80_virtual", lower="12"), ["sm_86"], [("error", ["sm_80"])]),
        (
            make_nvidia_properties("100_real", lower="12"),
            ["sm_100a"],
            [("error", ["sm_103", "sm_107"])],
        ),
        (make_nvidia_properties("130_real", lower="12"), ["sm_120"], [("error", ["sm_130"])]),
        (
            make_nvidia_properties("80_real", lower="11.8"),
            ["sm_80"],
            [("error", ["sm_80", "sm_86", "sm_89"])],
        ),
        (make_nvidia_properties("80_real"), ["sm_80"], [("warning", ["sm_80", "sm_86", "sm_89"])]),
        (make_nvidia_properties("120_real", lower="12.0"), ["sm_120"], []),
        (make_nvidia_properties("90a_real", lower="12"), ["sm_90a"], [("warning", [])]),
    ],
)
def test_the_properties_are_checked_against_the_bytes(cli, properties, images, expected_findings):
    wheel = make_variant_wheel(Path(), "gpu", properties, make_files(*images, toolkit="12.8"))
    assert get_variant_findings(cli, wheel) == expected_findings


@pytest.mark.parametrize("new_suffix", [".whl", "-other.whl"])
def test_a_renamed_variant_is_blocked(cli, new_suffix):
    wheel = make_variant_wheel(Path(), "gpu", VARIANTS["volta"], make_files("sm_70", "sm_80"))
    wheel = wheel.rename(wheel.name.replace("-gpu.whl", new_suffix))
    assert get_variant_findings(cli, wheel) == [("error", [])]


def test_an_unknown_nvidia_feature_is_not_checked(cli):
    wheel = make_variant_wheel(Path(), "gpu", {"nvidia": {"nvlink": ["6"]}}, make_files("sm_80"))
    assert cli("verify", wheel).code == 3


def run_doctor(cli, file, *arguments):
    """Return each machine's verdict, and whether its installer refuses."""
    fleet = ["--machine=V100:535", "--machine=H100:550", "--machine=H100:535"]
    result = cli("doctor", "--lock", file, *fleet, "--json", *arguments)
    assert "machines" in result.json, result.out
    return [(entry["verdict"], bool(entry["refusal"])) for entry in result.json["machines"]]


def test_a_pylock_selects_a_variant_for_each_machine(cli, index):
    wheels = ", ".join(f'{{path = "{path}"}}' for path in index.glob("ops/ops-2.0-*.whl"))
    lines = ['lock-version = "1.0"', "[[packages]]", 'name = "ops"', 'version = "2.0"']
    lines += [f"wheels = [{wheels}]", "[packages.variants-json]"]
    lines += ['"$schema" = "https://variants-schema.wheelnext.dev/peps/825/v0.1.1.json"']
    lines += ['default-priorities.namespace = ["nvidia"]']
    lines += [
        f"variants.{label}.nvidia.{feature} = {json.dumps(values)}"
        for label, properties in VARIANTS.items()
        for feature, values in properties["nvidia"].items()
    ]
    Path("pylock.toml").write_text("\n".join(lines))
    assert run_doctor(cli, "pylock.toml") == [("pass", False), ("pass", False), ("blocked", True)]


def test_requirements_select_variants_only_on_request(cli, index):
    Path("requirements.txt").write_text(f"--index-url {index.as_uri()}\nops\n")
    assert run_doctor(cli, "requirements.txt") == [("pass", False), *[("blocked", False)] * 2]
    results = run_doctor(cli, "requirements.txt", "--wheel-variants")
    assert results == [("pass", False), ("pass", False), ("blocked", False)]
    Path("requirements.txt").write_text(f"--index-url {index.as_uri()}\nops>=2\n")
    assert run_doctor(cli, "requirements.txt", "--wheel-variants")[2] == ("blocked", True)


def test_pin_offers_the_variant_that_uv_selects(cli, index):
    argv = ["pin", "ops", "--index-url", index.as_uri(), "--machine", "A100:550"]
    assert cli(*argv).code == 1  # pip sees only release 1.0
    output = cli(*argv, "--wheel-variants").out
    assert "-hopper.whl" in output and "uv pip install --preview-features wheel-variants" in output
    assert cli(*argv, "--wheel-variants", "--machine", "V100:535").code == 2


def test_audit_does_not_compare_different_variants(cli, index):
    result = cli("audit", index.as_uri(), "ops", "--kind", "pip", "--json")
    assert result.code == 0, result.out
    assert len(result.json["packages"][0]["builds"]) == 3
