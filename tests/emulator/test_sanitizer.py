"""Each check inside a kernel reports its faulty variant, and not its sound one."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from support.fixtures.emulator_driver import compile_fatbin, prepare_emulator, run_on_emulator

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = Path(__file__).parent / "kernels/sanitizer.cu"
RACES = """
    unchanged_in_place
    read_after_write write_after_read write_after_broadcast within_warp half_warp_mask named_barrier
    adjacent_bytes word_then_byte equal_stores between_blocks clear_then_add block_scope
    compare_and_swap_loop last_block release_and_acquire lock long_history async_copy
    volatile_data early_exit_flag lock_without_acquire claim_and_publish reset_polled_flag
    volatile_clear_then_add uncached_poll overwrite_loaded_tile last_lane
"""
UNINITIALIZED_READS = """
    copy_padding discard_result partial_tile undefined_index undefined_accumulator defined_poison
    conditional_load undefined_branch unchanged_accumulator shared_counter
"""
EXPECTED_CHECKS = {
    **dict.fromkeys(RACES.split(), "data-race"),
    **dict.fromkeys(UNINITIALIZED_READS.split(), "uninitialized-read"),
    **dict.fromkeys(["exited_lane", "own_lane_in_mask"], "invalid-sync"),
    "recursion": "stack-overflow",
}
LOCKSTEP_PTX = """
.version 6.0
.target sm_35
.address_size 64
.entry exchange(.param .u64 data, .param .u64 fresh, .param .u32 distance) {
  .shared .align 4 .b8 tile[512];
  .reg .b32 thread, other, address, value, base;
  mov.u32 thread, %tid.x; mov.u32 base, tile; ld.param.u32 other, [distance];
  mad.lo.u32 address, thread, 4, base; st.volatile.shared.u32 [address], thread;
  xor.b32 other, other, thread;
  mad.lo.u32 address, other, 4, base; ld.volatile.shared.u32 value, [address];
}
// Lane 0 of each warp takes a lock, and all lanes then increment their own counter.
.entry warp_lock(.param .u64 data, .param .u64 fresh, .param .u32 unused) {
  .reg .b32 lane, value, state; .reg .b64 lock, counter; .reg .pred is_follower, is_busy;
  mov.u32 lane, %laneid; ld.param.u64 lock, [data]; mad.wide.u32 counter, lane, 4, lock;
  setp.ne.u32 is_follower, lane, 0; @is_follower bra LOCKED;
SPIN:
  atom.global.cas.b32 value, [lock], 0, 1; setp.ne.u32 is_busy, value, 0; @is_busy bra SPIN;
LOCKED:
  membar.gl; ld.global.u32 value, [counter+128];
  mov.u32 lane, 0;
WAIT: // the warp yields while it holds the lock
  ld.volatile.global.u32 state, [lock]; add.u32 lane, lane, state;
  setp.lt.u32 is_busy, lane, 8; @is_busy bra WAIT;
  add.u32 value, value, 1; st.global.u32 [counter+128], value; membar.gl;
  @!is_follower atom.global.exch.b32 value, [lock], 0;
}
"""


@pytest.fixture(scope="module")
def run_kernel():
    def compile_kernels(directory):
        flags = "-lineinfo", "-gencode", "arch=compute_80,code=compute_80"
        compile_fatbin(SOURCE, directory / "sanitizer.fatbin", *flags)
        (directory / "lockstep.fatbin").write_text(LOCKSTEP_PTX)

    directory = prepare_emulator("sanitizer", compile_kernels)

    def launch_kernel(name, argument, fatbin="sanitizer", gpu="sm_80"):
        def load_and_launch(driver):
            fresh = driver.call_for_handle("cuMemAlloc_v2", ctypes.c_size_t(4096 * 4))
            arguments = np.zeros(4096, np.int32), fresh, ctypes.c_int(argument)
            module = driver.load_module(fatbin)
            return driver.launch_kernel(module, name, *arguments, grid=4, block=128)[0]

        return run_on_emulator(directory, load_and_launch, gpu=gpu)

    return launch_kernel


@pytest.mark.parametrize(("kernel", "check"), EXPECTED_CHECKS.items())
def test_only_the_faulty_variant_is_reported(run_kernel, kernel, check):
    sound = run_kernel(kernel, 0)
    assert (sound.code, sound.failed_checks) == (0, [])
    assert set(run_kernel(kernel, 1).failed_checks) == {check}


def test_a_race_names_both_source_lines_and_the_program_goes_on(run_kernel):
    lines = SOURCE.read_text().splitlines()
    first, second = (
        next(number for number, line in enumerate(lines, 1) if line.endswith(f"{ordinal} access"))
        for ordinal in ("first", "second")
    )
    session = run_kernel("read_after_write", 1)
    (event,) = (event for event in session.events if event.check)
    assert (Path(event.file).name, event.line) == (SOURCE.name, second)
    assert event.message.endswith(f"thread (0,0,0) of block (0,0,0) at sanitizer.cu:{first}")
    assert "shared array `tile`" in event.message
    assert (session.code, session.value[2048 + 40]) == (0, 8)


@pytest.mark.parametrize(
    ("gpu", "distance", "expected"),
    [("sm_60", 1, []), ("sm_70", 1, ["data-race"]), ("sm_60", 32, ["data-race"])],
)
def test_warp_synchronous_code_is_sound_only_before_sm_70(run_kernel, gpu, distance, expected):
    assert sorted(set(run_kernel("exchange", distance, "lockstep", gpu).failed_checks)) == expected


def test_a_warp_reconverges_after_one_lane_waits_before_sm_70(run_kernel):
    session = run_kernel("warp_lock", 0, "lockstep", "sm_60")
    assert (session.failed_checks, session.value[32:64].tolist()) == ([], [16] * 32)


def test_a_lock_serializes_all_threads(run_kernel):
    assert run_kernel("lock", 0).value[100] == 4 * 128


def test_lanes_shuffle_across_different_instructions(run_kernel):
    expected = [(lane ^ 1) * 2 if lane & 1 else (lane ^ 1) + 100 for lane in range(128)]
    assert run_kernel("shuffle_across_branches", 0).value[2048:2176].tolist() == expected
