"""Reads the special registers, such as `%tid.x`."""

from cudagate.emulator.ir import layout
from cudagate.emulator.ir.model import Call, Constant, Operand
from cudagate.emulator.lowering.emitter import Emitter

_CONSTANT_REGISTERS = {"%nwarpid": 64, "%gridid": 1}
# The register's value is `first << %laneid`, plus `addend`.
_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}
_CLOCKS = {"%clock": 32, "%clock64": 64, "%globaltimer": 64, "%globaltimer_lo": 32}
# The quotient or the remainder of another register, divided by the cluster's size on that axis.
_CLUSTER_REGISTERS = {
    f"{name}.{axis}": (mnemonic, f"{dividend}.{axis}", f"%cluster_nctaid.{axis}")
    for name, mnemonic, dividend in (
        ("%clusterid", "div.u32", "%ctaid"),
        ("%nclusterid", "div.u32", "%nctaid"),
        ("%cluster_ctaid", "rem.u32", "%ctaid"),
    )
    for axis in "xyz"
}
_STORED_REGISTERS = layout.HEADER_REGISTERS | layout.LAUNCH_REGISTERS


def read_special_register(emitter: Emitter, name: str) -> Operand | None:
    """Return None if the emulator has no register of that `name`."""
    if name in _STORED_REGISTERS:
        return _STORED_REGISTERS[name]
    if name in _CONSTANT_REGISTERS:
        return Constant(_CONSTANT_REGISTERS[name], 32)
    if mask := name.startswith("%lanemask_") and _LANE_MASKS.get(name[-2:]):
        shifted = emitter.compute("shl.b32", mask[0], layout.LANE_ID)
        return emitter.compute("add.u32", shifted, mask[1])
    if name in _CLOCKS:
        time = emitter.create_temporary(64)
        emitter.call(Call("read_clock", [time], [], emitter.location))
        return emitter.resize_lanes(time, _CLOCKS[name])
    if name in _CLUSTER_REGISTERS:
        mnemonic, *sources = _CLUSTER_REGISTERS[name]
        return emitter.compute(mnemonic, *map(_STORED_REGISTERS.__getitem__, sources))
    if name == "%is_explicit_cluster":
        return emitter.compute("setp.ne.u32", layout.HAS_CLUSTER_DIMENSION, 0)
    return None
