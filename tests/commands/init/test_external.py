"""`init` on a project with an external build system."""

import pytest

from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan
from support.fixtures.demo_package import PASSING_TEST, build_package_files, write_files
from support.fixtures.external_packages import (
    ARM,
    LINUX,
    build_cpu_library,
    build_kernel_library,
    make_external_wheel,
    set_aarch64_machine,
)
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import INITIAL_CACHE_HOME

FEEDSTOCK_BUILD = """
    export TORCH_CUDA_ARCH_LIST="7.5"
    if [[ ${cuda_compiler_version} == 12.* ]]; then
      export TORCH_CUDA_ARCH_LIST="7.0;$TORCH_CUDA_ARCH_LIST"
    elif [[ "$cuda_compiler_version" == "11.8" ]]; then
      export TORCH_CUDA_ARCH_LIST="3.5"
    else
      export TORCH_CUDA_ARCH_LIST="12.0+PTX"
    fi
"""
RECIPES = {
    "meta.yaml": """
        {% set name = "My_Ops" %}
        {% set version = "1.10" %}
        package:
          name: {{ name|lower }}
          version: {{ version }}  # as tagged
    """,
    "recipe.yaml": """
        context:
          version: "1.10"

        package:
          name: my_ops
          version: ${{ version }}
    """,
}


def get_archs_by_cell(directory):
    plan = make_plan(load_matrix(directory / "matrix.yaml"))
    return {cell.id: " ".join(str(arch.number) for arch in cell.archs) for cell in plan.cells}


@pytest.mark.network
@pytest.mark.toolchain
def test_cells_inferred_from_a_dist_directory_pass_verify(tmp_path, cli):
    dist = tmp_path / "dist"
    make_external_wheel(
        dist, build_kernel_library("11.8", ("sm_70",)), name="demo-cu11", tag=f"cp310-cp310-{LINUX}"
    )
    make_external_wheel(dist, name="demo-cu12", tag=f"cp310-abi3-{LINUX}")
    make_external_wheel(
        dist,
        set_aarch64_machine(build_kernel_library(archs=("sm_90",))),
        name="demo-cu12",
        tag=f"cp312-cp312-{ARM}",
    )
    make_external_wheel(dist, build_cpu_library(), tag=f"cp312-cp312-{LINUX}")
    assert cli("init", dist, "--json").json["kind"] == "dist"
    assert get_archs_by_cell(tmp_path) == {
        "cuda118_py310": "70 75",
        "cuda129_py310": "75 90",
        "cuda129_py312": "75 90",
        "cpu_py312": "",
        "cuda129_py312_aarch64": "90",
    }
    assert cli("verify", "--matrix", tmp_path / "matrix.yaml").code == 0
    assert cli("init", tmp_path).code == 2


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("test_files", [{}, {"tests/test_demo.py": PASSING_TEST}])
def test_the_written_policy_blocks_every_platform_that_has_no_results(tmp_path, cli, test_files):
    make_external_wheel(tmp_path / "dist")
    make_external_wheel(
        tmp_path / "dist", set_aarch64_machine(build_kernel_library()), tag=f"cp312-cp312-{ARM}"
    )
    write_files(tmp_path, test_files)
    assert "gate.untested" in cli("init", tmp_path).out
    assert load_matrix(tmp_path / "matrix.yaml").gate.untested == ()
    gate = cli("gate", "--matrix", tmp_path / "matrix.yaml", "--json")
    assert (gate.code, [block["rule"] for block in gate.json["blocks"]]) == (1, ["evidence"] * 2)


@pytest.mark.network
@pytest.mark.toolchain
def test_a_cell_is_created_for_a_cuda_minor_newer_than_the_tables(tmp_path, cli):
    make_external_wheel(tmp_path / "dist", build_kernel_library("13.0"), version="1.0+cu139")
    assert cli("init", tmp_path).code == 0
    assert list(get_archs_by_cell(tmp_path)) == ["cuda139_py312"]


@pytest.mark.network
@pytest.mark.toolchain
def test_an_arch_missing_from_one_library_is_declared_and_reported(tmp_path, cli):
    make_external_wheel(
        tmp_path / "dist",
        {"liba.so": build_kernel_library(), "libb.so": build_kernel_library(archs=("sm_75",))},
    )
    cli("init", tmp_path)
    run = cli("verify", "--matrix", tmp_path / "matrix.yaml")
    assert run.code == 1 and "libb.so has no image" in run.out


@pytest.mark.parametrize("recipe", RECIPES)
def test_variants_and_archs_per_cuda_are_inferred_from_a_feedstock(tmp_path, cli, recipe):
    variants = [("linux-64", cuda_version) for cuda_version in ("'12.9'", "13.0", "None")]
    variants += [("win-64", "12.9"), ("osx-64", "None")]
    files = {
        f".ci_support/{number}.yaml": f"target_platform: [{platform}]\r\n"
        f"cuda_compiler_version:\r\n- {cuda}\r\npython:\r\n- 3.10.* *_cpython\r\n"
        for number, (platform, cuda) in enumerate(variants)
    }
    files |= {f"recipe/{recipe}": RECIPES[recipe], "recipe/build.sh": FEEDSTOCK_BUILD}
    write_files(tmp_path, files)
    assert cli("init", tmp_path, "--json").json["kind"] == "feedstock"
    package = load_matrix(tmp_path / "matrix.yaml").package
    assert (package.name, package.version) == ("my_ops", "1.10")
    assert get_archs_by_cell(tmp_path) == {
        "cuda129_py310": "70 75",
        "cuda130_py310": "120 121",
        "cpu_py310": "",
        "cuda129_py310_win64": "70 75",
    }


def test_cells_are_inferred_from_cibuildwheel_selectors(tmp_path, cli):
    pyproject = """
        [build-system]
        build-backend = "setuptools.build_meta"
        [project]
        name = "my-ops"
        version = "2.0"
        requires-python = ">=3.11"
        [tool.cibuildwheel]
        build = "cp3{10,11,12}-*"
        skip = ["*musllinux*", "cp311-win*"]
        [tool.cibuildwheel.linux]
        before-all = "bash {project}/ci/cuda.sh"
        environment = "FORCE_CUDA=1 TORCH_CUDA_ARCH_LIST='7.5 9.0'"
        [tool.cibuildwheel.windows]
        environment = { CUDA_PATH = "C:/Toolkit/CUDA/v12.8", CUDAARCHS = "89-real" }
    """
    write_files(tmp_path, {"pyproject.toml": pyproject, "ci/cuda.sh": "yum install cuda-nvcc-12-6"})
    assert cli("init", tmp_path, "--json").json["kind"] == "cibuildwheel"
    expected = {"cuda126_py311": "75 90", "cuda126_py312": "75 90", "cuda128_py312_win64": "89"}
    assert get_archs_by_cell(tmp_path) == expected
    assert cli("init", tmp_path, "--force", "--builder", "conda-build").code == 0
    assert not load_matrix(tmp_path / "matrix.yaml").is_external


def test_guesses_are_reported_and_an_empty_project_is_an_error(tmp_path, cli):
    run = cli("init", tmp_path, "--builder", "external")
    assert run.code == 2 and "no CUDA package in dist/" in run.err
    write_files(tmp_path, {"cibuildwheel.toml": "[tool.cibuildwheel]\nbuild = 'cp315-*'\n"})
    out = cli("init", tmp_path).out
    assert "`cuda` is a guess" in out and "`archs` is a guess" in out
    assert list(get_archs_by_cell(tmp_path)) == ["cuda129_py315"]


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.slow
def test_real_wheels_pass_init_run_and_pin(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", INITIAL_CACHE_HOME)  # reuse the cached Python and gcc
    tag, matrix = f"cp313-abi3-{LINUX}", tmp_path / "matrix.yaml"
    make_wheel(tmp_path / "dist/gpu", build_package_files(("sm_75", "compute_75")), tag=tag)
    make_wheel(tmp_path / "dist/cpu", {"demo/__init__.py": ""}, version="1.0+cpu", tag=tag)
    write_files(tmp_path, {"tests/test_demo.py": PASSING_TEST})
    cli("init", tmp_path)
    lines = matrix.read_text().splitlines()
    matrix.write_text("\n".join("  12.9: sm_75" if "+PTX," in line else line for line in lines))
    run = cli("run", "--matrix", matrix)
    assert run.code == 0, run.out
    assert "+cpu-cp313-abi3-manylinux_2_28_x86_64.whl installs and imports" in run.out
    result = cli("pin", "demo", "--ledger", tmp_path / "release", "--gpu", "T4", "--json").json
    assert (result["spec"], result["evidence"]) == ("demo===1.0", "emulated")  # not 1.0+cpu
