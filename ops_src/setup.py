"""Builds gate_ops. README.md lists the environment variables that this reads."""

import io
import os
import re
import shlex
import subprocess

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = sorted(name[:-3] for name in os.listdir("kernels") if name.endswith(".cu"))


def exit_with_error(message):
    raise SystemExit("gate-ops: " + message)


def get_gencode_flags():
    flags = shlex.split(os.environ.get("NVCC_GENCODE", ""))
    if not any(re.search(r"code=.*(sm|compute)_\d", flag) for flag in flags):
        exit_with_error(
            "no GPU archs were specified, and the build does not guess them. Set NVCC_GENCODE, "
            "for example to '-gencode arch=compute_75,code=sm_75'."
        )
    return flags


def get_cuda_home():
    home = os.environ.get("CUDA_HOME", "")
    if not home or not os.path.isfile(os.path.join(home, "include", "cuda.h")):
        exit_with_error("set CUDA_HOME to a directory with include/cuda.h (got '%s')." % home)
    return os.path.abspath(home)


def find_cudnn(root):
    """Return the paths of the cuDNN header and library. Only `root` is searched."""
    header = os.path.join(root, "include", "cudnn.h")
    if not os.path.isfile(header):
        exit_with_error("%s does not exist. Set CUDNN_ROOT to the cuDNN directory." % header)
    version_header = os.path.join(root, "include", "cudnn_version.h")
    with io.open(version_header if os.path.isfile(version_header) else header, "rb") as stream:
        major = re.search(r"#define\s+CUDNN_MAJOR\s+(\d+)", stream.read().decode("latin-1"))
    if not major:
        exit_with_error("%s does not define CUDNN_MAJOR." % header)
    soname = "libcudnn.so.%d" % int(major.group(1))
    for directory in ("lib", "lib64"):
        library = os.path.join(root, directory, soname)
        if os.path.isfile(library):
            return header, library
    return exit_with_error(
        "%s requires %s, which is in neither lib/ nor lib64/ of %s." % (header, soname, root)
    )


def compile_fatbin(nvcc, flags, kernel, directory):
    output = os.path.join(directory, kernel + ".fatbin")
    if os.path.exists(output):
        os.remove(output)
    command = [nvcc, "--fatbin"] + flags + ["-o", output, os.path.join("kernels", kernel + ".cu")]
    print(" ".join(command))
    try:
        subprocess.check_call(command)
    except OSError as error:
        exit_with_error("cannot run %s (%s). Set NVCC to the CUDA compiler." % (nvcc, error))
    except subprocess.CalledProcessError:
        exit_with_error("%s could not compile kernels/%s.cu." % (nvcc, kernel))
    with open(output, "rb") as stream:
        return bytearray(stream.read())


def render_fatbin_table(fatbins):
    """Return C source that puts each fatbin in .nv_fatbin, where NVIDIA's tools look for it."""
    lines = ['#include "fatbins.h"']
    for name, data in fatbins:
        lines.append('__attribute__((section(".nv_fatbin"), aligned(8)))')
        lines.append("static const unsigned char %s_bytes[] = {" % name)
        lines += [",".join(map(str, data[i : i + 32])) + "," for i in range(0, len(data), 32)]
        lines.append("};")
    lines.append("struct fatbin fatbins[] = {")
    lines += ['{"%s", %s_bytes, %d, 0},' % (name, name, len(data)) for name, data in fatbins]
    lines.append("{0, 0, 0, 0}};\n")
    return "\n".join(lines)


class BuildWithKernels(build_ext):
    def build_extension(self, extension):
        flags = get_gencode_flags()
        cuda = get_cuda_home()
        nvcc = os.environ.get("NVCC") or os.path.join(cuda, "bin", "nvcc")
        header, library = find_cudnn(os.path.abspath(os.environ.get("CUDNN_ROOT") or cuda))

        self.force = True  # an object left by a build for other archs must never be reused
        self.mkpath(self.build_temp)
        fatbins = [(name, compile_fatbin(nvcc, flags, name, self.build_temp)) for name in KERNELS]
        embedded = os.path.join(self.build_temp, "fatbins.c")
        with open(embedded, "w") as stream:
            stream.write(render_fatbin_table(fatbins))

        extension.sources.append(embedded)
        extension.include_dirs.append(os.path.join(cuda, "include"))
        # Full paths, so that no search order can find another cuDNN first.
        extension.define_macros.append(("CUDNN_HEADER", '"%s"' % header))
        extension.extra_objects.append(library)
        build_ext.build_extension(self, extension)


setup(
    name="gate-ops",
    version=os.environ.get("CUDAGATE_VERSION") or "0.1.0",
    description="A few CUDA ops on NumPy arrays",
    license="MIT",
    package_dir={"": "src"},
    packages=["gate_ops"],
    install_requires=["numpy"],
    ext_modules=[
        Extension(
            "gate_ops._native",
            sources=["csrc/module.c", "csrc/driver.c", "csrc/conv.c"],
            include_dirs=["csrc"],
            libraries=["dl"],
            extra_compile_args=["-std=gnu11", "-fvisibility=hidden"],
        )
    ],
    cmdclass={"build_ext": BuildWithKernels},
    zip_safe=False,
)
