"""Build a passing release, apply each mutation to a copy, and check the gate's verdict."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.files import compute_file_sha256
from cudagate.util.text import format_list
from qa.mutate import (
    captures,
    cubin_equivalence,
    external_builds,
    faulty_builds,
    foreign_ptx,
    new_formats,
    policy,
    python_abi,
    stale_inputs,
    tampering,
    weak_evidence,
)
from qa.mutate.mutation import Mutation, MutationKind
from support.sample_project import SampleProject, SampleProjectError

GROUPS = {
    "formats": new_formats.generate_mutations,
    "images": faulty_builds.generate_image_mutations,
    "kernels": faulty_builds.generate_kernel_mutations,
    "ptx": faulty_builds.generate_ptx_mutations,
    "binding": cubin_equivalence.generate_mutations,
    "foreign-ptx": foreign_ptx.generate_mutations,
    "external": external_builds.generate_mutations,
    "captures": captures.generate_mutations,
    "files": faulty_builds.generate_file_mutations,
    "metadata": faulty_builds.generate_metadata_mutations,
    "inputs": stale_inputs.list_mutations,
    "python-abi": python_abi.generate_mutations,
    "dist": tampering.generate_dist_mutations,
    "results": tampering.generate_result_mutations,
    "claims": tampering.generate_matrix_mutations,
    "evidence": weak_evidence.generate_mutations,
    "policy": policy.generate_mutations,
}


@dataclass(frozen=True)
class MutationResult:
    mutation: Mutation
    blocking_rules: tuple[str, ...] = ()
    problem: str = ""

    def __str__(self) -> str:
        verdict = "WRONG" if self.problem else "blocked" if self.blocking_rules else "passed"
        notes = ["retested"] if self.mutation.retest else []
        notes += [] if self.mutation.kind is MutationKind.HARMFUL else [self.mutation.kind.value]
        name = f"{self.mutation.name} ({format_list(notes)})" if notes else self.mutation.name
        return f"{verdict:8}{name:68} {format_list(self.blocking_rules)} {self.problem}".rstrip()


def build_passing_release(directory: Path) -> SampleProject:
    project = SampleProject(directory)
    if not directory.exists():
        SampleProject.from_template(directory).update_matrix(formats=["conda", "wheel"])
    with progress.track_task("building and testing the valid release"):
        project.run_cli("build")
        project.run_cli("test")
    if reasons := project.run_gate()["reasons"]:
        raise SampleProjectError(f"the valid release is blocked: {reasons}")
    return project


def run_mutation(mutation: Mutation, baseline: SampleProject, directory: Path) -> MutationResult:
    shutil.rmtree(directory, ignore_errors=True)
    project = SampleProject(Path(shutil.copytree(baseline.directory, directory, symlinks=True)))
    try:
        mutation.apply(project)
        if mutation.retest:
            project.run_tests()
        hashes_before = _hash_files(directory / "release")
        decision = project.run_gate(*["--publish"] * mutation.publish)
    except SampleProjectError as error:
        return MutationResult(mutation, problem=f"the mutation could not be applied: {error}")
    rules = tuple(dict.fromkeys(block["rule"] for block in decision["blocks"]))
    hashes_after = _hash_files(directory / "release")
    if rules and hashes_after != hashes_before and not decision["withdrawn"]:
        return MutationResult(mutation, rules, "a blocked gate modified release/")
    if mutation.withdraws and hashes_before.keys() <= hashes_after.keys():
        return MutationResult(mutation, rules, "release/ still contains the artifact")
    if rules and mutation.blocked_by and mutation.blocked_by not in rules:
        return MutationResult(mutation, rules, f"{mutation.blocked_by} did not block the release")
    if rules and mutation.kind is MutationKind.HARMLESS:
        return MutationResult(mutation, rules, "false positive")
    if not rules and mutation.kind is MutationKind.HARMFUL:
        return MutationResult(mutation, rules, "the mutation was not detected")
    return MutationResult(mutation, rules)


def _hash_files(directory: Path) -> dict[Path, str]:
    return {path: compute_file_sha256(path) for path in directory.rglob("*") if path.is_file()}


def _format_summary(results: list[MutationResult]) -> str:
    total_counts = Counter(result.mutation.kind for result in results)
    blocked_counts = Counter(result.mutation.kind for result in results if result.blocking_rules)
    counts = (
        f"{blocked_counts[kind]} of {total_counts[kind]} {kind.value}"
        for kind in MutationKind
        if total_counts[kind]
    )
    retest_count = sum(result.mutation.retest for result in results)
    problem_count = sum(bool(result.problem) for result in results)
    return (
        f"Blocked: {format_list(counts)}. Retested: {retest_count}. Wrong verdicts: "
        f"{problem_count}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s mutate --", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        help=f"globs over names, or groups: {format_list(GROUPS)}",
    )
    parser.add_argument(
        "--jobs", type=int, default=2, help="mutations to run concurrently (default: 2)"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="retain the projects in this directory"
    )
    args = parser.parse_args()
    all_mutations = [
        (group, mutation) for group, mutations in GROUPS.items() for mutation in mutations()
    ]
    selected_mutations = {
        f"mutant-{number}": mutation
        for number, (group, mutation) in enumerate(all_mutations)
        if group in args.only or any(fnmatchcase(mutation.name, glob) for glob in args.only)
    }
    if not selected_mutations:
        parser.error("--only matches no mutation")

    start_time, results = time.monotonic(), []
    directory_context = (
        nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory(prefix="mutate-")
    )
    with (
        directory_context as directory,
        progress.use_listener(ProgressDisplay()),
        ThreadPoolExecutor(max(1, args.jobs)) as pool,
    ):
        root = Path(directory).absolute()
        try:
            baseline = build_passing_release(root / "sound")
        except SampleProjectError as error:
            parser.exit(3, f"{error}\n")
        for result in pool.map(
            lambda name: run_mutation(selected_mutations[name], baseline, root / name),
            selected_mutations,
        ):
            print(result, flush=True)
            results.append(result)
    print(f"\n{_format_summary(results)} ({time.monotonic() - start_time:.0f} s)")
    return 1 if any(result.problem for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
