"""Link a wheel so that it qualifies for an old manylinux tag, although a new gcc compiles it.

The manylinux images link against the old system libstdc++ and take missing symbols from the new
static library. This module does the same, using a stub library with the old symbols.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from elftools.elf.elffile import ELFFile

from cudagate.binary.records import DynamicLinkInfo
from cudagate.builder.job import BuildError, BuildJob
from cudagate.cuda.version import Version
from cudagate.matrix.plan import Cell
from cudagate.packages.compatibility import CXX_RUNTIMES, parse_symbol_version, parse_tag_glibc
from cudagate.util import progress
from cudagate.util.text import format_list

DEFAULT_MANYLINUX = Version.from_parts(2, 28)
# Since gcc 13, <iostream> delegates stream initialization to the library and references this
# symbol. The static library's definition would pull in a second std::cout.
_IOSTREAM_INIT_SOURCE = """\
#include <ios>
namespace std {
__attribute__((visibility("hidden"))) void ios_base_library_init() {}
}
static std::ios_base::Init streams __attribute__((init_priority(101)));
"""
_STUB_BUILD_SCRIPT = """\
(
  cd {directory}
  "$CC" -shared -nostdlib old.s -Wl,--version-script=old.map,-soname=libstdc++.so.6 -o old.so
  "$CXX" -fPIC -c streams.cpp && "$AR" rcs streams.a streams.o
)
export LDFLAGS=-L{directory}" $LDFLAGS"
"""


def prepare_manylinux_linking(job: BuildJob) -> str:
    """Return bash that restricts `-lstdc++` to the symbol versions that the wheel's tag allows."""
    archive_glob = f"lib/gcc/{job.cell.platform.cpu}-conda-linux-gnu/*/libstdc++.a"
    archive = next(job.build_prefix.glob(archive_glob), None)
    if not archive or not (shared_library := archive.with_suffix(".so")).is_file():
        return ""  # `select_platform_tags` reports symbols that are too new
    glibc = job.matrix.wheel.manylinux or DEFAULT_MANYLINUX
    return write_libstdcxx_stub(shared_library, archive, glibc, job.directory / "libstdc++")


def write_libstdcxx_stub(
    shared_library: Path, archive: Path, glibc: Version, directory: Path
) -> str:
    versions: dict[str, list[str]] = {}
    assembly = []
    for name, version, kind, size in _iter_exported_symbols(shared_library):
        if not _is_too_new(version, glibc):
            versions.setdefault(version, []).append(name)
            section = {"function": ".text", "object": ".bss"}.get(kind, '.section .tbss,"awT"')
            assembly.append(
                f"{section}\n.globl {name}\n.type {name},%{kind}\n.size {name},{size}\n"
                f".balign 16\n{name}: .zero {size}\n"
            )
    directory.mkdir()
    (directory / "old.s").write_text("".join(assembly) + '.section .note.GNU-stack,""\n')
    (directory / "old.map").write_text(
        "".join(f"{version} {{ {'; '.join(names)}; }};\n" for version, names in versions.items())
    )
    (directory / "streams.cpp").write_text(_IOSTREAM_INIT_SOURCE)
    linker_inputs = (directory / "old.so", directory / "streams.a", archive)
    (directory / "libstdc++.so").write_text('GROUP("{}" "{}" "{}")\n'.format(*linker_inputs))
    return _STUB_BUILD_SCRIPT.format(directory=shlex.quote(str(directory)))


def select_platform_tags(
    oldest_tags: Sequence[str],
    requested_glibc: Version | None,
    cell: Cell,
    binaries: Mapping[str, DynamicLinkInfo],
) -> list[str]:
    """Return the wheel's platform tags, given the `oldest_tags` that its binaries allow."""
    min_glibc = min(filter(None, map(parse_tag_glibc, oldest_tags)), default=None)
    if min_glibc and min_glibc > (limit := requested_glibc or DEFAULT_MANYLINUX):
        violations = [
            f"{member} requires {version}"
            for member, host in binaries.items()
            for versions in host.symbol_versions.values()
            for version in versions
            if _is_too_new(version, limit)
        ]
        cause = (
            f"the wheel requires manylinux_2_{min_glibc.minor}, expected 2_{limit.minor}: "
            f"{format_list(violations, 3) or 'a bundled library requires a newer glibc'}"
        )
        if requested_glibc:
            raise BuildError(cause, "link with $CXX and $LDFLAGS, or increase `wheel.manylinux`")
        progress.log(f"warning: {cell.id}: {cause}")
    if not requested_glibc:
        return list(oldest_tags)
    # The only form that pip before 20.3 accepts.
    names = ["manylinux2014"] * (requested_glibc.minor == 17)
    return [
        f"{name}_{cell.platform.cpu}" for name in (*names, f"manylinux_2_{requested_glibc.minor}")
    ]


def _is_too_new(version: str, glibc: Version) -> bool:
    glibcxx, cxxabi = CXX_RUNTIMES[glibc.minor]
    limits = {"GLIBC": glibc, "GLIBCXX": Version.from_parts(3, 4, glibcxx)}
    limits["CXXABI"] = Version.from_parts(1, 3, cxxabi)
    if version == "CXXABI_FLOAT128":  # introduced with CXXABI_1.3.9
        return cxxabi < 9
    return any(
        (parse_symbol_version(version, name) or limit) > limit for name, limit in limits.items()
    )


def _iter_exported_symbols(library: Path) -> Iterator[tuple[str, str, str, int]]:
    """Yield the name, version, kind and size of each linkable symbol in `library`."""
    kinds = {"STT_OBJECT": "object", "STT_TLS": "tls_object"}
    with library.open("rb") as stream:
        elf = ELFFile(stream)
        symbols: Any = elf.get_section_by_name(".dynsym")
        indexes: Any = elf.get_section_by_name(".gnu.version")
        definitions: Any = elf.get_section_by_name(".gnu.version_d")
        names = {
            definition["vd_ndx"]: next(aux).name for definition, aux in definitions.iter_versions()
        }
        for symbol, index in zip(symbols.iter_symbols(), indexes.iter_symbols(), strict=True):
            # A superseded version's index has its top bit set, so it is not found in `names`.
            if isinstance(symbol["st_shndx"], int) and (version := names.get(index["ndx"])):
                kind = kinds.get(symbol["st_info"]["type"], "function")
                yield symbol.name, version, kind, 4 if kind == "function" else symbol["st_size"]
