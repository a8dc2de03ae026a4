"""Capture one CUDA library under each build system, and check that each arch runs its own code.

The library links cudart statically and ships no PTX, so it runs only with its capture.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cudagate
from cudagate.repositories.conda.install import ensure_tool_env
from support.fixtures.demo_package import write_files
from support.fixtures.toolchain import get_cuda_target_directory, get_cuda_tools

_TOOLS = (
    *("python 3.14.*", "pip", "setuptools", "python-build", "scikit-build-core", "meson"),
    *("cmake", "ninja", "make", "ccache", "lld", "mold", "auditwheel", "patchelf"),
)
_FILES = {
    "ops.cu": """
        __global__ void read_arch(int *x) {
        #ifdef __CUDA_ARCH__
          *x = __CUDA_ARCH__ / 10;
        #endif
        }
        extern "C" int run() {
          int host = 0, *device;
          cudaMalloc(&device, 4);
          read_arch<<<1, 1>>>(device);
          cudaMemcpy(&host, device, 4, cudaMemcpyDeviceToHost);
          return host;
        }
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.24)
        project(ops CUDA)
        add_library(ops SHARED ops.cu)
        install(TARGETS ops DESTINATION ops)
    """,
    "meson.build": "project('ops', 'cuda')\nshared_library('ops', 'ops.cu')\n",
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "ops"
        version = "1.0"
    """,
    "setup.py": """
        import os, setuptools
        os.system("$CUDACXX $NVCC_OPTIONS -c ops.cu")
        extension = setuptools.Extension(
            "libops", [], extra_objects=["ops.o"], libraries=["cudart_static", "stdc++"],
            library_dirs=[os.environ["CUDA_LIBRARIES"]],
        )
        setuptools.setup(name="ops", ext_modules=[extension])
    """,
    "recipe/meta.yaml": """
        package: {name: ops, version: "1.0"}
        source: {path: ../ops.cu}
        build:
          script_env:
            - CUDACXX
            - NVCC_OPTIONS
          script: |
            echo 'const char *embedded_prefix = "'$PREFIX'/share";' >> ops.cu
            $CUDACXX $NVCC_OPTIONS -shared ops.cu -o $PREFIX/libops.so
    """,
    # The commands of docs/capture.md#cibuildwheel.
    "shim.sh": """
        mkdir -p shim
        printf '#!/bin/sh\\nrm "$0"; exec cudagate capture -- python "$@"\\n' > shim/python
        chmod +x shim/python
    """,
}
_CAPTURE = "cudagate capture --"
_UNPACK_WHEEL = "python -m zipfile -e $(ls wheelhouse/*.whl || ls dist/*.whl) out"
_COMPILE = "$CUDACXX $NVCC_OPTIONS -c ops.cu -o ops.o"
_LINK = "g++ -shared ops.o -L$CUDA_LIBRARIES -lcudart_static -o out/libops.so"
_CMAKE = "cmake -B build -DCMAKE_INSTALL_PREFIX=out"
_CMAKE_INSTALL = f"{_CAPTURE} cmake --build build -j 2; cmake --install build --strip"
# Each script leaves the shipped library somewhere under out/.
BUILDS = {
    "setuptools": f"""
        rm pyproject.toml; {_CAPTURE} pip wheel . --no-build-isolation -w dist; {_UNPACK_WHEEL}""",
    "cmake-make": f"{_CMAKE}; {_CMAKE_INSTALL}",
    "cmake-ninja-rdc": f"{_CMAKE} -GNinja -DCMAKE_CUDA_SEPARABLE_COMPILATION=ON; {_CMAKE_INSTALL}",
    "scikit-build-core-auditwheel": f"""
        {_CAPTURE} pip wheel . --no-deps -w dist; auditwheel repair dist/*.whl; {_UNPACK_WHEEL}""",
    "meson": f"""
        meson setup out -Dcuda_args="$NVCC_OPTIONS"; {_CAPTURE} meson compile -C out""",
    "ccache-hit": f"""
        ccache {_COMPILE}; rm ops.o; {_CAPTURE} sh -c "ccache {_COMPILE} && {_LINK}"
        ccache --print-stats | grep -E '_cache_hit\\s+1'""",
    "host-lto": f'{_CAPTURE} sh -c "{_COMPILE} && echo int x\\; | {_LINK} -flto -x c -"',
    "gold": f'{_CAPTURE} sh -c "{_COMPILE} && {_LINK} -fuse-ld=gold"',
    "lld": f'{_CAPTURE} sh -c "{_COMPILE} && {_LINK} -fuse-ld=lld"',
    "mold": f'{_CAPTURE} sh -c "{_COMPILE} && {_LINK} -fuse-ld=mold"',
    "concurrent": f"""
        {_COMPILE.replace("$CUDACXX", f"{_CAPTURE} $CUDACXX")}
        {_CAPTURE} {_LINK} & {_CAPTURE} {_LINK.replace("out/", "")}; wait $!""",
    "cibuildwheel-commands": f"""
        sh shim.sh; export PATH=$PWD/shim:$PATH; env python -m build --wheel --outdir built
        auditwheel repair built/*.whl; {_UNPACK_WHEEL}""",
    "conda-build": f"""
        {_CAPTURE} $CONDA_BUILD_BIN/conda-build recipe --output-folder dist --croot $PWD/../croot
        $CONDA_BUILD_BIN/conda create -y -p $PWD/out/env dist/*/ops*.conda""",
}


def get_environment(name: str, directory: Path) -> dict[str, str]:
    tools = ensure_tool_env("build-systems", _TOOLS)
    archs = " ".join(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (75, 80))
    (directory / "bin").mkdir()
    (directory / "bin/cudagate").symlink_to(Path(sys.executable).with_name("cudagate"))
    environment = {
        **os.environ,
        "PATH": f"{directory}/bin:{tools}/bin:{os.defpath}:{get_cuda_tools()}/bin",
        "CUDACXX": str(get_cuda_tools() / "bin/nvcc"),
        "CUDAARCHS": "75-real;80-real",
        "CUDA_LIBRARIES": str(get_cuda_target_directory() / "lib"),
        # A new kernel name, so that the cache has no record of an earlier build.
        "NVCC_OPTIONS": f"-Xcompiler=-fPIC {archs} -Dread_arch=read_arch_{os.urandom(4).hex()}",
        "CCACHE_DIR": str(directory / "ccache"),
    }
    environment["CUDAFLAGS"] = environment["NVCC_OPTIONS"].rpartition(" ")[2]
    if name == "conda-build":
        environment["CONDA_BUILD_BIN"] = str(
            ensure_tool_env(name, ["conda-build 26.3.*", "python 3.12.*"]) / "bin"
        )
    return environment


def check_build(name: str, directory: Path) -> str:
    """Return what went wrong with the build `name`, or an empty string."""
    write_files(project := directory / "project", _FILES)
    (project / "out").mkdir()
    process = subprocess.run(
        ["bash", "-ec", BUILDS[name]],
        cwd=project,
        env=get_environment(name, directory),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode or "cudagate: warning" in process.stdout:
        return f"the build exited with {process.returncode}:\n{process.stdout[-3000:]}"
    library = next(project.glob("out/**/libops*.so"))
    code = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).run())"
    result = cudagate.emulate(
        [sys.executable, "-c", code, library], arch="75,80", capture_directory=project / "dist"
    )
    return "" if [run.exit_code for run in result.runs] == [75, 80] else str(result.runs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s build_systems --", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BUILDS, default=list(BUILDS))
    failure_count = 0
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory(prefix="build-systems-") as directory:
            problem = check_build(name, Path(directory))
        print(f"{'FAILED' if problem else 'passed':8}{name} {problem}", flush=True)
        failure_count += bool(problem)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
