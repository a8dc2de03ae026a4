"""Which accesses passes/replicas.py exempts from the race check."""

import pytest

from cudagate.emulator.compiler import build_ir
from cudagate.emulator.ir.model import Call, Compute, SiteFlag
from cudagate.emulator.ptx.module import PtxModule

OWNER_STORE = "setp.eq.b32 %p0, %r0, 0; @%p0 st.global.b32 [%rd0], %r1;"
BRANCH = "setp.eq.b32 %p1, %r1, 7; @%p1 bra end;"
LOOP = (
    "mov.b32 %r2, 0; mov.b32 %r3, %r2; loop: add.s32 %r2, %r2, %r1;"
    "mad.wide.u32 %rd1, %r3, 4, %rd0; ld.global.b32 %r1, [%rd1];"
    "add.s32 %r3, %r3, 1; setp.lt.s32 %p2, %r3, 9; @%p2 bra loop; add.s32 %r1, %r1, %r2;"
)


def list_instructions(body, shared_name="global_smem"):
    module = PtxModule(f"""
        .version 8.0 .target sm_80 .address_size 64
        .extern .shared .align 16 .b8 {shared_name}[];
        .entry k(.param .u64 data) .reqntid 128 {{
          .reg .b32 %r<4>; .reg .b64 %rd<2>; .reg .pred %p<3>;
          ld.param.u64 %rd0, [data]; mov.u32 %r0, %tid.x; ld.global.b32 %r1, [%rd0];
          {body}
        }}""")
    kernel = build_ir(module, "k", {"data-race"})
    return [item for block in kernel.blocks for item in block.iter_instructions()]


@pytest.mark.parametrize(
    ("body", "exempt_bits"),
    [
        (OWNER_STORE, 1023),
        (f"shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1; {OWNER_STORE}", 992),
        (f"{BRANCH} add.s32 %r1, %r1, 1; end: {OWNER_STORE}", 1023),
        (f"{BRANCH} st.global.b32 [%rd0+4], 1; end: {OWNER_STORE}", 0),
        (f"{BRANCH} {LOOP} end: {OWNER_STORE}", 1023),
        (f"{LOOP} {OWNER_STORE}", 1023),
        (f"end: add.s32 %r1, %r1, 1; {BRANCH} {OWNER_STORE}", 0),
        (f"{OWNER_STORE} st.shared.b32 [global_smem], %r1;", 0),
        (f"{OWNER_STORE} cvt.u64.u32 %rd1, %r1; ld.global.b32 %r2, [%rd1];", 0),
        (f"{OWNER_STORE} ld.shared.b32 %r2, [%r1];", 0),
        ("setp.eq.b32 %p0, %r0, 0; @!%p0 st.global.b32 [%rd0], %r1;", 0),
        (
            "and.b32 %r2, %r0, 96; setp.eq.b32 %p0, %r2, 0; setp.gt.s32 %p1, %r1, 0;"
            "and.pred %p2, %p0, %p1; @%p2 st.global.b32 [%rd0], %r1;",
            96,
        ),
    ],
)
def test_load_is_checked_in_each_thread_where_its_value_can_have_an_effect(body, exempt_bits):
    instructions = list_instructions(body)
    load = next(
        item
        for item in instructions
        if isinstance(item, Call) and item.function == "load" and item.flags & SiteFlag.CHECKS_RACES
    )
    masks = [
        item.operands[1].bits
        for item in instructions[: instructions.index(load)]
        if isinstance(item, Compute) and item.mnemonic == "and.b32"
    ]
    assert (masks, bool(load.guard)) == (([exempt_bits], True) if exempt_bits else ([], False))


@pytest.mark.parametrize(("shared_name", "expected"), [("global_smem", True), ("tile", False)])
def test_only_triton_kernels_may_replicate_shared_stores(shared_name, expected):
    *_, store = list_instructions(f"st.shared.b32 [{shared_name}], %r1;", shared_name)
    assert bool(store.flags & SiteFlag.MAY_BE_REPLICATED) == expected
