"""Read the imports and exports of a Windows DLL or executable."""

import struct
from collections.abc import Iterator
from typing import Any

lazy import pefile

from cudagate.binary.records import (
    CUDA_API_PATTERN,
    PYTHON_3_INIT_PREFIXES,
    PYTHON_API_PREFIXES,
    DynamicLinkInfo,
    ExportsBuilder,
    Import,
)
from cudagate.binary.source import MAX_TABLE_SIZE, FormatError, Source, decode_name, read_up_to

_MACHINES = {0x14C: "i686", 0x8664: "x86_64", 0xAA64: "aarch64"}
_EXPORTS, _IMPORTS, _DELAYED_IMPORTS = 0, 1, 13  # data directories
_MAX_SYMBOLS = 1 << 18  # PyTorch's DLLs exceed pefile's default of 8,192
_MAX_NAME_LENGTH = 4096  # MSVC's limit; pefile truncates names at 512
_EXPORT_DIRECTORY = struct.Struct("<16x5I")
_INVALID_NAME = b"*invalid*"  # pefile's placeholder for an invalid name
_ERROR_PREFIXES = ("Error", "Damaged", "Excessive", "Too many")


def read_pe_link_info(source: Source) -> DynamicLinkInfo | None:
    """Return the linking information, or None if the file has no PE optional header."""
    header_offset = int.from_bytes(source.read(0x3C, 4), "little")
    if source.read(header_offset + 20, 2) == bytes(2):
        return None
    pefile.MAX_IMPORT_SYMBOLS, pefile.MAX_IMPORT_NAME_LENGTH = _MAX_SYMBOLS, _MAX_NAME_LENGTH
    try:
        return _build_link_info(pefile.PE(data=_BytesAdapter(source), fast_load=True))
    except FormatError, OSError, MemoryError:
        raise
    except Exception as error:  # pefile raises other exception types on corrupt input
        raise FormatError("the PE headers or symbol tables are corrupt") from error


def _build_link_info(pe: Any) -> DynamicLinkInfo:
    header_warning_count = len(pe.get_warnings())
    pe.parse_data_directories([_IMPORTS, _DELAYED_IMPORTS])
    # pefile only warns about corruption; never treat a partial import list as complete.
    if any(
        warning.startswith(_ERROR_PREFIXES) for warning in pe.get_warnings()[header_warning_count:]
    ):
        raise FormatError("the import table is corrupt")
    eager_dlls = getattr(pe, "DIRECTORY_ENTRY_IMPORT", ())
    delayed_dlls = getattr(pe, "DIRECTORY_ENTRY_DELAY_IMPORT", ())
    imports = {*_parse_imports(eager_dlls, lazy=False), *_parse_imports(delayed_dlls, lazy=True)}
    exports, python_inits = ExportsBuilder(), set()
    for name in _iter_exported_names(pe):
        exports.add(name.encode())
        if name.startswith(PYTHON_3_INIT_PREFIXES):
            python_inits.add(name)
    machine = pe.FILE_HEADER.Machine
    return DynamicLinkInfo(
        machine=_MACHINES.get(machine, f"PE machine {machine:#x}"),
        bits=64 if pe.OPTIONAL_HEADER.Magic == 0x20B else 32,
        type="shared" if pe.FILE_HEADER.IMAGE_FILE_DLL else "executable",
        needed=tuple(dict.fromkeys(_get_dll_name(dll) for dll in eager_dlls)),
        delay_loaded=tuple(dict.fromkeys(_get_dll_name(dll) for dll in delayed_dlls)),
        python_imports=frozenset(
            symbol.name for symbol in imports if symbol.name.startswith(PYTHON_API_PREFIXES)
        ),
        python_inits=frozenset(python_inits),
        cuda_imports=frozenset(
            symbol.name for symbol in imports if CUDA_API_PATTERN.match(symbol.name)
        ),
        imports=tuple(
            sorted(imports, key=lambda symbol: (symbol.name, symbol.library, symbol.lazy))
        ),
        exports=exports.build(),
    )


def _iter_exported_names(pe: Any) -> Iterator[str]:
    """Yield the exported names and ordinals of `pe`.

    pefile's export parser would load an entire section and ignore corruption.
    """
    directories = pe.OPTIONAL_HEADER.DATA_DIRECTORY
    if not directories or not (address := directories[_EXPORTS].VirtualAddress):
        return
    fields = _EXPORT_DIRECTORY.unpack(pe.get_data(address, _EXPORT_DIRECTORY.size))
    first_ordinal, function_count, name_count, functions_rva, names_rva = fields
    for ordinal, function_rva in enumerate(
        _read_addresses(pe, functions_rva, function_count), first_ordinal
    ):
        if function_rva:
            yield f"#{ordinal}"
    for name_rva in _read_addresses(pe, names_rva, name_count):
        yield decode_name(pe.get_data(name_rva, _MAX_NAME_LENGTH).partition(b"\0")[0])


def _read_addresses(pe: Any, rva: int, count: int) -> tuple[int, ...]:
    if count > _MAX_SYMBOLS:
        raise FormatError(
            f"the export table is corrupt: {count} entries, expected at most {_MAX_SYMBOLS}"
        )
    return struct.unpack(f"<{count}I", pe.get_data(rva, 4 * count)) if count else ()


def _get_dll_name(dll: Any) -> str:
    """Return the name in lower case, because Windows file names are case-insensitive."""
    if dll.dll == _INVALID_NAME:
        raise FormatError("the import table is corrupt")
    return decode_name(dll.dll).lower()


def _parse_imports(dlls: Any, *, lazy: bool) -> list[Import]:
    return [
        Import(
            f"#{symbol.ordinal}" if symbol.import_by_ordinal else decode_name(symbol.name),
            library=_get_dll_name(dll),
            lazy=lazy,
        )
        for dll in dlls
        for symbol in dll.imports
    ]


class _BytesAdapter:
    """A bytes-like view of a `Source` for pefile, to avoid loading a gigabyte DLL into memory."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.size

    def __getitem__(self, byte_range: slice) -> bytes:
        start, stop, _ = byte_range.indices(self._source.size)
        if stop - start > MAX_TABLE_SIZE:
            raise FormatError(
                f"the PE headers are corrupt: a table has {stop - start} bytes, expected at most "
                f"{MAX_TABLE_SIZE}"
            )
        return read_up_to(self._source, start, stop - start)
