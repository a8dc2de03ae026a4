"""Mutations that leave an extension module which the package's Python cannot import."""

from collections.abc import Iterator
from dataclasses import replace

from qa.mutate.archives import Files
from qa.mutate.mutation import WHEEL, Mutation, find_member, mutate_package


def generate_mutations() -> Iterator[Mutation]:
    mutation = mutate_package("rename the module with the abi3t suffix", _rename_to_abi3t, WHEEL)
    yield replace(mutation, blocked_by="python-abi")


def _rename_to_abi3t(files: Files) -> None:
    files["gate_ops/_native.abi3t.so"] = files.pop(find_member(files, r"gate_ops/_native[^/]*\.so"))
