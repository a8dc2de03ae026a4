"""Sample packages for the tests of documented interfaces, written into the working directory."""

from pathlib import Path

from support.fixtures.device_code import build_library, corrupt_container, make_cubin, make_ptx
from support.fixtures.device_code import make_fatbin as fatbin
from support.fixtures.packages import make_conda, make_wheel

WHEEL_TAG = "cp37-cp37m-manylinux2014_x86_64"
MODULE_SOURCE = 'int puts(const char *); void PyInit__C(void) { puts("x"); }'
CUDNN_SOURCE = "long cudnnGetVersion(void) { return 7605; }"


def make_fatbin():
    cubins = [make_cubin(arch, "scale", toolkit="10.2") for arch in ("sm_35", "sm_61", "sm_75")]
    return fatbin(*cubins, make_ptx("compute_75", "scale", isa="6.5"))


def make_valid_package():
    """Return a conda package that runs on sm_35, sm_61 and sm_75."""
    dependencies = ["python 3.7.*", "cudatoolkit 10.2.*"]
    files = {"lib/libops.so": build_library(make_fatbin())}
    return make_conda(Path("valid"), files, name="ops", depends=dependencies)


def make_previous_wheel():
    """Return version 1.0, which has a kernel and a library that `make_invalid_wheel` omits."""
    files = {
        "ops/_C.so": build_library(
            make_fatbin(), fatbin(make_cubin("sm_75", "gone")), source=MODULE_SOURCE
        ),
        "ops/libold.so": build_library(make_fatbin()),
    }
    return make_wheel(Path("previous"), files, name="ops", tag=WHEEL_TAG)


def make_invalid_wheel():
    """Return version 2.0, with a kernel for sm_75 only, corrupt files and an absolute RPATH."""
    complete_fatbin, partial_fatbin = (
        make_fatbin(),
        fatbin(make_cubin("sm_75", "total", toolkit="10.2")),
    )
    needed_libraries = ["libcudnn.so.7", "libmissing.so"]
    files = {
        "ops/_C.so": build_library(
            complete_fatbin, partial_fatbin, source=MODULE_SOURCE, needed=needed_libraries
        ),
        "ops/libbroken.so": build_library(corrupt_container(complete_fatbin)),
        "ops/libcudnn.so.7": build_library(soname="libcudnn.so.7", source=CUDNN_SOURCE),
        "ops/libempty.so": b"",
        "ops/librpath.so": build_library(
            complete_fatbin, rpath="/opt/build", sections={".cask": partial_fatbin}
        ),
    }
    return make_wheel(Path("invalid"), files, name="ops", version="2.0", tag=WHEEL_TAG)


def make_unreadable_wheel():
    path = Path("unreadable.whl")
    path.write_text("not a zip file")
    return path
