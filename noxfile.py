"""Thin sessions that call the tool. `nox -l` lists them; arguments follow `--`."""

import argparse

import nox

nox.needs_version = ">=2026.12.24"
nox.options.sessions = ["lint", "typecheck", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"


def install(session: nox.Session, *groups: str) -> None:
    project = nox.project.load_toml("pyproject.toml")
    session.install("--editable", ".", *nox.project.dependency_groups(project, *groups))


def run_module(session: nox.Session, module: str, *groups: str) -> None:
    install(session, *groups)
    session.run("python", "-m", module, *session.posargs)


@nox.session
def build_matrix(session: nox.Session) -> None:
    """Plan, build, verify, test and gate matrix.yaml. Takes --only CELL and --matrix FILE."""
    install(session)
    session.run("cudagate", "run", "--reuse", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Takes pytest's arguments, such as -m "not slow"."""
    install(session, "test")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=4", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Run mypy, strictly, on the source."""
    install(session, "typecheck")
    session.run("mypy")


@nox.session
def generate(session: nox.Session) -> None:
    """Rewrite the files that are made from the source: references, schema and recipes."""
    run_module(session, "qa.generate")
    session.run("cudagate", "render")


@nox.session
def replay_2018(session: nox.Session) -> None:
    """Build the failures of 2018 into real packages, and show the gate blocking each."""
    run_module(session, "qa.replay")


@nox.session
def conformance(session: nox.Session) -> None:
    """Pack the kit that records a GPU. `compare DIR` compares the emulator with a recording."""
    run_module(session, "qa.conformance", "test")


@nox.session
def corpus(session: nox.Session) -> None:
    """Compare our verdicts on released artifacts and real environments with the truth."""
    run_module(session, "qa.corpus", "corpus")


@nox.session
def reports(session: nox.Session) -> None:
    """Check the packages of public failure reports, and sound packages outside the corpus."""
    run_module(session, "qa.reports")


@nox.session
def translate(session: nox.Session) -> None:
    """Translate and compile a random sample of released kernels for the emulator."""
    run_module(session, "qa.translate")


@nox.session
def suites(session: nox.Session) -> None:
    """Run other projects' GPU tests on their released packages. Takes --only NAME."""
    run_module(session, "qa.suites", "corpus")


@nox.session
def sanitizer(session: nox.Session) -> None:
    """Count the sanitizer's detections and false alarms on public suites with known answers."""
    run_module(session, "qa.sanitizer", "test")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the speed and memory targets. Takes the name of a part, such as `verify`."""
    parts = ["verify", "doctor", "pin", "lock", "build", "test", "scale"]
    parts += ["emulator", "roi_align", "kernel_cache"]
    parser = argparse.ArgumentParser(prog="nox -s bench --", add_help=False)
    parser.add_argument("part", nargs="?", choices=parts)
    args, rest = parser.parse_known_args(session.posargs)
    install(session, "corpus")
    for part in [args.part] if args.part else parts:
        session.run("python", "-m", f"benchmarks.{part}", *rest)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz our parsers with atheris."""
    run_module(session, "qa.fuzz", "fuzz")


@nox.session
def mutate(session: nox.Session) -> None:
    """Damage a passing release in many ways, and require a block for every harmful one."""
    run_module(session, "qa.mutate")


@nox.session
def build_systems(session: nox.Session) -> None:
    """Capture a library with a static cudart under each build system, and run it for two archs."""
    run_module(session, "qa.build_systems")


@nox.session
def stress(session: nox.Session) -> None:
    """Read huge and hostile inputs under a memory cap, and kill commands at random points."""
    run_module(session, "qa.stress")
