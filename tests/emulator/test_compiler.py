"""Each stage of the PTX compiler, alone. Nothing here needs a toolchain."""

import random
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from cudagate.emulator.compiler import INSTRUMENTED_CHECKS, build_ir, compile_symbol
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.ir.divergence import analyze_divergence
from cudagate.emulator.ir.liveness import analyze_liveness
from cudagate.emulator.ir.model import Call, Ordering, Scope, SiteFlag, Space
from cudagate.emulator.lowering.initializers import Relocation, evaluate_variables
from cudagate.emulator.ptx.expressions import parse_operand
from cudagate.emulator.ptx.module import PtxModule
from cudagate.emulator.ptx.syntax import (
    Address,
    FloatLiteral,
    Group,
    IntegerLiteral,
    Name,
    SourceLocation,
)

HEADER = ".version 7.0\n.target sm_75\n.address_size 64\n"
REGISTERS = ".reg .b32 %r<9>; .reg .b64 %rd<3>; .reg .pred %p<3>; ld.param.u64 %rd1, [data];"
MUTATION_SOURCE = f"""{HEADER}
.global .u32 table[2][2] = {{{{1}}, {{3, 4}}}};
.global .u64 pointer = generic(table)+4;
.func (.param .b32 out) twice(.param .b32 in) {{
  .reg .b32 x; ld.param.b32 x, [in]; add.s32 x, x, x; st.param.b32 [out], x; ret;
}}
.visible .entry k(.param .u64 data) .maxntid 64, 1, 1 {{
  .shared .align 16 .b8 tile[256]; .local .b32 depot[4]; .reg .f32 %f<5>; .reg .b16 %h<3>;
  {REGISTERS}
  mov.u32 %r1, %tid.x; ld.global.v2.f32 {{%f1, %f2}}, [%rd1+8];
  fma.rn.f32 %f3, %f1, %f2, 0f3F800000;
again:
  atom.shared.cas.b32 %r2, [tile+4], 0, 1; setp.ne.and.s32 %p1|%p2, %r2, 0, !%p1; @%p1 bra again;
  shfl.sync.down.b32 %r3|%p2, %r1, 1, 31, -1; vote.sync.ballot.b32 %r4, %p2, -1; bar.sync 0;
  {{ .param .b32 a; .param .b32 b; st.param.b32 [a], %r3; call (b), twice, (a);
    ld.param.b32 %r5, [b]; }}
  mov.b32 {{%h1, %h2}}, %r5; @!%p2 st.local.u16 [depot], %h2; ld.global.u64 %rd2, [pointer];
  cvt.rzi.s32.f32 %r6, %f3; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r7}}, [tile];
  cp.async.ca.shared.global [tile], [%rd1], 4; cp.async.wait_all; membar.gl; st.u32 [%rd2], %r6;
}}
"""


def create_module(body, prefix=""):
    return PtxModule(f"{HEADER}{prefix}.entry k(.param .u64 data)\n{{\n{REGISTERS}\n{body}\n}}\n")


def list_calls(body, prefix="", checks=()):
    kernel = build_ir(create_module(body, prefix), "k", checks)
    instructions = (item for block in kernel.blocks for item in block.iter_instructions())
    return [item for item in instructions if isinstance(item, Call)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("!%p1", Name("%p1", prefix="!")),
        ("%tid.x", Name("%tid", suffix="x")),
        ("[%rd1+-8]", Address(Name("%rd1", offset=-8))),
        ("[tile + 4*(1<<3)]", Address(Name("tile", offset=32))),
        ("%r1|%p1", Group("|", (Name("%r1"), Name("%p1")))),
        ("{%r1, _}", Group("{", (Name("%r1"), Name("_")))),
        ("017", IntegerLiteral(15)),
        ("0xffU", IntegerLiteral(255)),
        ("-7/2", IntegerLiteral(-3)),
        ("0f3F800000", FloatLiteral(0x3F800000, 32)),
        ("1.5", FloatLiteral(0x3FF8000000000000, 64)),
    ],
)
def test_operands_are_parsed(text, expected):
    assert parse_operand(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", "garbage", f"{HEADER}.entry k() {{ ret;", f"{HEADER}.entry k() {{}} .entry k() {{}}"],
)
def test_a_malformed_module_is_invalid(text):
    with pytest.raises(InvalidPtxError):
        PtxModule(text)


@pytest.mark.parametrize(
    "body",
    ["mov.b32 %r9, 1;", "mov.b32 %r1, abort();", "bra nowhere;", "bar.sync 1, 64, 3;", "ret"],
)
def test_a_malformed_kernel_is_invalid(body):
    with pytest.raises(InvalidPtxError):
        list_calls(body)


def test_an_unknown_opcode_makes_the_whole_kernel_unsupported():
    with pytest.raises(UnsupportedPtxError, match=r"frobnicate\.b32"):
        list_calls("ret; frobnicate.b32 %r1, %r2;")


def test_an_unknown_modifier_is_unsupported_only_where_it_executes():
    (call,) = list_calls("@%p1 ld.global.newmode.u32 %r1, [%rd1];")
    assert (call.function, call.guard.name) == ("unsupported", "%p1")


def test_the_ir_keeps_orderings_scopes_and_fences():
    calls = list_calls("st.release.cta.shared.u32 [%r1+4], 1; fence.sc.gpu; ld.u8 %r2, [%rd1];")
    assert [(call.function, call.access.ordering, call.access.scope) for call in calls] == [
        ("store", Ordering.RELEASE, Scope.BLOCK),
        ("fence", Ordering.ACQUIRE_RELEASE, Scope.DEVICE),
        ("load", Ordering.WEAK, Scope.DEVICE),
    ]
    assert (calls[0].access.space, calls[0].access.offset) == (Space.SHARED, 4)


def test_code_inlined_from_a_toolkit_header_has_the_line_of_its_caller():
    files = (
        '.file 1 "/src/ops.cu"\n.file 2 "/opt/cuda/include/atomics.hpp"\n.file 3 "/src/util.h"\n'
    )
    body = (
        ".loc 1 5 1\n.loc 2 99 3, function_name $f, inlined_at 1 5 1\nmembar.gl;\n"
        ".loc 3 8 1, function_name $g, inlined_at 1 5 1\nmembar.gl;"
    )
    locations = [call.location for call in list_calls(body, files)]
    assert locations == [SourceLocation("/src/ops.cu", 5), SourceLocation("/src/util.h", 8)]


def test_inline_assembly_inside_triton_functions_has_the_line_of_its_statement():
    files = '.file 1 "/src/ops.py"\n.file 2 "/lib/triton/language/standard.py"\n'
    body = (
        ".loc 1 5 1\n.loc 2 99 3, function_name $f, inlined_at 1 5 1\n"
        "// begin inline asm\n.loc 1 6 1\nmembar.gl;\n// end inline asm\n.loc 1 9 1\nmembar.gl;"
    )
    locations = [call.location for call in list_calls(body, files)]
    assert locations == [SourceLocation("/src/ops.py", 5), SourceLocation("/src/ops.py", 9)]


def test_initial_values_have_gaps_and_relocations():
    module = PtxModule(MUTATION_SOURCE)
    pointer, table = evaluate_variables(module, [module.get_variable("pointer")])
    assert pointer.relocations == (Relocation(0, 8, 0, "table", 4),)
    assert memoryview(table.initial_bytes).cast("I").tolist() == [1, 0, 3, 4]


@pytest.mark.parametrize(("bound", "is_varying"), [("%ntid.x", False), ("%tid.x", True)])
def test_a_loop_counter_is_varying_only_if_lanes_leave_the_loop_apart(bound, is_varying):
    body = f"""mov.u32 %r1, 0;
        again: add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, {bound}; @%p1 bra again;
        st.global.u32 [%rd1], %r1;"""
    kernel = build_ir(create_module(body), "k", ())
    varying = analyze_divergence(kernel, analyze_liveness(kernel)).varying
    assert ("%r1" in {register.name for register in varying}) == is_varying


@pytest.mark.parametrize(("ordering", "polls"), [(".volatile", True), ("", False)])
def test_only_a_loop_that_may_observe_other_threads_yields(ordering, polls):
    body = f"again: ld{ordering}.global.u32 %r1, [%rd1]; setp.eq.u32 %p1, %r1, 0; @%p1 bra again;"
    load, *others = list_calls(body)
    assert [call.function for call in others] == ["yield_if_stalled"] * polls
    assert (SiteFlag.IS_POLLING in load.flags) == polls


def test_checks_are_instrumentation_that_can_be_left_out():
    body = "ld.global.u64 %rd2, [%rd1]; st.global.u32 [%rd2], 1;"
    assert [(call.function, call.flags) for call in list_calls(body)] == [("load", 0), ("store", 0)]
    load, report, store = list_calls(body, checks=INSTRUMENTED_CHECKS)
    assert (report.function, report.guard) == ("report_undefined", load.results[1])
    assert SiteFlag.CHECKS_RACES in load.flags & store.flags


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("syntax", "opcode='shfl'"),
        ("ir", "fence() [generic.acquire_release.device"),
        ("instrumented", "checks_races"),
        ("llvm", "@cudagate_code"),
    ],
)
def test_each_stage_can_be_printed(tmp_path, stage, expected):
    (tmp_path / "k.ptx").write_text(MUTATION_SOURCE)
    command = [sys.executable, "-m", "cudagate.emulator.compiler", tmp_path / "k.ptx", "k"]
    assert expected in subprocess.check_output([*command, "--stage", stage], text=True)


def iter_mutations(count, seed):
    tokens, rng = re.findall(r"\.?[\w%$]+|\s+|.", MUTATION_SOURCE), random.Random(seed)
    indexes = [index for index, token in enumerate(tokens) if token.strip()]
    replacements = [*dict.fromkeys(tokens), "", "_", "-1", "9" * 30, "1e999", "é", '"']
    replacements += [".pred", ".f16", ".f64", ".b8", ".b128", ".v4", ".wide", ".sat", "{}", "()"]
    for _ in range(count):
        mutated = list(tokens)
        index = rng.choice(indexes)
        similar = [item for item in replacements if item[:1] == tokens[index][:1]]
        mutated[index] = rng.choice(rng.choice([replacements, similar]))
        yield "".join(mutated)


def test_mutated_ptx_compiles_or_gives_a_ptx_error():
    compiled_count = 0
    for text in iter_mutations(count=120, seed=0):
        with suppress(InvalidPtxError, UnsupportedPtxError):
            assert (
                compile_symbol(PtxModule(text), "k", INSTRUMENTED_CHECKS, False)[:4] == b"\x7fELF"
            )
            compiled_count += 1
    assert 20 < compiled_count < 120
