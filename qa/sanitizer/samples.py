"""NVIDIA's CUDA samples, which are expected to be sound."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from qa.sanitizer.programs import Program, build_executable, fetch_repository, shuffle_and_split

# A display, a library, a second build step or device linking.
_EXTRA_REQUIREMENT = re.compile(
    r"find_package\((?!CUDAToolkit|Threads)|CUDA::(?!cudart)|CPM|SEPARABLE_COMPILATION ON|WIN32"
)


def iter_programs(directory: Path, seed: int) -> Iterator[Program]:
    checkout = fetch_repository("NVIDIA/cuda-samples", directory)
    candidates = [
        path.parent
        for path in checkout.glob("cpp/[0-6]_*/*/CMakeLists.txt")
        if not _EXTRA_REQUIREMENT.search(path.read_text()) and any(path.parent.rglob("*.cu"))
    ]
    for sample, is_held_out in shuffle_and_split(candidates, seed):
        target = re.findall(r"add_executable\(([^)]*)", (sample / "CMakeLists.txt").read_text())[0]
        arguments = [str(sample / name) for name in target.split()[1:]]
        arguments += [f"-I{path}" for path in (checkout / "Common", sample, sample / "inc")]
        arguments += ["-O1", "-std=c++17", "--extended-lambda", "-lrt", "-lpthread"]
        executable = directory / "build/samples" / sample.name
        build = functools.partial(build_executable, executable, "sm_80", *arguments)
        yield Program(sample.name, build, is_held_out, working_directory=sample)
