"""The settings of a test session, from matrix.yaml or from the command line."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cudagate.checks.waivers import load_project_settings
from cudagate.matrix.model import GatePolicy, Matrix, TestSettings
from cudagate.util.cache import Workspace
from cudagate.util.errors import UsageError
from cudagate.util.policy import ALL_CHECKS, CheckKind, Waiver, select_emulator_waivers


@dataclass(frozen=True, kw_only=True)
class TestConfig:
    __test__ = False  # prevents collection by pytest

    test: TestSettings
    source: Path  # the directory that `test.files` are relative to
    workspace: Workspace  # its paths are excluded from the test files
    requirements: tuple[str, ...] = ()  # conda specs of the test tools
    pytest_arguments: tuple[str, ...] = ()
    gate: GatePolicy = field(default_factory=GatePolicy)
    waivers: tuple[Waiver, ...] = ()  # of the emulator's checks
    skipped_checks: frozenset[CheckKind] = frozenset()  # --skip-check, which lowers the evidence
    reinstall: bool = False  # --reinstall: use no cached environment
    matrix: Matrix | None = None  # supplies channels, locked packages and provided libraries

    @property
    def checks(self) -> frozenset[CheckKind]:
        return ALL_CHECKS.difference(self.test.skip_checks, self.skipped_checks)

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> TestConfig:
        return cls(
            test=matrix.test,
            source=matrix.source,
            workspace=Workspace.from_matrix_file(matrix.file),
            requirements=matrix.requirements.test,
            gate=matrix.gate,
            waivers=select_emulator_waivers(matrix.waivers),
            matrix=matrix,
        )

    @classmethod
    def from_options(
        cls,
        tests: Path,
        selection: str,
        needs_hardware: Sequence[str],
        timeout: int | None,
        pytest_arguments: Sequence[str] = (),
    ) -> TestConfig:
        """Build the config from --tests, -k, --needs-hardware, --timeout and what follows `--`."""
        if not (any(tests.rglob("*.py")) or (tests.is_file() and tests.suffix == ".py")):
            raise UsageError(
                f"there are no tests at {tests}", "give --tests a directory of pytest files"
            )
        tests = tests.resolve()
        conftest_files = ["conftest.py"] if (tests.parent / "conftest.py").is_file() else []
        return cls(
            test=TestSettings(
                files=(tests.name, *conftest_files),
                selection=selection,
                needs_hardware=tuple(needs_hardware),
                timeout=timeout or TestSettings.timeout,
            ),
            source=tests.parent,
            waivers=select_emulator_waivers(load_project_settings(Path.cwd()).waivers),
            pytest_arguments=tuple(pytest_arguments),
            workspace=Workspace.from_matrix_file(Path("matrix.yaml")),
        )
