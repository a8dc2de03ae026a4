"""Compiles LLVM IR to an ELF object, with llvmlite."""

import platform
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

# The generated code is already scheduled, and its loops have four iterations at most.
_DISABLED_PASSES = (
    "lsr",
    "cgp",
    "machine-licm",
    "postra-machine-licm",
    "machine-sink",
    "machine-cse",
    "early-taildup",
    "tail-duplicate",
    "post-ra",
)


@dataclass(frozen=True, slots=True)
class Target:
    machine: llvm.TargetMachine
    has_f16c: bool

    def compile_object(self, text: str) -> bytes:
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = self.machine.triple
            return bytes(self.machine.emit_object(module))


@cache
def get_target(*, is_portable: bool) -> Target:
    """Return the target for this CPU, or with `is_portable` for any CPU of its family."""
    _initialize_llvm()
    features = llvm.get_host_cpu_features()
    portable_cpu = "x86-64-v2" if platform.machine() == "x86_64" else "generic"
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=portable_cpu if is_portable else llvm.get_host_cpu_name(),
        features="" if is_portable else features.flatten(),
        opt=1,
        reloc="pic",
        codemodel="default",
    )
    return Target(machine, has_f16c=not is_portable and features.get("f16c", False))


@cache
def _initialize_llvm() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for option in *(f"-disable-{name}" for name in _DISABLED_PASSES), "-enable-misched=false":
        llvm.set_option("", option)
