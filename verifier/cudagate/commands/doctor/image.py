"""Checks a container image against each machine."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudagate.analysis.environment import Environment
from cudagate.analysis.image.container import Container
from cudagate.analysis.image.file_tree import build_image_tree
from cudagate.analysis.target import Machine, MachineTarget
from cudagate.checks.container_requirements import check_container_requirements
from cudagate.checks.context import Options
from cudagate.checks.finding import Finding, InconclusiveReason
from cudagate.commands.doctor.diagnosis import Diagnosis, ImageSummary, diagnose_machine
from cudagate.repositories.oci.documents import ImagePlatform
from cudagate.repositories.oci.image import open_image
from cudagate.util.errors import UsageError
from cudagate.util.text import format_list


@dataclass(frozen=True, kw_only=True)
class ImageRequest:
    location: str
    platform: str | None
    prefix: str | None  # an environment inside the image
    assignments: tuple[str, ...]  # NAME=VALUE, as for `docker run --env`
    download_limit: int
    provided: tuple[str, ...]


def diagnose_image(request: ImageRequest, fleet: Sequence[Machine], options: Options) -> Diagnosis:
    overrides = _parse_assignments(request.assignments)
    platform = ImagePlatform.parse(request.platform) if request.platform else None
    with open_image(request.location, platform) as image:
        container = Container(image, build_image_tree(image, request.download_limit), overrides)
    prefixes = container.list_prefixes()

    def diagnose_environments(candidates: Sequence[Environment | None]) -> Diagnosis:
        environments = list(filter(None, candidates))
        installations = [entry.installation for entry in environments if entry.installation]
        checked_prefixes = {installation.prefix for installation in installations}
        template = Diagnosis(
            prefix=Path(request.location),
            machine=fleet[0],
            packages=(),
            not_checked=tuple(line for entry in installations for line in entry.unreadable),
            image=ImageSummary(
                location=request.location,
                image_id=image.image_id,
                platform=str(image.platform),
                omitted_prefixes=tuple(path for path in prefixes if path not in checked_prefixes),
            ),
        )
        diagnoses = []
        for machine in fleet:
            cases = [
                _build_case(container.start_on_host(entry, machine.driver), machine, fleet, request)
                for entry in environments
            ]
            diagnosis = diagnose_machine(template, cases, machine, options)
            diagnoses.append(_add_runtime_results(diagnosis, container.variables))
        return Diagnosis.from_fleet(diagnoses)

    if request.prefix is not None:
        if not (
            environment := container.open_prefix(
                posixpath.normpath(f"/{request.prefix.lstrip('/')}")
            )
        ):
            raise UsageError(
                f"the image has no environment at {request.prefix}",
                f"use one of: {format_list(prefixes)}" if prefixes else "omit --prefix",
            )
        return diagnose_environments([environment])
    diagnosis = diagnose_environments(
        [container.open_default_environment(), container.open_programs()]
    )
    if diagnosis.packages:
        return diagnosis
    # The entry point may activate any other environment.
    return diagnose_environments([container.open_prefix(prefix) for prefix in prefixes])


def _parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    if invalid_assignment := next((entry for entry in assignments if "=" not in entry), None):
        raise UsageError(f"--image-env {invalid_assignment} has no value", "write NAME=VALUE")
    return {name: value for name, _, value in (entry.partition("=") for entry in assignments)}


def _build_case(
    environment: Environment, machine: Machine, fleet: Sequence[Machine], request: ImageRequest
) -> tuple[Environment, MachineTarget]:
    assert environment.installation
    return environment, MachineTarget.from_machine(
        machine,
        glibc=environment.installation.glibc_version,
        python=environment.installation.python.version,
        provided=request.provided,
        fleet=fleet,
    )


def _add_runtime_results(diagnosis: Diagnosis, variables: Mapping[str, str]) -> Diagnosis:
    results = list(check_container_requirements(variables, diagnosis.machine))
    reasons = (result.problem for result in results if isinstance(result, InconclusiveReason))
    return replace(
        diagnosis,
        start_errors=tuple(result for result in results if isinstance(result, Finding)),
        not_checked=(*diagnosis.not_checked, *reasons),
    )
