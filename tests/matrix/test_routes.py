"""Build route selection and cuDNN source resolution for CUDA 8 cells."""

import pytest

CUDA_8 = """\
package: {name: gate-ops, version: 0.1.0}
cuda: 8.0
cudnn: 7.1
python: 2.7
archs: [sm_35, sm_37, sm_50, sm_52, sm_60, sm_61]
"""
ARCHIVE = f"cuda: 8.0, cudnn: 7, sha256: {'a' * 64}, header: cudnn.h, library: libcudnn.so.7"
WHEEL = "wheel: a-1-py3-none-any.whl"


@pytest.fixture(autouse=True)
def clear_toolkit_variable(monkeypatch):
    monkeypatch.delenv("CUDAGATE_CUDA_8_0", raising=False)


def test_without_a_toolkit_cuda_8_emits_ptx_and_keeps_its_minimum_driver(run_plan):
    (cell,) = run_plan(CUDA_8, "--json").json["cells"]
    assert (cell["route"], cell["cubins"], cell["cuda_floor"]) == ("clang", [], "8.0")
    assert cell["ptx"] == [arch.replace("sm", "compute") for arch in cell["archs"]]
    assert set(cell["coverage"].values()) == {"jit"}
    assert set(cell["min_driver"].values()) == {"367.48"}
    assert "clang  >=367.48  compute_35..compute_61  jit" in run_plan(CUDA_8).out


@pytest.mark.parametrize(
    "toolkit_setting",
    [
        "toolkits: {8.0: {path: /opt/cuda}}",
        "toolkits: {8.0: {container: cuda8}}",
        "toolkits: {8.0: {route: nvcc}}",
        "channels: [attic]",
        None,
    ],
)
def test_each_nvcc_8_setting_produces_cubins_and_the_released_build_string(
    run_plan, monkeypatch, toolkit_setting
):
    if not toolkit_setting:
        monkeypatch.setenv("CUDAGATE_CUDA_8_0", "/opt/cuda")
    (cell,) = run_plan(CUDA_8 + (toolkit_setting or ""), "--json").json["cells"]
    assert (cell["route"], set(cell["coverage"].values())) == ("nvcc", {"native"})
    assert cell["build_string"] == "cuda80_cudnn71_py27_h52078e1_0"


def test_a_route_in_the_file_overrides_the_variable(run_plan, monkeypatch):
    monkeypatch.setenv("CUDAGATE_CUDA_8_0", "/opt/cuda")
    (cell,) = run_plan(CUDA_8 + "toolkits: {8.0: {route: clang}}", "--json").json["cells"]
    assert cell["route"] == "clang"


def test_an_archive_applies_only_to_its_cuda_and_cudnn(run_plan):
    text = CUDA_8.replace("cuda: 8.0", "cuda: [8.0, 9.2]") + "cudnn_archives:\n"
    text += f"- {{{ARCHIVE}, location: 'file://me:secret@/srv/cudnn.tgz'}}\n"
    run = run_plan(text + f"- {{{ARCHIVE.replace('8.0', '9.0')}, {WHEEL}}}", "--json")
    archives = [cell["cudnn_archive"] for cell in run.json["cells"]]
    assert archives == [{"file": "cudnn.tgz", "sha256": "a" * 64}, None]
    assert "matrix.yaml:8: this `cudnn_archives` entry matches no cell" in run.err


@pytest.mark.parametrize(
    ("extra_yaml", "expected_message"),
    [
        ("toolkits: {8.0: {route: clang, path: /opt/cuda}}", "uses no toolkit"),
        ("include: [{cuda: 9.2}]\ntoolkits: {9: {route: clang}}", "cannot build CUDA 9.2"),
        (f"cudnn_archives: [{{{ARCHIVE}}}]", "either `wheel` or `location`"),
        (f"cudnn_archives: [{{{ARCHIVE}, wheel: cupy==7}}]", "not the file name of a wheel"),
        (f"cudnn_archives: [{{{ARCHIVE.replace('aaaa', '')}x, {WHEEL}}}]", "sha256"),
        (f"cudnn_archives: [&a {{{ARCHIVE}, {WHEEL}}}, *a]", "two entries"),
    ],
)
def test_an_invalid_setting_is_rejected_with_its_line_number(
    run_plan, extra_yaml, expected_message
):
    run = run_plan(CUDA_8 + extra_yaml)
    assert (run.code, expected_message in run.err, "matrix.yaml:" in run.err) == (2, True, True), (
        run.err
    )
