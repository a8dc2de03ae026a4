import json
import re

import pytest

from cudagate.packages.device_code import get_saved_ptx_path, read_saved_ptx
from support.fixtures.built_project import get_conda_artifact

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = """\
#if __CUDA_ARCH__ == 750
#include "turing.h"
#else
#define VALUE 1
#endif
__global__ void NAME(int *out) { *out = VALUE; }
"""
COMMAND = """\
for name in a b; do
  "$NVCC" $NVCC_GENCODE -Xcompiler -fPIC -c $name.cu -o "$(mktemp -d -p .)/$name.o"
done
mkdir -p "$PREFIX/lib" && "$CXX" -shared tmp.*/?.o -o "$PREFIX/lib/libab.so"
"""


@pytest.mark.slow
def test_an_arch_specific_edit_recompiles_one_file_and_saves_all_ptx(project):
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [12.9]")
    project.edit("sm_35, sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, sm_75", "sm_75, sm_80")
    settings = {"command": COMMAND, "compiler_cache": True}
    project.add(f"builder: rattler-build\nbuild: {json.dumps(settings)}")
    source_directory = project.directory / "ops_src"
    (source_directory / "a.cu").write_text(SOURCE.replace("NAME", "a"))
    (source_directory / "b.cu").write_text("__global__ void b(int *out) { *out = 7; }\n")

    def build_with_value(value):
        (source_directory / "turing.h").write_text(f"#define VALUE {value}\n")
        project.build()
        (log,) = project.directory.glob(".cudagate/logs/*.log")
        saved_ptx = read_saved_ptx(get_saved_ptx_path(get_conda_artifact(project.directory)))
        has_value = any(str(value).encode() in ptx for ptx in saved_ptx.modules.values())
        cached_objects = re.findall(
            r"(\w)\.o was restored from the compiler cache", log.read_text()
        )
        return cached_objects, len(saved_ptx.modules), has_value

    assert build_with_value(1234567)[1:] == (4, True)
    assert build_with_value(7654321) == (["b"], 4, True)
