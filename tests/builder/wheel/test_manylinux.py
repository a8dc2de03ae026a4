"""Run the real gcc, linker and loader on C++ that needs a libstdc++ newer than manylinux_2_28's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cudagate.binary.reader import read_binary
from cudagate.builder.wheel.manylinux import write_libstdcxx_stub
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import find_newest_required_version
from support.fixtures.toolchain import TRIPLET, get_cuda_tools, run_gxx

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = """
#include <exception>
#include <iostream>
#include <sstream>
#include <vector>
extern "C" void run(int count) {
    std::ostringstream text;
    std::exception_ptr caught;
    try { std::vector<long> huge(-count); } catch (...) { caught = std::current_exception(); }
    try { std::rethrow_exception(caught); } catch (std::length_error &) { text << count << .5; }
    std::cout << text.str() << std::endl;
}
"""


@pytest.fixture(scope="module")
def object_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cxx")
    (directory / "a.cpp").write_text(SOURCE)
    run_gxx("-c", "-fPIC", "a.cpp", cwd=directory)
    return directory / "a.o"


def get_glibcxx_version(library):
    return find_newest_required_version(read_binary(library), "GLIBCXX")[0]


def test_a_new_gcc_links_against_old_libstdcxx_symbols(tmp_path, object_file):
    run_gxx("-shared", object_file, "-o", tmp_path / "plain.so")
    assert get_glibcxx_version(tmp_path / "plain.so") > Version.parse("3.4.24")

    archive = Path(run_gxx("-print-file-name=libstdc++.a").strip())
    setup_script = write_libstdcxx_stub(
        archive.with_suffix(".so"), archive, Version.from_parts(2, 28), tmp_path / "old"
    )
    tool_names = {"CC": "gcc", "CXX": "g++", "AR": "ar"}
    tool_variables = {
        name: f"{get_cuda_tools()}/bin/{TRIPLET}-{tool}" for name, tool in tool_names.items()
    }
    script = f'{setup_script}"$CXX" -shared -Wl,-z,defs $LDFLAGS {object_file} -o fit.so'
    subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | tool_variables, check=True
    )
    assert get_glibcxx_version(tmp_path / "fit.so") <= Version.parse("3.4.24")
    assert "libstdc++.so.6" in read_binary(tmp_path / "fit.so").host.needed

    call_script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).run(7)"
    assert (
        subprocess.check_output([sys.executable, "-c", call_script, tmp_path / "fit.so"])
        == b"70.5\n"
    )
