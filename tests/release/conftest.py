import os

import pytest

from cudagate.repositories.conda.install import ensure_tool_env
from support.fixtures import publish_services
from support.fixtures.releases import Project


@pytest.fixture
def project(tmp_path):
    """A project with two cells, each built and tested."""
    return Project.create(tmp_path / "my projét").build_and_test()


@pytest.fixture
def run_gate(cli, project):
    return lambda *arguments: cli("gate", "--matrix", project.matrix, "--json", *arguments)


@pytest.fixture
def github(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{ensure_tool_env('gh', ['gh'])}/bin:{os.environ['PATH']}")
    with publish_services.GitHubMock(tmp_path) as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server
