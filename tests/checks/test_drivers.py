import pytest

from cudagate.binary.records import Binary, BinaryFormat, Compression, DynamicLinkInfo
from support.fixtures.inventories import (
    get_findings,
    get_severities,
    make_binary,
    make_binary_inventory,
    make_conda_inventory,
    make_fatbin_record,
    make_target,
    make_wheel_inventory,
    verify_inventory,
)

CHECK = "driver-floor"


@pytest.mark.parametrize(
    ("binary", "gpu", "driver"),
    [
        (make_binary(make_fatbin_record("70", cuda="10.2")), "70", "440.33"),
        (make_binary(make_fatbin_record("70", cuda="9.0")), "75", "410.48"),
        (make_binary(make_fatbin_record("70 c70", cuda="11.8")), "70", "450.80.02"),
        (make_binary(make_fatbin_record("70 c70", cuda="11.8")), "80", "520.61.05"),
        (
            make_binary(make_fatbin_record("80", cuda="12.9", compression=Compression.ZSTD)),
            "80",
            "550.54.14",
        ),
        (
            make_binary(make_fatbin_record("70", cuda="10.0"), needed=("libcudart.so.12",)),
            "70",
            "525.60.13",
        ),
        (
            make_binary(
                make_fatbin_record("70", cuda="10.0"), make_fatbin_record("70", cuda="11.8")
            ),
            "70",
            "450.80.02",
        ),
    ],
)
def test_the_minimum_driver_is_derived_from_the_binary_and_gpu(binary, gpu, driver):
    assert list(
        map(str, verify_inventory(make_binary_inventory(binary), gpu).min_driver.values())
    ) == [driver]


def test_ptx_newer_than_the_driver_blocks_only_the_gpu_that_requires_it():
    [error] = get_findings(
        make_binary_inventory(make_binary(make_fatbin_record("80 c80", cuda="12.8"))),
        CHECK,
        make_target("80,90", "535"),
    )
    assert (list(map(str, error.archs)), error.severity) == (["sm_90"], "error")
    assert "222" in error.symptom


def test_compression_can_require_a_newer_driver_than_the_cubin():
    inventory = make_binary_inventory(
        make_binary(make_fatbin_record("80", cuda="12.8", compression=Compression.ZSTD))
    )
    assert "zstd" in get_findings(inventory, CHECK, make_target("80", "535.54.03"))[0].message
    assert get_findings(inventory, CHECK, make_target("80", "550")) == []


def test_a_minimum_driver_above_the_gpus_last_driver_is_reported():
    inventory = make_binary_inventory(make_binary(make_fatbin_record("c35 70", cuda="11.8")))
    [finding] = get_findings(inventory, CHECK, "35")
    assert finding.code == "past-last"
    assert "470" in finding.message
    assert get_severities(inventory, CHECK, "35") == ["error"]
    assert get_severities(inventory, CHECK) == ["note"]


@pytest.mark.parametrize(("gpu", "driver"), [("90", "470"), ("35", "535")])
def test_a_driver_that_does_not_support_the_target_gpu_is_an_error(gpu, driver):
    assert get_severities(
        make_binary_inventory(make_binary(make_fatbin_record("35 90"))),
        CHECK,
        make_target(gpu, driver),
    ) == ["error"]


@pytest.mark.parametrize(("driver", "expected"), [("440", ["error"]), ("470", ["warning"])])
def test_a_driver_without_archs_is_checked_on_the_gpus_that_it_supports(driver, expected):
    inventory = make_binary_inventory(make_binary(make_fatbin_record("70 90 c70")))
    assert get_severities(inventory, CHECK, make_target(driver=driver)) == expected


@pytest.mark.parametrize(
    ("constraint", "expected"), [("__cuda >=10.2", ["error"]), ("__cuda >=11", []), ("__cuda", [])]
)
def test_the_declared_cuda_is_compared_by_release(constraint, expected):
    assert (
        get_severities(
            make_conda_inventory(make_binary(make_fatbin_record("70")), constrains=(constraint,)),
            CHECK,
        )
        == expected
    )


def test_with_no_cuda_declared_the_toolkits_own_constraint_only_warns():
    assert get_severities(
        make_conda_inventory(make_binary(make_fatbin_record("70")), depends=("cudatoolkit 10.2",)),
        CHECK,
    ) == ["warning"]
    assert (
        get_severities(
            make_conda_inventory(
                make_binary(make_fatbin_record("70")), depends=("cudatoolkit 11.8",)
            ),
            CHECK,
        )
        == []
    )


def test_the_disputed_minimum_driver_of_cuda_9_1_only_warns():
    inventory = make_binary_inventory(make_binary(make_fatbin_record("70", cuda="9.1")))
    assert get_severities(inventory, CHECK, make_target("70", "387.34")) == ["warning"]


def test_a_toolkit_newer_than_the_tables_has_no_minimum_driver():
    result = verify_inventory(
        make_binary_inventory(make_binary(make_fatbin_record("90", cuda="19.0"))), "90"
    )
    assert result.min_driver == {}
    assert any(skipped_check.check == CHECK for skipped_check in result.not_checked)


def test_a_ptx_only_engine_bundled_with_nvidia_cubins_only_warns():
    core_library = make_binary(make_fatbin_record("75", cuda="12.0"), path="lib/libcudnn_ops.so.9")
    for name, expected in (("libcudnn_engines.so.9", ["warning"]), ("libops.so", ["error"])):
        package = make_wheel_inventory(
            core_library, make_binary(make_fatbin_record("c75", cuda="12.8"), path=f"lib/{name}")
        )
        assert get_severities(package, "driver-floor", make_target("75", "535")) == expected


def make_dll_inventory(*fatbins):
    return make_binary_inventory(
        Binary("ops.dll", BinaryFormat.PE, fatbins=fatbins, windows=DynamicLinkInfo())
    )


@pytest.mark.parametrize(
    ("device_code", "gpu", "driver"),
    [
        (make_fatbin_record("75", cuda="11.8"), "75", "452.39"),
        (make_fatbin_record("80", cuda="12.4"), "80", "528.33"),
        (make_fatbin_record("90", cuda="11.8"), "90", "520.06"),
        (
            make_fatbin_record("c35", cuda="11.4"),
            "35",
            "471.11",
        ),  # still in Kepler's last driver branch
        (make_fatbin_record("80", cuda="13.0"), "80", "580"),
    ],
)
def test_windows_has_separate_driver_versions(device_code, gpu, driver):
    assert list(
        map(str, verify_inventory(make_dll_inventory(device_code), gpu).min_driver.values())
    ) == [driver]
    assert get_findings(make_dll_inventory(device_code), CHECK, make_target(gpu, driver)) == []


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        *(("526.47", ["error"]), ("527.41", ["warning"])),
        *(("525", []), ("520", ["error"])),
        *(("525.60.13", []), ("520.61.05", ["error"])),  # Linux driver versions
    ],
)
def test_a_cuda_12_dll_is_checked_against_the_driver_version(driver, expected):
    assert (
        get_severities(
            make_dll_inventory(make_fatbin_record("80", cuda="12.4")),
            CHECK,
            make_target("80", driver),
        )
        == expected
    )
