"""Compare the emulated runtime with cuda_runtime_api.h of each downloadable major version."""

import re
import subprocess

import pytest

from cudagate.emulator.native_toolchain import NATIVE_DIRECTORY
from cudagate.repositories.conda.install import ensure_tool_env
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.pypi.download import get_unpacked_wheel
from support.fixtures.toolchain import get_cuda_target_directory, run_gcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

STRUCT = re.compile(r"struct (cuda\w+|dim3) \{([^}]*)\}")
# These are declared without their trailing fields.
PARTIAL_STRUCTS = ("cudaResourceDesc", "cudaResourceViewDesc", "cudaTextureDesc")
FIELD = re.compile(r"(\w+)(?:\[[^\]]*\])?[,;]")


@pytest.fixture(params=[11, 12, 13])
def include_directories(request):
    if request.param == 11:
        runtime = get_unpacked_wheel("nvidia-cuda-runtime-cu11==11.8.89") / "nvidia/cuda_runtime"
        compiler = get_unpacked_wheel("nvidia-cuda-nvcc-cu11==11.8.89") / "nvidia/cuda_nvcc"
        return [runtime / "include", compiler / "include"]
    if request.param == 12:
        return [get_cuda_target_directory() / "include"]
    specs = (f"cuda-cudart-dev_{SUBDIR} 13.0.*", f"cuda-crt-dev_{SUBDIR} 13.0.*")
    return list(ensure_tool_env("cuda-13-headers", specs).glob("targets/*/include"))


def get_real_header_flags(include_directories):
    return [
        *(f"-isystem{directory}" for directory in include_directories),
        "-include",
        "cuda_runtime_api.h",
    ]


def test_each_call_has_the_signature_that_the_header_declares(include_directories):
    flags = "-D_GNU_SOURCE=", "-Wall", "-Werror", "-fsyntax-only"
    run_gcc(
        *get_real_header_flags(include_directories),
        *flags,
        "-Wno-deprecated-declarations",
        NATIVE_DIRECTORY / "libcuda.c",
    )


def test_each_struct_and_constant_matches_the_header(include_directories, tmp_path):
    macros = run_gcc(*get_real_header_flags(include_directories), "-dM", "-E", "-xc", "/dev/null")
    version = re.search(r"CUDART_VERSION (\d+)", macros)[1]
    emulator_flags = [f"-DRUNTIME_VERSION={version}", "-include", "stdint.h"]
    for header in ("driver/abi.h", "runtime/abi.h", "runtime/texture_abi.h", "runtime/layouts.h"):
        emulator_flags += ["-include", NATIVE_DIRECTORY / header]
    preprocessed_source = run_gcc(*emulator_flags, "-E", "-P", "-xc", "/dev/null")
    expressions = re.findall(r"\b(cuda[A-Z]\w+) =", preprocessed_source)
    if int(version) < 12030:
        expressions.remove("cudaErrorLossyQuery")
    for struct, body in STRUCT.findall(preprocessed_source):
        if struct not in PARTIAL_STRUCTS:
            expressions.append(f"sizeof(struct {struct})")
        fields = (name for name in FIELD.findall(body) if not name.startswith("unused"))
        expressions += [f"offsetof(struct {struct}, {name})" for name in fields]
    assert {"cudaErrorAssert", "offsetof(struct cudaDeviceProp, managedMemory)"} <= set(expressions)
    print_statements = "".join(
        f'printf("{expression} %ld\\n", (long){expression});\n' for expression in expressions
    )
    source = tmp_path / "facts.c"
    source.write_text(
        f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{{print_statements}}}"
    )

    def evaluate_expressions(flags):
        run_gcc(*flags, source, "-o", tmp_path / "facts")
        return subprocess.check_output(tmp_path / "facts", text=True).splitlines()

    assert evaluate_expressions(emulator_flags) == evaluate_expressions(
        get_real_header_flags(include_directories)
    )
