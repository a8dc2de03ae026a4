"""The driver library loads fatbins, fatbin wrappers, PTX text and cubins, and rejects the rest."""

import ctypes
import struct
from dataclasses import replace

import numpy as np
import pytest

from cudagate.emulator.records import compute_digest, encode_record
from support.fixtures.device_code import make_cubin
from support.fixtures.emulator_driver import get_emulator, run_on_emulator
from support.fixtures.fatbins import SIGNATURE
from tests.emulator.test_kernel_cache import make_ptx_fatbin

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

PTX = """.version 6.2
.target sm_35
.address_size 64
.global .u32 values[2] = {5, 6};
.global .u64 pointer = generic(values) + 4;
.visible .entry read_pointer(.param .u64 output) {
  .reg .b32 %value; .reg .b64 %address;
  ld.global.u64 %address, [pointer]; ld.u32 %value, [%address];
  ld.param.u64 %address, [output]; st.global.u32 [%address], %value; ret;
}
"""
FATBIN = make_ptx_fatbin(PTX)


def launch_from_image(image, load_call="cuModuleLoadData", kernel="read_pointer", **options):
    def load_and_launch(driver):
        module = driver.call_for_handle(load_call, image)
        return driver.launch_kernel(module, kernel, np.zeros(1, np.int32))[0][0]

    return run_on_emulator(None, load_and_launch, **options)


def test_a_fatbin_its_wrapper_and_ptx_text_run(tmp_path):
    fatbin = ctypes.create_string_buffer(FATBIN)
    wrapper = struct.pack("=IIQQ", 0x466243B1, 1, ctypes.addressof(fatbin), 0)
    assert [launch_from_image(image).value for image in (FATBIN, wrapper, PTX.encode())] == [6] * 3

    (path := tmp_path / 'a "é" \\.ptx').write_text(PTX)
    session = launch_from_image(bytes(path), "cuModuleLoad")
    assert (session.value, {event.binary for event in session.events}) == (6, {str(path)})


@pytest.mark.parametrize(
    ("image", "code"),
    [
        (b"not PTX", 218),
        (PTX.encode()[:-3], 218),
        (PTX.replace("%value, [%address]", "%undeclared, [%address]").encode(), 218),
        (b"", 200),
        (SIGNATURE + struct.pack("<Q", 1 << 40), 200),
        (FATBIN[:16] + bytes(len(FATBIN) - 16), 200),
    ],
    ids=["text", "truncated", "bad body", "empty", "unmapped size", "no entries"],
)
def test_a_malformed_image_gives_the_error_of_a_driver(image, code):
    session = launch_from_image(image)
    assert (session.code, session.failed_checks) == (code, ["no-kernel-image"])


def test_a_bare_cubin_is_unsupported_on_its_gpu_and_rejected_on_another():
    cubin = make_cubin("sm_75", kernels=["scale"]).payload
    session = launch_from_image(cubin, kernel="scale")
    assert (session.code, session.event_kinds) == (801, ["image", "unsupported"])
    assert launch_from_image(cubin, kernel="scale", gpu="sm_80").code == 209


@pytest.mark.parametrize("size", [127, 128, 129, 256, 1000])
def test_an_image_of_any_size_is_found_in_the_artifact_index(tmp_path, size):
    image = b".version 6.2\n.target sm_35\n".ljust(size)
    fields = {"binary": "ops.so", "fatbin_number": 2, "fatbin_count": 3}
    (tmp_path / compute_digest(image)).write_bytes(encode_record(fields))
    (event,) = run_on_emulator(
        None,
        lambda driver: driver.call_for_handle("cuModuleLoadData", image).value,
        emulator=replace(get_emulator(), artifact_directory=tmp_path),
    ).events
    assert (event.kind, event.binary, event.fatbin_number) == ("image", "ops.so", 2)
