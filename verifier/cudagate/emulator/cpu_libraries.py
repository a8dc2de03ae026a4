"""The CPU libraries that compute cuBLAS's and cuFFT's calls, from conda-forge on first use.

They are never copied into a bundle, so a remote runner does not have them.
"""

from pathlib import Path

from cudagate.util.files import atomic_write
lazy from cudagate.repositories.conda.install import ensure_tool_env

# The conda spec and the file of each name that native/libraries/providers.c requests.
CPU_LIBRARIES = {
    "openblas": ("libopenblas >=0.3.30 *pthreads*", "lib/libopenblas.so.0"),
    "fftw": ("fftw >=3.3.10 nompi*", "lib/libfftw3.so.3"),
}


def link_cpu_library(name: str, cache_directory: Path) -> None:
    """Install the library `name`, and link to it from the kernel cache at `cache_directory`."""
    spec, file = CPU_LIBRARIES[name]
    library_path = ensure_tool_env(name, [spec]) / file
    with atomic_write(cache_directory / "cpu_libraries" / name) as temporary_path:
        temporary_path.symlink_to(library_path)
