"""Rebuilds Warp's native library from the sources in its wheel, with a shared cudart and NVRTC.

The released library links both statically, so it needs NVIDIA's driver. NanoVDB's headers come from
Warp's repository. MathDx and cuBQL are disabled. An interrupted build continues.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
CUDA_HOME = SITE_PACKAGES / "nvidia/cu13"
WARP_DIRECTORY = SITE_PACKAGES / "warp"
BUILD_DIRECTORY = WARP_DIRECTORY / "build"
REPOSITORY_URL = "https://github.com/NVIDIA/warp"
COMMIT = "a892bba69ad6a6a2d8fc8ea53f0033dc0fca1670"
MACROS = (
    *("WP_BUILD_DLL", "NDEBUG", "WP_ENABLE_DEBUG=0", "WP_ENABLE_CUDA=1"),
    *("WP_ENABLE_CUDA_COMPATIBILITY=0", "WP_ENABLE_MATHDX=0", "WP_DISABLE_CUBQL"),
)


def fetch_nanovdb_headers() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for arguments in (
            ["init"],
            ["fetch", "--depth=1", REPOSITORY_URL, COMMIT],
            ["checkout", COMMIT, "--", "warp/native/nanovdb"],
        ):
            subprocess.run(["git", *arguments], cwd=directory, check=True)
        headers = Path(directory, "warp/native/nanovdb")
        shutil.rmtree(WARP_DIRECTORY / "native/nanovdb")  # its files are hard links to uv's cache
        shutil.copytree(headers, WARP_DIRECTORY / "native/nanovdb")


def compile_source(source: Path) -> Path:
    object_path = BUILD_DIRECTORY / f"{source.name}.o"
    if not object_path.exists():
        partial_path = object_path.with_suffix(".partial")
        argv = [f"{CUDA_HOME}/bin/nvcc", "-std=c++17", "-O0", "--extended-lambda", "-lineinfo"]
        argv += ["-gencode=arch=compute_80,code=compute_80", f"-I{source.parent}"]
        argv += ["-Xcompiler=-fPIC,-fvisibility=hidden", *(f"-D{macro}" for macro in MACROS)]
        subprocess.run([*argv, "-c", source, "-o", partial_path], check=True)
        partial_path.rename(object_path)
    return object_path


def build_library() -> None:
    if not BUILD_DIRECTORY.exists():
        fetch_nanovdb_headers()
        BUILD_DIRECTORY.mkdir()
    sources = [*WARP_DIRECTORY.glob("native/*.cpp"), *WARP_DIRECTORY.glob("native/*.cu")]
    sources.remove(WARP_DIRECTORY / "native/apic.cu")  # warp.cu includes it
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        objects = list(pool.map(compile_source, sources))
    output_path = BUILD_DIRECTORY / "warp.so"
    flags = [f"-L{CUDA_HOME}/lib", f"-Wl,-rpath,{CUDA_HOME}/lib", "-Wl,--no-undefined"]
    flags += ["-l:libcudart.so.13", "-l:libnvrtc.so.13", "-lnvptxcompiler_static"]
    subprocess.run(["g++", "-shared", *objects, *flags, "-o", output_path], check=True)
    output_path.replace(WARP_DIRECTORY / "bin/warp.so")
    (BUILD_DIRECTORY / "complete").touch()


if __name__ == "__main__" and not (BUILD_DIRECTORY / "complete").exists():
    build_library()
