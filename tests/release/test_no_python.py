import pytest

from support.fixtures.releases import PY37

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


def test_a_package_that_requires_no_python_is_released_without_a_python_version(project, run_gate):
    package = {"name": "demo", "version": "1.0", "source": "src", "needs_python": False}
    project.update_matrix(package=package)
    project.get_artifact_path().unlink()
    project.add_tested_artifact(depends=["cudatoolkit 10.2.*"])

    assert run_gate().code == 0
    (entry,) = [candidate for candidate in project.ledger.entries if candidate.cell == PY37]
    assert entry.python is None
