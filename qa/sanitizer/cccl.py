"""CUB's and Thrust's device-wide algorithms, from the toolkit's headers."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from qa.sanitizer.programs import Program, build_executable, shuffle_and_split

_SOURCE = Path(__file__).with_name("cccl_algorithms.cu")


def iter_programs(directory: Path, seed: int) -> Iterator[Program]:
    text = _SOURCE.read_text()
    executable = directory / "build/cccl" / hashlib.sha256(text.encode()).hexdigest()[:16]
    build = functools.partial(build_executable, executable, "sm_80", "--extended-lambda", _SOURCE)
    names = re.findall(r"^CASE\((\w+)\)", text, re.MULTILINE)
    for name, is_held_out in shuffle_and_split(map(Path, names), seed):
        yield Program(str(name), build, is_held_out, arguments=[str(name)])
