"""The dynamic linking information of an ELF file: libraries, symbols and dlopen names."""

import re
import struct
import sys
from collections.abc import Iterable, Iterator
from itertools import repeat

from cudagate.binary import source
from cudagate.binary.elf import constants
from cudagate.binary.elf.dynamic import (
    PF_X,
    VERSION_HIDDEN,
    VERSION_INDEX,
    DynamicSegment,
    SymbolUse,
    get_symbol_uses,
)
from cudagate.binary.elf.sections import ET_DYN, ET_EXEC, ET_REL, SHT_PROGBITS, Elf
from cudagate.binary.records import (
    ANY_VERSION,
    CUDA_API_PATTERN,
    NO_VERSION,
    PYTHON_3_INIT_PREFIXES,
    PYTHON_API_PREFIXES,
    DriverKind,
    DynamicLinkInfo,
    ExportsBuilder,
    Import,
    encode_version_suffix,
)
from cudagate.binary.source import (
    FormatError,
    Source,
    SourceSlice,
    decode_name,
    read_up_to,
)
from cudagate.cuda.libraries import is_ptxas_name
from cudagate.cuda.version import Version

_STB_WEAK, _STT_TLS, _SHN_ABS, _EM_S390 = 2, 6, 0xFFF1, 22
_VISIBLE = (0, 3)  # default and protected
# The values of `st_info` that the loader binds to: global, weak or unique, and code or data.
_BINDABLE = frozenset(
    binding << 4 | kind for binding in (1, 2, 10) for kind in (0, 1, 2, 5, _STT_TLS, 10)
)
_OLDEST_VERSION = 2  # indexes 0 and 1 mean unversioned
_BATCH_SIZE = 1 << 14


class DynamicSymbols:
    """The imports and exports, plus the decoded names that start with one of `prefixes`."""

    def __init__(self, elf: Elf, dynamic: DynamicSegment, prefixes: tuple[bytes, ...]) -> None:
        self._elf, self._dynamic, self._prefixes = elf, dynamic, prefixes
        self.defined_names: set[str] = set()
        self.undefined_names: set[str] = set()  # excludes weak symbols, which are optional
        self._imports: list[Import] = []
        self._exports = ExportsBuilder()
        if dynamic.get_value("DT_SYMTAB") is not None:
            self._read_symbols()
        self.imports = tuple(
            sorted(self._imports, key=lambda symbol: (symbol.name, symbol.version or ""))
        )
        self.exports = self._exports.build(
            tuple(version.name for version in dynamic.version_definitions),
        )

    def _read_symbols(self) -> None:
        uses, hashed_indexes = get_symbol_uses(self._elf, self._dynamic), self._get_hashed_indexes()
        all_versions = (*self._dynamic.required_versions, *self._dynamic.version_definitions)
        versions = {
            entry.number: entry for entry in all_versions if entry.number >= _OLDEST_VERSION
        }
        suffixes = {number: encode_version_suffix(entry.name) for number, entry in versions.items()}
        symbol_count = max(hashed_indexes.stop, max(uses, default=0) + 1)
        copied_indexes = {index for index, use in uses.items() if use is SymbolUse.COPY}
        for index, name, info, section, value, versym in self._iter_visible_symbols(symbol_count):
            if index in copied_indexes or (not section and index in uses):
                version = versions.get(versym & VERSION_INDEX)
                self._imports.append(
                    Import(
                        sys.intern(name.decode()),
                        version.name if version else None,
                        version.library if version else None,
                        weak=info >> 4 == _STB_WEAK,
                        lazy=uses[index] is SymbolUse.LAZY,
                        copied=index in copied_indexes,
                    )
                )
            if name.startswith(self._prefixes) and (section or info >> 4 != _STB_WEAK):
                (self.defined_names if section else self.undefined_names).add(name.decode())
            has_value = value or section == _SHN_ABS or info & 0xF == _STT_TLS
            if section and has_value and index in hashed_indexes:
                self._add_export(name, versym, suffixes.get(versym & VERSION_INDEX))

    def _add_export(self, name: bytes, versym: int, suffix: bytes | None) -> None:
        is_default = not versym & VERSION_HIDDEN
        if suffix is None:
            self._exports.add(name + (ANY_VERSION if is_default else NO_VERSION))
            return
        self._exports.add(name + suffix)
        # An unversioned import binds to the oldest or the default version.
        if is_default or versym & VERSION_INDEX == _OLDEST_VERSION:
            self._exports.add(name + NO_VERSION)

    def _iter_visible_symbols(
        self, symbol_count: int
    ) -> Iterator[tuple[int, bytes, int, int, int, int]]:
        """Yield (index, UTF-8 name, `st_info`, section, value, versym) for each visible symbol."""
        layout, is_64 = self._elf.symbol_layout, self._elf.bits == 64
        strings = self._read_table("DT_STRTAB", self._dynamic.get_value("DT_STRSZ") or 0)
        is_ascii, byte_budget = strings.isascii(), 16 * len(strings) + source.MiB
        table = self._get_checked_table("DT_SYMTAB", symbol_count * layout.size)
        for first_index in range(0, symbol_count, _BATCH_SIZE):
            batch_size = min(_BATCH_SIZE, symbol_count - first_index)
            rows = layout.iter_unpack(
                table.read(first_index * layout.size, batch_size * layout.size)
            )
            versyms = self._read_versyms(first_index, batch_size)
            for index, (row, versym) in enumerate(zip(rows, versyms, strict=True), first_index):
                if is_64:
                    start, st_info, st_other, section, value, _ = row
                else:
                    start, value, _, st_info, st_other, section = row
                if st_info in _BINDABLE and st_other & 3 in _VISIBLE:
                    end = strings.find(0, start)
                    byte_budget -= end - start
                    # Overlapping names could make a small table expand without bound.
                    if end < 0 or byte_budget < 0:
                        raise FormatError("the names of the dynamic symbols are corrupt")
                    name = (
                        strings[start:end] if is_ascii else decode_name(strings[start:end]).encode()
                    )
                    yield index, name, st_info, section, value, versym

    def _read_versyms(self, first_index: int, count: int) -> Iterator[int]:
        if self._dynamic.get_value("DT_VERSYM") is None:
            return repeat(1, count)
        return iter(self._read_integers("DT_VERSYM", "H", 2 * first_index, count))

    def _get_hashed_indexes(self) -> range:
        """Return the symbol indexes in the hash table, the only source of the symbol count."""
        if self._dynamic.get_value("DT_GNU_HASH") is not None:
            return self._get_gnu_hashed_indexes()
        if self._dynamic.get_value("DT_HASH") is None:
            return range(0)
        is_wide = self._elf.machine == _EM_S390 and self._elf.bits == 64
        return range(self._read_integers("DT_HASH", "Q" if is_wide else "I", 0, 2)[1])

    def _get_gnu_hashed_indexes(self) -> range:
        bucket_count, first_index, filter_words = self._read_integers("DT_GNU_HASH", "I", 0, 3)
        buckets_offset = 16 + filter_words * self._elf.bits // 8
        last_chain_index = 0
        for batch_start in range(0, bucket_count, _BATCH_SIZE):
            batch_size = min(_BATCH_SIZE, bucket_count - batch_start)
            last_chain_index = max(
                last_chain_index,
                *self._read_integers(
                    "DT_GNU_HASH", "I", buckets_offset + 4 * batch_start, batch_size
                ),
            )
        if last_chain_index < max(first_index, 1):
            return range(first_index, first_index)
        chain_start = self._dynamic.get_table(
            "DT_GNU_HASH", 0, buckets_offset + 4 * (bucket_count + last_chain_index - first_index)
        )
        chain = read_up_to(self._elf.source, chain_start.offset, 4 * _BATCH_SIZE)
        for index, low_byte in enumerate(
            chain[0 if self._elf.order == "<" else 3 :: 4], last_chain_index
        ):
            if low_byte & 1:  # the low bit marks the end of the chain
                return range(first_index, index + 1)
        raise FormatError("the table of symbol hashes is not terminated")

    def _read_integers(
        self, tag: str, format_code: str, offset: int, count: int
    ) -> tuple[int, ...]:
        layout = struct.Struct(f"{self._elf.order}{count}{format_code}")
        return layout.unpack(self._dynamic.get_table(tag, layout.size, offset).read(0, layout.size))

    def _read_table(self, tag: str, size: int) -> bytes:
        return self._get_checked_table(tag, size).read(0, size)

    def _get_checked_table(self, tag: str, size: int) -> SourceSlice:
        table = self._dynamic.get_table(tag, size)
        source.check_limit(size, source.MAX_TABLE_SIZE, "an ELF table")
        return table


DLOPEN_FUNCTIONS = frozenset({"dlopen", "dlmopen"})
_MACHINES = {3: "i686", 21: "ppc64", 22: "s390x", 40: "armv7l", 62: "x86_64", 183: "aarch64"}
_MACHINES |= {243: "riscv64", 258: "loongarch64"}
_TYPES = {ET_REL: "object", ET_EXEC: "executable", ET_DYN: "shared"}
_PREFIXES = (b"Py", b"_Py", b"init", b"cu", b"__cuda", b"nccl", b"nv")
_DRIVER_NAME = re.compile(r"libcuda(-[0-9a-f]{6,})?\.so(\.[0-9]+)*")
_MAX_STUB_SIZE = 2 << 20  # stubs are under 100 kB, drivers over 5 MB
_NVML_NAME = re.compile(r"libnvidia-ml(-[0-9a-f]{6,})?\.so(\.[0-9]+)*")
_MAX_NVML_STUB_SIZE = 512 << 10  # the real library is over 1 MB
# Machines on which glibc assumes an executable stack if PT_GNU_STACK is absent.
_EXECUTABLE_STACK_BY_DEFAULT = ("i686", "x86_64", "armv7l", "s390x")


def get_machine_name(elf: Elf) -> str:
    name = _MACHINES.get(elf.machine, f"ELF machine {elf.machine}")
    return "ppc64le" if name == "ppc64" and elf.order == "<" else name


def read_link_info(elf: Elf, file_name: str, *, scan_constants: bool = True) -> DynamicLinkInfo:
    """Return the linking information of `elf`. Strings are searched only if `scan_constants`."""
    if elf.type not in (ET_DYN, ET_EXEC):
        return DynamicLinkInfo(get_machine_name(elf), elf.bits, _TYPES.get(elf.type, "other"))
    dynamic = DynamicSegment(elf)
    soname = next(iter(dynamic.get_strings("DT_SONAME")), None)
    symbols = DynamicSymbols(elf, dynamic, _PREFIXES)
    imports, exports = symbols.undefined_names, symbols.defined_names
    python_imports = frozenset(name for name in imports if name.startswith(PYTHON_API_PREFIXES))
    is_python2 = any(name.startswith("Py_InitModule4") for name in python_imports)
    init_prefixes = (*PYTHON_3_INIT_PREFIXES, "init") if is_python2 else PYTHON_3_INIT_PREFIXES
    calls_dlopen = any(symbol.name in DLOPEN_FUNCTIONS for symbol in symbols.imports)
    driver = _get_driver_kind(soname or file_name, exports, elf.source.size, calls_dlopen)
    has_release = driver is DriverKind.REAL or is_ptxas_name(file_name)
    data = (
        _get_constant_data(elf, dynamic) if scan_constants and (calls_dlopen or has_release) else []
    )
    constructors = constants.find_constructor_names(data if calls_dlopen else ())
    return DynamicLinkInfo(
        machine=get_machine_name(elf),
        bits=elf.bits,
        type="executable" if dynamic.has_interpreter and not soname else _TYPES[elf.type],
        soname=soname,
        needed=dynamic.get_strings("DT_NEEDED"),
        rpath=dynamic.get_search_path("DT_RPATH"),
        runpath=dynamic.get_search_path("DT_RUNPATH"),
        symbol_versions=_get_required_versions(dynamic, weak=False),
        weak_symbol_versions=_get_required_versions(dynamic, weak=True),
        python_imports=python_imports,
        python_inits=frozenset(name for name in exports if name.startswith(init_prefixes)),
        cuda_imports=frozenset(filter(CUDA_API_PATTERN.match, imports)),
        driver=driver,
        imports=symbols.imports,
        exports=symbols.exports,
        executable_stack=_requires_executable_stack(elf, dynamic),
        opened_names=constants.find_dlopen_names(data if calls_dlopen else ()),
        dlsym_names=tuple(sorted(constructors - imports)),
        release=_find_release(data, file_name, driver) if has_release else None,
        compatible_branches=constants.read_compatible_branches(elf) if driver else (),
    )


def _get_driver_kind(
    name: str, exports: set[str], size: int, calls_dlopen: bool
) -> DriverKind | None:
    if "cuInit" in exports and _DRIVER_NAME.fullmatch(name):
        max_stub_size = _MAX_STUB_SIZE
    elif "nvmlInit_v2" in exports and _NVML_NAME.fullmatch(name):
        max_stub_size = _MAX_NVML_STUB_SIZE
    else:
        return None
    # WSL 2's libraries are also small, but unlike a stub they dlopen the real driver.
    return DriverKind.STUB if size <= max_stub_size and not calls_dlopen else DriverKind.REAL


def _find_release(
    data: Iterable[Source], file_name: str, driver: DriverKind | None
) -> Version | None:
    if not driver:
        return constants.find_ptxas_release(data)
    match = re.search(r"\.so\.([0-9]{3}(?:\.[0-9]{1,4}){1,2})$", file_name)
    return Version.parse(match[1]) if match else constants.find_driver_version(data)


def _get_required_versions(dynamic: DynamicSegment, *, weak: bool) -> dict[str, tuple[str, ...]]:
    versions_by_library: dict[str, set[str]] = {}
    for version in dynamic.required_versions:
        if version.library is not None and version.weak == weak:
            versions_by_library.setdefault(version.library, set()).add(version.name)
    return {library: tuple(sorted(versions)) for library, versions in versions_by_library.items()}


def _requires_executable_stack(elf: Elf, dynamic: DynamicSegment) -> bool:
    if dynamic.stack_flags is None:
        return dynamic.exists and get_machine_name(elf) in _EXECUTABLE_STACK_BY_DEFAULT
    return dynamic.exists and bool(dynamic.stack_flags & PF_X)


def _get_constant_data(elf: Elf, dynamic: DynamicSegment) -> list[SourceSlice]:
    if not any(elf.iter_sections()):
        return dynamic.get_read_only_segments()
    return [
        SourceSlice(elf.source, section.offset, section.size)
        for section in elf.iter_sections()
        if section.type == SHT_PROGBITS
        and elf.get_section_name(section).startswith((".rodata", ".lrodata"))
    ]
