"""Samples and compiles kernels. A worker process cannot import this from `__main__`."""

import hashlib
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from cudagate.emulator.check_kinds import CheckKind
from cudagate.emulator.compiler import build_ir
from cudagate.emulator.errors import InvalidPtxError, UnsupportedPtxError
from cudagate.emulator.kernel_build import build_symbol_library
from cudagate.emulator.ptx.module import PtxModule
from qa.translate.modules import iter_newest_ptx


@dataclass(frozen=True)
class TranslationResult:
    kernel: str
    failure: str  # empty for a kernel that was accepted
    seconds: float


def sample_kernels(artifact: Path, seed: int, sample_size: int) -> tuple[int, dict[str, bytes]]:
    """Return the count of distinct PTX kernels and the modules of `sample_size` random kernels."""
    all_names: set[str] = set()
    sampled_modules: dict[str, bytes] = {}

    def hash_name(name: str) -> bytes:
        return hashlib.sha256(f"{seed} {name}".encode()).digest()

    for names, ptx in iter_newest_ptx(artifact):
        sampled_modules |= dict.fromkeys(names - all_names, ptx)
        sampled_modules = {
            name: sampled_modules[name]
            for name in sorted(sampled_modules, key=hash_name)[:sample_size]
        }
        all_names |= names
    return len(all_names), sampled_modules


def translate_kernel(name: str, module: bytes, *, generate_code: bool) -> TranslationResult:
    """Compile one kernel. An unsupported instruction is a failure, even if no thread reaches it."""
    start_time = time.perf_counter()
    try:
        ptx = PtxModule(module.decode(errors="replace"))
        if generate_code:
            with tempfile.TemporaryDirectory() as directory:
                build_symbol_library(ptx, name, set(CheckKind), Path(directory), portable=False)
        seconds = time.perf_counter() - start_time
        failure = next(iter(build_ir(ptx, name, ()).unsupported_features), "")
    except (InvalidPtxError, UnsupportedPtxError) as error:
        seconds, failure = 0, str(error)
    return TranslationResult(name, re.sub(r" \(PTX line \d+\)", "", failure), seconds)
