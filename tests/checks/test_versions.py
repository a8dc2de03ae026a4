from dataclasses import replace

import pytest

from cudagate.analysis.target import DeclaredTarget
from cudagate.binary.records import CudnnBuild
from cudagate.checks.context import Options
from cudagate.commands.verify import verify_artifacts
from cudagate.packages.metadata import parse_label
from support.fixtures.inventories import (
    V,
    get_findings,
    get_severities,
    make_binary,
    make_cell_target,
    make_conda_inventory,
    make_fatbin_record,
    make_manifest,
    make_wheel_inventory,
    verify_inventory,
)


@pytest.mark.parametrize(
    ("name", "variant", "cuda", "cudnn"),
    [
        ("a", "cuda102_cudnn76_py37_h1a2b3c4_0", "10.2", "7.6"),
        ("a", "cuda118hf323835_0_cuda", "11.8", None),
        ("a", "py37cuda102h83dce31_1_cuda", "10.2", None),
        ("a", "py3.7_cuda10.1.243_cudnn7.6.3_0", "10.1", "7.6"),
        ("a", "cuda129_cudnn910_py312_h0_0", "12.9", "9.10"),
        ("a", "cu92", "9.2", None),
        ("a", "cu102.cudnn76", "10.2", "7.6"),
        ("caffe2-cuda9.0-cudnn7", "py27_2018.05.14", "9.0", "7"),
        ("cupy-cuda80", "", "8.0", None),
        ("cupy-cuda12x", "", "12", None),
        ("nvidia-cublas-cu13", "", "13", None),
        ("icu75", "hcu1_0", None, None),
        ("a", "cpu_py37h1234567_0", None, None),
    ],
)
def test_cuda_and_cudnn_versions_are_parsed_from_labels(name, variant, cuda, cudnn):
    label = parse_label(name, variant)
    assert (label.cuda and str(label.cuda), label.cudnn and str(label.cudnn)) == (cuda, cudnn)


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        (make_conda_inventory(make_binary(), build="cuda112_0"), ["error"]),
        (make_conda_inventory(make_binary(), name="demo-gpu"), ["error"]),
        (make_wheel_inventory(version="1.0+cu118"), ["error"]),
        (
            make_conda_inventory(
                make_binary(needed=("libtorch.so",)), build="cuda120_0", depends=("pytorch",)
            ),
            ["error"],
        ),
        (
            make_conda_inventory(
                make_binary(needed=("libfaiss.so",)), build="cuda120_0", depends=("libfaiss",)
            ),
            ["note"],
        ),
        (
            make_wheel_inventory(make_binary(), name="demo-cu12", requires=["libdemo-cu12"]),
            ["note"],
        ),
        (make_wheel_inventory(name="dask-cuda"), ["note"]),
        (make_conda_inventory(make_binary(), build="cpu_0"), []),
        (
            make_conda_inventory(make_binary(needed=("libcudart.so.12",)), build="cuda120_0"),
            ["warning"],
        ),
        (
            make_conda_inventory(make_binary(needed=("libnvrtc.so.12",)), build="cuda120_0"),
            ["note"],
        ),
        (make_conda_inventory(build="cuda120_0", depends=("libdemo 1.0 cuda120_0",)), ["note"]),
    ],
)
def test_a_cuda_label_with_no_device_code_is_reported(package, expected):
    assert get_severities(package, "device-code") == expected


@pytest.mark.parametrize(
    ("soname", "build", "depends", "is_valid"),
    [
        ("libcudart.so.10.0", "0", ["cudatoolkit >=10.0"], False),
        ("libcudart.so.10.0", "0", ["cudatoolkit"], False),
        ("libcudart.so.10.0", "cuda100_0", ["cudatoolkit >=10.0.130,<10.1.0a0"], True),
        ("libcudart.so.10.2", "cuda102_0", ["cudatoolkit 10.2|10.2.*"], True),
        ("libcudart.so.10.2", "cuda102_0", ["cudatoolkit==10.2.89=h713d32c_11"], True),
        ("libcudart.so.10.0", "cuda102_0", [], False),
        ("libc.so.6", "cuda102_0", ["cudatoolkit 10.1.*"], False),
        ("libcudart.so.11.0", "cuda112_0", ["cudatoolkit >=11.2"], True),
        ("libnvrtc.so.11.1", "cuda111_0", ["cudatoolkit >=11.1,<12"], False),
        ("libcudart.so.12", "0", ["cudatoolkit"], False),
        ("libcublas.so.12", "cuda120_0", ["libcublas >=12.0.1,<13.0a0", "cuda-version >=12"], True),
        ("libcublas.so.12", "cuda120_0", ["libcublas", "cuda-version >=12,<13"], True),
        ("libcublas.so.12", "cuda120_0", ["libcublas"], False),
        ("libcufft.so.11", "cuda126_0", ["libcufft >=11.3,<12"], True),
        ("libcurand.so.10", "cuda130_0", ["libcurand"], True),
    ],
)
def test_conda_cuda_requirements_must_match_the_linked_soname(soname, build, depends, is_valid):
    package = make_conda_inventory(
        make_binary(needed=(soname,)), build=build, depends=tuple(depends)
    )
    assert set(get_severities(package, "cuda-version")) == (set() if is_valid else {"error"})


@pytest.mark.parametrize(("major", "expected"), [(12, []), (11, ["error"])])
def test_wheel_cuda_requirements_must_match_the_linked_soname(major, expected):
    package = make_wheel_inventory(
        make_binary(needed=("libcublas.so.12",)), requires=[f"nvidia-cublas-cu{major}"]
    )
    assert get_severities(package, "cuda-version") == expected


@pytest.mark.parametrize(("targets", "expected_with_manifest"), [("80", []), ("c80", ["warning"])])
def test_code_from_a_newer_cuda_than_the_label_is_reported(targets, expected_with_manifest):
    newer_fatbin, label = make_fatbin_record(targets, cuda="12.4"), {"version": "1.0+cu118"}
    assert get_severities(
        make_wheel_inventory(make_binary(newer_fatbin), **label), "cuda-version"
    ) == ["error"]
    assert get_severities(
        make_wheel_inventory(make_binary(newer_fatbin, make_fatbin_record("80")), **label),
        "cuda-version",
    ) == ["warning"]
    package_with_manifest = make_wheel_inventory(
        make_binary(newer_fatbin), manifest=make_manifest(cuda="11.8"), **label
    )
    assert get_severities(package_with_manifest, "cuda-version", "80") == expected_with_manifest


@pytest.mark.parametrize(
    ("metadata_label", "file_name_label", "expected"),
    [("", "+cu118", ["error"]), ("", "+cu124torch2.4", []), ("+cu118", "+cu124", ["error"])],
)
def test_a_renamed_wheel_is_checked_against_its_file_name(
    metadata_label, file_name_label, expected
):
    package = make_wheel_inventory(
        make_binary(needed=("libcudart.so.12",)), version=f"1.0{metadata_label}"
    )
    renamed_package = replace(package, file=f"demo-1.0{file_name_label}-py3-none-linux_x86_64.whl")
    assert get_severities(renamed_package, "cuda-version") == expected


def test_a_build_number_is_not_a_cuda_version():
    label = verify_inventory(make_conda_inventory(build="h1a2b3c4_cuda_10", build_number=10)).label
    assert (label.is_cuda, label.cuda) == (True, None)


def test_builds_for_two_cuda_versions_under_one_file_name_are_both_blocked():
    wheels = [
        make_wheel_inventory(
            make_binary(make_fatbin_record("60 c60"), needed=(f"libcudart.so.{v}",))
        )
        for v in ("8.0", "9.0")
    ]
    for pair, verdict in ((wheels, "blocked"), (wheels[:1] * 2, "pass")):
        results = verify_artifacts(pair, lambda _: DeclaredTarget(), Options())
        assert [result.verdict for result in results] == [verdict] * 2


CUDNN_DEPENDENT = make_binary(
    make_fatbin_record("70 75 c75", cuda="10.2"), needed=("libcudnn.so.7",)
)


def make_cudnn_binary(version, cuda=None, path="lib/libcudnn.so.7"):
    return make_binary(path=path, cudnn=CudnnBuild(V(version), cuda and V(cuda)))


@pytest.mark.parametrize(
    ("header_version", "pin", "is_valid"),
    [
        ("7.6.5", "cudnn 7.6.5.32", True),
        ("7.6.5", "cudnn >=7.6.0,<8.0a0", True),
        ("7.6.5", "cudnn >=7.1,<8", False),
        ("7.6.5", "cudnn >=7.6", False),
        ("7.6.5", "cudnn", False),
        ("7.1.3", "cudnn 7.6.*", False),
        ("6.0.21", "cudnn 7.6.*", False),
    ],
)
def test_the_cudnn_pin_must_match_the_header_version(header_version, pin, is_valid):
    package = make_conda_inventory(
        CUDNN_DEPENDENT, depends=(pin,), manifest=make_manifest(cudnn="7.6", header=header_version)
    )
    assert set(get_severities(package, "cudnn-version")) == (set() if is_valid else {"error"})


def test_the_header_of_a_third_party_package_comes_from_its_recipe():
    dependent = make_binary(needed=("libcudnn.so.9",))
    package = make_conda_inventory(
        dependent, depends=("cudnn >=9.1,<10",), host_packages=("cudnn 9.10.1.4 h0_0",)
    )
    assert "9.10.1" in get_findings(package, "cudnn-version")[0].message


def test_a_bundled_cudnn_older_than_the_header_is_reported():
    package = make_wheel_inventory(
        CUDNN_DEPENDENT, make_cudnn_binary("7.1.3"), manifest=make_manifest(header="7.6.5")
    )
    finding = get_findings(package, "cudnn-version")[0]
    assert finding.code == "carries-older"
    assert "7.1.3" in finding.message


def test_two_bundled_cudnns_must_have_the_same_version():
    def make_wheel_with_second_cudnn(version):
        return make_wheel_inventory(
            make_cudnn_binary("7.6.5"), make_cudnn_binary(version, path="lib/libother.so")
        )

    assert get_severities(make_wheel_with_second_cudnn("7.1.3"), "cudnn-version") == ["error"]
    assert get_severities(make_wheel_with_second_cudnn("7.6.5"), "cudnn-version") == []


def test_an_unreadable_cudnn_version_is_not_checked_unless_the_file_name_has_it():
    def get_skipped_checks(path):
        result = verify_inventory(
            make_wheel_inventory(make_binary(path=path, cudnn=CudnnBuild(None)))
        )
        return {skipped_check.check for skipped_check in result.not_checked if skipped_check.binary}

    assert get_skipped_checks("libcudnn.so.9") == {"cudnn-version", "cudnn-arch"}
    assert get_skipped_checks("libcudnn-74a4c495.so.9.1.0") == set()


def test_the_binary_takes_precedence_over_the_manifest():
    dependent = make_binary(make_fatbin_record("70 75 c75"), needed=("libcudnn.so.8",))
    package = make_wheel_inventory(dependent, manifest=make_manifest(cudnn="7.6", header="7.6.5"))
    assert get_severities(package, "cudnn-version", make_cell_target("70,75", cudnn=V("7.6"))) == [
        "error"
    ]


@pytest.mark.parametrize(("cuda", "expected"), [("9.0", ["error"]), ("10.0", [])])
def test_a_cudnn_for_cuda_9_does_not_support_turing(cuda, expected):
    assert (
        get_severities(
            make_wheel_inventory(CUDNN_DEPENDENT, make_cudnn_binary("7.4.2", cuda)),
            "cudnn-arch",
            "75",
        )
        == expected
    )


@pytest.mark.parametrize(("pin", "expected"), [(">=9.1,<10", ["error"]), (">=9.1,<9.11", [])])
def test_a_range_that_allows_a_cudnn_without_volta_support_is_an_error(pin, expected):
    dependent = make_binary(make_fatbin_record("70 c70"), needed=("libcudnn.so.9",))
    package = make_conda_inventory(dependent, build="cuda126_0", depends=(f"cudnn {pin}",))
    assert get_severities(package, "cudnn-arch", "70") == expected


def test_a_declared_cudnn_that_nothing_calls_only_warns():
    package = make_conda_inventory(
        make_binary(make_fatbin_record("70 c70")), depends=("cudnn 7.6.*",)
    )
    assert get_severities(package, "cudnn-arch", "80") == ["warning"]


@pytest.mark.parametrize(("pin", "expected"), [("torch>=2.10", ["warning"]), ("torch==2.10.*", [])])
def test_a_cuda_library_provided_by_an_unpinned_torch_warns(pin, expected):
    package = make_wheel_inventory(make_binary(needed=("libnvrtc.so.12",)), requires=[pin])
    assert get_severities(package, "requirements") == expected


@pytest.mark.parametrize(("build", "expected"), [("", ["warning"]), (" cuda*", [])])
def test_linking_torch_cuda_while_allowing_its_cpu_build_warns(build, expected):
    package = make_conda_inventory(
        make_binary(needed=("libtorch_cuda.so",)), depends=(f"pytorch 2.3.*{build}",)
    )
    assert get_severities(package, "requirements") == expected
