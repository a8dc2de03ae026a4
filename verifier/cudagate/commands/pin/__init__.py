"""`cudagate pin`: selects the newest build that runs on a machine."""

import argparse
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from cudagate.analysis.target import Machine
from cudagate.commands.common.machines import (
    build_check_options,
    find_machines,
    get_local_glibc,
    parse_python_option,
    parse_version_option,
    to_string_tuple,
    validate_platform,
)
from cudagate.commands.common.options import add_machine_options, add_verification_options
from cudagate.commands.pin.from_ledger import load_ledger, pin_from_ledger
from cudagate.commands.pin.from_published import pin_from_published
from cudagate.commands.pin.install_commands import STYLES
from cudagate.commands.pin.report import format_pin_result, pin_result_to_json
from cudagate.commands.pin.result import PinAnswer, PinRequest
from cudagate.cuda import drivers
from cudagate.cuda.version import Version
from cudagate.output.terminal import print_json
from cudagate.packages.metadata import PackageFormat
from cudagate.packages.reader import Location
from cudagate.packages.wheel_variants import VariantTarget
from cudagate.release.ledger import LEDGER_FILE
from cudagate.repositories.candidates import BuildSource
from cudagate.repositories.conda.index import open_channels
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.package_query import PackageQuery
from cudagate.repositories.package_reader import BuildReader
from cudagate.repositories.pypi.index import open_indexes
from cudagate.util.errors import BlockedError, CannotCheckError, UsageError
from cudagate.util.http import DEFAULT_DOWNLOAD_LIMIT

_DEFAULT_LEDGER = Path("release", LEDGER_FILE)
_FORMATS: dict[str | None, Sequence[PackageFormat]] = {
    "conda": [PackageFormat.CONDA],
    "pip": [PackageFormat.WHEEL],
}


def pin(
    package: str | Iterable[str],
    *,
    with_: str | Iterable[str] = (),
    gpu: str | Iterable[str] = (),
    driver: str | None = None,
    machine: str | Iterable[str] = (),
    python: str | None = None,
    platform: str | None = None,
    glibc: str | None = None,
    strict: bool = False,
    wheel_variants: bool = False,
    format: str | None = None,
    ledger: Location | None = None,
    channel: str | Iterable[str] = (),
    index_url: str | Iterable[str] = (),
    binary: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    waivers: Location | None = None,
    max_download: float = DEFAULT_DOWNLOAD_LIMIT / 1e9,
    facts: str | Iterable[str] = (),
    write_facts: Location | None = None,
) -> PinAnswer:
    """Find the newest build that runs on a machine, together with its dependencies.

    Each argument matches the CLI option of that name. With several packages, the newest version of
    the first has priority. An empty string in `channel` or `index_url` selects the configured
    sources. Raises CudagateError for an invalid argument, a failing source, or a package that the
    source does not have.
    """
    channels, indexes = to_string_tuple(channel), to_string_tuple(index_url)
    if (channels and format == "pip") or (indexes and format == "conda"):
        raise UsageError(
            f"--format {format} does not match the package format of the source",
            "use --channel for conda, and --index-url for pip",
        )
    if wheel_variants and (ledger or not indexes or format == "environment"):
        raise UsageError(
            "--wheel-variants selects from an index, for uv",
            "pass --index-url, and omit --ledger and --format environment",
        )
    primary_query, *other_queries = map(PackageQuery.from_string, to_string_tuple(package) or [""])
    versions = parse_python_option(python), parse_version_option("--glibc", glibc, "2.17")
    fleet = find_machines(machine, gpu, driver)
    for fleet_machine in fleet:
        _require_driver_for_gpus(fleet_machine)
    combined_machine = Machine.from_fleet(fleet)
    is_jetson = any(arch.is_tegra for arch in combined_machine.archs)
    request = PinRequest(
        query=primary_query,
        additional_queries=tuple(other_queries),
        fixed_queries=tuple(map(PackageQuery.from_string, to_string_tuple(with_))),
        machine=combined_machine,
        fleet=fleet,
        python=versions[0],
        subdir=validate_platform(platform or ("linux-aarch64" if is_jetson else SUBDIR)),
        glibc=versions[1] or (get_local_glibc() if combined_machine.is_local else None),
        strict=strict,
        variant_target=_get_variant_target(fleet) if wheel_variants else None,
    )
    sources: list[BuildSource] = [
        *open_channels(channels, [request.subdir]),
        *open_indexes(indexes, cache_pages=True),
    ]
    analysis_directory = Path(write_facts) if write_facts else None
    reader = BuildReader(round(max_download * 1e9), to_string_tuple(facts), analysis_directory)
    if sources and not ledger:
        for query in (primary_query, *other_queries, *request.fixed_queries):
            query.to_requirement(sources[0].format)  # raise usage errors before any download
        return pin_from_published(
            request, sources, reader, build_check_options(binary, ignore, waivers)
        )
    if not ledger and not Path(_DEFAULT_LEDGER).exists():
        raise _build_no_source_error(request)
    formats = [sources[0].format] if sources else _FORMATS.get(format, list(PackageFormat))
    loaded_ledger = load_ledger(str(ledger or _DEFAULT_LEDGER.parent))
    return pin_from_ledger(request, loaded_ledger, formats, sources, reader)


def _get_variant_target(fleet: Sequence[Machine]) -> VariantTarget:
    if len(fleet) != 1 or not (driver := fleet[0].driver):
        raise UsageError(
            "--wheel-variants selects for one machine and its driver",
            "pass one --machine GPU:DRIVER; `doctor --lock --wheel-variants` checks a fleet",
        )
    cuda = drivers.get_driver_cuda_version(driver) or Version.from_parts(0)
    return VariantTarget(cuda, fleet[0].archs[-1])


def _build_no_source_error(request: PinRequest) -> CannotCheckError:
    """Return the error for a missing source. A public default would risk dependency confusion."""
    argv = ["cudagate", "pin", *map(str, (request.query, *request.additional_queries))]
    argv += [token for query in request.fixed_queries for token in ("--with", str(query))]
    for machine in (machine for machine in request.machines if not machine.is_local):
        gpu_options = [token for gpu in machine.gpus for token in ("--gpu", gpu.name)]
        argv += ["--machine", machine.label] if machine.driver else gpu_options
    argv += ["--python", str(request.python)] if request.python else []
    argv += ["--platform", request.subdir] if request.subdir != SUBDIR else []
    argv += ["--strict"] if request.strict else []
    command = shlex.join(argv)
    return CannotCheckError(
        f"no package source was specified; use pip's indexes or conda-forge:\n    {command} "
        f"--index-url\n    {command} --channel conda-forge",
        f"run one of those; or pass --ledger, as there is no ledger at {_DEFAULT_LEDGER}",
    )


def _require_driver_for_gpus(machine: Machine) -> None:
    driver = None if machine.is_local else machine.driver
    for gpu in machine.gpus:
        if driver and drivers.driver_has_dropped_gpu(driver, gpu.arch):
            last_branch = drivers.get_last_driver_branch(gpu.arch)
            raise BlockedError(
                f"no build can run: driver {driver} no longer supports {gpu}",
                f"install a driver of branch {last_branch}, the last for {gpu.arch.generation}",
            )
        if driver and not drivers.driver_supports_gpu(driver, gpu.arch):
            raise BlockedError(
                f"no build can run: driver {driver} is older than {gpu}",
                f"install driver {drivers.get_min_driver_for_gpu(gpu.arch)} or newer",
            )


_FORMAT_ALIASES = dict.fromkeys(("environment.yml", "env", "yaml", "yml"), "environment")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "package",
        metavar="PACKAGE",
        nargs="+",
        help="a name, or one with extras or versions: 'x[cuda12]<2'",
    )
    parser.add_argument(
        "--with",
        dest="with_",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="a version that is already chosen, such as 'torch==2.10.*'; may be repeated",
    )
    add_machine_options(parser)
    parser.add_argument(
        "--python", metavar="VERSION", help="Python version, such as 2.7 (default: the newest)"
    )
    parser.add_argument(
        "--platform",
        metavar="SUBDIR",
        help=f"target platform, such as linux-aarch64 (default: {SUBDIR})",
    )
    parser.add_argument(
        "--glibc",
        metavar="VERSION",
        help="glibc version of the target machine (default: this machine's, for its GPUs)",
    )
    parser.add_argument("--strict", action="store_true", help="require a native cubin for each GPU")
    parser.add_argument(
        "--wheel-variants",
        action="store_true",
        help="select wheel variants as uv does with its wheel-variants preview",
    )
    parser.add_argument(
        "--format",
        choices=STYLES,
        type=lambda value: _FORMAT_ALIASES.get(value, value),
        help="a conda install line, an environment.yml entry, or a pip requirement with its hash",
    )
    parser.add_argument(
        "--ledger",
        "--release",
        metavar="FOLDER_OR_URL",
        help="location of verified.json (default: release/, unless a channel or index is given)",
    )
    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument(
        "--channel",
        "-c",
        action="append",
        nargs="?",
        const="",
        default=[],
        help="verify this conda channel's builds; with no value, those of your .condarc",
    )
    source_group.add_argument(
        "--index-url",
        action="append",
        nargs="?",
        const="",
        default=[],
        metavar="URL",
        help="verify this pip index's wheels; with no value, those that pip is set to use",
    )
    add_verification_options(parser)


def run(args: argparse.Namespace) -> int:
    result = pin(
        args.package,
        with_=args.with_,
        gpu=args.gpu,
        driver=args.driver,
        machine=args.machine,
        python=args.python,
        platform=args.platform,
        glibc=args.glibc,
        strict=args.strict,
        wheel_variants=args.wheel_variants,
        format=args.format,
        ledger=args.ledger,
        channel=args.channel,
        index_url=args.index_url,
        binary=args.binary,
        ignore=args.ignore,
        waivers=args.waivers,
        max_download=args.max_download / 1e9,
        facts=args.facts,
        write_facts=args.write_facts,
    )
    is_wheel = result.pin is not None and result.pin.build.format == "wheel"
    style = args.format or ("pip" if is_wheel else "conda")
    if args.json:
        print_json(pin_result_to_json(result, style))
    else:
        print(format_pin_result(result, style))
    return result.exit_code
