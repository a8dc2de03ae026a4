"""The addresses and offsets on which generated code and native/kernel/ agree."""

from cudagate.emulator.ir.model import LaunchValue, Register, Space

WARP_SIZE = 32

# A shared or local address is `array index << ARRAY_SHIFT | offset`, so an access that leaves its
# array does not reach the next one. Index 0 is unused, so that null is out of bounds.
ARRAY_SHIFT = 20
MAX_ARRAY_COUNT = 1 << 32 - ARRAY_SHIFT
MAX_ARRAY_SIZE = 1 << ARRAY_SHIFT - 1
DYNAMIC_SHARED_INDEX = 1
# An address in another block of the cluster has this bit, which limits the number of shared arrays.
REMOTE_ADDRESS_SHIFT = 30
MAX_SHARED_ARRAY_COUNT = 1 << REMOTE_ADDRESS_SHIFT - ARRAY_SHIFT
STACK_INDEX = 1  # of the local array that contains the frames of recursive functions
STACK_SIZE = 1 << 18

WINDOW_SHIFT = 48  # a generic address is `space << WINDOW_SHIFT | address`
FUNCTION_ADDRESS_BASE = Space.GENERIC << WINDOW_SHIFT

# `struct warp`, which starts the frame: the memory in which a warp keeps its registers.
LANE_ID = Register("%laneid", 32, is_varying=True, header_offset=384)
HEADER_REGISTERS = {
    register.name: register
    for register in (
        *(Register(f"%tid.{axis}", 32, True, 128 * index) for index, axis in enumerate("xyz")),
        LANE_ID,
        *(Register(f"%ctaid.{a}", 32, False, 512 + 8 * index) for index, a in enumerate("xyz")),
        Register("%warpid", 32, header_offset=536),
        Register("%smid", 32, header_offset=544),
        Register("%cluster_ctarank", 32, header_offset=552),
    )
}
EARLIEST_WAITING_BLOCK_OFFSET = 560
FRAME_HEADER_SIZE = 1792  # room for all of `struct warp`

# `struct launch_values`.
LAUNCH_REGISTERS = {
    **{f"%ntid.{axis}": LaunchValue(4 * index, 32) for index, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": LaunchValue(12 + 4 * index, 32) for index, axis in enumerate("xyz")},
    "%dynamic_smem_size": LaunchValue(24, 32),
    "%total_smem_size": LaunchValue(28, 32),
    "%nsmid": LaunchValue(32, 32),
    **{
        f"%cluster_nctaid.{axis}": LaunchValue(56 + 4 * index, 32)
        for index, axis in enumerate("xyz")
    },
    "%cluster_nctarank": LaunchValue(68, 32),
}
# A cooperative launch has the address of its grid's barrier in these two; any other has zeros.
LAUNCH_REGISTERS |= {"%envreg1": LaunchValue(52, 32), "%envreg2": LaunchValue(48, 32)}
PARAMETERS_ADDRESS = LaunchValue(40, 64)
HAS_CLUSTER_DIMENSION = LaunchValue(36, 32)
PARAMETERS_OFFSET = 128
MAX_PARAMETERS_SIZE = 32768
VARIABLES_OFFSET = PARAMETERS_OFFSET + MAX_PARAMETERS_SIZE
MAX_VARIABLE_COUNT = 16384


def align_up(value: int, alignment: int) -> int:
    return value + -value % alignment
