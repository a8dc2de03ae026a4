"""Custom toolkits. No registry has nvcc older than 11, so scripts mock the `--version` output."""

import pytest

from cudagate.builder.requirements import get_conda_requirements
from cudagate.builder.toolchain.custom_toolkit import (
    apply_toolkit_overrides,
    find_library_directories,
    find_local_tools,
)
from cudagate.util.errors import UsageError


def write_mock_program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def install_toolkit(root, cuda="8.0.61", cudnn="7.1.3"):
    major, minor, _ = cuda.split(".")
    write_mock_program(
        root / "bin/nvcc", f"Cuda compilation tools, release {major}.{minor}, V{cuda}"
    )
    (root / "include").mkdir()
    (root / "lib64").mkdir()
    (root / "include/cuda.h").write_text(f"#define CUDA_VERSION {major}0{minor}0\n")
    (root / f"lib64/libcudart.so.{major}.{minor}").touch()
    version_macros = zip(("MAJOR", "MINOR", "PATCHLEVEL"), cudnn.split("."), strict=True)
    (root / "include/cudnn.h").write_text(
        "".join(f"#define CUDNN_{name} {value}\n" for name, value in version_macros)
    )
    (root / f"lib64/libcudnn.so.{cudnn}").touch()
    (root / f"lib64/libcudnn.so.{cudnn[0]}").symlink_to(f"libcudnn.so.{cudnn}")
    return root


@pytest.fixture
def cuda_8_project(project, monkeypatch, tmp_path):
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [8.0]\ncudnn: [7.1]")
    project.edit(", sm_70, sm_75", "")
    project.add("optional: [{cuda: 8.0, reason: rare}]")
    for name in ("CUDAGATE_CUDA_8_0", "CUDAGATE_CUDNN_8_0"):
        monkeypatch.setenv(name, str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    write_mock_program(tmp_path / "bin/g++", "12.2.0")
    write_mock_program(tmp_path / "bin/g++-5", "5.4.0")
    return project


def find_custom_tools_for(project):
    plan = project.plan
    return find_local_tools(apply_toolkit_overrides(plan.cells[0]), plan.matrix)


def test_cuda_8_uses_environment_paths_and_a_supported_gcc(cuda_8_project, tmp_path):
    root = install_toolkit(tmp_path / "cuda")
    tools = find_custom_tools_for(cuda_8_project)
    assert (tools.toolkit.root, tools.cudnn.include) == (root, root / "include")
    assert tools.gxx == tmp_path / "bin/g++-5"
    assert find_library_directories(cuda_8_project.plan.cells[0], cuda_8_project.plan.matrix) == (
        root / "lib64",
    )


def test_a_change_in_the_toolkit_changes_its_digest(cuda_8_project, tmp_path):
    root = install_toolkit(tmp_path / "cuda")
    original_digest = find_custom_tools_for(cuda_8_project).compute_digest()
    assert find_custom_tools_for(cuda_8_project).compute_digest() == original_digest
    (root / "bin/ptxas").write_text("patched")
    assert find_custom_tools_for(cuda_8_project).compute_digest() != original_digest


def test_a_wrong_toolkit_version_is_rejected_even_for_an_optional_cell(cuda_8_project, tmp_path):
    install_toolkit(tmp_path / "cuda", cuda="9.0.176")
    (outcome,) = cuda_8_project.build(code=2).values()
    assert "is CUDA 9.0.176, but this cell is for CUDA 8.0" in outcome["error"]


def test_a_wrong_cudnn_version_is_rejected(cuda_8_project, tmp_path):
    install_toolkit(tmp_path / "cuda", cudnn="7.0.5")
    with pytest.raises(UsageError, match=r"cudnn\.h is cuDNN 7\.0\.5.* cuDNN 7\.1"):
        find_custom_tools_for(cuda_8_project)


def test_mismatched_cudnn_header_and_library_are_rejected(cuda_8_project, tmp_path):
    library = install_toolkit(tmp_path / "cuda") / "lib64/libcudnn.so.7"
    library.unlink()
    library.with_name("libcudnn.so.7.0.5").touch()
    library.symlink_to("libcudnn.so.7.0.5")
    with pytest.raises(UsageError, match=r"cuDNN 7\.1\.3 .* libcudnn\.so\.7\.0\.5"):
        find_custom_tools_for(cuda_8_project)


def test_the_error_for_an_unsupported_gcc_reports_the_version_to_install(cuda_8_project, tmp_path):
    install_toolkit(tmp_path / "cuda")
    (tmp_path / "bin/g++-5").unlink()
    with pytest.raises(UsageError, match=r"g\+\+-5"):
        find_custom_tools_for(cuda_8_project)


def test_a_missing_toolkit_directory_skips_an_optional_cell(cuda_8_project):
    (outcome,) = cuda_8_project.build().values()
    assert outcome["status"] == "not built" and "does not exist" in outcome["error"]


@pytest.mark.parametrize(("cuda", "gcc"), [("9.2", 7), ("10.0", 7), ("10.1", 8), ("10.2", 8)])
def test_nvcc_9_and_10_require_a_supported_gcc_from_the_channel(project, cuda, gcc):
    project.edit("cuda: [10.2]", f"cuda: [{cuda}]")
    project.edit(", sm_75", "")
    project.add(f"toolkits: {{{cuda}: {{path: cuda}}}}")
    requirements = get_conda_requirements(project.plan.cells[0], project.plan.matrix)
    assert requirements.build[:2] == (f"gcc_linux-64 {gcc}.*", f"gxx_linux-64 {gcc}.*")
