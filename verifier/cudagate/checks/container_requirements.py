"""Evaluates an image's NVIDIA_REQUIRE_* variables as the NVIDIA Container Toolkit's hook does.

Sources: the toolkit's internal/config/image/cuda_image.go, and libnvidia-container's src/cli/dsl.c.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from cudagate.analysis.target import Machine
from cudagate.checks.finding import Check, Finding, InconclusiveReason
from cudagate.checks.messages import Message, define_problem
from cudagate.cuda.drivers import NEWEST_CUDA, get_driver_cuda_version, is_driver_beyond_table
from cudagate.cuda.gpu_brands import get_possible_brands
from cudagate.cuda.gpus import Gpu
from cudagate.cuda.version import Version

CHECK = Check("container-runtime", installed_only=True)

_TRUE_VALUES = ("1", "t", "T", "TRUE", "true", "True")  # Go's strconv.ParseBool
_CONDITION = re.compile(r"(cuda|driver|arch|brand)(=|!=|<=|>=|<|>)([^<>=!].*)", re.IGNORECASE)
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_LAST_RELEASE = 99_999  # the minor version of a bare driver branch
_FUTURE_CUDA = Version.from_parts(NEWEST_CUDA.major + 100)


class _Host(NamedTuple):
    cuda: Version
    driver: Version
    arch: Version
    brand: str


def check_container_requirements(
    variables: Mapping[str, str], machine: Machine
) -> Iterator[Finding | InconclusiveReason]:
    if not (driver := machine.driver):
        return
    for name, expression in _get_requirements(variables).items():
        for gpu in dict.fromkeys(machine.gpus):
            try:
                results = {
                    _evaluate(expression, host) for host in _iter_possible_hosts(gpu, driver)
                }
            except ValueError as error:
                yield CHECK.error(_describe_invalid_requirement(name=name, condition=str(error)))
                break
            if results == {False}:
                yield CHECK.error(
                    _describe_unsatisfied_requirement(
                        name=name, expression=expression, gpu=gpu, driver=driver
                    )
                )
                break
            if False in results:
                yield InconclusiveReason(
                    f"whether {gpu.name}:{driver} satisfies the image's {name} depends on "
                    + (
                        f"whether the driver reports a CUDA after {NEWEST_CUDA}"
                        if is_driver_beyond_table(driver)
                        else "the GPU's brand, which `nvidia-smi -q` prints"
                    )
                )


def _get_requirements(variables: Mapping[str, str]) -> dict[str, str]:
    if variables.get("NVIDIA_DISABLE_REQUIRE") in _TRUE_VALUES:
        return {}
    requirements = {
        name: value
        for name, value in variables.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }
    if variables.get("CUDA_VERSION") and not variables.get("NVIDIA_REQUIRE_CUDA"):
        release = ".".join(variables["CUDA_VERSION"].removeprefix("v").split(".")[:2])
        requirements["CUDA_VERSION"] = f"cuda>={release}"
    return requirements


def _iter_possible_hosts(gpu: Gpu, driver: Version) -> Iterator[_Host]:
    cuda_versions = [get_driver_cuda_version(driver) or Version.from_parts(0)]
    cuda_versions += [_FUTURE_CUDA] * is_driver_beyond_table(driver)
    release = driver if len(driver.parts) > 1 else Version.from_parts(driver.major, _LAST_RELEASE)
    arch = Version.from_compact(gpu.arch.number)
    for cuda, brand in product(cuda_versions, get_possible_brands(gpu, driver)):
        yield _Host(cuda, release, arch, brand)


def _evaluate(expression: str, host: _Host) -> bool:
    """Evaluate `expression`, where a space is OR and a comma is AND. Raises ValueError."""
    alternatives = list(filter(None, expression.split(" ")))
    return not alternatives or any(
        all(
            _evaluate_condition(condition, host)
            for condition in alternative.split(",")
            if condition
        )
        for alternative in alternatives
    )


def _evaluate_condition(condition: str, host: _Host) -> bool:
    if match := _CONDITION.fullmatch(condition):
        name, comparison, value = match[1].lower(), match[2], match[3]
        if name == "brand" and comparison in ("=", "!="):
            return _OPERATORS[comparison](host.brand, value.lower())
        if name != "brand" and re.fullmatch(Version.PATTERN, value):
            return _OPERATORS[comparison](getattr(host, name), Version.parse(value))
    raise ValueError(condition[:100])


# Messages

_CDI_NOTE = (
    "CDI does not enforce it: to check such a host, pass --image-env NVIDIA_DISABLE_REQUIRE=1"
)


@define_problem("unsatisfied")
def _describe_unsatisfied_requirement(
    _finding: Finding, name: str, expression: str, gpu: Gpu, driver: Version
) -> Message:
    first_alternative, *other_alternatives = expression.split()
    cuda = get_driver_cuda_version(driver)
    exceptions = f", or one of {len(other_alternatives)} alternatives" * bool(other_alternatives)
    return Message(
        f"the container will not start: the image's {name} requires {first_alternative}"
        f"{exceptions}, and {gpu.name} has driver {driver} (CUDA {cuda})",
        f"nvidia-container-cli: requirement error: unsatisfied condition: {first_alternative}",
        f"update the driver, or use a base image for an older CUDA. {_CDI_NOTE}",
    )


@define_problem("invalid")
def _describe_invalid_requirement(_finding: Finding, name: str, condition: str) -> Message:
    return Message(
        f"the container will not start: the image's {name} has the invalid condition {condition!r}",
        "nvidia-container-cli: requirement error: invalid expression",
        f"correct {name} in the image. {_CDI_NOTE}",
    )
