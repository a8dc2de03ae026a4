"""Makes loops that may wait for another thread yield, so that every thread makes progress."""

from collections.abc import Iterable

from cudagate.emulator.ir.loops import Loop
from cudagate.emulator.ir.model import Call, Kernel, Operand, Ordering, SiteFlag

_BARRIER_POLLS = ("test_memory_barrier", "read_clock")


def insert_yields(kernel: Kernel, loops: Iterable[Loop]) -> None:
    """Also mark the loads of a loop without stores as polling, which exempts them from races."""
    polled_addresses: set[tuple[Operand, int]] = set()
    for loop in loops:
        calls = [item for block in loop.blocks for item in block.instructions if type(item) is Call]
        if not (reads := list(filter(_may_observe_other_threads, calls))):
            fences = [call for call in calls if call.function == "fence"]
            if fences and any(call.function == "load" for call in calls):
                loop.latch.terminator.wait = Call("yield_periodically", [], [], fences[0].location)
            continue
        location = min((read.location for read in reads), key=lambda item: (item.line, item.file))
        only_tests_barriers = all(call.function in _BARRIER_POLLS for call in calls)
        function = "yield_for_barrier" if only_tests_barriers else "yield_if_stalled"
        loop.latch.terminator.wait = Call(function, [], [], location)
        if not any(call.function == "store" for call in calls):
            polled_addresses.update(map(_get_address, reads))
    # The compiler often moves a loop's first load before the loop.
    for block in kernel.blocks if polled_addresses else ():
        for item in block.instructions:
            if type(item) is Call and item.access and item.operands:
                is_polled = _get_address(item) in polled_addresses
                if is_polled and item.function == "load" and item.access.ordering:
                    item.flags |= SiteFlag.IS_POLLING


def _may_observe_other_threads(call: Call) -> bool:
    return (
        call.function in ("load", "atomic", "test_memory_barrier")
        and bool(call.results)
        and call.access is not None
        and call.access.ordering is not Ordering.WEAK
    )


def _get_address(call: Call) -> tuple[Operand, int]:
    return call.operands[0], call.access.offset if call.access else 0
