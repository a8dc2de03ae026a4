"""The format of definitions/NAME.toml, which declares a suite that `cudagate emulate` runs."""

import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from cudagate.util.errors import UsageError

DEFINITIONS_DIRECTORY = Path(__file__).with_name("definitions")


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="source"):
    pass


class InstalledTests(_Table, frozen=True, tag="installed"):
    """The tests are part of an installed package. pytest runs in site-packages."""


class SdistTests(_Table, frozen=True, tag="sdist"):
    project: str
    version: str
    paths: tuple[str, ...]  # only these are copied, so that the installed package is imported


class GitTests(_Table, frozen=True, tag="git"):
    url: str
    commit: str
    paths: tuple[str, ...]  # as above


class Explanation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Why the tests that match both `tests` and `detail` do not pass."""

    reason: str
    tests: tuple[str, ...] = ("*",)  # globs of node IDs
    detail: str = ""  # a regular expression that is searched in the result's detail

    def matches_result(self, node_id: str, detail: str) -> bool:
        has_test = any(fnmatchcase(node_id, pattern) for pattern in self.tests)
        return has_test and bool(re.search(self.detail, detail))


class SuiteDefinition(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    python: str = "3.15"
    packages: tuple[str, ...]  # pip requirements; pytest is added
    conda_packages: tuple[str, ...] = ()  # if set, the environment is conda's
    setup_script: str = ""  # in definitions/; the environment's Python runs it before the tests
    tests: InstalledTests | SdistTests | GitTests
    test_paths: tuple[str, ...]  # what pytest collects
    pytest_options: tuple[str, ...] = ()
    gpu_tests: str = ""  # a regular expression that is searched in each node ID
    sample_size: int = 200  # a test that skips itself is replaced by the next one drawn
    timeout_seconds: int = 120  # for each test
    emulate_options: tuple[str, ...] = ()  # such as --arch=sm_90
    waivers_directory: str = ""  # in definitions/; its pyproject.toml has the suite's waivers
    variables: dict[str, str] = {}  # `{directory}` in a value is the suite's working directory
    explanations: tuple[Explanation, ...] = ()


def list_suite_names() -> list[str]:
    return sorted(path.stem for path in DEFINITIONS_DIRECTORY.glob("*.toml"))


def load_definition(name: str) -> SuiteDefinition:
    path = DEFINITIONS_DIRECTORY / f"{name}.toml"
    try:
        return msgspec.convert(tomllib.loads(path.read_text()), SuiteDefinition)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is invalid: {error}", "see qa/suites/definition.py") from None
