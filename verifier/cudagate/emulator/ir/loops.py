"""Finds the loops of a control-flow graph, and sorts its blocks into execution order.

A warp always runs the earliest block at which lanes wait. In this order a block follows its
predecessors and a loop's exits follow its body, so diverged lanes reconverge as early as they can.
"""

from collections import defaultdict
from dataclasses import dataclass

from cudagate.emulator.ir.model import Block, Kernel, Terminator


@dataclass(frozen=True, slots=True)
class Loop:
    latch: Block  # the only block that jumps back to the header
    blocks: set[Block]


def order_blocks(kernel: Kernel) -> list[Loop]:
    """Sort `kernel.blocks`, drop the unreachable ones, and give each loop one latch."""
    preorder, postorder = _number_depth_first(kernel.blocks[0])
    predecessors = defaultdict(list)
    for block in postorder:
        for successor in block.terminator.successors:
            predecessors[successor].append(block)

    def is_descendant(block: Block, ancestor: Block) -> bool:
        return preorder[ancestor] <= preorder[block] and postorder[block] <= postorder[ancestor]

    # A block's key is the positions of the headers around it, and then its own.
    keys: dict[Block, tuple[int, ...]] = dict.fromkeys(postorder, ())
    loops = []
    for header in reversed(postorder):
        position = -postorder[header]
        if sources := [block for block in predecessors[header] if is_descendant(block, header)]:
            body, pending = {header}, list(sources)
            while pending:
                if (block := pending.pop()) not in body and is_descendant(block, header):
                    body.add(block)
                    pending += predecessors[block]
            for block in body:
                keys[block] += (position,)
            latch = _insert_latch(header, sources)
            keys[latch] = (*keys[header], 1)
            loops.append(Loop(latch, body))
        keys[header] += (position,)
    kernel.blocks = sorted(keys, key=keys.__getitem__)
    return loops


def _insert_latch(header: Block, sources: list[Block]) -> Block:
    """Redirect the back edges, so that the lanes of one iteration start the next one together."""
    latch = Block(f"{header.name}.latch", terminator=Terminator([header]))
    for source in sources:
        successors = source.terminator.successors
        successors[:] = (latch if block is header else block for block in successors)
    return latch


def _number_depth_first(entry: Block) -> tuple[dict[Block, int], dict[Block, int]]:
    """Return the preorder and the postorder number of each reachable block."""
    preorder, postorder = {entry: 0}, dict[Block, int]()
    stack = [(entry, iter(entry.terminator.successors))]
    while stack:
        block, successors = stack[-1]
        if successor := next((item for item in successors if item not in preorder), None):
            preorder[successor] = len(preorder)
            stack.append((successor, iter(successor.terminator.successors)))
        else:
            postorder[block] = len(postorder)
            stack.pop()
    return preorder, postorder
