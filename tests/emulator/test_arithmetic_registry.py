"""The registry rejects each form that it does not understand completely."""

import re

import pytest

from cudagate.emulator.codegen.builder import IrBuilder
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.instructions.registry import get_form


@pytest.mark.parametrize(
    ("spelling", "operand_count", "selectors"),
    [
        ("unknown.s32", 3, ()),
        ("add", 3, ()),
        ("add.s32", 4, ()),
        ("add.ftz.s32", 3, ()),
        ("add.s32.s32", 3, ()),
        ("add.s32", 3, ("", "b0", "")),
        ("add.rz.f16", 3, ()),
        ("mul.s32", 3, ()),
        ("mul.wide.s64", 3, ()),
        ("fma.rn.oob.f16", 4, ()),
        ("sin.approx.f64", 2, ()),
        ("min.xorsign.f32", 3, ()),
        ("setp.ltu.s32", 3, ()),
        ("set.eq.f16x2.f32", 3, ()),
        ("cvt.s32.f32", 2, ()),
        ("cvt.rn.e4m3x2.f32", 3, ()),
        ("cvt.rn.f32.f16x2", 2, ()),
        ("cvt.rs.f16x2.f32", 4, ()),
        ("vadd.u32.u32.u32", 3, ("", "b4", "")),
        ("vadd.u32.u32.u32", 2, ()),
        ("vadd4.u32.u32.u32", 4, ("", "b8000", "", "")),
        ("vadd2.u32.u32.u32.sat.add", 4, ()),
    ],
)
def test_an_unsupported_form_is_named_in_the_error(spelling, operand_count, selectors):
    opcode, *modifiers = spelling.split(".")

    with pytest.raises(UnsupportedPtxError, match=re.escape(f"the instruction `{spelling}`")):
        get_form(opcode, tuple(modifiers), operand_count, selectors)


def test_the_carry_flag_is_the_last_operand_and_result():
    form = get_form("madc", ("lo", "cc", "u64"), 4)

    assert (form.reads_carry, form.operand_types) == (True, ("u64", "u64", "u64", "pred"))
    assert (form.writes_carry, form.result_types) == (True, ("u64", "pred"))


def test_a_variable_truth_table_is_invalid():
    builder = IrBuilder()

    with pytest.raises(InvalidPtxError, match="truth table"):
        get_form("lop3", ("b32",), 5).emit(builder, [builder.wrap_bits("%a", 32)] * 4)


def test_a_chain_of_float_operations_has_no_conversion_to_bits():
    builder = IrBuilder()
    value = builder.create_constant(0x3F800000, 32)
    for _ in range(3):
        (value,) = get_form("add", ("f32",), 3).emit(builder, [value, value])

    assert [line.split()[2] for line in builder.lines] == ["fadd"] * 3
