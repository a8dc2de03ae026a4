import pytest

from cudagate.cuda.arch import Arch
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan

KERNEL = "__global__ void k() {}\nvoid go() { k<<<1, 1>>>(); }\n"
SCIKIT = """
[build-system]
requires = ["scikit-build-core>=0.10", "pybind11"]
build-backend = "scikit_build_core.build"
[project]
name = "Fast_Ops"
version = "1.10"
dependencies = ["numpy>=1.26", "nvidia-cublas-cu12"]
"""


@pytest.fixture
def run_init(cli, tmp_path):
    def write_and_init(files, *options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return cli("init", tmp_path, *options)

    return write_and_init


def load_plan(directory):
    return make_plan(load_matrix(directory / "matrix.yaml"))


@pytest.mark.parametrize("archs", ["native", "86"])
def test_cmake_native_archs_are_reported_as_unsupported(run_init, archs):
    cmake = f"project(x CUDA)\nset(CMAKE_CUDA_ARCHITECTURES {archs})\n"
    result = run_init({"pyproject.toml": SCIKIT, "CMakeLists.txt": cmake, "k.cu": KERNEL})
    assert ("CMake stops" in result.out) == (archs == "native")


def test_a_matrix_is_inferred_from_a_scikit_build_project(run_init, tmp_path):
    result = run_init(
        {
            "pyproject.toml": SCIKIT,
            "CMakeLists.txt": "project(x CUDA)\nset(CMAKE_CUDA_ARCHITECTURES 86)\n",
            "src/k.cu": "#include <cublas_v2.h>\n" + KERNEL,
            "tests/test_k.py": "",
        }
    )
    assert "Archs are chosen at CMakeLists.txt:2" in result.out
    plan = load_plan(tmp_path)
    (cell,) = plan.cells
    assert (cell.package.name, cell.package.version, cell.cudnn) == ("fast-ops", "1.10", None)
    assert cell.requirements.build == ("cmake", "ninja")
    assert cell.requirements.host == ("scikit-build-core >=0.10", "pybind11", "libcublas-dev")
    assert cell.requirements.run == ("numpy >=1.26",)
    assert (plan.matrix.gate.get_required_evidence(Arch(75)), plan.matrix.build.cudart) == (
        "emulated",
        "shared",
    )
    assert "cudagate gate" in (tmp_path / ".github/workflows/release.yml").read_text()
    assert "cudagate build" in (tmp_path / ".github/workflows/gpu-tests.yml").read_text()


def test_setup_py_is_read_and_never_run(run_init, tmp_path):
    setup = "open(__file__ + '.ran', 'w')\nV = '2.0'\nsetup(name='ops', version=V, ext=make())\n"
    run_init({"setup.py": setup, "k.cu": "#include <cudnn.h>\n", "tests/test_k.py": ""})
    plan = load_plan(tmp_path)
    assert (plan.cells[0].id, plan.matrix.package.version) == ("cuda129_cudnn910_py315", "2.0")
    assert plan.matrix.gate.get_required_evidence(Arch(75)) == "emulated"
    assert not (tmp_path / "setup.py.ran").exists()


def test_a_torch_axis_is_added_for_a_torch_extension(run_init, tmp_path):
    run_init({"setup.py": "from torch.utils.cpp_extension import CUDAExtension\n", "k.cu": KERNEL})
    (cell,) = load_plan(tmp_path).cells
    assert f"pytorch {cell.axes['torch']}.* cuda*" in cell.requirements.host


def test_a_build_command_is_generated_for_a_plain_cmake_project(run_init, tmp_path):
    run_init({"CMakeLists.txt": "project(blur VERSION 3.2 LANGUAGES CUDA)", "k.cu": KERNEL})
    matrix = load_plan(tmp_path).matrix
    assert (matrix.package.name, matrix.package.version) == ("blur", "3.2")
    assert "cmake --build" in matrix.build.command


def test_special_characters_in_metadata_cannot_inject_yaml(run_init, tmp_path):
    run_init({"setup.py": "setup(name='a\"\\n$(b) {{ c }}', version='1\\ncuda: 8')"})
    package = load_plan(tmp_path).matrix.package
    assert (package.name, package.version) == ("a-b-c", "0.1.0")


def test_existing_files_are_not_overwritten(run_init, tmp_path):
    user_workflow = tmp_path / ".github/workflows/release.yml"
    user_workflow.parent.mkdir(parents=True)
    user_workflow.write_text("run: cudagate gate")
    result = run_init({"setup.py": "", "matrix.yaml": "mine"})
    assert (result.code, (tmp_path / "matrix.yaml").read_text()) == (2, "mine")
    assert run_init({}, "--force").code == 0
    assert user_workflow.read_text() == "run: cudagate gate"
    assert user_workflow.with_name("cudagate-release.yml").exists()


def test_a_directory_with_no_project_is_an_error(run_init):
    result = run_init({})
    assert (result.code, "no setup.py" in result.err) == (2, True)


def test_a_project_with_no_tests_stays_blocked_until_the_user_accepts_static(
    run_init, cli, tmp_path
):
    result = run_init({"CMakeLists.txt": "project(blur CUDA)", "k.cu": KERNEL, "test/main.cpp": ""})
    assert "no install() rule" in result.out
    matrix = load_plan(tmp_path).matrix
    assert not matrix.package.needs_python
    assert (matrix.gate.get_required_evidence(Arch(75)), matrix.gate.install) == ("emulated", True)
    matrix_file = tmp_path / "matrix.yaml"
    rejected_run = cli("test", "--matrix", matrix_file)
    assert rejected_run.code == 2
    assert "evidence: static" in result.out and "evidence: static" in rejected_run.err
    matrix_file.write_text(matrix_file.read_text().replace(": emulated  #", ": static  #"))
    static_run = cli("test", "--matrix", matrix_file)
    assert (static_run.code, "run `cudagate build" in static_run.out) == (3, True)


@pytest.mark.parametrize(
    ("code", "cudart"),
    [
        ("void go() { k<<<dim3(1),\n  1>>>(); }", "shared"),
        ("#include <thrust/sort.h>", "shared"),
        ("void go() { cudaLaunchKernel(k); }", "shared"),
        ("/* not\nk<<<1, 1>>>() */ // nor k<<<1, 1>>>()", "project"),
    ],
)
def test_a_project_that_uses_the_runtime_links_it_shared(run_init, tmp_path, code, cudart):
    run_init({"setup.py": "", "k.cu": code, "tests/test_k.py": ""})
    matrix = load_plan(tmp_path).matrix
    assert (matrix.build.cudart, matrix.gate.get_required_evidence(Arch(75))) == (
        cudart,
        "emulated",
    )


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("[]", 'os.environ["NVCC_GENCODE"].split().'),
        ("['-arch=sm_75']", "instead of those at setup.py:1."),
    ],
)
def test_flag_advice_is_printed_for_a_setup_py_that_calls_nvcc(run_init, flags, advice):
    assert advice in run_init({"setup.py": f"run(['nvcc'] + {flags})", "k.cu": KERNEL}).out


def test_requires_python_markers_and_the_test_extra_are_applied(run_init, tmp_path):
    pyproject = """
        build-system = {build-backend = "mesonpy", requires = 5}
        [project]
        description = "it's \\"q\\" {{ é }} # [linux]"
        requires-python = ">=3.9,<3.13"
        dependencies = ["a; python_version < '3.13'", "b; sys_platform == 'win32'"]
        optional-dependencies = {test = ["scipy>=1", "a"]}
    """
    result = run_init({"pyproject.toml": pyproject, "k.cu": "#include <nvrtc.h>"})
    assert "Found a Python project" in result.out
    (cell,) = load_plan(tmp_path).cells
    assert (cell.id, cell.package.summary) == ("cuda129_py312", 'it\'s "q" {{ é }} # [linux]')
    requirements = cell.requirements
    assert (requirements.host, requirements.run, requirements.test) == (
        ("cuda-nvrtc-dev",),
        ("a",),
        ("scipy >=1",),
    )


@pytest.mark.parametrize(
    ("requires_python", "expected_cell"),
    [(">=3.10", "cuda130_torch214_py314"), (">=3.15", "cuda132_torch215_py315")],
)
def test_the_proposed_torch_has_wheels_for_the_proposed_python(
    run_init, tmp_path, requires_python, expected_cell
):
    pyproject = f'{SCIKIT}requires-python = "{requires_python}"'
    run_init({"pyproject.toml": pyproject, "CMakeLists.txt": "find_package(Torch REQUIRED)"})
    assert [cell.id for cell in load_plan(tmp_path).cells] == [expected_cell]


def test_torch_is_found_in_cmake_too(run_init, tmp_path):
    run_init({"pyproject.toml": SCIKIT, "CMakeLists.txt": "find_package(Torch REQUIRED)"})
    assert "torch" in load_plan(tmp_path).matrix.axes


@pytest.mark.parametrize(("declared_license", "expected"), [("mit", "MIT"), ("BSD", ""), ("(", "")])
def test_only_an_spdx_license_is_copied(run_init, tmp_path, declared_license, expected):
    run_init({"setup.py": f"setup(license={declared_license!r})"})
    assert load_plan(tmp_path).matrix.package.license == expected


def test_a_matrix_is_inferred_from_a_typical_torch_project(run_init, tmp_path):
    setup = """
from torch.utils.cpp_extension import CUDAExtension
FORCE = os.getenv("OPS_FORCE_BUILD", "FALSE") == "TRUE"
if os.environ.get('FORCE_CUDA') or os.getenv('FORCE_ONLY_CPU', '0') == '1':
    flags = ["-gencode", "arch=compute_75,code=sm_75"]
setup(name="ops", version=read(), install_requires=["torch<2.9"],
      ext_modules=[CUDAExtension(name="ops_cuda")])
"""
    imports = "import os, yaml, torch, pytest, ops, ops_cuda, util\nfrom einops import repeat\n"
    files = {
        "setup.py": setup,
        "ops/__init__.py": '__version__ = "1.7.0"',
        "pytest.ini": "[pytest]\ntestpaths = checks",
        "checks/test_k.py": imports + "try: import triton\nexcept ImportError: pass",
        "checks/util.py": "import scipy",
        "checks/plot_results.py": "import matplotlib",
    }
    run_init(files)
    plan = load_plan(tmp_path)
    matrix, (cell,) = plan.matrix, plan.cells
    assert (cell.id, cell.wheel_version) == ("cuda128_torch28_py313", "1.7.0+cu128.torch28")
    assert matrix.build.env == {"OPS_FORCE_BUILD": "TRUE", "FORCE_CUDA": "1"}
    assert (matrix.formats, matrix.build.force_archs) == (("wheel",), True)
    assert matrix.test.files == ("checks", "pytest.ini")
    assert cell.requirements.test == ("einops", "pyyaml", "scipy")


def test_a_hidden_pytest_toml_selects_the_tests(run_init, tmp_path):
    config = "[pytest]\ntestpaths = ['checks']"
    run_init({"setup.py": "", ".pytest.toml": config, "checks/test_k.py": ""})
    assert load_plan(tmp_path).matrix.test.files == ("checks", ".pytest.toml")


def test_abi3_is_enabled_for_a_project_that_uses_the_limited_api(run_init, tmp_path):
    run_init({"pyproject.toml": SCIKIT + '[tool.scikit-build]\nwheel.py-api = "cp311"'})
    assert load_plan(tmp_path).matrix.wheel.abi3
