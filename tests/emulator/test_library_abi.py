"""Compare the replacements of cuDNN, cuBLAS and cuFFT with NVIDIA's headers."""

import re

import pytest

from cudagate.cuda.libraries import load_library_calls
from cudagate.emulator.exports import generate_cudnn_builds
from cudagate.emulator.native_toolchain import NATIVE_DIRECTORY
from cudagate.repositories.conda.package_cache import ensure_package_unpacked
from cudagate.repositories.conda.solve import solve_environment
from support.fixtures.nvidia_libraries import get_nvidia_prefix
from support.fixtures.toolchain import get_cuda_target_directory, run_gcc, use_initial_cache

pytestmark = [pytest.mark.slow, pytest.mark.network, pytest.mark.toolchain]

HEADERS = ("cuda.h", "cudnn.h", "cublas_v2.h", "cufft.h")
LIBRARIES_DIRECTORY = NATIVE_DIRECTORY / "libraries"


@use_initial_cache
def get_header_flags():
    """Return gcc's flags to include HEADERS. Only the small -dev packages are downloaded."""
    names = "libcublas-dev", "libcufft-dev"
    directories = [get_cuda_target_directory() / "include", get_nvidia_prefix() / "include"]
    for package in solve_environment([*names, "cuda-version 12.9.*"]):
        if package.name in names:
            directories += ensure_package_unpacked(package).glob("targets/*/include")
    return [*(f"-I{path}" for path in directories), *(f"-include{name}" for name in HEADERS)]


def read_signatures(directory, *arguments):
    """Return the class of each parameter of each library call that gcc sees."""
    run_gcc("-fsyntax-only", "-w", "-aux-info", "prototypes", *arguments, cwd=directory)
    pattern = r"extern \w+ (cu(?:dnn|blas|fft)\w+) \((.*?)\);"
    return {
        name: [classify_parameter(parameter) for parameter in parameters.split(",")]
        for name, parameters in re.findall(pattern, (directory / "prototypes").read_text())
    }


def classify_parameter(parameter):
    if re.search(r"\*|(Handle|Descriptor|Stream)_t|struct cudnn", parameter):
        return "pointer"
    return "int64" if re.search(r"\b(long|int64_t|size_t)\b", parameter) else "int32"


def test_each_constant_has_the_value_that_the_headers_define(tmp_path):
    text = (LIBRARIES_DIRECTORY / "abi.h").read_text()
    constants = re.findall(r"^ +(CU\w+) = (-?\d+),", text, re.MULTILINE)
    assert ("CUFFT_FORWARD", "-1") in constants
    assertions = [f'_Static_assert({name} == {value}, "{name}");\n' for name, value in constants]
    (tmp_path / "constants.c").write_text("".join(assertions))
    run_gcc(*get_header_flags(), "-fsyntax-only", tmp_path / "constants.c")


def test_each_call_has_the_parameters_that_the_headers_declare(tmp_path):
    (tmp_path / "cudnn_builds.inc").write_text(generate_cudnn_builds())
    (tmp_path / "empty.c").touch()
    expected = read_signatures(tmp_path, *get_header_flags(), "empty.c")
    actual = read_signatures(tmp_path, "-I.", LIBRARIES_DIRECTORY / "libraries.c")
    assert actual.keys() <= set(load_library_calls())
    # The headers declare the calls for 16-bit floats only in C++.
    compared_names = [name for name in actual if not re.match(r"cublas[HT]", name)]
    assert len(compared_names) > 250
    assert {name: actual[name] for name in compared_names} == {
        name: expected[name] for name in compared_names
    }
