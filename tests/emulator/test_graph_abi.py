"""Compare the types of graphs and pools, and the forwarded calls, with NVIDIA's headers."""

import re
import subprocess

import pytest

from cudagate.emulator.forwarded_calls import FORWARDED_CALLS
from cudagate.emulator.native_toolchain import NATIVE_DIRECTORY
from support.fixtures.toolchain import get_cuda_target_directory, run_gcc

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

HEADERS = ("driver/abi.h", "driver/texture_abi.h", "driver/memory_abi.h", "graphs/abi.h")
# The runtime's struct for each of the driver's that a forwarded call passes on unchanged.
EQUAL_STRUCTS = {
    "CUDA_KERNEL_NODE_PARAMS_v1": "struct cudaKernelNodeParams",
    "CUDA_MEMSET_NODE_PARAMS": "struct cudaMemsetParams",
    "CUDA_HOST_NODE_PARAMS": "struct cudaHostNodeParams",
    "CUDA_MEM_ALLOC_NODE_PARAMS": "struct cudaMemAllocNodeParams",
    "CUDA_GRAPH_INSTANTIATE_PARAMS": "cudaGraphInstantiateParams",
    "CUgraphExecUpdateResultInfo": "cudaGraphExecUpdateResultInfo",
    "CUgraphNodeParams": "struct cudaGraphNodeParams",
    "CUmemPoolProps": "struct cudaMemPoolProps",
    "CUmemAccessDesc": "struct cudaMemAccessDesc",
}


def get_real_header_flags():
    include_flags = "-include", "cuda.h", "-include", "cuda_runtime_api.h"
    return "-I", get_cuda_target_directory() / "include", *include_flags


def test_each_struct_and_constant_matches_cuda_h(tmp_path):
    text = "".join((NATIVE_DIRECTORY / name).read_text() for name in HEADERS[2:])
    expressions = re.findall(r"^ +(CU\w+) = \d+,", text, re.MULTILINE)
    for body, name in re.findall(r"typedef struct \{(.*?)\n\} (\w+);", text, re.DOTALL):
        fields = re.findall(r"(\w+)(?:\[\d+\])?[,;]", body)
        expressions += f"sizeof({name})", *(f"offsetof({name}, {field})" for field in fields)
    assert "offsetof(CUgraphNodeParams, conditional)" in expressions
    statements = "".join(f'printf("{item} %ld\\n", (long){item});\n' for item in expressions)
    (source := tmp_path / "facts.c").write_text(f"int main(void) {{{statements}}}")

    def evaluate_expressions(*flags):
        system_flags = (f"-include{name}.h" for name in ("stddef", "stdint", "stdio"))
        run_gcc(*system_flags, *flags, source, "-o", tmp_path / "facts")
        return subprocess.check_output(tmp_path / "facts", text=True).splitlines()

    actual = evaluate_expressions(*(f"-include{NATIVE_DIRECTORY / name}" for name in HEADERS))
    assert actual == evaluate_expressions(*get_real_header_flags())


def test_each_forwarded_call_has_the_parameters_of_its_target(tmp_path):
    (tmp_path / "sizes.c").write_text(
        "".join(
            f'_Static_assert(sizeof({left}) == sizeof({right}), "{left}");\n'
            for left, right in EQUAL_STRUCTS.items()
        )
    )
    flags = "-D__CUDA_API_VERSION_INTERNAL", "-fsyntax-only", "-w", "-aux-info", "prototypes"
    run_gcc(*get_real_header_flags(), *flags, "sizes.c", cwd=tmp_path)
    prototypes = re.findall(r"extern \w+ (cu\w+) \((.*?)\);", (tmp_path / "prototypes").read_text())
    parameter_counts = {name: parameters.count(",") + 1 for name, parameters in prototypes}
    targets = {
        name: next(target for first_runtime, target in choices if first_runtime <= 12090)
        for name, choices in FORWARDED_CALLS.items()
        if name in parameter_counts
    }
    assert len(targets) > 80
    assert {name: parameter_counts[name] for name in targets} == {
        name: parameter_counts[target] for name, target in targets.items()
    }
    assert max(parameter_counts[name] for name in targets) <= 7
