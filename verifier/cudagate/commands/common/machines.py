"""Parses machine and list arguments: `GPU:DRIVER`, nvidia-smi's CSV, or the local machine."""

import csv
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cudagate.analysis.target import Machine
from cudagate.checks.context import Options
from cudagate.checks.registry import validate_options
from cudagate.checks.waivers import Settings, load_project_settings, read_settings
from cudagate.cuda.drivers import parse_driver
from cudagate.cuda.gpus import Gpu, find_gpu
from cudagate.cuda.version import Version
from cudagate.packages.compatibility import to_free_threaded
from cudagate.packages.reader import Location
from cudagate.util.errors import CannotCheckError, UsageError
from cudagate.util.text import read_stream, read_text
lazy from cudagate.testing.gpus import probe_local_driver


def to_string_tuple(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def split_tokens(value: str | Iterable[str]) -> tuple[str, ...]:
    """Split `value` at commas and whitespace.

    An empty string is kept, so an unset shell variable causes an error instead of a default.
    """
    return tuple(
        token for text in to_string_tuple(value) for token in re.findall(r"[^\s,]+", text) or [""]
    )


def to_path_tuple(value: Location | Iterable[Location]) -> tuple[Location, ...]:
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value)


def build_check_options(
    binary: str | Iterable[str], ignore: str | Iterable[str], waivers: Location | None
) -> Options:
    """Return the validated check options that `pin` and `audit` apply to published builds."""
    loaded_waivers = read_settings(Path(waivers)).waivers if waivers else ()
    options = Options(
        binaries=to_string_tuple(binary), ignore=split_tokens(ignore), waivers=loaded_waivers
    )
    validate_options(options)
    return options


def parse_version_option(option: str, text: str | None, example: str) -> Version | None:
    if text is None:
        return None
    with suppress(ValueError):
        if len((version := Version.parse(text)).parts) > 1:
            return version
    raise UsageError(f"{option} {text!r} is not a version", f"use the format {example}")


def parse_python_option(text: str | None) -> Version | None:
    version = parse_version_option("--python", text and text.removesuffix("t"), "3.12 or 3.13t")
    return to_free_threaded(version) if version and str(text).endswith("t") else version


def validate_platform(subdir: str) -> str:
    if not re.fullmatch(r"(linux|win)-[a-z0-9]+", subdir):
        raise UsageError(
            f"{subdir!r} is not a platform with CUDA",
            "use conda's name for it: linux-64, linux-aarch64, linux-ppc64le or win-64",
        )
    return subdir


MAX_CSV_ROWS = 100_000
_QUERY_COMMAND = "nvidia-smi --query-gpu=name,driver_version --format=csv"
_FIX = f"write GPU:DRIVER, such as V100:535, or pass a file with the output of `{_QUERY_COMMAND}`"
_PAIR_PATTERN = r"[^:,\s][^:,\n]*:\s*[rR]?[0-9.]+"
_DRIVER_PATTERN = re.compile(r"[0-9]{3}(\.[0-9]{1,3}){0,2}")
# Before the first header row, this distinguishes a data row or an nvidia-smi error from a title.
_DATA_OR_ERROR_PATTERN = re.compile(
    r"(?i)\b[3-9][0-9]{2}\b|fail|error|unable|found|denied|refused|timed out"
)
_COLUMN_NAMES = {
    "gpu": ("name", "gpu_name", "gpu"),
    "driver": ("driver_version", "driver"),
    "capability": ("compute_cap",),
}


def parse_machines(text: str, base_directory: Path = Path()) -> list[Machine]:
    """Parse one `--machine` value. A file name in `text` is relative to `base_directory`."""
    text = text.strip()
    if text == "-":
        return _parse_csv(read_stream(sys.stdin.buffer, "standard input"), "standard input")
    file = base_directory / (os.path.expanduser(text) if text.isprintable() else text)
    if text and os.path.exists(file) and not os.path.isdir(file):
        return _parse_csv(read_text(file), str(file))
    if re.fullmatch(rf"{_PAIR_PATTERN}([\s,]+{_PAIR_PATTERN})*", text):
        return [_parse_gpu_driver_pair(pair) for pair in re.findall(_PAIR_PATTERN, text)]
    if "," in text or "\n" in text:
        return _parse_csv(text, "--machine")
    if re.search(r"/|\.(csv|tsv|txt)$", text):
        raise UsageError(f"the file {file} does not exist", _FIX)
    if ":" in text:
        return [_parse_gpu_driver_pair(text)]
    raise UsageError(f"the machine {text!r} has no driver", _FIX)


def _parse_gpu_driver_pair(text: str) -> Machine:
    names, _, driver = text.rpartition(":")
    if not names.strip() or not driver.strip():
        raise UsageError(f"the machine {text!r} requires both a GPU and a driver", _FIX)
    gpus = dict.fromkeys(find_gpu(name) for name in names.split("+"))
    return Machine(tuple(gpus), parse_driver(driver))


def _parse_csv(text: str, source_name: str) -> list[Machine]:
    """Parse the CSV `text` into machines.

    Raise UsageError for an invalid row, because skipping the row would leave a machine unchecked.
    """
    if text.count("\n") > MAX_CSV_ROWS:
        raise UsageError(
            f"{source_name} has more than {MAX_CSV_ROWS:,} rows",
            "deduplicate the rows with `sort -u`",
        )
    machines, columns = [], None
    rows = list(_iter_csv_rows(text))
    first_header_index = next(
        (row_index for row_index, (_, cells) in enumerate(rows) if _parse_header(cells)), 0
    )
    for index, (line_number, cells) in enumerate(rows):
        if header := _parse_header(cells):
            columns = header  # concatenated outputs each have a header row
        elif index >= first_header_index or _DATA_OR_ERROR_PATTERN.search(" ".join(cells)):
            try:
                machines.append(_parse_csv_row(cells, columns))
            except UsageError as error:
                raise UsageError(
                    f"{source_name}, line {line_number}: {error.cause}", error.fix
                ) from None
    if not machines:
        raise UsageError(f"{source_name} lists no machine", _FIX)
    return machines


def _iter_csv_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"^[\w.-]+: +", "", line.strip())  # pdsh, clush and srun add a host prefix
        if line.startswith(("#", "sep=")):
            continue
        delimiter = max(",;\t", key=line.count)
        with suppress(csv.Error):
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(cells := [cell.strip() for cell in row]):
                yield line_number, cells
            continue
        yield line_number, [line[:80]]


def _parse_header(cells: Sequence[str]) -> dict[str, int]:
    """Return the column index of each field if `cells` is a header row, else an empty dict."""
    titles = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    indexes = {
        field_name: titles.index(name)
        for field_name, names in _COLUMN_NAMES.items()
        for name in names
        if name in titles
    }
    return indexes if "gpu" in indexes or "capability" in indexes else {}


def _parse_csv_row(cells: Sequence[str], columns: dict[str, int] | None) -> Machine:
    if len(cells) == 1 and re.fullmatch(_PAIR_PATTERN, cells[0]):
        return _parse_gpu_driver_pair(cells[0])
    if columns:
        values = {
            field_name: cells[index]
            for field_name, index in columns.items()
            if index < len(cells) and cells[index]
        }
        names = [values[field_name] for field_name in ("gpu", "capability") if field_name in values]
        drivers = [values["driver"]] if "driver" in values else []
    else:  # --format=csv,noheader
        drivers = [cell for cell in cells if _DRIVER_PATTERN.fullmatch(cell)]
        drivers = [cell for cell in drivers if "." in cell] or drivers
        names = [cell for cell in cells if re.search(r"[A-Za-z]|^[0-9]{1,2}\.[0-9]$", cell)]
        names.sort(key=lambda name: not re.match(r"(?i)nvidia|tesla|quadro|geforce", name))
    if len(drivers) != 1 or not names:
        raise UsageError(
            f"{', '.join(cells)[:100]!r} does not name one GPU and one driver",
            f"generate the list with `{_QUERY_COMMAND}`",
        )
    return Machine((_find_first_known_gpu(names),), parse_driver(drivers[0]))


def _find_first_known_gpu(names: Sequence[str]) -> Gpu:
    for name in names:
        with suppress(UsageError):
            return find_gpu(name)
    return find_gpu(names[0])


MAX_MACHINE_COUNT = 100


def find_machines(
    machine: str | Iterable[str] = (),
    gpu: str | Iterable[str] = (),
    driver: str | None = None,
    settings: Settings | None = None,
) -> tuple[Machine, ...]:
    """Return the machines from the options, else from the project settings, else the local host."""
    gpus = to_string_tuple(gpu)
    return get_configured_fleet(machine, gpus, driver, settings) or (find_machine(gpus, driver),)


def get_configured_fleet(
    machine: str | Iterable[str],
    gpus: Sequence[str] = (),
    driver: str | None = None,
    settings: Settings | None = None,
) -> tuple[Machine, ...]:
    """Return the machines in `machine`, or those in `settings` if no option is given."""
    values, has_gpu_or_driver = to_string_tuple(machine), bool(gpus) or driver is not None
    if values and has_gpu_or_driver:
        raise UsageError(
            "--machine cannot be combined with --gpu or --driver",
            "specify each machine as --machine GPU:DRIVER",
        )
    if values or has_gpu_or_driver:
        return _deduplicate_machines(
            parsed_machine for text in values for parsed_machine in parse_machines(text)
        )
    settings = settings or load_project_settings(Path.cwd())
    directory = settings.file.parent if settings.file else Path()
    try:
        return _deduplicate_machines(
            parsed_machine
            for text in settings.machines
            for parsed_machine in parse_machines(text, directory)
        )
    except UsageError as error:
        location = f"{settings.file}: [tool.cudagate] " if settings.file else ""
        raise UsageError(f"{location}machines: {error.cause}", error.fix) from None


def _deduplicate_machines(machines: Iterable[Machine]) -> tuple[Machine, ...]:
    if len(fleet := tuple(dict.fromkeys(machines))) > MAX_MACHINE_COUNT:
        raise UsageError(
            (
                f"the fleet has {len(fleet):,} kinds of machine, "
                f"but the maximum is {MAX_MACHINE_COUNT}"
            ),
            "split the fleet, or keep the oldest and the newest driver of each GPU",
        )
    return fleet


def parse_gpu_names(gpu_names: Sequence[str]) -> tuple[Gpu, ...]:
    names = [name for value in gpu_names for name in value.replace("\n", ",").split(",")]
    gpus = tuple(dict.fromkeys(find_gpu(name) for name in names if name.strip()))
    if gpu_names and not gpus:
        raise UsageError("--gpu is empty", 'specify a GPU, such as --gpu "Tesla K40m"')
    return gpus


def find_machine(gpu_names: Sequence[str] = (), driver: str | None = None) -> Machine:
    """Return the machine with `gpu_names` and `driver`; probe the local host for missing values."""
    gpus = parse_gpu_names(gpu_names)
    version = None if driver is None else parse_driver(driver)
    if gpus and version:
        return Machine(gpus, version)
    probe = probe_local_driver()
    local_gpus = tuple(dict.fromkeys(Gpu(gpu.name, gpu.arch) for gpu in probe.gpus))
    if not gpus and not local_gpus:
        raise CannotCheckError(
            f"cannot detect this machine's GPU: {probe.problem}",
            'specify the target machine: --gpu "Tesla K40m" --driver 470.82.01; '
            "or list `machines` under [tool.cudagate] in pyproject.toml",
        )
    if version:
        return Machine(local_gpus, version)
    # Use the local driver only if the requested GPUs are present locally.
    if {gpu.arch for gpu in gpus} <= {gpu.arch for gpu in local_gpus}:
        return Machine(gpus or local_gpus, probe.gpus[0].driver, is_local=True)
    return Machine(gpus)


def get_local_glibc() -> Version | None:
    """Return the local glibc version, or None if the C library is not glibc."""
    name, version = platform.libc_ver()
    return Version.parse(version).release if name == "glibc" else None
