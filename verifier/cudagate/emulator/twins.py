"""Verifies a captured test twin, and installs it where native/twin_loader.c looks for it.

The shipped file is never modified. In the twin directory:

KEY/PATH               the twin of ROOT/PATH, among symlinks to that file's siblings and to those of
                       its ancestors, so that $ORIGIN resolves as it does for the shipped file
libcudart-twin.so.N    an empty library that tells the emulator the version of the static runtime
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cudagate.binary.elf.link_digest import compute_link_digest, read_build_id
from cudagate.binary.elf.sections import Elf
from cudagate.binary.reader import read_binary, read_file_link_info
from cudagate.binary.records import DynamicLinkInfo
from cudagate.binary.source import FormatError, MemorySource
from cudagate.emulator.captures import Capture, CaptureSet
from cudagate.emulator.native_toolchain import run_c_compiler
from cudagate.emulator.records import compute_digest
from cudagate.packages.device_code import TwinRecord, hash_content
from cudagate.repositories.conda.relocation import (
    find_replaced_prefix,
    replace_prefix,
    restore_prefix,
)
from cudagate.repositories.pypi.download import install_python_tools
from cudagate.util.cache import get_cache_directory, get_or_create_entry
from cudagate.util.errors import CannotCheckError
from cudagate.util.files import write_atomically

_PATCHELF = "patchelf==0.19.3.0"
_RUNTIME_NAME = re.compile(r"libcudart\.so((\.\d+)*)")
_AUDITWHEEL_SUFFIX = re.compile(r"(-[0-9a-f]{8})*\.so(\..*)?$")


def install_twin(captures: CaptureSet, binary: Path, root: Path, directory: Path) -> bool:
    """Install the twin of `binary`, a file under `root`, in `directory`.

    Return False if there is none. If one was expected, add the cause to `captures.problems`.
    """
    link_digest, prefixes = compute_link_digest(binary), None
    if not captures.has_link(link_digest) and (prefixes := find_replaced_prefix(binary.resolve())):
        with tempfile.NamedTemporaryFile() as original:
            Path(original.name).write_bytes(restore_prefix(binary.read_bytes(), *prefixes))
            link_digest = compute_link_digest(Path(original.name))
    if not (candidates := captures.find_twins(link_digest)):
        if not captures.has_link(link_digest):
            captures.report_missing(binary)
        return False
    relative_path, status = binary.resolve().relative_to(root.resolve()), binary.stat()
    key = compute_digest(os.fsencode(f"{status.st_size}-{int(status.st_mtime)}-{relative_path}"))
    for capture, record in candidates:

        def populate(tree: Path, capture: Capture = capture, record: TwinRecord = record) -> None:
            _mirror_ancestors(root, relative_path, tree)
            twin, content = tree / relative_path, _read_twin(capture, record, link_digest)
            twin.write_bytes(replace_prefix(content, *prefixes) if prefixes else content)
            twin.chmod(0o755)
            if sorted(_hash_fatbins(twin)) != sorted(_hash_fatbins(binary)):
                raise ValueError("its test twin has other device code")
            _copy_dynamic_entries(binary, twin, record, directory)

        try:
            get_or_create_entry(directory / key, f"the test twin of {binary.name}", populate)
        except (ValueError, CannotCheckError) as error:
            cause = error.cause if isinstance(error, CannotCheckError) else str(error)
            captures.report_unusable(capture.path, binary, cause)
        else:
            return True
    return False


def _mirror_ancestors(source: Path, relative_path: Path, tree: Path) -> None:
    for part in relative_path.parts:
        tree.mkdir(exist_ok=True)
        for sibling in source.glob("*"):  # empty for a directory that cannot be listed
            if sibling.name != part:
                (tree / sibling.name).symlink_to(sibling)
        source, tree = source / part, tree / part


def _read_twin(capture: Capture, record: TwinRecord, link_digest: str) -> bytes:
    """Raise ValueError unless the twin is intact and from the link with `link_digest`."""
    if not record.sha256:
        raise ValueError(f"it has no test twin, because {record.error}")
    (content,) = capture.read_members(record.members).values()
    if hash_content(content) != record.sha256:
        raise ValueError("its test twin was modified after the link")
    try:
        build_id = read_build_id(Elf(MemorySource(content)))
    except FormatError as error:
        raise ValueError(f"its test twin is corrupt: {error}") from None
    if build_id != link_digest:
        raise ValueError("its test twin is from another link")
    return content


def _hash_fatbins(path: Path) -> Iterator[str]:
    """Yield the hash of each fatbin in `path`."""
    binary = read_binary(path, kernels=False)
    with path.open("rb") as file:
        for fatbin in binary.fatbins + binary.embedded if binary else ():
            file.seek(fatbin.offset)
            yield hash_content(file.read(fatbin.size))


def _copy_dynamic_entries(binary: Path, twin: Path, record: TwinRecord, directory: Path) -> None:
    """Give `twin` the soname, libraries and search path that `binary` has after its repair."""
    expected, actual = read_file_link_info(binary), read_file_link_info(twin)
    if not expected or not actual:
        raise ValueError("its test twin is no ELF file")
    renames = {_AUDITWHEEL_SUFFIX.sub("", name): name for name in expected.needed}
    commands, kept_names = [], set()
    for name in actual.needed:
        new_name = (
            name if name in expected.needed else renames.get(_AUDITWHEEL_SUFFIX.sub("", name))
        )
        if not new_name and _RUNTIME_NAME.fullmatch(name):
            new_name = _write_runtime_stub(record.runtime, name, actual, directory)
        if new_name != name:
            commands.append(
                ["--replace-needed", name, new_name] if new_name else ["--remove-needed", name]
            )
        kept_names.add(new_name)
    commands += [["--add-needed", name] for name in expected.needed if name not in kept_names]
    if expected.soname and expected.soname != actual.soname:
        commands.append(["--set-soname", expected.soname])
    if (expected.rpath, expected.runpath) != (actual.rpath, actual.runpath):
        commands.append(["--remove-rpath"])
        if search_path := ":".join(expected.runpath or expected.rpath):
            commands.append(
                ["--set-rpath", search_path, *["--force-rpath"] * (not expected.runpath)]
            )
    patchelf = install_python_tools("patchelf", [_PATCHELF]) / "bin/patchelf"
    for command in commands:
        result = subprocess.run(
            [patchelf, *command, twin], capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            raise ValueError(f"patchelf cannot edit its test twin: {result.stderr.strip()}")


def _write_runtime_stub(
    file_name: str, soname: str, link_info: DynamicLinkInfo, directory: Path
) -> str:
    """Write a library with the symbol versions that a twin needs of `soname`. Return its name.

    It has another name than the runtime, so it cannot satisfy a dependency of a shipped binary.
    """
    suffixes = (
        match[1] for name in (file_name, soname) if (match := _RUNTIME_NAME.fullmatch(name))
    )
    stub_name = f"libcudart-twin.so{max(suffixes, key=len)}"
    versions = filter(_RUNTIME_NAME.fullmatch, link_info.symbol_versions.get(soname, ()))
    script = "".join(f"{version} {{}};\n" for version in versions) or "{ local: *; };\n"

    def compile_stub(build_directory: Path) -> None:
        (build_directory / "versions").write_text(script)
        flags = ("-shared", "-nostdlib", f"-Wl,-soname,{stub_name},--version-script=versions")
        run_c_compiler((*flags, "-x", "c", os.devnull, "-o", stub_name), build_directory)

    entry = get_cache_directory("emulator") / compute_digest(f"{stub_name} {script}".encode())
    get_or_create_entry(entry, stub_name, compile_stub)
    write_atomically(directory / stub_name, (entry / stub_name).read_bytes())
    return stub_name
