"""The Python releases in which each symbol of the stable ABI exists."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

lazy from abi3info import DATAS, FUNCTIONS

from cudagate.cuda.version import Version

_OLDEST_LISTED_PYTHON = Version.from_parts(3, 6)


@cache
def get_stable_abi_versions() -> Mapping[str, Version]:
    """Map each symbol to the release in which it joined the stable ABI."""
    return {
        entry.symbol.name: Version.from_parts(entry.added.major, entry.added.minor)
        for entry in (*FUNCTIONS.values(), *DATAS.values())
    }


@cache
def _load_early_exports() -> Mapping[str, Version]:
    _, *releases = Path(__file__).with_name("early_python_symbols.txt").read_text().split("\n\n")
    rows = ((Version.parse(python), names) for python, *names in map(str.split, releases))
    return {name: python for python, names in rows for name in names}


def is_exported_by(symbol: str, python: Version) -> bool:
    """Return whether libpython of `python` may export `symbol`, which is in the stable ABI."""
    first_python = _load_early_exports().get(symbol) or get_stable_abi_versions()[symbol]
    return first_python <= max(python, _OLDEST_LISTED_PYTHON)
