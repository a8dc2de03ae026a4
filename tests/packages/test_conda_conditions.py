"""Conditional conda dependencies (CEP 43)."""

import pytest

from cudagate.cuda.version import Version
from cudagate.packages.requirements import parse_conda_requirements

REQUIRED, UNDECIDED, ABSENT = [(True, ">=9")], [(False, "")], []


@pytest.mark.parametrize(
    ("condition", "subdir", "python", "expected"),
    [
        ("__linux", "linux-64", None, REQUIRED),
        ("__linux", "win-64", None, ABSENT),
        ("__win", "noarch", None, ABSENT),
        ("python>=3.10", "linux-64", "3.15", REQUIRED),
        ("python<3.10", "linux-64", "3.15", ABSENT),
        ("python>=3.10", "linux-64", None, UNDECIDED),
        ("__cuda>=13", "linux-64", "3.15", UNDECIDED),
        ("__cuda>=13 or __unix", "linux-64", None, REQUIRED),
        ("__win and __osx or __unix", "linux-64", None, REQUIRED),
        ("__win and (numpy or __unix)", "linux-64", None, ABSENT),
    ],
)
def test_a_dependency_applies_only_if_its_condition_holds(condition, subdir, python, expected):
    requirements = parse_conda_requirements(
        [f'cudnn >=9[when="{condition}"]'], True, subdir, python and Version.parse(python)
    )
    assert [(entry.is_required, entry.versions) for entry in requirements] == expected
