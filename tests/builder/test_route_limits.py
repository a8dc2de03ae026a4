import pytest

MATRIX = "package: {name: ops, version: 1}\ncuda: 11.8\npython: 3.11\narchs: sm_80\n"
LAUNCH = "/* two\nlines */\nvoid go() { k<<<1, 1>>>(); }"


@pytest.fixture
def run_command(cli, tmp_path):
    def write_and_run(command, files, matrix=MATRIX):
        for name, text in {**files, "matrix.yaml": matrix}.items():
            (tmp_path / name).write_text(text)
        return cli(command, "--matrix", tmp_path / "matrix.yaml")

    return write_and_run


@pytest.mark.parametrize("command", ["plan", "build"])
@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"k.cu": LAUNCH}, "a <<<>>> launch at k.cu:3"),
        ({"CMakeLists.txt": "project(x LANGUAGES CXX CUDA)"}, "CMake's CUDA language"),
        ({"CMakeLists.txt": "\nenable_language(CUDA)"}, "CMakeLists.txt:2"),
        ({"setup.py": "setup(ext_modules=[CUDAExtension('a', [])])"}, "CUDAExtension"),
    ],
)
def test_a_source_that_requires_nvcc_is_rejected_before_any_download(
    run_command, command, files, expected_message
):
    result = run_command(command, files)
    assert (result.code, expected_message in result.err, "toolkits.11.8.path" in result.err) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("files", "extra_yaml"),
    [
        ({"k.cu": "// k<<<1, 1>>>()"}, ""),
        ({"CMakeLists.txt": "project(CUDA CXX)\n# enable_language(CUDA)"}, ""),
        ({"demo.cu": LAUNCH, "setup.py": "run([nvcc, '--fatbin', 'k.cu'])"}, ""),
        ({"k.cu": LAUNCH}, "toolkits: {11.8: {path: /opt/cuda}}"),
        ({"k.cu": LAUNCH}, "optional: [{cuda: 11.8, reason: no nvcc}]"),
    ],
)
def test_a_source_that_may_build_is_planned(run_command, files, extra_yaml):
    assert run_command("plan", files, MATRIX + extra_yaml).code == 0
