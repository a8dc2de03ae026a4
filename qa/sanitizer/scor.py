"""The ScoR suite: races of scoped atomics, fences and locks. It was written for sm_60."""

import functools
import random
import re
from collections.abc import Iterator
from pathlib import Path

from qa.sanitizer.programs import (
    Program,
    build_dispatcher,
    build_executable,
    fetch_repository,
    shuffle_and_split,
)

_ARCH = "sm_60"


def iter_microbenchmarks(directory: Path, seed: int) -> Iterator[Program]:
    sources = sorted(fetch_repository("csl-iisc/ScoR", directory).glob("microbenchmarks/src/*.cu"))
    build = functools.partial(build_dispatcher, sources, directory / "build/scor/micro", _ARCH)
    for source, is_held_out in shuffle_and_split(sources, seed):
        has_bug, arguments = source.stem.startswith("race"), [str(sources.index(source))]
        yield Program(source.stem, build, is_held_out, has_bug, arguments, arch=_ARCH)


def iter_applications(directory: Path, seed: int) -> Iterator[Program]:
    makefiles = fetch_repository("csl-iisc/ScoR", directory).glob("benchmarks/*/Makefile")
    inputs = _create_inputs(random.Random(seed))
    for application, is_held_out in shuffle_and_split((path.parent for path in makefiles), seed):
        variables = dict(re.findall(r"(\w+) *[?:]= *(.*)", (application / "Makefile").read_text()))
        if application.name == "uts":  # each block polls all others, so the time is quadratic
            variables |= {"NBLOCKS": "4", "NTHREADS": "64"}
        options = [f"-D{name}={variables[name]}" for name in ("NBLOCKS", "NTHREADS")]
        options += ["-std=c++11"]
        options += [str(application / name) for name in variables["FILES"].split()]
        for name, defines in (application.name, []), (f"{application.name}-racey", ["-DRACEY"]):
            executable = directory / "build/scor" / name
            build = functools.partial(build_executable, executable, _ARCH, *options, *defines)
            input_text = " ".join(map(str, inputs[application.name]))
            yield Program(
                name, build, is_held_out, bool(defines), input_text=input_text, arch=_ARCH
            )


def _create_inputs(generator: random.Random) -> dict[str, list[int]]:
    def draw_values(limit: int, count: int) -> list[int]:
        return generator.choices(range(limit), k=count)

    vertex_count, edge_count = 8000, 20000
    edges = [item for _ in range(edge_count) for item in generator.sample(range(vertex_count), 2)]
    return {
        "1dconv": [9, 4000, *draw_values(10, 9 + 4000)],
        "graph-coloring": [vertex_count, edge_count, *edges],
        "graph-connectivity": [vertex_count, edge_count, *edges],
        "matrix-multiplication": [40, 300, 30, *draw_values(10, 40 * 300 + 300 * 30)],
        "reduction": [100_000, *draw_values(10, 100_000)],
        "rule-110": [40_000, 3, *draw_values(2, 40_000)],
        "uts": [4, 3, 1],
    }
