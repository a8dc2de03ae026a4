import pytest

from support.fixtures.channels import build_ops_library
from support.fixtures.device_code import build_library, compile_cuda, make_cubin, make_fatbin
from support.fixtures.packages import make_wheel

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.fixture
def run_diff(cli, tmp_path):
    """Return a function that runs `diff` on two wheels.

    `old_content` and `new_content` are each a library or a dict of wheel members.
    """

    def diff_wheels(old_content, new_content, *arguments, tags=("linux_x86_64", "linux_x86_64")):
        wheels = [
            make_wheel(
                tmp_path,
                content if isinstance(content, dict) else {"ops/libops.so": content},
                version=version,
                tag=f"py3-none-{tag}",
            )
            for content, version, tag in zip((old_content, new_content), "12", tags, strict=True)
        ]
        return cli("diff", *wheels, *arguments)

    return diff_wheels


def get_changes(run, effect="lost"):
    return [
        (change["kind"], change["archs"], change["old"], change["new"])
        for change in run.json[effect]
    ]


def test_an_identical_build_has_no_regression(run_diff):
    run = run_diff(
        build_ops_library("sm_35", "compute_35"), build_ops_library("sm_35", "compute_35"), "--json"
    )
    assert (run.code, run.json["lost"], run.json["gained"]) == (0, [], [])


def test_removed_and_added_archs_and_code_sizes_are_reported(run_diff):
    old_library, new_library = (
        build_ops_library("sm_35", "sm_70"),
        build_ops_library("sm_37", "sm_70", "sm_90"),
    )
    run = run_diff(old_library, new_library, "--json")
    assert run.code == 1
    assert get_changes(run) == [("gpus", ["sm_35"], "native", "none")]
    assert get_changes(run, "gained") == [("gpus", ["sm_90"], "none", "native")]
    assert list(run.json["old"]["sizes"]) == ["sm_35", "sm_70"]
    assert run.json["old"]["sizes"]["sm_70"] == run.json["new"]["sizes"]["sm_70"] > 0
    assert "sm_35 (Tesla K40): native → none" in run_diff(old_library, new_library).out
    assert run_diff(old_library, new_library, "--arch", "sm_70").code == 0
    assert run_diff(old_library, new_library, "--allow", "gpus").code == 0


def test_jit_instead_of_a_cubin_is_a_regression_but_a_compatible_cubin_is_not(run_diff):
    old_library = build_ops_library("sm_60", "sm_61", "sm_70", "compute_60")
    run = run_diff(
        old_library, build_ops_library("sm_60", "compute_60"), "--json", "--arch", "6.1;7.0"
    )
    assert get_changes(run) == [("gpus", ["sm_70"], "native", "jit")]
    assert get_changes(run, "changed") == [("gpus", ["sm_61"], "native", "compatible")]


def test_removed_ptx_and_a_higher_minimum_driver_are_regressions(run_diff):
    old_library = build_ops_library("sm_70", "compute_70", toolkit="10.2")
    run = run_diff(
        old_library, build_ops_library("sm_70", toolkit="12.4"), "--json", "--arch", "7.0"
    )
    assert get_changes(run) == [
        ("ptx", [], "compute_70", None),
        ("drivers", ["sm_70"], "440.33", "525.60.13"),
    ]


def test_diff_lists_the_kernels_of_a_stale_object(run_diff):
    def make_library(*archs):
        sum_fatbin = make_fatbin(*(make_cubin(arch, ["_Z3sumPf"]) for arch in archs))
        return build_library(
            make_fatbin(make_cubin("sm_52", ["crop"]), make_cubin("sm_61", ["crop"])), sum_fatbin
        )

    regressions = run_diff(make_library("sm_52", "sm_61"), make_library("sm_52"), "--json").json[
        "lost"
    ]
    assert [(change["new"], change["archs"], change["kernels"]) for change in regressions] == [
        ("partial", ["sm_61"], []),
        (None, ["sm_61"], ["sum(float*)"]),
    ]


def test_a_removed_kernel_is_a_regression_but_an_anonymous_namespace_change_is_not(run_diff):
    anonymous_kernel = (
        "namespace { __global__ void hidden(float *x) { *x = 1; } } void *use = (void *)hidden;"
    )
    removed_kernel = "__global__ void gone(float *x) { *x = 2; }"
    run = run_diff(
        compile_cuda(sources={"a.cu": anonymous_kernel + removed_kernel}),
        compile_cuda(sources={"b.cu": anonymous_kernel}),
        "--json",
    )
    assert [change["kernels"] for change in run.json["lost"]] == [["gone(float*)"]]
    assert run.json["gained"] == []


def test_a_removed_instantiation_is_a_regression_but_new_parameters_are_not(run_diff):
    old_library = build_ops_library("sm_70", kernels=("_Z3sumIfEvPT_", "_Z3sumIdEvPT_"))
    assert (
        run_diff(
            old_library, build_ops_library("sm_70", kernels=("_Z3sumIfEvPT_i", "_Z3sumIdEvPT_i"))
        ).code
        == 0
    )
    assert run_diff(old_library, build_ops_library("sm_70", kernels=("_Z3sumIfEvPT_i",))).code == 1


def test_a_binary_with_fewer_archs_does_not_hide_a_regression(run_diff):
    hopper_files = {"ops/hopper.so": build_ops_library("sm_90", kernels=("fast",))}
    old_files = {
        **hopper_files,
        "ops/_C.cpython-37m-x86_64-linux-gnu.so": build_ops_library("sm_75", "sm_90"),
    }
    new_files = {
        **hopper_files,
        "ops/_C.cpython-38-x86_64-linux-gnu.so": build_ops_library("sm_90"),
    }
    assert get_changes(run_diff(old_files, new_files, "--json")) == [
        ("gpus", ["sm_75"], "native", "none")
    ]
    assert run_diff(old_files, new_files, "--binary", "hopper.so").code == 0


def test_the_minimum_glibc_is_derived_from_symbols_and_tags(run_diff):
    baseline = build_ops_library("sm_70")
    memcpy_source = "void *memcpy(); void copy(void *a, void *b, long n) { memcpy(a, b, n); }"
    run = run_diff(baseline, build_ops_library("sm_70", source=memcpy_source), "--json")
    assert run.code == 0  # 2.14 is below the baseline, 2.17
    run = run_diff(
        baseline, baseline, "--json", tags=("manylinux2014_x86_64", "manylinux_2_28_x86_64")
    )
    assert get_changes(run) == [("glibc", [], "2.17", "2.28")]


def test_a_cpu_build_is_a_regression_and_two_cpu_builds_cannot_be_compared(run_diff):
    assert run_diff(build_ops_library("sm_70"), build_ops_library()).code == 1
    assert run_diff(build_ops_library(), build_ops_library()).code == 3


def test_a_kernel_removed_from_older_archs_is_a_regression(run_diff):
    def make_library(turing_kernels, hopper_kernels):
        return build_library(
            make_fatbin(make_cubin("sm_75", turing_kernels), make_cubin("sm_90", hopper_kernels))
        )

    all_kernels = ("scale", "sum")
    guarded_library = make_library(("scale",), all_kernels)
    run = run_diff(
        make_library(all_kernels, all_kernels), guarded_library, "--arch", "7.5", "--json"
    )
    assert run.code == 1
    assert [(change["kind"], change["archs"]) for change in run.json["lost"]] == [
        ("kernels", ["sm_75"])
    ]
    assert run_diff(guarded_library, guarded_library).code == 0
    assert run_diff(make_library(("scale",), ("scale",)), guarded_library).code == 0
