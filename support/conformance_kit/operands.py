"""Generates the input values of the instruction forms."""

import random

from .forms import get_register_width

THREAD_COUNT = 1024
# The widths of the exponent and of the fraction.
FLOAT_LAYOUTS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "tf32": (8, 23), "f64": (11, 52)}
_EDGE_COUNT = 24
_RANDOM_COUNT = THREAD_COUNT - _EDGE_COUNT**2
_SHIFT_EDGES = [
    *(0, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 23),
    *(24, 30, 31, 32, 33, 40, 63, 64, 65, 128, 200, 255),
]


def _generate_float(generator: random.Random, type_name: str, exponent_span: int) -> int:
    exponent_width, fraction_width = FLOAT_LAYOUTS[type_name.rstrip("~")]
    bias = (1 << exponent_width - 1) - 1
    exponent = min(max(bias + generator.randint(-exponent_span, exponent_span), 0), 2 * bias)
    fraction = generator.getrandbits(fraction_width)
    if not type_name.endswith("~") and generator.random() < 0.3:  # a tie for some narrower type
        fraction &= -1 << generator.randrange(fraction_width)
    return (generator.getrandbits(1) << exponent_width | exponent) << fraction_width | fraction


def _generate_floats(generator: random.Random, type_name: str) -> tuple[list[int], list[int]]:
    exponent_width, fraction_width = FLOAT_LAYOUTS[type_name]
    bias, unit = (1 << exponent_width - 1) - 1, 1 << fraction_width
    one, infinity, half = bias * unit, (2 * bias + 1) * unit, unit // 2
    edges = [0, 1, unit - 1, unit, one - unit, one, one + 1, one + half, one + unit + half // 2]
    edges += [infinity - 1, infinity, infinity + half + 1]
    spans = [2, 8, 34, 66, bias + 2]
    return edges + [edge | unit << exponent_width for edge in edges], [
        _generate_float(generator, type_name, generator.choice(spans)) for _ in range(_RANDOM_COUNT)
    ]


def _generate_integers(generator: random.Random, width: int) -> tuple[list[int], list[int]]:
    half = 1 << width - 1
    edges = [0, 1, 2, 3, 127, 128, 255, 256, 32767, 32768, 65535, 2**23, 2**24 + 1, 2**31 - 1]
    edges += [2**31, half - 1, half, half + 1, -1, -2, -128, -129, -32768, -32769]
    widths = [width, width, width // 2, 7]
    return [edge % 2**width for edge in edges], [
        generator.getrandbits(generator.choice(widths)) for _ in range(_RANDOM_COUNT)
    ]


def generate_values(type_name: str, operand_index: int) -> list[int]:
    """Return a value for each thread. Operands 0 and 1 begin with all pairs of edge values."""
    generator = random.Random(f"{type_name}/{operand_index}")
    if "f16x2" in type_name:
        halves = generate_values(type_name.replace("x2", ""), operand_index)
        return [low | high << 16 for low, high in zip(halves, reversed(halves), strict=True)]
    if type_name.endswith("~"):
        return [_generate_float(generator, type_name, 2) for _ in range(THREAD_COUNT)]
    if type_name in FLOAT_LAYOUTS:
        edges, tail = _generate_floats(generator, type_name)
    elif type_name == "shift":
        edges, tail = _SHIFT_EDGES, [generator.randrange(70) for _ in range(_RANDOM_COUNT)]
    else:
        edges, tail = _generate_integers(generator, get_register_width(type_name))
    if operand_index > 1:
        return [generator.choice(edges) for _ in range(_EDGE_COUNT**2)] + tail
    return [(a, b)[operand_index] for a in edges for b in edges] + tail
