"""A kernel is compiled on its first launch, then cached."""

from dataclasses import replace

import numpy as np
import pytest

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.portable import locate_portable_emulator, write_portable_emulator
from support.fixtures import fatbins
from support.fixtures.emulator_driver import get_emulator, run_on_emulator

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PTX_HEADER = ".version 6.2\n.target sm_35\n.address_size 64\n"
MODULE = f"""// A comment with a ; and a {{
{PTX_HEADER}.global .u32 unused[2] = {{1, 2}};
.global .u32 used = 7;
.func (.param .b32 out) helper();
.visible .entry other() {{ {{ frobnicate; }} }}
.func (.param .b32 out) helper() {{ // }}
  .reg .b32 %r; ld.global.u32 %r, [used]; st.param.b32 [out], %r; ret; }}
.visible .entry store_used(.param .u64 to) {{
  .reg .b32 %r; .reg .b64 %a; .param .b32 got;
  call (got), helper, ();
  ld.param.b32 %r, [got]; ld.param.u64 %a, [to]; st.global.u32 [%a], %r; ret;
}}
.section .debug_str {{ .b8 119 }}
"""


@pytest.fixture
def emulator(tmp_path):
    """An emulator with an empty cache."""
    return replace(get_emulator(), cache_directory=tmp_path / "cache")


def make_ptx_fatbin(text):
    return fatbins.make_fatbin(
        fatbins.FatbinEntry(fatbins.PTX, Arch(35), text.encode() + b"\0", (6, 2), None)
    )


def launch_kernel(emulator, image, kernel="store_used", **options):
    def load_and_launch(driver):
        module = driver.call_for_handle("cuModuleLoadData", image)
        return driver.launch_kernel(module, kernel, np.zeros(1, np.int32))[0][0]

    return run_on_emulator(None, load_and_launch, emulator=emulator, **options)


def list_libraries(emulator):
    return list(emulator.cache_directory.glob("libraries/*.so"))


def test_only_the_launched_kernel_is_compiled_and_only_when_it_changes(emulator):
    other_kernels = "".join(f".visible .entry k{index}() {{ ret; }}\n" for index in range(3000))
    assert launch_kernel(emulator, make_ptx_fatbin(MODULE + other_kernels)).value == 7
    assert launch_kernel(emulator, make_ptx_fatbin(MODULE)).value == 7
    assert len(list_libraries(emulator)) == 1
    assert launch_kernel(emulator, make_ptx_fatbin(MODULE.replace("= 7", "= 8"))).value == 8


def test_a_warm_run_needs_no_server_and_a_corrupt_library_is_recompiled(emulator):
    image, without_server = make_ptx_fatbin(MODULE), replace(emulator, server_name="")
    assert launch_kernel(without_server, image).event_kinds == ["unsupported"]
    assert launch_kernel(emulator, image).value == 7
    assert launch_kernel(without_server, image).value == 7
    list_libraries(emulator)[0].write_bytes(b"corrupt")
    assert launch_kernel(emulator, image).value == 7


def test_an_unsupported_kernel_is_cached_with_its_reason(emulator):
    image = make_ptx_fatbin(MODULE)
    first_session = launch_kernel(emulator, image, "other")
    assert (first_session.code, first_session.event_kinds) == (801, ["image", "unsupported"])
    assert "frobnicate" in first_session.events[-1].message
    assert launch_kernel(replace(emulator, server_name=""), image, "other") == first_session


def test_a_portable_emulator_runs_its_fatbins_without_a_server(tmp_path):
    image, machine = make_ptx_fatbin(MODULE), EmulatedMachine(Arch(75), Version.parse("470"))
    write_portable_emulator([(image, {})], [machine], tmp_path / "written")
    emulator = locate_portable_emulator((tmp_path / "written").rename(tmp_path / "moved é"))

    def read_variable(driver):
        module = driver.call_for_handle("cuModuleLoadData", image)
        address = driver.call_for_handle("cuModuleGetGlobal_v2", None, module, b"unused")
        return driver.copy_to_host(address, np.zeros(2, np.int32)).tolist()

    assert launch_kernel(emulator, image, driver="470").value == 7
    assert run_on_emulator(None, read_variable, driver="470", emulator=emulator).value == [1, 2]
    assert launch_kernel(emulator, image, driver="580").event_kinds == ["unsupported"]
