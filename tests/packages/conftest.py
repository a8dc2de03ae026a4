import functools

import pytest

from support.fixtures.device_code import build_library, make_cubin, make_fatbin, make_ptx
from support.fixtures.packages import make_conda, make_wheel

PACKAGE_WRITERS = {
    ".whl": make_wheel,
    ".conda": make_conda,
    ".tar.bz2": functools.partial(make_conda, suffix=".tar.bz2"),
}


@pytest.fixture(scope="session")
def ops_library():
    """A shared library with device code for sm_70."""
    return build_library(
        make_fatbin(make_cubin("sm_70"), make_ptx("compute_70")), needed=["libcudart.so.10.2"]
    )


@pytest.fixture(params=PACKAGE_WRITERS)
def write_package(request, tmp_path):
    """Return a function that writes files as a package. Parametrized by package format."""
    return functools.partial(PACKAGE_WRITERS[request.param], tmp_path)
