"""Searches for a compatible package set: solve, check, constrain what fails, and solve again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from cudagate.checks.context import Options
from cudagate.commands.common import metadata_filters
from cudagate.commands.pin.check_solution import (
    NO_DEVICE_CODE,
    PackageSetResult,
    check_package_set,
    check_published_file,
)
from cudagate.commands.pin.incompatibilities import (
    GPU_CHECKS,
    check_cuda_versions,
    check_ptxas_releases,
    check_wheel_requirements,
    has_undecided_cuda_range,
)
from cudagate.commands.pin.install_commands import format_exact_requirement
from cudagate.commands.pin.result import (
    CompatibleBuild,
    Incompatibility,
    PinRequest,
    RejectedBuild,
    ResolvedDependencies,
    ResolvedFile,
    VersionConstraint,
)
from cudagate.commands.pin.solve import (
    IncompatibleDependency,
    PackageSetSolver,
    SolvedSet,
    find_incompatible_dependency,
    get_cuda_constraint,
)
from cudagate.cuda.drivers import NEWEST_CUDA, is_driver_beyond_table
from cudagate.packages.inventory import UnreadableArtifact
from cudagate.packages.metadata import WheelMetadata
from cudagate.packages.providers import FRAMEWORKS, is_nvidia_package
from cudagate.packages.requirements import Requirement, get_requirements
from cudagate.repositories.candidates import BuildSource, Candidate, PublishedBuild
from cudagate.repositories.conda.solve import UnsolvableError
from cudagate.repositories.package_reader import BuildReader
from cudagate.repositories.pypi.bundled_ptxas import read_triton_ptxas_releases

_MAX_SOLVE_COUNT = 40  # per build
_MAX_CHECKED_SETS = 5  # per build; each set may need a large download
_MAX_CONFLICT_LENGTH = 400
_EXACT_VERSION_PATTERN = re.compile(r"==[\w.+!]+")


@dataclass(frozen=True)
class Unsolved:
    """The dependencies of a build were not solved."""

    reason: str | None = None  # None if there is nothing to solve


type SearchOutcome = CompatibleBuild | RejectedBuild | Unsolved


class PackageSetSearch:
    def __init__(
        self,
        request: PinRequest,
        sources: Sequence[BuildSource],
        reader: BuildReader,
        options: Options,
    ) -> None:
        self._request, self._reader, self._options = request, reader, options
        self._solver = PackageSetSolver(request, sources)
        self._incompatible_by_file: dict[str, IncompatibleDependency] = {}  # reused across builds

    def check_wheel_metadata(self, root: Candidate) -> tuple[Incompatibility, ...]:
        """Check the requirements and the ptxas of the wheel `root`, if that needs no download."""
        metadata = self._reader.read_metadata(*root) if root.build.format == "wheel" else None
        extras = self._request.query.extras
        if not metadata:
            return ()
        return check_wheel_requirements(
            root.build, metadata, extras, self._request
        ) or check_ptxas_releases(read_triton_ptxas_releases(root, self._reader), self._request)

    def check_candidate(self, root: Candidate) -> CompatibleBuild | RejectedBuild:
        """Check `root` with its dependencies, or alone if it has none or they cannot be solved."""
        outcome = self.check_with_dependencies(root)
        if isinstance(outcome, Unsolved):
            return self._check_without_dependencies(root, outcome.reason)
        return outcome

    def check_with_dependencies(self, root: Candidate) -> SearchOutcome:
        """Check `root` together with its solved dependencies."""
        build, request, metadata = root.build, self._request, None
        if build.format == "wheel" and not (metadata := self._reader.read_metadata(*root)):
            inventory = self._reader.read_inventory(*root)
            if isinstance(inventory, UnreadableArtifact):
                return _reject_unreadable(build, inventory)
            metadata = inventory.wheel
        if incompatibilities := self.check_wheel_metadata(root):
            return RejectedBuild(build, incompatibilities, verified=False)
        if any(has_undecided_cuda_range(build, machine) for machine in request.machines):
            return _reject_undecided_cuda(build)
        requirements = metadata_filters.get_dependencies(
            build, metadata, request.query.extras, request.python
        )
        if not (requirements or request.additional_queries or request.fixed_queries):
            return Unsolved()
        reason = self._solver.get_unsolvable_reason(
            build, {requirement.name for requirement in requirements}
        )
        if reason:
            return Unsolved(reason)
        return self._search_package_sets(root, requirements, request.query.extras)

    def check_file_only(self, root: Candidate) -> CompatibleBuild | RejectedBuild:
        inventory = self._reader.read_inventory(*root)
        if isinstance(inventory, UnreadableArtifact):
            return _reject_unreadable(root.build, inventory)
        return check_published_file(root.build, inventory, self._request, self._options)

    def _check_without_dependencies(
        self, root: Candidate, reason: str | None
    ) -> CompatibleBuild | RejectedBuild:
        outcome, request = self.check_file_only(root), self._request
        if isinstance(outcome, RejectedBuild) and NO_DEVICE_CODE not in outcome.incompatibilities:
            return replace(outcome, dependencies_checked=not reason)
        if reason and (
            isinstance(outcome, RejectedBuild)
            or request.additional_queries
            or request.fixed_queries
        ):
            incompatibility = Incompatibility(f"cannot be checked with its dependencies: {reason}")
            return RejectedBuild(root.build, (incompatibility,), unreadable=True, ends_search=True)
        if isinstance(outcome, RejectedBuild):
            return outcome
        dependencies = ResolvedDependencies(
            files=(self._build_resolved_file(root),),
            is_verified=not reason,
            extras=request.query.extras,
        )
        return replace(
            outcome,
            notes=(*outcome.notes, *_format_unsolved_notes(reason)),
            dependencies=dependencies,
        )

    def _search_package_sets(
        self, root: Candidate, requirements: Sequence[Requirement], extras: tuple[str, ...]
    ) -> SearchOutcome:
        cuda_constraint = (
            get_cuda_constraint(self._request) if root.build.format == "conda" else None
        )
        constraints, checked_count = (
            {cuda_constraint.name: cuda_constraint} if cuda_constraint else {},
            0,
        )
        rejection: RejectedBuild | None = None  # why the last set failed
        for _ in range(_MAX_SOLVE_COUNT):
            try:
                solved_set = self._solver.solve_dependencies(
                    root, extras, [constraint.text for constraint in constraints.values()]
                )
            except UnsolvableError as error:
                conflict = self._explain_unsolvable(root, requirements, error)
                return rejection or conflict
            if incompatible_dependency := self._find_known_incompatibility(solved_set):
                known_rejection = RejectedBuild(
                    root.build, incompatible_dependency.inherited_incompatibilities, verified=False
                )
                set_result = PackageSetResult(known_rejection, (incompatible_dependency,))
            elif not checked_count and (root_rejection := self._check_root_kernels(root)):
                return root_rejection
            else:
                set_result = check_package_set(
                    solved_set, self._request, self._reader, self._options
                )
                checked_count += 1
            if isinstance(set_result.outcome, CompatibleBuild):
                missing_extras = set(set_result.extras) - set(extras)
                extras_outcome = missing_extras and self._search_package_sets(
                    root, requirements, (*extras, *sorted(missing_extras))
                )
                if isinstance(extras_outcome, CompatibleBuild):
                    return extras_outcome
                return self._attach_dependencies(
                    set_result.outcome, solved_set, list(constraints.values()), extras
                )
            rejection = set_result.outcome
            self._incompatible_by_file |= {
                dependency.build.file: dependency
                for dependency in set_result.incompatible_dependencies
                if dependency.is_intrinsic
            }
            new_constraints = {
                dependency.build.name: dependency.constraint
                for dependency in set_result.incompatible_dependencies
                if dependency.constraint
            }
            is_unresolvable = not all(
                dependency.constraint for dependency in set_result.incompatible_dependencies
            )
            if (
                is_unresolvable
                or new_constraints.items() <= constraints.items()
                or checked_count == _MAX_CHECKED_SETS
            ):
                break
            constraints |= new_constraints
        assert rejection
        return rejection

    def _explain_unsolvable(
        self, root: Candidate, requirements: Sequence[Requirement], error: UnsolvableError
    ) -> RejectedBuild | Unsolved:
        other_queries = (*self._request.additional_queries, *self._request.fixed_queries)
        names = {requirement.name for requirement in requirements} | {
            query.name for query in other_queries
        }
        if reason := self._solver.get_missing_source_reason(names, error):
            return Unsolved(reason)
        driver = self._request.machine.driver
        if driver and is_driver_beyond_table(driver) and "__cuda" in error.cuda_requirements:
            return _reject_undecided_cuda(root.build)
        conflict = " ".join(" ".join(error.explanation).split())[:_MAX_CONFLICT_LENGTH]
        return RejectedBuild(
            root.build, (Incompatibility(f"cannot be installed: {conflict}"),), verified=False
        )

    def _find_known_incompatibility(self, solved_set: SolvedSet) -> IncompatibleDependency | None:
        dependencies = solved_set.candidates[:-1]
        if known_failure := next(
            (
                self._incompatible_by_file[o.build.file]
                for o in dependencies
                if o.build.file in self._incompatible_by_file
            ),
            None,
        ):
            return known_failure
        # Fetch the remaining metadata only to find which package pulled in an incompatible CUDA.
        incompatible_dependency = find_incompatible_dependency(
            [
                self._pair_with_metadata(candidate, self._is_framework_or_requested(candidate))
                for candidate in dependencies
            ],
            self._request,
        )
        if incompatible_dependency and not incompatible_dependency.constraint:
            packages = [
                self._pair_with_metadata(candidate, not is_nvidia_package(candidate.build.name))
                for candidate in dependencies
            ]
            return find_incompatible_dependency(packages, self._request)
        return incompatible_dependency

    def _is_framework_or_requested(self, candidate: Candidate) -> bool:
        name = candidate.build.name
        return name in FRAMEWORKS or any(
            query.matches_name(name) for query in self._request.additional_queries
        )

    def _pair_with_metadata(
        self, candidate: Candidate, should_fetch: bool
    ) -> tuple[PublishedBuild, WheelMetadata | None]:
        if not should_fetch or candidate.build.format != "wheel":
            return candidate.build, None
        cached_metadata = self._reader.get_cached_metadata(candidate.build)
        return candidate.build, cached_metadata or self._reader.read_metadata(
            *self._solver.find_index_candidate(candidate)
        )

    def _check_root_kernels(self, root: Candidate) -> RejectedBuild | None:
        """Reject `root` for incompatible kernels before any dependency is downloaded."""
        inventory = self._reader.read_inventory(*root)
        if isinstance(inventory, UnreadableArtifact):
            return _reject_unreadable(root.build, inventory)
        options = replace(self._options, select=GPU_CHECKS)
        outcome = check_published_file(root.build, inventory, self._request, options)
        if isinstance(outcome, RejectedBuild) and outcome.has_incompatible_kernels:
            return replace(outcome, dependencies_checked=False)
        return None

    def _attach_dependencies(
        self,
        compatible_build: CompatibleBuild,
        solved_set: SolvedSet,
        constraints: Sequence[VersionConstraint],
        extras: tuple[str, ...],
    ) -> CompatibleBuild:
        request, root, notes = self._request, solved_set.builds[-1], list(compatible_build.notes)
        builds = {canonicalize_name(build.name): build for build in solved_set.builds}
        if root.format == "wheel":
            self._solver.validate_index_pages(self._find_unpinned_packages(solved_set))
        elif not request.machine.is_local and any(
            map(metadata_filters.requires_driver, solved_set.builds)
        ):
            cuda = self._solver.reported_cuda
            notes.append(
                f"to install it on a machine without a driver, set CONDA_OVERRIDE_CUDA={cuda}"
            )
        releases = metadata_filters.get_cuda_versions(root)
        implied_constraint = (
            get_cuda_constraint(request)
            if releases and not check_cuda_versions(releases[-1:], request)
            else None
        )
        pinned_requirements = {
            name: format_exact_requirement(builds[name], query.extras)
            for query in request.additional_queries
            if (name := canonicalize_name(query.name)) in builds
        }
        unpinned_queries = (
            query
            for query in request.additional_queries
            if canonicalize_name(query.name) not in pinned_requirements
        )
        dependencies = replace(
            compatible_build.dependencies,
            files=tuple(map(self._build_resolved_file, solved_set.candidates)),
            is_verified=not solved_set.unbuilt,
            unbuilt=solved_set.unbuilt,
            python=solved_set.python,
            extras=extras,
            additional_requirements=(
                *pinned_requirements.values(),
                *(
                    query.to_requirement(root.format)
                    for query in (*unpinned_queries, *request.fixed_queries)
                ),
            ),
            caps=tuple(
                constraint
                for constraint in constraints
                if constraint != implied_constraint
                and canonicalize_name(constraint.name) in builds.keys() - pinned_requirements.keys()
            ),
        )
        return replace(compatible_build, notes=tuple(notes), dependencies=dependencies)

    def _find_unpinned_packages(self, solved_set: SolvedSet) -> set[str]:
        """Return the packages in `solved_set` that have binaries and no exact version pin."""
        inventories = [
            cache_entry.analysis.inventory
            for b in solved_set.builds
            if (cache_entry := self._reader.get_cached(b))
        ]
        requirements = (
            requirement
            for inventory in inventories
            for requirement in get_requirements(inventory, solved_set.python)
        )
        pinned_names = {
            requirement.name
            for requirement in requirements
            if requirement.is_required and _EXACT_VERSION_PATTERN.fullmatch(requirement.versions)
        }
        binary_package_names: set[str] = {
            canonicalize_name(inventory.name or "")
            for inventory in inventories
            if inventory.binaries
        }
        return binary_package_names - pinned_names - {solved_set.builds[-1].name}

    def _build_resolved_file(self, candidate: Candidate) -> ResolvedFile:
        cache_entry = self._reader.get_cached(candidate.build)
        assert cache_entry
        inventory = cache_entry.analysis.inventory
        return ResolvedFile(candidate.build, inventory.sha256, inventory.size, cache_entry.origin)


def _format_unsolved_notes(reason: str | None) -> list[str]:
    note = f"only this file was verified, not the packages that it depends on: {reason}"
    return [note] if reason else []


def _reject_undecided_cuda(build: PublishedBuild) -> RejectedBuild:
    cause = (
        f"cannot be checked: it requires a `__cuda` other than {NEWEST_CUDA}, and the driver is "
        "newer than this cudagate supports"
    )
    return RejectedBuild(build, (Incompatibility(cause),), verified=False, unreadable=True)


def _reject_unreadable(build: PublishedBuild, problem: UnreadableArtifact) -> RejectedBuild:
    return RejectedBuild(
        build, (Incompatibility(f"cannot be read: {problem.cause}"),), unreadable=True
    )
