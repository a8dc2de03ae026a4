"""Inject each defect into a copy of the project. Each function returns the build command."""

import shlex
import zipfile
from pathlib import Path

from cudagate.repositories.conda.install import ensure_tool_env
from cudagate.repositories.conda.package_cache import ensure_package_unpacked
from cudagate.repositories.conda.solve import solve_environment
from cudagate.repositories.pypi.download import fetch_wheel
from support.sample_project import SampleProject

INSTALL_COMMAND = '"$PYTHON" -m pip install . --no-deps --no-build-isolation'
_TURING_ONLY = "-gencode arch=compute_75,code=sm_75 -gencode arch=compute_75,code=compute_75"
_PASCAL_PTX = "-gencode arch=compute_61,code=compute_61"
K40M_DRIVER = "375.39"
_CUPY_OPTIONS = ("--platform=manylinux1_x86_64", "--python-version=37", "--abi=cp37m")


def build_unmodified(project: SampleProject) -> str:
    return INSTALL_COMMAND


def link_undeclared_nccl(project: SampleProject) -> str:
    """Link a stub libnccl.so.2 that exists only at build time. Only the soname matters."""
    return f"""
echo 'int nccl;' | "$CC" -shared -fPIC -Wl,-soname,libnccl.so.2 -o libnccl.so.2 -x c -
LDFLAGS="$LDFLAGS -Wl,--no-as-needed $PWD/libnccl.so.2 -Wl,--as-needed" {INSTALL_COMMAND}
"""


def add_library_for_one_gpu(project: SampleProject) -> str:
    """Move SpatialNarrowAs to a second, Turing-only library and ignore its forward launch error."""
    package_directory = project.source_directory / "src" / "gate_ops"
    device_source = (package_directory / "_device.py").read_text()
    (package_directory / "_detectron.py").write_text(
        device_source.replace(
            "from gate_ops import _native", "from gate_ops.detectron import _native"
        )
    )
    ops_path = "src/gate_ops/_ops.py"
    forward_call = 'launch(op, "spatial_narrow_as", "spatial_narrow_as", (a,), (out,), sizes)'
    gradient_call = 'launch(op, "spatial_narrow_as", "spatial_narrow_as_gradient"'
    unchecked_call = (
        f"try:\n        _detectron.{forward_call}\n    except RuntimeError:\n        out.fill(0)"
    )
    project.edit_source(ops_path, "import _native", "import _detectron, _native")
    project.edit_source(ops_path, forward_call, unchecked_call)
    project.edit_source(ops_path, gradient_call, f"_detectron.{gradient_call}")
    # Each library has unlaunched kernel copies.
    project.update_matrix(gate={"evidence": "emulated"})
    return f"""
{INSTALL_COMMAND}
NVCC_GENCODE="{_TURING_ONLY}" "$PYTHON" setup.py build_ext --build-lib second --build-temp objects
mkdir "$SP_DIR/gate_ops/detectron"
touch "$SP_DIR/gate_ops/detectron/__init__.py"
cp second/gate_ops/_native*.so "$SP_DIR/gate_ops/detectron/"
"""


def ignore_arch_list(project: SampleProject) -> str:
    return f'NVCC_GENCODE="{_TURING_ONLY}" {INSTALL_COMMAND}'


def reuse_stale_object(project: SampleProject) -> str:
    """Reuse Sum's fatbin from an earlier Turing-only build instead of recompiling it."""
    (project.source_directory / "lazy_nvcc").write_text(
        '#!/bin/bash\nif [[ "${*: -1}" == kernels/sum.cu ]]; then cp stale.fatbin "${*: -2:1}"\n'
        'else exec "$REAL_NVCC" "$@"; fi\n'
    )
    return f"""
"$NVCC" --fatbin {_TURING_ONLY} -o stale.fatbin kernels/sum.cu
chmod +x lazy_nvcc
REAL_NVCC="$NVCC" NVCC="$PWD/lazy_nvcc" {INSTALL_COMMAND}
"""


def bundle_older_cudnn(project: SampleProject) -> str:
    """Bundle an older cuDNN 7 from a CuPy wheel, because conda-forge has only 7.6.5."""
    with zipfile.ZipFile(fetch_wheel("cupy-cuda100==5.1.0", _CUPY_OPTIONS)) as wheel:
        return _bundle_library(
            project, Path(wheel.extract("cupy/_lib/libcudnn.so.7", project.directory))
        )


def bundle_cudnn_for_cuda_9(project: SampleProject) -> str:
    packages = solve_environment(["cudnn 7.6.5.*", "cudatoolkit 9.2.*"])
    cudnn = next(package for package in packages if package.name == "cudnn")
    return _bundle_library(project, ensure_package_unpacked(cudnn) / "lib" / "libcudnn.so.7")


def build_for_cuda_8_and_10(project: SampleProject) -> str:
    """Configure two valid builds for `pin` to select from."""
    project.use_cuda_8("10.2")
    return INSTALL_COMMAND


def omit_kepler_from_cuda_8(project: SampleProject) -> str:
    _configure_cuda_8_on_driver_375(project)
    return f'NVCC_GENCODE="{_PASCAL_PTX}" {INSTALL_COMMAND}'


def assemble_cuda_8_with_ptxas_11(project: SampleProject) -> str:
    """Add an sm_35 cubin that the K40m's driver selects over the PTX but cannot load."""
    _configure_cuda_8_on_driver_375(project)
    fatbinary = ensure_tool_env("fatbinary", ["cuda-nvcc-tools 12.0.*"]) / "bin/fatbinary"
    (project.source_directory / "late_nvcc").write_text(f"""#!/bin/bash -e
for arch in 35 61; do "$REAL_NVCC" --ptx -arch=compute_$arch -o $arch.ptx "${{*: -1}}"; done
"$CUDA_HOME/bin/ptxas" -arch=sm_35 35.ptx -o 35.cubin
{shlex.quote(str(fatbinary))} -64 --create="${{*: -2:1}}" --image3=kind=elf,sm=35,file=35.cubin \\
  --image3=kind=ptx,sm=35,file=35.ptx --image3=kind=ptx,sm=61,file=61.ptx
""")
    return f'chmod +x late_nvcc\nREAL_NVCC="$NVCC" NVCC="$PWD/late_nvcc" {INSTALL_COMMAND}'


def _configure_cuda_8_on_driver_375(project: SampleProject) -> None:
    project.use_cuda_8()
    project.update_matrix(runners=[{"kind": "emulated", "driver": K40M_DRIVER}])


def compute_zeros(project: SampleProject) -> str:
    project.edit_source("kernels/spatial_narrow_as.cu", "out[i] = in[", "out[i] = 0.0f * in[")
    return INSTALL_COMMAND


def _bundle_library(project: SampleProject, library: Path) -> str:
    """Return a build command that bundles `library` next to the extension, first on its RPATH."""
    return f"""
LDFLAGS='-Wl,-rpath,$ORIGIN '"$LDFLAGS" {INSTALL_COMMAND}
cp -L {shlex.quote(str(library))} "$SP_DIR/gate_ops/libcudnn.so.7"
"""
