"""The `cudagate doctor` command."""

import argparse
from pathlib import Path

lazy from rich.text import Text

from cudagate.commands.common.options import (
    add_download_options,
    add_format_options,
    add_machine_options,
    get_output_format,
    print_for_github,
    remove_junit_report,
)
from cudagate.commands.doctor.diagnose import doctor
from cudagate.commands.doctor.diagnosis import Diagnosis
from cudagate.commands.doctor.fleet_report import format_fleet_report
from cudagate.commands.doctor.report import diagnosis_to_json, format_diagnosis
from cudagate.output.terminal import (
    create_console,
    get_terminal_width,
    is_color_enabled,
    print_json,
)
from cudagate.util.files import write_atomically
lazy from cudagate.commands.doctor.fleet_report import (
    format_diagnosis_junit,
    format_diagnosis_summary,
    iter_diagnosis_annotations,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prefix",
        "-p",
        type=Path,
        metavar="DIR",
        help="a conda environment, a virtualenv or an unpacked image's root "
        "(default: the active one)",
    )
    add_machine_options(parser)
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="GLOB",
        help="skip binaries that you never load, or packages built from source; repeatable",
    )
    parser.add_argument(
        "--provided",
        action="append",
        default=[],
        metavar="GLOB",
        help="sonames that the target machines provide and this machine does not; may be repeated",
    )
    parser.add_argument(
        "--import",
        dest="imports",
        action="store_true",
        help="also import each package in a child process, which runs its code",
    )
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="like --import, but on the emulator as each machine; reports what each package loads",
    )
    _add_image_options(parser.add_argument_group("container images"))
    _add_lock_options(parser.add_argument_group("before installing"))
    add_format_options(parser)


def _add_image_options(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--image",
        metavar="IMAGE",
        help="check a registry reference, an OCI layout or a `docker save` archive (- for standard "
        "input); --prefix then selects an environment inside it",
    )
    group.add_argument(
        "--platform",
        metavar="OS/ARCH",
        help="the image to take from a multi-platform index (default: this machine's CPU)",
    )
    group.add_argument(
        "--image-env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable that the container is started with; may be repeated",
    )


def _add_lock_options(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--lock",
        type=Path,
        metavar="FILE",
        help="check what FILE installs: requirements.txt, pylock.toml, uv.lock, poetry.lock, "
        "environment.yml, conda-lock.yml, pixi.lock or an explicit conda list",
    )
    group.add_argument(
        "--python",
        metavar="VERSION",
        help="target Python version (default: from FILE, else .python-version, else cudagate's)",
    )
    group.add_argument(
        "--glibc", metavar="VERSION", help="target glibc version (default: this machine's)"
    )
    option_descriptions = {"--extra": "extra or conda-lock category", "--group": "dependency group"}
    option_descriptions["--package"] = "member of a uv workspace"
    for option, description in option_descriptions.items():
        help_text = f"also install this {description}; may be repeated"
        group.add_argument(option, action="append", default=[], metavar="NAME", help=help_text)
    group.add_argument("--environment", metavar="NAME", help="pixi environment (default: default)")
    group.add_argument(
        "--wheel-variants",
        action="store_true",
        help="solve requirements for each machine as uv does with its wheel-variants preview",
    )
    add_download_options(group)


def run(args: argparse.Namespace) -> int:
    output_format = get_output_format(args)
    remove_junit_report(args.junit)
    diagnosis = doctor(
        args.prefix,
        gpu=args.gpu,
        driver=args.driver,
        machine=args.machine,
        skip=args.skip,
        imports=args.imports,
        emulate=args.emulate,
        provided=args.provided,
        image=args.image,
        platform=args.platform,
        image_env=args.image_env,
        lock=args.lock,
        python=args.python,
        glibc=args.glibc,
        extra=args.extra,
        group=args.group,
        package=args.package,
        environment=args.environment,
        wheel_variants=args.wheel_variants,
        max_download=args.max_download / 1e9,
        facts=args.facts,
        write_facts=args.write_facts,
    )
    if output_format == "json":
        print_json(diagnosis_to_json(diagnosis))
    elif output_format == "text":
        _print_text(diagnosis, args.verbose)
    if output_format in ("junit", "github") or args.junit:
        _write_ci_reports(diagnosis, output_format, args)
    return diagnosis.exit_code


def _print_text(diagnosis: Diagnosis, verbose: bool) -> None:
    format_lines = format_fleet_report if diagnosis.machines or diagnosis.lock else format_diagnosis
    lines = format_lines(diagnosis, get_terminal_width(), verbose=verbose)
    if is_color_enabled():
        for heading, text, style in lines:
            create_console().print(Text.assemble((heading, style), text), soft_wrap=True)
    else:
        print("\n".join(line.heading + line.text for line in lines))


def _write_ci_reports(diagnosis: Diagnosis, output_format: str, args: argparse.Namespace) -> None:
    if output_format == "junit":
        print(format_diagnosis_junit(diagnosis), end="")
    elif output_format == "github":
        print_for_github(
            lambda: _print_text(diagnosis, args.verbose),
            iter_diagnosis_annotations(diagnosis),
            format_diagnosis_summary(diagnosis),
        )
    if args.junit:
        write_atomically(args.junit, format_diagnosis_junit(diagnosis))
