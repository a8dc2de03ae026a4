import pytest

from cudagate.builder.environments import get_solve_requests
from cudagate.builder.toolchain.activation import get_cell_variables
from cudagate.matrix.loader import load_matrix
from cudagate.matrix.planner import make_plan
from cudagate.packages.metadata import TorchBuild

MATRIX_HEADER = "package: {name: ops, version: 1.0}\n"


def get_cells_and_drop_reasons(run_plan, text):
    document = run_plan(MATRIX_HEADER + text, "--json").json
    return [cell["id"] for cell in document["cells"]], [
        entry["reason"] for entry in document["dropped"]
    ]


def load_plan(tmp_path, text):
    (tmp_path / "matrix.yaml").write_text(MATRIX_HEADER + text)
    return make_plan(load_matrix(tmp_path / "matrix.yaml"))


def test_cells_that_torch_never_released_are_dropped_with_the_reason(run_plan):
    text = "cuda: [11.8, 13.0]\npython: [3.9, 3.14]\narchs: sm_80\naxes: {torch: [1.13, 2.14]}"
    cells, reasons = get_cells_and_drop_reasons(run_plan, text)
    assert cells == ["cuda118_torch113_py39", "cuda130_torch214_py314"]
    assert set(reasons) == {
        "torch 1.13 was released for CUDA 11 only",
        "torch 1.13 was released for Python 3.7 to 3.11",
        "torch 2.14 was released for CUDA 12, 13 only",
        "torch 2.14 was released for Python 3.10 to 3.14",
    }


def test_a_wheel_for_another_cuda_than_the_pypi_build_requires_an_index(run_plan, tmp_path):
    text = "cuda: [12.6, 13.0]\npython: 3.12\narchs: sm_80\naxes: {torch: 2.14}\nformats: wheel\n"
    cells, (reason,) = get_cells_and_drop_reasons(run_plan, text)
    assert (cells, "is for CUDA 13.0" in reason) == (["cuda130_torch214_py312"], True)
    text += "wheel: {torch_index: 'https://torch.example/cu{cuda_digits}'}"
    indexes = [cell.torch_index for cell in load_plan(tmp_path, text).cells]
    assert indexes == ["https://torch.example/cu126", "https://torch.example/cu130"]


@pytest.mark.parametrize(
    "extra_yaml",
    [
        "axes: {torch: [9.1]}",
        "axes: {torch: nightly}",
        "axes: {torch: 1.13}\ninclude: [{cuda: 13.0}]",
    ],
)
def test_an_unknown_or_included_torch_is_not_validated(run_plan, extra_yaml):
    assert (
        len(
            get_cells_and_drop_reasons(
                run_plan, f"cuda: 13.0\npython: 3.12\narchs: sm_80\n{extra_yaml}"
            )[0]
        )
        == 1
    )


def test_an_arch_that_torch_rejects_is_omitted_with_a_warning(tmp_path):
    text = "cuda: 12.9\npython: 3.11\narchs: '8.0;9.0;10.1+PTX'\naxes: {torch: [2.8, 2.13]}"
    plan = load_plan(tmp_path, text)
    arch_lists = [
        get_cell_variables(cell, plan.matrix)["TORCH_CUDA_ARCH_LIST"] for cell in plan.cells
    ]
    assert arch_lists == ["8.0;9.0;10.1+PTX", "8.0;9.0+PTX"]
    assert [note.partition(" in ")[0] for note in plan.notes] == ["torch 2.13 rejects 10.1"]


def test_a_gpu_that_only_torch_rejects_is_reported(run_plan):
    result = run_plan(MATRIX_HEADER + "cuda: 12.9\npython: 3.11\narchs: sm_120\naxes: {torch: 2.5}")
    assert (result.code, "torch 2.5 rejects 12.0" in result.err) == (2, True)


def test_conda_pytorch_is_excluded_from_the_wheel_environment(tmp_path):
    text = "cuda: 13.0\npython: 3.12\narchs: sm_80\naxes: {torch: 2.14}\nformats: [conda, wheel]\n"
    plan = load_plan(tmp_path, text + "requirements: {host: ['pytorch {torch}.* cuda*', numpy]}")
    environments = get_solve_requests(plan.cells[0], plan.matrix)
    assert set(environments["host"].specs) - set(environments["wheel_host"].specs) == {
        "pytorch 2.14.* cuda*"
    }


@pytest.mark.parametrize(
    ("version", "requirement"),
    [
        ("2.10.0", "torch==2.10.*"),
        ("2.14.1", "torch==2.14.*,>=2.14.1"),
        ("2.5.1.post300", "torch==2.5.*,>=2.5.1"),
        ("2.14.1+cu126", "torch==2.14.1+cu126"),
        ("2.17.0.dev20270101", "torch==2.17.0.dev20270101"),
    ],
)
def test_a_torch_build_version_determines_the_requirement(version, requirement):
    assert TorchBuild(version=version, cuda=None, cxx11_abi=True).requirement == requirement
