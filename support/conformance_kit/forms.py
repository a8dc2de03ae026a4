"""Candidate PTX instruction forms. A recording omits those that the driver's compiler rejects."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple


class Form(NamedTuple):
    """PTX text on the outputs d0.. and the inputs a0.., with the temporary predicate p.

    An input type that ends in "~" takes values near 1 only, and "shift" takes small integers.
    """

    text: str
    output_types: list[str]
    input_types: list[str]


INTEGERS = ["u16", "s16", "u32", "s32", "u64", "s64"]
BITS = ["b16", "b32", "b64"]
FLOATS = ["f32", "f64", "f16", "f16x2", "bf16", "bf16x2"]
ROUNDINGS = ["", ".rn", ".rz", ".rm", ".rp"]
INTEGER_ROUNDINGS = [".rni", ".rzi", ".rmi", ".rpi"]
FTZ, SAT = ["", ".ftz"], ["", ".sat"]
BINARY_INTEGER_OPCODES = [
    *("add", "sub", "add.sat", "sub.sat", "mul.lo", "mul.hi", "mul24.lo", "mul24.hi"),
    *("div", "rem", "min", "max", "min.relu", "max.relu"),
]
COMPARISONS = [
    *("eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"),
    *("equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"),
]


def create_form(opcode: str, output: str, *inputs: str, suffix: str = "") -> Form:
    operands = "".join(f", a{index}" for index in range(len(inputs)))
    return Form(f"{opcode} d0{operands}{suffix};", [output], list(inputs))


def generate_integer_forms() -> Iterator[Form]:
    for type_ in [*INTEGERS, "u16x2", "s16x2"]:
        wide = f"{type_[0]}{int(type_[1:3]) * 2}"
        for opcode in BINARY_INTEGER_OPCODES:
            yield create_form(f"{opcode}.{type_}", type_, type_, type_)
        for opcode in [
            "mad.lo",
            "mad.hi",
            "mad.hi.sat",
            "mad24.lo",
            "mad24.hi",
            "mad24.hi.sat",
            "sad",
        ]:
            yield create_form(f"{opcode}.{type_}", type_, type_, type_, type_)
        for opcode in "abs", "neg":
            yield create_form(f"{opcode}.{type_}", type_, type_)
        if type_ in INTEGERS[:4]:
            yield create_form(f"mul.wide.{type_}", wide, type_, type_)
            yield create_form(f"mad.wide.{type_}", wide, type_, type_, wide)
        for opcode in "bfind", "bfind.shiftamt":
            yield create_form(f"{opcode}.{type_}", "u32", type_)
        yield create_form(f"bfe.{type_}", type_, type_, "shift", "shift")
        yield create_form(f"shr.{type_}", type_, type_, "shift")
        for mode in "clamp", "wrap":
            yield create_form(f"szext.{mode}.{type_}", type_, type_, "shift")
        for opcode in "add", "sub":
            yield Form(
                f"{opcode}.cc.{type_} d0, a0, a1; {opcode}c.{type_} d1, a2, a3;",
                [type_, type_],
                [type_] * 4,
            )
        yield Form(
            f"mad.lo.cc.{type_} d0, a0, a1, a2; madc.hi.{type_} d1, a0, a1, a3;",
            [type_, type_],
            [type_] * 4,
        )
    for type_ in BITS:
        for opcode in "and", "or", "xor":
            yield create_form(f"{opcode}.{type_}", type_, type_, type_)
        for opcode in "not", "cnot", "brev":
            yield create_form(f"{opcode}.{type_}", type_, type_)
        for opcode in "popc", "clz":
            yield create_form(f"{opcode}.{type_}", "u32", type_)
        for opcode in "shl", "shr":
            yield create_form(f"{opcode}.{type_}", type_, type_, "shift")
        yield create_form(f"bfi.{type_}", type_, type_, type_, "shift", "shift")
    for mode in "clamp", "wrap":
        yield create_form(f"bmsk.{mode}.b32", "b32", "shift", "shift")
        for direction in "lr":
            yield create_form(f"shf.{direction}.{mode}.b32", "b32", "b32", "b32", "shift")
    for mode in ["", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"]:
        yield create_form(f"prmt.b32{mode}", "b32", "b32", "b32", "b32")
    for table in 0x1A, 0x96, 0xE8, 0xCA:
        yield create_form("lop3.b32", "b32", "b32", "b32", "b32", suffix=f", {table}")
    for opcode, a, b in product(["dp4a", "dp2a.lo", "dp2a.hi"], ["u32", "s32"], ["u32", "s32"]):
        yield create_form(f"{opcode}.{a}.{b}", "s32", a, b, "s32")
    for opcode, lanes, type_, sat in product(
        ["vadd", "vsub", "vabsdiff", "vmin", "vmax", "vavrg"], ["", "2", "4"], ["u32", "s32"], SAT
    ):
        yield create_form(
            f"{opcode}{lanes}.{type_}.{type_}.{type_}{sat}", type_, *[type_] * (3 if lanes else 2)
        )


def generate_float_forms() -> Iterator[Form]:
    for type_, ftz in product(FLOATS, FTZ):
        for rounding, sat in product(ROUNDINGS, [*SAT, ".relu"]):
            for opcode in "add", "sub", "mul":
                yield create_form(f"{opcode}{rounding}{ftz}{sat}.{type_}", type_, type_, type_)
            for opcode in "fma", "mad":
                yield create_form(
                    f"{opcode}{rounding}{ftz}{sat}.{type_}", type_, type_, type_, type_
                )
        for mode in [*ROUNDINGS[1:], ".approx", ".full"]:
            yield create_form(f"div{mode}{ftz}.{type_}", type_, type_, type_)
            for opcode in ["rcp", "sqrt", "rsqrt", "sin", "cos", "lg2", "ex2", "tanh"]:
                yield create_form(f"{opcode}{mode}{ftz}.{type_}", type_, type_)
        for opcode, nan, sign in product(["min", "max"], ["", ".NaN"], ["", ".xorsign.abs"]):
            yield create_form(f"{opcode}{ftz}{nan}{sign}.{type_}", type_, type_, type_)
        for opcode in "abs", "neg":
            yield create_form(f"{opcode}{ftz}.{type_}", type_, type_)
    for type_ in "f32", "f64":
        yield create_form(f"copysign.{type_}", type_, type_, type_)
        for test in ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]:
            yield Form(f"testp.{test}.{type_} p, a0; selp.u32 d0, 1, 0, p;", ["u32"], [type_])
        yield Form(f"mul.{type_} d0, a0, a1; add.{type_} d0, d0, a2;", [type_], [f"{type_}~"] * 3)
        yield Form(
            f"mul.rn.{type_} d0, a0, a1; add.rn.{type_} d0, d0, a2;", [type_], [f"{type_}~"] * 3
        )


def generate_comparison_forms() -> Iterator[Form]:
    for comparison, ftz, type_ in product(COMPARISONS, FTZ, INTEGERS + FLOATS):
        if "x2" not in type_:
            yield Form(
                f"setp.{comparison}{ftz}.{type_} p, a0, a1; selp.u32 d0, 1, 0, p;",
                ["u32"],
                [type_, type_],
            )
        if comparison in ("eq", "lt", "geu", "nan"):
            for output in dict.fromkeys(["u32", "f32", type_]):
                yield create_form(f"set.{comparison}{ftz}.{output}.{type_}", output, type_, type_)
    for ftz, type_ in product(FTZ, ["s32", "f32"]):
        yield create_form(f"slct{ftz}.b32.{type_}", "b32", "b32", "b32", type_)


def generate_conversion_forms() -> Iterator[Form]:
    integers, floats = ["u8", "s8", *INTEGERS], ["f16", "bf16", "f32", "f64"]
    for output, source, sat in product(integers + floats, integers + floats, SAT):
        for rounding, ftz in product(
            ROUNDINGS + INTEGER_ROUNDINGS, FTZ if "f32" in (output, source) else [""]
        ):
            is_integer_pair = output in integers and source in integers
            if not (is_integer_pair and rounding):
                yield create_form(f"cvt{rounding}{ftz}{sat}.{output}.{source}", output, source)
    for rounding, relu, finite in product(
        [".rn", ".rz", ".rna"], ["", ".relu"], ["", ".satfinite"]
    ):
        modifiers = f"{rounding}{relu}{finite}"
        for output in "f16", "bf16", "tf32":
            yield create_form(f"cvt{modifiers}.{output}.f32", output, "f32")
        for output in "f16x2", "bf16x2", "e4m3x2", "e5m2x2":
            yield create_form(f"cvt{modifiers}.{output}.f32", output, "f32", "f32")
        for packed in "e4m3x2", "e5m2x2":
            yield create_form(f"cvt{modifiers}.{packed}.f16x2", packed, "f16x2")
            yield create_form(f"cvt{modifiers}.f16x2.{packed}", "f16x2", packed)
    for output in "u16", "s16":
        yield create_form(f"cvt.pack.sat.{output}.s32", "b32", "s32", "s32")
    for output in "u8", "s8", "u4", "s4", "u2", "s2":
        yield create_form(f"cvt.pack.sat.{output}.s32.b32", "b32", "s32", "s32", "b32")


def generate_collective_forms() -> Iterator[Form]:
    for mode, clamp in product(["up", "down", "bfly", "idx"], [0, 0x1F, 0x181F, 0x1800]):
        yield Form(
            f"shfl.sync.{mode}.b32 d0|p, a0, a1, {clamp}, -1; selp.u32 d1, 1, 0, p;",
            ["b32", "u32"],
            ["b32", "shift"],
        )
    yield Form("setp.lt.s32 p, a0, 0; vote.sync.ballot.b32 d0, p, -1;", ["b32"], ["s32"])
    for type_ in "b32", "b64":
        yield create_form(f"match.any.sync.{type_}", "b32", type_, suffix=", -1")
    for opcode, type_ in product(["add", "min", "max", "and", "or", "xor"], ["u32", "s32", "b32"]):
        yield create_form(f"redux.sync.{opcode}.{type_}", type_, type_, suffix=", -1")
    for opcode, type_ in product(
        ["add", "add.noftz", "inc", "dec", "min", "max", "and", "or", "xor", "exch"],
        INTEGERS + BITS + FLOATS,
    ):
        width = get_register_width(type_)
        text = (
            f"st.global.b{width} [out], a0; atom.global.{opcode}.{type_} d1, [out], a1; "
            f"ld.volatile.global.b{width} d0, [out];"
        )
        yield Form(text, [type_, type_], [type_, type_])
    shapes = [
        ("m16n8k8", "f32.f16.f16.f32", "f16x2~", 2, 1, "f32~", 4),
        ("m16n8k16", "f32.f16.f16.f32", "f16x2~", 4, 2, "f32~", 4),
        ("m16n8k16", "f16.f16.f16.f16", "f16x2~", 4, 2, "f16x2~", 2),
        ("m16n8k16", "f32.bf16.bf16.f32", "bf16x2~", 4, 2, "f32~", 4),
        ("m16n8k8", "f32.tf32.tf32.f32", "tf32~", 4, 2, "f32~", 4),
        ("m8n8k4", "f64.f64.f64.f64", "f64~", 1, 1, "f64~", 2),
        ("m16n8k32", "s32.s8.s8.s32", "b32", 4, 2, "s32", 4),
        ("m16n8k32", "satfinite.s32.u8.s8.s32", "b32", 4, 2, "s32", 4),
        ("m16n8k32", "f32.e4m3.e4m3.f32", "b32", 4, 2, "f32~", 4),
    ]
    for shape, types, type_, a_count, b_count, accumulator, c_count in shapes:
        b_end = a_count + b_count
        ranges = [
            ("d", 0, c_count),
            ("a", 0, a_count),
            ("a", a_count, b_end),
            ("a", b_end, b_end + c_count),
        ]
        operands = ", ".join(
            "{" + ", ".join(f"{prefix}{i}" for i in range(start, stop)) + "}"
            for prefix, start, stop in ranges
        )
        outputs = [accumulator.rstrip("~")] * c_count
        yield Form(
            f"mma.sync.aligned.{shape}.row.col.{types} {operands};",
            outputs,
            [type_] * b_end + [accumulator] * c_count,
        )


def get_register_width(type_name: str) -> int:
    type_name = type_name.rstrip("~")
    if type_name in ("u8", "s8", "e4m3x2", "e5m2x2") or type_name.endswith("16"):
        return 16
    return 64 if type_name.endswith("64") else 32


def generate_forms() -> list[Form]:
    groups = (
        generate_integer_forms,
        generate_float_forms,
        generate_comparison_forms,
        generate_conversion_forms,
        generate_collective_forms,
    )
    return list({form.text: form for group in groups for form in group()}.values())
