"""Repairs a built wheel with auditwheel and patchelf, and writes its cell's metadata."""

import dataclasses
import json
import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
lazy from email.parser import BytesHeaderParser

lazy from packaging import requirements, tags
lazy from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from cudagate.binary.reader import read_binary
from cudagate.binary.records import BinaryFormat, DynamicLinkInfo
from cudagate.builder.job import BuildError
from cudagate.builder.wheel.libraries import ExternalLibrary, WheelContext, classify_library
from cudagate.builder.wheel.manylinux import select_platform_tags
from cudagate.cuda.libraries import DRIVER_SONAMES, is_system_library, strip_vendor_hash
from cudagate.cuda.version import Version
from cudagate.matrix.plan import Cell
from cudagate.packages.compatibility import get_supported_tags, to_free_threaded
from cudagate.packages.metadata import WHEEL_MANIFEST, Manifest, TorchBuild
from cudagate.packages.requirements import Requirement
from cudagate.repositories.pypi.download import extract_wheel, install_python_tools
from cudagate.util import progress


def find_dist_info(wheel_root: Path) -> Path:
    matches = [path for path in wheel_root.glob("*.dist-info") if (path / "METADATA").is_file()]
    if len(matches) != 1:
        raise BuildError(
            f"the built wheel has {len(matches)} .dist-info directories, expected 1",
            "check build.wheel_command",
        )
    return matches[0]


def read_declared_requirements(wheel_root: Path) -> list[Requirement]:
    """Return the project's Requires-Dist entries, except those that depend on an extra."""
    headers = BytesHeaderParser().parsebytes((find_dist_info(wheel_root) / "METADATA").read_bytes())
    declared_requirements = []
    for text in map(str, headers.get_all("Requires-Dist", [])):
        try:
            requirement = requirements.Requirement(text)
        except requirements.InvalidRequirement:
            raise BuildError(
                f"the wheel requires {text!r}, which is not a valid requirement",
                "correct the project's dependencies",
            ) from None
        if "extra" not in str(requirement.marker):
            name, extras = canonicalize_name(requirement.name), frozenset(requirement.extras)
            declared_requirements.append(Requirement(name, text, is_conda=False, extras=extras))
    return declared_requirements


def pin_torch_requirement(wheel_root: Path, torch: TorchBuild) -> None:
    """Restrict the wheel's torch requirement to the version that it was compiled against."""
    superseded_headers = []
    for requirement in read_declared_requirements(wheel_root):
        parsed_requirement = requirements.Requirement(requirement.text)
        if requirement.name != "torch" or parsed_requirement.marker:
            continue
        if not parsed_requirement.specifier.contains(torch.version, prereleases=True):
            raise BuildError(
                f"the project requires {requirement.text}, and was built against {torch.version}",
                "remove that version from `axes.torch`, or widen the project's requirement",
            )
        if not parsed_requirement.extras and all(
            specifier.operator == ">=" for specifier in parsed_requirement.specifier
        ):
            superseded_headers.append(f"Requires-Dist: {requirement.text}")
    _edit_headers(
        find_dist_info(wheel_root) / "METADATA",
        replace={},
        add={"Requires-Dist": [torch.requirement]},
        remove=superseded_headers,
    )


def validate_python_tag(wheel: Path, cell: Cell) -> None:
    """Raise BuildError if the tags of `wheel` do not match the Python of `cell`."""
    python = to_free_threaded(cell.python) if cell.is_free_threaded else cell.python
    supported_tags = get_supported_tags(python, ["any"])
    try:
        wheel_tags = parse_wheel_filename(wheel.name)[3]
    except InvalidWheelFilename:
        wheel_tags = frozenset()
    if not any(tags.Tag(tag.interpreter, tag.abi, "any") in supported_tags for tag in wheel_tags):
        raise BuildError(
            f"the build produced {wheel.name}, which is not for {cell.python_tag}-{cell.abi_tag}",
            "change build.wheel_command to use $PYTHON",
        )


def select_python_tags(raw_wheel: Path, cell: Cell) -> str:
    """Return the final Python and ABI tags: the build's if it is abi3, otherwise the cell's."""
    # A cell is tested on one interpreter, so `abi3.abi3t` keeps only the GIL-enabled ABI.
    built_tags = "-".join(raw_wheel.name.split("-")[-3:-1]).removesuffix(".abi3t")
    if built_tags in cell.abi3_tags:
        return built_tags
    if built_tags.endswith("-abi3") and not cell.is_free_threaded:
        progress.log(f"warning: {cell.id} repeats an abi3 build; `wheel.abi3: true` avoids that")
    return f"{cell.python_tag}-{cell.abi_tag}"


def relabel_wheel(
    wheel_root: Path, cell: Cell, tags: Sequence[str], requires: Iterable[str]
) -> Path:
    """Set the wheel's name, version and tags from `cell`. Return the new .dist-info directory."""
    old_dist_info = find_dist_info(wheel_root)
    stem = "-".join(cell.wheel_stem.split("-")[:2])
    dist_info = old_dist_info.rename(wheel_root / f"{stem}.dist-info")
    if (data_directory := old_dist_info.with_suffix(".data")).is_dir():
        data_directory.rename(wheel_root / f"{stem}.data")
    _edit_headers(
        dist_info / "METADATA",
        replace={"Name": [cell.wheel_name], "Version": [cell.wheel_version]},
        add={"Requires-Dist": sorted(set(requires))},
    )
    build_number = cell.package.build_number
    _edit_headers(
        dist_info / "WHEEL",
        replace={
            "Root-Is-Purelib": ["false"],
            "Tag": list(tags),
            "Build": [str(build_number)] if build_number else [],
        },
        add={},
    )
    for record_file in dist_info.glob("RECORD*"):  # `wheel pack` writes a new one
        record_file.unlink()
    return dist_info


def _edit_headers(
    path: Path, replace: dict[str, list[str]], add: dict[str, list[str]], remove: Sequence[str] = ()
) -> None:
    """Edit the headers in `path` line by line.

    The email package would also fold and encode the unchanged headers.
    """
    head, *body = re.split(rb"\r?\n\r?\n", path.read_bytes(), maxsplit=1)
    first_header, *fields = re.split(rb"\r?\n(?![ \t])", head.rstrip(b"\r\n"))
    replaced_names = {name.lower().encode() for name in replace}
    retained_headers = [
        header
        for header in (first_header, *fields)
        if header.partition(b":")[0].lower() not in replaced_names
    ]
    retained_headers = [field for field in retained_headers if field not in map(str.encode, remove)]

    def format_headers(headers: dict[str, list[str]]) -> list[bytes]:
        return [f"{name}: {value}".encode() for name, values in headers.items() for value in values]

    edited_headers = [
        *retained_headers[:1],
        *format_headers(replace),
        *retained_headers[1:],
        *format_headers(add),
    ]
    path.write_bytes(b"\n".join(edited_headers) + b"\n\n" + b"".join(body))


WHEEL_TOOLS = ("auditwheel==6.8.2", "patchelf==0.19.3.0", "wheel==0.48.0")
_EARLIEST_ZIP_TIME = "315532800"
_ORIGIN = re.compile(r"\$(ORIGIN|\{ORIGIN\})(/|$)")

# Runs a command with the given environment variables, and raises if it fails.
RunProgram = Callable[[Sequence[str | Path], Mapping[str, str]], None]


def ensure_wheel_tools() -> Path:
    return install_python_tools("wheel-tools", WHEEL_TOOLS)


def finalize_wheel(
    raw_wheel: Path,
    cell: Cell,
    manifest: Manifest,
    *,
    manylinux: Version | None = None,
    library_directories: Sequence[Path],
    work_directory: Path,
    run_command: RunProgram,
) -> Path:
    """Repair and relabel `raw_wheel`, and return the final wheel.

    `manifest.provided` has the matrix's globs; the system libraries that the wheel needs are added
    to it. Libraries are bundled only from `library_directories` and the binaries' own search paths.
    """
    validate_python_tag(raw_wheel, cell)
    tools = ensure_wheel_tools()
    environment = {
        "PYTHONPATH": str(tools),
        "PATH": f"{tools / 'bin'}:{os.defpath}",
        "SOURCE_DATE_EPOCH": _EARLIEST_ZIP_TIME,
        # cudagate's Python may need it; auditwheel ignores it when given --ldpaths.
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", str(tools)),
    }

    def run_tool(name: str, *arguments: str | Path) -> None:
        launcher = [tools / "bin" / name] if name == "patchelf" else [sys.executable, "-m", name]
        run_command([*launcher, *arguments], environment)

    wheel_root = work_directory / "raw"
    extract_wheel(raw_wheel, wheel_root)
    if manifest.torch:
        pin_torch_requirement(wheel_root, manifest.torch)
    binaries = _find_elf_binaries(wheel_root)
    _reject_bundled_driver(binaries)
    context = WheelContext(
        cuda=cell.cuda,
        cudnn=manifest.cudnn_header,
        declared=read_declared_requirements(wheel_root),
        provided=manifest.provided,
    )
    externals = _find_external_libraries(binaries, library_directories, context)

    platforms = [f"manylinux2014_{cell.platform.cpu}"]  # valid for a wheel with no ELF file
    if binaries:
        exclude_options = [f"--exclude={soname}" for soname in sorted(externals)]
        search_path = ":".join(map(str, library_directories))
        run_tool(
            "auditwheel",
            "repair",
            raw_wheel,
            *exclude_options,
            "--ldpaths",
            search_path,
            "-z0",
            "-w",
            work_directory / "repaired",
        )
        (repaired_wheel,) = (work_directory / "repaired").glob("*.whl")
        platforms = [
            tag for tag in repaired_wheel.stem.split("-")[-1].split(".") if "manylinux" in tag
        ]
        wheel_root = work_directory / "repaired"
        extract_wheel(repaired_wheel, wheel_root)
        if manifest.torch:
            pin_torch_requirement(wheel_root, manifest.torch)
    platforms = select_platform_tags(platforms, manylinux, cell, binaries)
    for member, host in _find_elf_binaries(wheel_root).items():
        rpath = _compute_rpath(member, host, externals, cell)
        if rpath and (rpath != host.rpath or host.runpath):
            # DT_RPATH, so that a CUDA in LD_LIBRARY_PATH cannot displace the required wheels.
            run_tool(
                "patchelf", "--force-rpath", "--set-rpath", ":".join(rpath), wheel_root / member
            )
        elif not rpath and (host.rpath or host.runpath):
            run_tool("patchelf", "--remove-rpath", wheel_root / member)

    requires = [external.requirement for external in externals.values() if external.requirement]
    python_tags = select_python_tags(raw_wheel, cell)
    dist_info = relabel_wheel(
        wheel_root, cell, [f"{python_tags}-{platform}" for platform in platforms], requires
    )
    provided_sonames = sorted(soname for soname, external in externals.items() if external.provided)
    final_manifest = dataclasses.replace(
        manifest, provided=tuple(dict.fromkeys((*manifest.provided, *provided_sonames)))
    )
    (dist_info / WHEEL_MANIFEST).write_text(json.dumps(final_manifest.to_json(), indent=2) + "\n")
    (work_directory / "done").mkdir()
    run_tool("wheel", "pack", wheel_root, "--dest-dir", work_directory / "done")
    (final_wheel,) = (work_directory / "done").glob("*.whl")
    return final_wheel


def _read_link_info(path: Path) -> DynamicLinkInfo | None:
    binary = read_binary(path, device_code=False)
    if binary and binary.format is BinaryFormat.ELF and binary.host:
        return binary.host if binary.host.type in ("shared", "executable") else None
    return None


def _find_elf_binaries(wheel_root: Path) -> dict[str, DynamicLinkInfo]:
    files = sorted(path for path in wheel_root.rglob("*") if path.is_file())
    return {
        str(path.relative_to(wheel_root)): host for path in files if (host := _read_link_info(path))
    }


def _reject_bundled_driver(binaries: Mapping[str, DynamicLinkInfo]) -> None:
    for member, host in binaries.items():
        names = {strip_vendor_hash(posixpath.basename(member)), host.soname}
        if host.driver or names & DRIVER_SONAMES:
            raise BuildError(
                f"the wheel bundles {member}, an NVIDIA driver library",
                "exclude the library: driver libraries must match the user's kernel module",
            )


def _find_external_libraries(
    binaries: Mapping[str, DynamicLinkInfo], directories: Sequence[Path], context: WheelContext
) -> dict[str, ExternalLibrary]:
    """Return the transitive dependencies of `binaries` that must not be bundled."""
    visited_sonames = {posixpath.basename(member) for member in binaries}
    externals, queue = {}, list(binaries.values())
    while queue:
        host = queue.pop()
        rpath_directories = [
            Path(entry) for entry in (*host.rpath, *host.runpath) if entry.startswith("/")
        ]
        for soname in set(host.needed) - visited_sonames:
            visited_sonames.add(soname)
            file = _find_first_file(soname, (*rpath_directories, *directories))
            if external := classify_library(soname, file.name if file else soname, context):
                externals[soname] = external
            elif file and not is_system_library(soname) and (link_info := _read_link_info(file)):
                queue.append(link_info)
    return externals


def _find_first_file(name: str, directories: Iterable[Path]) -> Path | None:
    return next(
        ((directory / name).resolve() for directory in directories if (directory / name).is_file()),
        None,
    )


def _compute_rpath(
    member: str, host: DynamicLinkInfo, externals: Mapping[str, ExternalLibrary], cell: Cell
) -> tuple[str, ...]:
    """Return the RPATH entries for `member`.

    The existing $ORIGIN-relative entries come first, then the library directories of the required
    wheels.
    """
    site_packages = f"/{cell.site_packages}"
    top_directory, _, relative_path = member.partition("/")
    installed_path = f"{site_packages}/{member}"
    if top_directory.endswith(".data"):
        scheme, _, relative_path = relative_path.partition("/")
        installed_path = (
            f"{ {'scripts': '/bin', 'data': ''}.get(scheme, site_packages) }/{relative_path}"
        )
    retained_entries = [entry for entry in host.runpath or host.rpath if _ORIGIN.match(entry)]
    origin_directory = posixpath.dirname(installed_path)
    added_entries = [
        f"$ORIGIN/{posixpath.relpath(f'{site_packages}/{external.directory}', origin_directory)}"
        for soname in host.needed
        if (external := externals.get(soname)) and external.directory
    ]
    return tuple(dict.fromkeys((*retained_entries, *added_entries)))
