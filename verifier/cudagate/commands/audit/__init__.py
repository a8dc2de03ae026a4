"""The `cudagate audit` command."""

import argparse
from pathlib import Path

from cudagate.checks.waivers import Settings
from cudagate.commands.audit.report import audit_to_json, print_audit
from cudagate.commands.audit.verify_published import (
    AuditScope,
    audit_source,
    validate_patch_directory,
    write_patches,
)
from cudagate.commands.common.machines import (
    build_check_options,
    get_configured_fleet,
    validate_platform,
)
from cudagate.commands.common.options import (
    add_fleet_option,
    add_verification_options,
    create_build_reader,
)
from cudagate.cuda.arch import parse_arch_list
from cudagate.cuda.gpus import find_gpu
from cudagate.output.terminal import create_console, print_json
from cudagate.repositories.conda.index import CondaChannel
from cudagate.repositories.conda.package import SUBDIR
from cudagate.repositories.package_query import PackageQuery
from cudagate.repositories.source_detection import open_source
from cudagate.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "channel",
        metavar="CHANNEL",
        help="a conda channel or a pip index: a name, URL or directory",
    )
    parser.add_argument(
        "package",
        metavar="PACKAGE",
        nargs="?",
        help="a name, or one with versions: 'x>=1.2' (default: every package)",
    )
    parser.add_argument(
        "--arch",
        metavar="LIST",
        help="the GPUs that builds must run on (default: those that earlier builds supported)",
    )
    parser.add_argument(
        "--gpu",
        action="append",
        default=[],
        metavar="NAME",
        help="the same, by name; may be repeated",
    )
    add_fleet_option(parser)
    parser.add_argument(
        "--platform",
        action="append",
        default=[],
        metavar="SUBDIR",
        help=f"platform, such as linux-aarch64; may be repeated (default: {SUBDIR})",
    )
    parser.add_argument(
        "--kind", choices=("conda", "pip"), help="package format of CHANNEL (default: detected)"
    )
    parser.add_argument(
        "--patches",
        type=Path,
        default=Path("patches"),
        metavar="DIR",
        help="where to write conda patch instructions (default: patches/)",
    )
    parser.add_argument("--no-patches", action="store_true", help="write nothing")
    add_verification_options(parser)


def run(args: argparse.Namespace) -> int:
    options = build_check_options(args.binary, args.ignore, args.waivers)
    targets = parse_arch_list(args.arch).targets if args.arch else ()
    targets += tuple(find_gpu(name).arch for name in args.gpu)
    fleet = get_configured_fleet(args.machine, args.gpu, settings=Settings() if args.arch else None)
    targets += tuple(arch for machine in fleet for arch in machine.archs)
    scope = AuditScope(
        fleet=fleet,
        subdirs=tuple(map(validate_platform, args.platform or [SUBDIR])),
        query=PackageQuery.from_string(args.package) if args.package else None,
        archs=tuple(sorted({arch.base_arch for arch in targets})),
        options=options,
    )
    if not args.channel:
        raise UsageError("CHANNEL is empty", "specify a channel name, a URL or a directory")
    source, *other_sources = open_source(args.channel, scope.subdirs, args.kind)
    if other_sources:
        raise UsageError(f"{source.address} expands to several channels", "audit each by its URL")
    channel_to_patch = source if isinstance(source, CondaChannel) and not args.no_patches else None
    if channel_to_patch:
        validate_patch_directory(args.patches, channel_to_patch, scope.subdirs)
    result = audit_source(source, scope, create_build_reader(args))
    patches = (
        write_patches(channel_to_patch, result.broken_builds, args.patches)
        if channel_to_patch
        else []
    )
    if args.json:
        print_json(audit_to_json(result, patches))
    else:
        print_audit(create_console(), result, patches)
    return result.verdict.exit_code
