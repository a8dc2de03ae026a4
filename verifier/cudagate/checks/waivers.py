"""Loads waivers and other settings, and applies each waiver to the GPUs and kernels it names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
lazy import tomllib

from cudagate.binary.device_code.kernel_names import demangle_symbol, get_qualified_name
from cudagate.checks.context import path_matches
from cudagate.checks.finding import Check, Finding
from cudagate.checks.messages import Message, define_problem
from cudagate.checks.registry import validate_check_names, validate_waived_checks
from cudagate.checks.result import WaivedFinding
from cudagate.cuda.arch import Arch, parse_arch_list
from cudagate.util.errors import UsageError, suggest_choice
from cudagate.util.policy import Waiver
from cudagate.util.serialization import YamlSyntaxError, parse_yaml
from cudagate.util.text import format_list

UNUSED_WAIVER = "waiver"  # the check name in the warning about an unused waiver


def apply_waivers(
    findings: Iterable[Finding], waivers: Sequence[Waiver]
) -> tuple[list[Finding], list[WaivedFinding]]:
    active_findings, waived_findings = list(findings), []
    for waiver in waivers:
        remaining_findings = []
        for finding in active_findings:
            covered_finding, uncovered_findings = _split_finding(finding, waiver)
            waived_findings += [WaivedFinding(covered_finding, waiver)] if covered_finding else []
            remaining_findings += uncovered_findings
        active_findings = remaining_findings
    return active_findings, waived_findings


def create_unused_waiver_finding(waiver: Waiver) -> Finding:
    return Check(UNUSED_WAIVER).warning(_describe_unused_waiver(waiver))


@define_problem("unused")
def _describe_unused_waiver(_finding: Finding, waiver: Waiver) -> Message:
    scope = f" in {waiver.binary}" if waiver.binary != "*" else ""
    scope += f" for kernel {waiver.kernel}" if waiver.kernel != "*" else ""
    scope += f" on {format_list(waiver.archs)}" if waiver.archs else ""
    return Message(
        f"the waiver of {waiver.check}{scope} matches nothing ({waiver.reason})",
        fix="correct the waiver's patterns, or remove the waiver",
    )


def _split_finding(finding: Finding, waiver: Waiver) -> tuple[Finding | None, list[Finding]]:
    """Split `finding` into the part that `waiver` covers and the remaining parts."""
    matches_binary = waiver.binary == "*" or path_matches(finding.binary or "", waiver.binary)
    if finding.check != waiver.check or not matches_binary:
        return None, [finding]
    archs, kernels = finding.archs, finding.kernels
    if waiver.archs:
        waived_archs = {Arch.parse(arch).base_arch for arch in waiver.archs}
        archs = tuple(arch for arch in archs if arch.base_arch in waived_archs)
    if waiver.kernel != "*":
        kernels = tuple(name for name in kernels if _kernel_matches(name, waiver.kernel))
    if (waiver.archs and not archs) or (waiver.kernel != "*" and not kernels):
        return None, [finding]
    uncovered_findings = []
    if other_archs := tuple(arch for arch in finding.archs if arch not in archs):
        uncovered_findings.append(replace(finding, archs=other_archs))
    if other_kernels := tuple(sorted(set(finding.kernels) - set(kernels))):
        uncovered_findings.append(replace(finding, archs=archs, kernels=other_kernels))
    return replace(finding, archs=archs, kernels=kernels), uncovered_findings


def _kernel_matches(symbol: str, pattern: str) -> bool:
    if fnmatchcase(symbol, pattern) or fnmatchcase(get_qualified_name(symbol), pattern):
        return True
    declaration = demangle_symbol(symbol)
    aliases = (declaration, declaration.removeprefix("void "))
    return any(name == pattern or fnmatchcase(name, pattern) for name in aliases)


_KEYS = ("waivers", "provided", "ignore", "machines")
_WAIVER_KEYS = ("check", "reason", "binary", "kernel", "archs")
_EXAMPLE_HINT = "see the example under Waivers in docs/verify.md"


@dataclass(frozen=True)
class Settings:
    waivers: tuple[Waiver, ...] = ()
    provided: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    machines: tuple[str, ...] = ()  # in the syntax of `--machine`
    file: Path | None = None  # the pyproject.toml; fleet file paths are relative to it

    def __add__(self, other: Settings) -> Settings:
        return Settings(
            self.waivers + other.waivers,
            self.provided + other.provided,
            self.ignore + other.ignore,
            self.machines + other.machines,
            self.file or other.file,
        )


def load_project_settings(directory: Path) -> Settings:
    """Load the settings from the nearest pyproject.toml in or above `directory`."""
    for parent in (directory, *directory.parents):
        if (file := parent / "pyproject.toml").is_file():
            if "cudagate" not in (text := _read_text(file)):
                break
            table = _get_tool_table(_parse_toml(file, text)) or {}
            return replace(_parse_settings(table, f"{file}: [tool.cudagate]"), file=file)
    return Settings()


def read_settings(file: Path) -> Settings:
    """Read a TOML, YAML or JSON `file` with a list of waivers or the keys of `[tool.cudagate]`."""
    text = _read_text(file)
    document = (
        _parse_toml(file, text) if file.suffix.lower() == ".toml" else _parse_yaml(file, text)
    )
    if isinstance(document, list):
        document = {"waivers": document}
    return _parse_settings(_get_tool_table(document) or document or {}, str(file))


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}", "check the path") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text", "save the file as UTF-8") from None


def _parse_toml(file: Path, text: str) -> object:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}", _EXAMPLE_HINT) from None


def _parse_yaml(file: Path, text: str) -> object:
    try:
        return parse_yaml(text)
    except YamlSyntaxError as error:
        location, cause = error.format_location(file), error.problem or "syntax error"
        raise UsageError(f"{location}: not valid YAML: {cause}", _EXAMPLE_HINT) from None


def _get_tool_table(document: object) -> object:
    tool = document.get("tool") if isinstance(document, dict) else None
    return tool.get("cudagate") if isinstance(tool, dict) else None


def _parse_settings(document: object, location: str) -> Settings:
    table = _validate_table(document, _KEYS, location)
    waiver_entries = table.get("waivers") or []
    if not isinstance(waiver_entries, list):
        raise UsageError(
            f"{location}: `waivers` must be a list, got {waiver_entries!r}", _EXAMPLE_HINT
        )
    ignore = _get_strings(table, "ignore", location)
    validate_check_names(ignore, f"{location}: ignore")
    return Settings(
        tuple(
            _parse_waiver(entry, f"{location}: waiver {number}")
            for number, entry in enumerate(waiver_entries, 1)
        ),
        _get_strings(table, "provided", location),
        ignore,
        _get_strings(table, "machines", location),
    )


def _parse_waiver(entry: object, location: str) -> Waiver:
    table = _validate_table(entry, _WAIVER_KEYS, location)

    def get_string(key: str, default: str = "") -> str:
        value = table.get(key, default)
        if not isinstance(value, str) or not value.strip():
            raise UsageError(
                f"{location}: `{key}` must be a non-empty string, got {value!r}", _EXAMPLE_HINT
            )
        return value.strip()

    validate_waived_checks([get_string("check")], location)
    arch_names = _get_strings(table, "archs", location)
    try:
        archs = parse_arch_list(",".join(arch_names)).gpus if arch_names else ()
    except UsageError as error:
        raise UsageError(f"{location}: {error.cause}", error.fix) from None
    return Waiver(
        check=get_string("check"),
        reason=get_string("reason"),
        binary=get_string("binary", "*"),
        kernel=get_string("kernel", "*"),
        archs=tuple(arch.sm for arch in archs),
    )


def _validate_table(value: object, keys: tuple[str, ...], location: str) -> Mapping[str, object]:
    if not isinstance(value, dict):
        raise UsageError(
            f"{location} must be a mapping with the keys {', '.join(keys)}, got {value!r}",
            _EXAMPLE_HINT,
        )
    for key in value:
        if key not in keys:
            raise UsageError(f"{location}: unknown key {key!r}", suggest_choice(str(key), keys))
    return value


def _get_strings(table: Mapping[str, object], key: str, location: str) -> tuple[str, ...]:
    value = table.get(key, [])
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise UsageError(
            f"{location}: `{key}` must be a string or a list of strings, got {value!r}",
            _EXAMPLE_HINT,
        )
    return tuple(map(str, items))
