"""Cross-compile for Arm on x86-64. Compilers run natively, and the cell's Python runs under QEMU.

As a result, setup.py, CMake and torch query the target Python and its installed packages.
"""

from cudagate.matrix.plan import Cell
from cudagate.packages.compatibility import Platform, get_host_platform
from cudagate.util.errors import CannotCheckError

QEMU = "qemu-execve-aarch64"  # name of both the conda-forge package and its executable


def get_build_platform() -> Platform:
    """Return this machine's platform, or linux-64 if unsupported, so that locking still works."""
    return get_host_platform() or Platform.LINUX_64


def require_supported_platform() -> None:
    if not get_host_platform():
        raise CannotCheckError(
            "`build` requires x86-64 or Arm Linux", "verify works on any machine"
        )


def is_cross_build(cell: Cell, build_platform: Platform) -> bool:
    return (build_platform, cell.platform) == (Platform.LINUX_64, Platform.LINUX_AARCH64)


def render_qemu_python_setup(cell: Cell, toolchain: str, qemu: str) -> list[str]:
    """Return bash lines that replace the host Python with a QEMU wrapper.

    `toolchain` and `qemu` must be shell words. The executable is moved rather than overwritten,
    because it is a hard link into the cache.
    """
    python, real_python = f'"$PREFIX/bin/python{cell.python.release}"', f"{toolchain}/arm-python"
    sysroot = f'"$BUILD_PREFIX/{cell.platform.cpu}-conda-linux-gnu/sysroot"'
    # Python finds its prefix by its argv[0].
    script = f'#!/bin/sh\\nexec "%s" -L "%s" -0 "$0" {real_python} "$@"\\n'
    return [
        f"mv {python} {real_python}",
        f"printf '{script}' {qemu} {sysroot} > {python}",
        f"chmod +x {python}",
        'export PYTHON="$PREFIX/bin/python"',
    ]
