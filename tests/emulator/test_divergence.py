"""Random control-flow graphs, against an interpreter that runs one thread at a time.

They are irreducible, and mix uniform and divergent branches with barriers, calls and early exits.
"""

import operator
import random
from dataclasses import dataclass

import numpy as np
import pytest

from support.fixtures.emulator_driver import launch_on_emulator, run_on_emulator

THREAD_COUNT, REGISTER_COUNT, FUEL = 72, 8, 25
WORD_MASK = 2**32 - 1
OPERATIONS = {"add.u32": operator.add, "mul.lo.u32": operator.mul, "xor.b32": operator.xor}
HEADER = """
.version 7.0
.target sm_75
.address_size 64
.func (.reg .b32 result) scramble(.reg .b32 value) {
  .reg .pred is_small;
  .reg .b32 half;
  mov.b32 result, value;
  setp.lt.u32 is_small, value, 0x1000000;
  @is_small ret;
  shr.u32 half, value, 3;
  call (result), scramble, (half);
  xor.b32 result, result, value;
  ret;
}
"""


def scramble(value):
    return value if value < 0x1000000 else scramble(value >> 3) ^ value


@dataclass
class RandomBlock:
    statements: list  # (operation, result, first operand, second operand, guard register or None)
    has_barrier: bool
    condition: int
    successors: tuple


def create_blocks(rng):
    """Registers 0 to 3 start uniform, and mostly combine with each other."""
    count = rng.randint(3, 9)
    uses_barriers, uses_calls = rng.random() < 0.5, rng.random() < 0.3

    def create_statement():
        result = rng.randrange(REGISTER_COUNT)
        first, second = (rng.randrange(4 if result < 4 else REGISTER_COUNT) for _ in range(2))
        if uses_calls and rng.random() < 0.2:
            return "call", result, first, second, None
        guard = rng.randrange(REGISTER_COUNT) if rng.random() < 0.15 else None
        return rng.choice([*OPERATIONS]), result, first, second, guard

    def choose_successor(index):
        return rng.randint(0 if rng.random() < 0.3 else index + 1, count)

    return [
        RandomBlock(
            [create_statement() for _ in range(rng.randint(0, 3))],
            uses_barriers and rng.random() < 0.4,
            rng.choice([0, 1, 2, 3, rng.randrange(REGISTER_COUNT), rng.randrange(REGISTER_COUNT)]),
            (choose_successor(index), choose_successor(index)),
        )
        for index in range(count)
    ]


def generate_kernel(name, blocks):
    def test_bit(register):
        return f"and.b32 bit, r{register}, 16; setp.ne.u32 p, bit, 0;"

    lines = [
        f".entry {name}(.param .u64 output) {{",
        f".reg .b32 r<{REGISTER_COUNT}>, bit, fuel, thread; .reg .b64 base, offset; .reg .pred p;",
        f"mov.u32 thread, %tid.x; mov.u32 fuel, {FUEL};",
        *(f"mad.lo.u32 r{index}, %ntid.x, {index * 977}, 41;" for index in range(4)),
        *(f"mad.lo.u32 r{index}, thread, {index}, 7;" for index in range(4, REGISTER_COUNT)),
    ]
    for index, block in enumerate(blocks):
        lines.append(f"block{index}:")
        for operation, result, first, second, guard in block.statements:
            if operation == "call":
                lines.append(f"call (r{result}), scramble, (r{first});")
            else:
                prefix = "" if guard is None else f"{test_bit(guard)} @p"
                lines.append(f"{prefix} {operation} r{result}, r{first}, r{second};")
                lines.append(f"add.u32 r{result}, r{result}, 27;")
        lines += ["barrier.sync 0;"] * block.has_barrier
        if min(block.successors) <= index:
            lines.append(
                f"sub.u32 fuel, fuel, 1; setp.eq.u32 p, fuel, 0; @p bra block{len(blocks)};"
            )
        taken, other = block.successors
        lines.append(f"{test_bit(block.condition)} @p bra block{taken}; bra block{other};")
    lines += [
        f"block{len(blocks)}: ld.param.u64 base, [output];",
        f"mul.wide.u32 offset, thread, {4 * REGISTER_COUNT}; add.u64 base, base, offset;",
        *(f"st.global.u32 [base+{4 * index}], r{index};" for index in range(REGISTER_COUNT)),
        "}",
    ]
    return "\n".join(lines)


def interpret_thread(blocks, thread):
    registers = [THREAD_COUNT * index * 977 + 41 for index in range(4)]
    registers += [thread * index + 7 for index in range(4, REGISTER_COUNT)]
    index, fuel = 0, FUEL
    while index < len(blocks):
        block = blocks[index]
        for operation, result, first, second, guard in block.statements:
            if operation == "call":
                registers[result] = scramble(registers[first])
                continue
            if guard is None or registers[guard] & 16:
                registers[result] = OPERATIONS[operation](registers[first], registers[second])
            registers[result] = (registers[result] + 27) & WORD_MASK
        if min(block.successors) <= index and not (fuel := fuel - 1):
            break
        index = block.successors[not registers[block.condition] & 16]
    return registers


def run_random_kernels(seeds, directory):
    programs = {f"seed{seed}": create_blocks(random.Random(seed)) for seed in seeds}
    ptx = HEADER + "\n".join(generate_kernel(*item) for item in programs.items())

    def launch_all(driver):
        module = driver.call_for_handle("cuModuleLoadData", ptx.encode())
        output = np.zeros((THREAD_COUNT, REGISTER_COUNT), np.uint32)
        return {
            name: driver.launch_kernel(module, name, output, block=THREAD_COUNT)[0].tolist()
            for name in programs
        }

    session = run_on_emulator(directory, launch_all)
    assert (session.code, session.failed_checks) == (0, [])
    return programs, session.value


@pytest.mark.network
@pytest.mark.toolchain
def test_each_thread_computes_what_it_would_compute_alone(tmp_path):
    programs, results = run_random_kernels(range(60), tmp_path)
    for name, blocks in programs.items():
        expected = [interpret_thread(blocks, thread) for thread in range(THREAD_COUNT)]
        assert results[name] == expected, name


LANE_KERNEL = """
.version 6.0
.target sm_60
.address_size 64
.func (.reg .b32 y) add_100(.reg .b32 x) { add.u32 y, x, 100; ret; }
.entry k(.param .u64 output) {
  .reg .b32 lane, a, b, result; .reg .b64 base, offset; .reg .pred p;
  mov.u32 lane, %tid.x;
  BODY
  ld.param.u64 base, [output]; mul.wide.u32 offset, lane, 4; add.u64 base, base, offset;
  st.global.u32 [base], result;
}
"""
UNIFORM_AND_VARYING_CARRY = """
  add.cc.u32 a, %ntid.x, -1; addc.u32 b, a, 0; add.cc.u32 a, lane, -8; addc.u32 result, b, 0;
"""
DIVERGENT_CALL = """
  mov.u32 a, lane; setp.ge.u32 p, lane, 4; @p bra join; call (a), add_100, (lane);
  join: shfl.sync.idx.b32 b, a, 0, 31, -1; call (result), add_100, (b);
"""
NESTED_MEMBER_MASKS = """
  setp.ge.u32 p, lane, 16; @p bra high; shfl.sync.idx.b32 result, lane, 31, 31, -1; bra end;
  high: setp.ge.u32 p, lane, 24; @p bra highest;
  shfl.sync.idx.b32 a, lane, 16, 31, 0xffff0000; bra join;
  highest: shfl.sync.idx.b32 a, lane, 16, 31, 0xffff0000;
  join: add.u32 a, a, 1000; shfl.sync.idx.b32 result, a, 31, 31, -1;
  end:
"""


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("body", "gpu", "expected"),
    [
        pytest.param(UNIFORM_AND_VARYING_CARRY, "sm_75", [32] * 8 + [33] * 24, id="carry"),
        pytest.param(DIVERGENT_CALL, "sm_60", [200] * 32, id="call"),
        pytest.param(NESTED_MEMBER_MASKS, "sm_75", [1016] * 32, id="masks"),
    ],
)
def test_lanes_reconverge_with_their_own_values(tmp_path, body, gpu, expected):
    (tmp_path / "lanes.fatbin").write_text(LANE_KERNEL.replace("BODY", body))
    output = np.zeros(32, np.uint32)
    session = launch_on_emulator(tmp_path, "lanes", "k", output, block=32, gpu=gpu)
    assert (session.value[0].tolist(), session.failed_checks) == (expected, [])
