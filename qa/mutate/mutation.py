"""The `Mutation` type, and factories for mutations of each part of a release."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from qa.mutate.archives import Files, edit_package
from support.fatbin_editor import FatbinEdit, Image, edit_fatbins
from support.sample_project import SampleProject, SampleProjectError

CONDA, WHEEL = ".conda", ".whl"


class MutationKind(Enum):
    HARMFUL = "harmful"  # the gate must block it
    HARMLESS = "harmless"  # the gate must pass it


@dataclass(frozen=True)
class Mutation:
    name: str
    apply: Callable[[SampleProject], object]
    retest: bool = False  # rerun `cudagate test`, so the mutated artifact has results
    kind: MutationKind = MutationKind.HARMFUL
    publish: bool = False  # the gate runs with --publish
    blocked_by: str = ""  # a rule that must be among those that block
    withdraws: bool = False  # the gate must remove a staged file from release/


def find_artifact(project: SampleProject, suffix: str = CONDA) -> Path:
    return next((project.directory / "dist").glob(f"*{suffix}"))


def find_member(files: Files, pattern: str) -> str:
    """Return the only name in `files` whose end matches the regex `pattern`."""
    names = [name for name in files if re.search(f"{pattern}$", name)]
    if len(names) != 1:
        raise SampleProjectError(f"{len(names)} files of the package match {pattern}")
    return names[0]


def mutate_package(name: str, change: Callable[[Files], object], suffix: str = CONDA) -> Mutation:
    """Return a mutation that simulates a defective build: edit the package, then retest it."""

    def apply_mutation(project: SampleProject) -> None:
        with edit_package(find_artifact(project, suffix)) as files:
            original_files = dict(files)
            change(files)
            if files == original_files:
                raise SampleProjectError("the mutation changed no file")

    return Mutation(f"wheel: {name}" if suffix == WHEEL else name, apply_mutation, retest=True)


def mutate_file(
    name: str, pattern: str, change: Callable[[bytes], bytes], suffix: str = CONDA
) -> Mutation:
    def edit_file(files: Files) -> None:
        path = find_member(files, pattern)
        files[path] = change(files[path])

    return mutate_package(name, edit_file, suffix)


def mutate_library(name: str, change: Callable[[bytes], bytes], suffix: str = CONDA) -> Mutation:
    return mutate_file(name, r"gate_ops/_native[^/]*\.so", change, suffix)


def mutate_fatbins(name: str, kernel: str, edit: FatbinEdit, suffix: str = CONDA) -> Mutation:
    """Return a mutation of the fatbin that contains `kernel` (all fatbins if `kernel` is "")."""
    return mutate_library(name, lambda library: edit_fatbins(library, kernel, edit), suffix)


def mutate_image(
    name: str, kernel: str, prefix: str, change: Callable[[Image], Image], suffix: str = CONDA
) -> Mutation:
    """Return a mutation of the images whose name (sm_61, compute_75) starts with `prefix`."""

    def edit_images(images: list[Image]) -> list[Image]:
        return [change(image) if image.name.startswith(prefix) else image for image in images]

    return mutate_fatbins(name, kernel, edit_images, suffix)


def mutate_ptx(
    name: str, kernel: str, pattern: str, replacement: str, suffix: str = CONDA
) -> Mutation:
    def edit_image(image: Image) -> Image:
        return replace(image, data=re.sub(pattern.encode(), replacement.encode(), image.data))

    return mutate_image(name, kernel, "compute", edit_image, suffix)


def mutate_json(name: str, pattern: str, change: Callable[[Any], object]) -> Mutation:
    return mutate_file(name, pattern, lambda data: edit_json(data, change))


def edit_json(data: bytes, change: Callable[[Any], object]) -> bytes:
    document = json.loads(data)
    original_json = json.dumps(document)
    change(document)
    if json.dumps(document) == original_json:
        raise SampleProjectError("the mutation did not change the document")
    return json.dumps(document).encode()
