import pytest

from cudagate.cuda import cudnn, drivers
from cudagate.cuda.arch import Arch, cubin_is_disputed_on, cubin_runs_on
from cudagate.cuda.gpus import find_gpu
from cudagate.cuda.libraries import find_cuda_releases
from cudagate.cuda.toolkits import TOOLKITS, find_toolkit
from cudagate.cuda.version import Version
from cudagate.util.errors import UsageError
from support.fixtures.toolchain import run_nvcc

V = Version.parse


def test_versions_compare_numerically_and_preserve_their_text():
    assert V("3.10") > V("3.9") > V("3.1")
    assert V("570.124.06") > V("570.26")
    assert V("9.2") == V("9.2.0")
    assert str(V("450.80.02")) == "450.80.02"
    assert not V("9.10").starts_with(V("9.1"))


def test_toolkit_table_columns_are_monotonic():
    for field in ("version", "driver", "ptx_isa", "newest_gcc"):
        values = [getattr(toolkit, field) for toolkit in TOOLKITS]
        assert values == sorted(values)


@pytest.mark.network
@pytest.mark.toolchain
def test_the_toolkit_table_matches_the_archs_that_nvcc_lists():
    nvcc_archs = {Arch.parse(token) for token in run_nvcc("--list-gpu-code").split()}
    assert {arch.base_arch for arch in nvcc_archs} == {
        arch.base_arch for arch in find_toolkit(V("12.9")).archs
    }


@pytest.mark.parametrize(
    ("cuda", "driver"),
    [("9.2", "396.26"), ("11.0", "450.51.05"), ("11.8", "450.80.02"), ("13.9", "580.65.06")],
)
def test_minimum_driver_for_a_toolkit_version(cuda, driver):
    assert drivers.get_min_driver_for_toolkit(V(cuda)) == V(driver)


def test_versions_newer_than_the_tables_have_only_a_lower_bound():
    assert drivers.get_min_driver_for_toolkit(V("14.0")) == drivers.NEWEST_DRIVER
    assert drivers.get_min_driver_for_ptx(V("12.0")) == drivers.NEWEST_DRIVER
    assert cudnn.cudnn_supports_gpu(V("10.0"), None, Arch(90)) is None


def test_a_driver_between_branches_is_treated_as_the_older_branch():
    assert drivers.get_driver_cuda_version(V("435.21")) == V("10.1")
    assert drivers.driver_supports_gpu(V("470.82.01"), Arch(35))
    assert not drivers.driver_supports_gpu(V("495.29.05"), Arch(35))


@pytest.mark.parametrize(
    ("requested_version", "cuda", "expected_version"),
    [
        ("7", "8.0", "7.2"),
        ("7", "10.2", "7.6"),
        ("7.6", "8.0", None),
        ("7.6.4", "10.2", None),
        ("7.1", "9.2", "7.1"),
        ("9", "11.8", "9.10"),
        ("9.1", "12.4", "9.1"),
        ("9.10", "13.0", None),
        ("8.3", "11.5", "8.3"),
    ],
)
def test_a_cudnn_version_resolves_to_a_build_for_the_cuda_version(
    requested_version, cuda, expected_version
):
    assert cudnn.resolve_cudnn(V(requested_version), V(cuda)) == (
        expected_version and V(expected_version)
    )


@pytest.mark.parametrize(
    ("version", "cuda", "gpu", "is_supported"),
    [
        ("7.4.2", "9.0", 75, False),
        ("7.4.2", "10.0", 75, True),
        ("7.4.2", None, 75, True),
        ("7.6.5", "10.2", 80, False),
        ("8.9.7", "11.8", 35, False),
        ("9.10.2", "12.9", 70, True),
        ("9.11.0", "12.9", 70, False),
        ("9.10.2", "11.8", 120, False),
    ],
)
def test_gpu_support_by_cudnn_version(version, cuda, gpu, is_supported):
    assert cudnn.cudnn_supports_gpu(V(version), cuda and V(cuda), Arch(gpu)) is is_supported


def test_both_cudnn_version_encodings_are_decoded():
    assert [
        str(cudnn.decode_cudnn_version(encoded_version)) for encoded_version in (6021, 7605, 91002)
    ] == [
        "6.0.21",
        "7.6.5",
        "9.10.2",
    ]


@pytest.mark.parametrize(
    ("name", "first_release", "last_release"),
    [
        ("libcudart-f7fdd8d7.so.9.0", "9.0", "9.0"),
        ("libcudart.so.11.0", "11.0", "11.8"),
        ("libcudart-c3a75b33.so.12.8.90", "12.0", "12.9"),
        ("libcublas.so.10", "10.1", "10.2"),
        ("libcublas.so.10.0", "10.0", "10.0"),
        ("libcufft.so.11", "12.0", "12.9"),
    ],
)
def test_a_soname_determines_its_cuda_releases(name, first_release, last_release):
    releases = find_cuda_releases(name)
    assert (releases[0], releases[-1]) == (V(first_release), V(last_release))


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("k40m", 35),
        ("1060", 61),
        ("rtx2080ti", 75),
        ("sm_61", 61),
        ("6.1", 61),
        ("GeForce GTX 1060 6GB", 61),
        ("GeForce GTX TITAN X", 52),
        ("NVIDIA TITAN X (Pascal)", 61),
        ("Tesla V100-SXM2-16GB", 70),
        ("Quadro K2200", 50),
        ("Quadro RTX 3000", 75),
        ("NVIDIA RTX 3000 Ada Generation Laptop GPU", 89),
        ("NVIDIA H100 80GB HBM3", 90),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 89),
        ("NVIDIA GeForce RTX 3060 Laptop GPU", 86),
        ("NVIDIA RTX 6000 Ada Generation", 89),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120),
    ],
)
def test_full_and_abbreviated_gpu_names_resolve_to_their_arch(name, arch):
    assert find_gpu(name).arch == Arch(arch)


@pytest.mark.parametrize(
    ("name", "message_pattern"),
    [
        ("TITAN X", "sm_52.*sm_61"),
        ("RTX 6000", "sm_75.*sm_89.*sm_120"),
        ("RTX 3000", "sm_75.*sm_89"),
        ("", "not a known GPU"),
    ],
)
def test_an_ambiguous_gpu_name_lists_the_choices(name, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        find_gpu(name)


@pytest.mark.parametrize(
    ("query", "name"),
    [("rtx2080ti", "RTX 2080 Ti"), ("4070TiSuper", "RTX 4070 Ti Super"), ("titanv", "TITAN V")],
)
def test_a_gpu_name_preserves_its_model_suffix(query, name):
    assert find_gpu(query).name == name


@pytest.mark.parametrize(
    ("driver", "cuda"),
    [
        *(("580.00", "13.0"), ("540.4.0", "12.6"), ("540.5.0", "12.6"), ("540.3.0", "12.2")),
        *(("581.57", "13.0"), ("576.02", "12.9"), ("551.61", "12.4"), ("520.06", "11.8")),
    ],
)
def test_jetson_and_windows_drivers_support_their_cuda_and_no_later(driver, cuda):
    assert drivers.get_driver_cuda_version(V(driver)) == V(cuda)
    for toolkit in TOOLKITS:
        assert drivers.driver_meets_minimum(V(driver), toolkit.driver) == (
            toolkit.version <= V(cuda)
        )


def test_a_windows_driver_version_belongs_to_the_preceding_branch():
    assert drivers.driver_supports_gpu(V("581.57"), Arch(70))
    assert drivers.driver_supports_gpu(V("475.14"), Arch(35))
    assert not drivers.driver_supports_gpu(V("591.44"), Arch(70))
    assert not drivers.driver_supports_gpu(V("496.13"), Arch(35))


@pytest.mark.parametrize(
    ("name", "arch_number"),
    [
        *(("Orin (nvgpu)", 87), ("Orin", 87), ("NVIDIA Thor", 110), ("Xavier", 72)),
        *(("NVIDIA Tegra X1", 53), ("NVIDIA RTX A1000", 86), ("RTX A1000 6GB Laptop GPU", 86)),
    ],
)
def test_jetson_and_workstation_gpu_names_resolve_to_their_arch(name, arch_number):
    assert find_gpu(name).arch == Arch(arch_number)


def test_only_desktop_ampere_on_an_orin_is_disputed():
    assert not cubin_runs_on(Arch(80), Arch(87))
    assert cubin_is_disputed_on(Arch(80), Arch(87))
    for image, gpu in ((75, 87), (89, 87), (87, 87), (80, 86), (70, 72)):
        assert not cubin_is_disputed_on(Arch(image), Arch(gpu))


@pytest.mark.parametrize(
    ("release", "cuda", "gpu", "runs_by_jit"),
    [
        *(("9.1", "12.4", 120, True), ("9.1", "12.4", 90, False), ("9.7", "12.8", 120, False)),
        *(("9.1", "11.8", 120, False), ("8.9.7", "12.2", 120, False), ("9.11", "12.9", 70, False)),
    ],
)
def test_cudnn_9_for_cuda_12_runs_on_later_gpus(release, cuda, gpu, runs_by_jit):
    assert cudnn.cudnn_runs_by_jit(V(release), V(cuda), Arch(gpu)) == runs_by_jit


@pytest.mark.parametrize(
    ("release", "is_native"), [("9.7", False), ("9.24.1", False), ("9.25", True)]
)
def test_cudnn_has_engines_for_sm_107_from_9_25(release, is_native):
    arguments = (Version.parse(release), None, Arch(107))
    assert cudnn.cudnn_supports_gpu(*arguments) is is_native
    assert cudnn.cudnn_runs_by_jit(*arguments) is not is_native
