"""The Indigo suite: graph kernels, generated with and without planted bugs."""

import functools
import itertools
import random
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from qa.sanitizer.programs import Program, build_dispatcher, fetch_repository, shuffle_and_split

_SAMPLE_SIZE = 150
_VERTEX_COUNT = 100
# (threads per block, blocks): a block for each vertex, and fewer threads than vertices.
_LAUNCH_SHAPES = ((64, _VERTEX_COUNT + 4), (32, 2))


def iter_programs(directory: Path, seed: int) -> Iterator[Program]:
    generators = fetch_repository("burtscher/IndigoSuite", directory) / "Generators"
    build_directory = directory / "build/indigo"
    sample = shuffle_and_split(_generate_sources(generators, build_directory), seed)[:_SAMPLE_SIZE]
    graph_path = build_directory / "graph.egr"
    graph_path.write_bytes(_create_graph(random.Random(seed)))
    arguments = [str(item) for shape in _LAUNCH_SHAPES for item in (graph_path, *shape)]
    build = functools.partial(
        build_dispatcher,
        [source for source, _ in sample],
        build_directory / f"sample-{seed}",
        "sm_80",
        f"-I{generators}/sources_include",
    )
    for index, (source, is_held_out) in enumerate(sample):
        yield Program(
            source.stem, build, is_held_out, "Bug" in source.stem, [str(index), *arguments]
        )


def _generate_sources(generators: Path, build_directory: Path) -> list[Path]:
    """Run the suite's generator with its default configuration."""
    output_directory = build_directory / "sources"
    for template in (generators / "CUDA_sources").glob("*.idg"):
        if not (output_directory / template.stem).exists():
            output_directory.mkdir(parents=True, exist_ok=True)
            arguments = "generate_CUDA_codes.py", template, "../copyright.txt", output_directory
            subprocess.run(
                [sys.executable, *arguments], cwd=generators, check=True, capture_output=True
            )
    return list(output_directory.glob("*/*.cu"))


def _create_graph(generator: random.Random) -> bytes:
    """Return a directed graph in CSR format. The first and last vertices have no edges, which
    triggers the bounds bugs, and some have more edges than a block has threads."""
    degrees = [0, *generator.choices((0, 1, 2, 5, 40, 80), k=_VERTEX_COUNT - 2), 0]
    neighbors = [item for k in degrees for item in generator.sample(range(_VERTEX_COUNT), k)]
    words = [_VERTEX_COUNT, len(neighbors), *itertools.accumulate(degrees, initial=0), *neighbors]
    return struct.pack(f"={len(words)}i", *words)
