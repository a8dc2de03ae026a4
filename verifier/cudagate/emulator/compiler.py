"""Compiles one kernel or variable of a PTX module. docs/emulator.md describes the stages.

`python -m cudagate.emulator.compiler FILE.ptx KERNEL --stage STAGE` prints a stage's output.
"""

import argparse
import pprint
import sys
from collections.abc import Collection
from pathlib import Path

from cudagate.emulator.codegen.builder import IrBuilder
from cudagate.emulator.codegen.descriptors import DescriptorWriter
from cudagate.emulator.codegen.kernel import generate_kernel
from cudagate.emulator.codegen.target import get_target
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.ir.loops import order_blocks
from cudagate.emulator.ir.model import Kernel
from cudagate.emulator.ir.printer import format_kernel
from cudagate.emulator.lowering.initializers import evaluate_variables
from cudagate.emulator.lowering.kernel import lower_kernel
from cudagate.emulator.passes.definedness import instrument_definedness
from cudagate.emulator.passes.polling import insert_yields
from cudagate.emulator.passes.races import instrument_races
from cudagate.emulator.passes.replicas import exempt_discarded_loads, mark_replicated_stores
from cudagate.emulator.passes.simplify import merge_blocks, propagate_invariants, remove_dead_code
from cudagate.emulator.ptx.module import PtxModule

# The kinds of check that change the generated code. An absent lane of a shuffle is `invalid-sync`.
INSTRUMENTED_CHECKS = frozenset({"data-race", "stream-race", "uninitialized-read", "invalid-sync"})


def build_ir(module: PtxModule, name: str, checks: Collection[str]) -> Kernel:
    """Return the simplified IR of the kernel `name`, instrumented for `checks`."""
    kernel = lower_kernel(module, name)
    merge_blocks(kernel)
    loops = order_blocks(kernel)
    propagate_invariants(kernel)
    remove_dead_code(kernel)
    insert_yields(kernel, loops)
    if "data-race" in checks or "stream-race" in checks:
        instrument_races(kernel)
        mark_replicated_stores(module, kernel)
        exempt_discarded_loads(kernel)
    if "uninitialized-read" in checks or "invalid-sync" in checks:
        instrument_definedness(kernel)
        remove_dead_code(kernel)
    return kernel


def generate_llvm(module: PtxModule, name: str, checks: Collection[str], portable: bool) -> str:
    """Return a module that defines `cudagate_code`. It is empty if `name` is not defined."""
    writer = DescriptorWriter()
    if name not in module.kernel_names:
        declared = [module.get_variable(name)] if module.has_variable(name) else []
        return writer.write_code("null", evaluate_variables(module, declared))
    kernel = build_ir(module, name, checks)
    generated = generate_kernel(
        kernel, IrBuilder(has_f16c=get_target(is_portable=portable).has_f16c)
    )
    variables = evaluate_variables(module, kernel.variables)
    return (
        f"{generated.text}\n{writer.write_code(writer.define_kernel(kernel, generated), variables)}"
    )


def compile_symbol(module: PtxModule, name: str, checks: Collection[str], portable: bool) -> bytes:
    """Return an ELF object. Raises InvalidPtxError or UnsupportedPtxError."""
    text = generate_llvm(module, name, checks, portable)
    return get_target(is_portable=portable).compile_object(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a stage of the compilation of a kernel.")
    parser.add_argument("ptx", type=Path)
    parser.add_argument("kernel")
    parser.add_argument("--stage", choices=("syntax", "ir", "instrumented", "llvm"), default="ir")
    args = parser.parse_args()
    try:
        module = PtxModule(args.ptx.read_text(errors="replace"))
        if args.kernel not in module.kernel_names:
            parser.error(f"expected one of {sorted(module.kernel_names)}, got {args.kernel}")
        if args.stage == "syntax":
            pprint.pp(module.parse_function(args.kernel))
        elif args.stage == "llvm":
            print(generate_llvm(module, args.kernel, INSTRUMENTED_CHECKS, portable=False))
        else:
            checks = INSTRUMENTED_CHECKS if args.stage == "instrumented" else ()
            print(format_kernel(build_ir(module, args.kernel, checks)), end="")
    except (InvalidPtxError, UnsupportedPtxError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
