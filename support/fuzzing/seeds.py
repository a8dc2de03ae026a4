"""Valid seed inputs for the fuzzer, built in Python so that no compiler is needed."""

import struct
from collections.abc import Mapping
from compression import zstd

import cramjam

from cudagate.binary.fatbin.container import SIGNATURE
from support.fuzzing.text_seeds import FLEET, LOCK_FILES, build_analysis_entry

Sections = Mapping[str, tuple[int, int, bytes]]  # name → (type, link, content)

_PTX = (
    b"// a\n.version 6.5\n.target sm_75\n.address_size 64\n.visible .entry scale()\n{\nret;\n}\n\0"
)
_PROGRAM = b""".version 6.5
.target sm_75
.address_size 64
.global .align 4 .b8 table[4] = {1, 2, 3, 4};
.visible .entry scale(.param .u64 x, .param .u32 n) {
.reg .pred %p<2>; .reg .f32 %f<3>; .reg .b32 %r<3>; .reg .b64 %rd<4>;
.shared .align 4 .b8 tile[16];
ld.param.u64 %rd1, [x]; ld.param.u32 %r1, [n]; mov.u32 %r2, %tid.x;
setp.ge.s32 %p1, %r2, %r1; @%p1 bra DONE;
mul.wide.s32 %rd2, %r2, 4; add.s64 %rd3, %rd1, %rd2; ld.global.v2.f32 {%f1, %f2}, [%rd3+8];
fma.rn.f32 %f2, %f1, 0f40000000, %f2; bar.sync 0; st.global.f32 [%rd3], %f2;
DONE: ret;
}
"""
_STRINGS = (
    b"\0scale\0cudnnGetVersion\0libc.so.6\0GLIBC_2.17\0$ORIGIN/lib\0cuInit\0dlopen\0vprintf\0"
)
_DT_HASH, _DT_GNU_HASH = 4, 0x6FFFFEF5
_CONTENT_START = 64 + 2 * 56


def _build_elf(machine: int, abi: int, flags: int, sections: Sections, info: int = 0) -> bytes:
    """Build an ELF file with one segment for the entire file and one for .dynamic."""
    names = b"\0.shstrtab\0" + b"".join(name.encode() + b"\0" for name in sections)
    body, table, dynamic_range = b"", bytes(64), (0, 0)
    for name, (kind, link, content) in {**sections, ".shstrtab": (3, 0, names)}.items():
        offset, name_offset = _CONTENT_START + len(body), names.index(name.encode() + b"\0")
        fields = (name_offset, kind, 2, offset, offset, len(content), link, info, 8, 0)
        table += struct.pack("<IIQQQQIIQQ", *fields)
        dynamic_range = (offset, len(content)) if name == ".dynamic" else dynamic_range
        body += content + bytes(-len(content) % 8)
    end_offset, section_count = _CONTENT_START + len(body), len(sections) + 2
    header = (b"\x7fELF\2\1\1\0" + bytes([abi])).ljust(16, b"\0") + struct.pack(
        "<HHIQQQI6H",
        3,
        machine,
        102,
        0,
        64,
        end_offset,
        flags,
        64,
        56,
        2,
        64,
        section_count,
        section_count - 1,
    )
    for kind, (offset, size) in ((1, (0, end_offset)), (2, dynamic_range)):
        header += struct.pack("<II6Q", kind, 4, offset, offset, offset, size, size, 8)
    return header + body + table


def _pack_symbol(name: bytes, section: int, value: int = 0) -> bytes:
    return struct.pack("<IBBHQQ", _STRINGS.index(name), 0x12, 0x10, section, value, 6)


def _build_cubin(abi: int, flags: int) -> bytes:
    """Build a cubin with one kernel that calls vprintf, exits, and ends with a branch."""
    sections = {
        ".strtab": (3, 0, _STRINGS),
        ".symtab": (2, 1, bytes(24) + _pack_symbol(b"scale", 4) + _pack_symbol(b"vprintf", 0)),
        ".note.nv.tkinfo": (7, 0, b"Cuda compilation tools, release 13.0, V13.0.88"),
        ".text.scale": (1, 2, struct.pack("<H14xH14xH14x", 0x7943, 0x794D, 0x7947)),
        ".nv.info.scale": (0x70000000, 2, struct.pack("<BBHI", 4, 0x0F, 4, 2)),
        ".rel.text.scale": (9, 2, struct.pack("<QII", 0, 1, 2)),
    }
    return _build_elf(190, abi, flags, sections, info=4)


def _build_entry(kind: int, payload: bytes, compression: int = 0) -> bytes:
    stored_payload = payload
    if compression == 0x2000:
        stored_payload = bytes(cramjam.lz4.compress_block(payload, store_size=False))
    elif compression:
        stored_payload = zstd.compress(payload)
    padded_payload = stored_payload + bytes(-len(stored_payload) % 8)
    sizes = (kind, 0x101, 72, len(padded_payload), len(stored_payload), 0)
    fields = (5, 6, 75, 64, 4, 0x11 | compression, 0, len(payload))
    return struct.pack("<HHIQIIHHIIIQQQ", *sizes, *fields) + b"a.cu\0\0\0\0" + padded_payload


def _make_concat_entry(compression: int, *members: tuple[int, bytes]) -> bytes:
    table, payload = b"", b""
    for kind, content in members:
        member = _build_entry(kind, content)
        table += member[:4] + struct.pack("<I", len(payload)) + member[8:72]
        payload += member[72:]
    table = struct.pack("<II", len(members), 8 + len(table)) + table
    entry = bytearray(_build_entry(256, payload, compression))
    struct.pack_into("<I", entry, 4, 64 + len(table))
    struct.pack_into("<IHH12x", entry, 20, 64, 1, 0)  # table offset, version, no arch or name
    return bytes(entry[:64] + table + entry[72:])


def _make_tile_entry(minor: int, function: bytes) -> bytes:
    """Build a Tile IR entry. `function` is the function table entry of the kernel `scale`."""
    bytecode = b"\x7fTileIR\0" + bytes([13, minor, 0, 0, 0x82, 1 + len(function), 8, 0xCB, 1])
    bytecode += function + b"\1\x0d" + struct.pack("<B7x", 1) + b"scale\0"
    entry = bytearray(_build_entry(128, bytecode))
    struct.pack_into("<HHI", entry, 24, 0, 13 * 256 + minor, 90)
    return bytes(entry)


def _build_fatbin(*entries: bytes) -> bytes:
    return SIGNATURE + struct.pack("<Q", sum(map(len, entries))) + b"".join(entries)


def _build_library(fatbin: bytes, data: bytes, hash_tag: int = _DT_GNU_HASH) -> bytes:
    """Build a library that defines cudnnGetVersion@@scale and imports cuInit and dlopen.

    dlopen has the symbol version GLIBC_2.17.
    """
    libc_offset, glibc_offset, version_offset = map(_STRINGS.index, (b"libc", b"GLIBC", b"scale"))
    code = b"\xb8" + struct.pack("<I", 7605) + b"\xc3"
    symbols = bytes(24) + _pack_symbol(b"cuInit", 0) + _pack_symbol(b"dlopen", 0)
    symbols += _pack_symbol(b"cudnnGetVersion", 1, _CONTENT_START)
    version_needs = struct.pack("<HHIIIIHHII", 1, 1, libc_offset, 16, 0, 0, 0, 3, glibc_offset, 0)
    hashes = (1, 3, 1, 0, 0, 0, 3, 1) if hash_tag == _DT_GNU_HASH else (1, 4, 3, 0, 0, 0, 0, 0)
    tables = {  # by dynamic tag
        5: (".dynstr", 3, _STRINGS),
        6: (".dynsym", 11, symbols),
        hash_tag: (".hash", 5, struct.pack("<8I", *hashes)),
        7: (".rela.dyn", 4, struct.pack("<QIIQQIIQ", 0, 6, 1, 0, 8, 7, 2, 0)),
        0x6FFFFFF0: (".gnu.version", 0x6FFFFFFF, struct.pack("<4H", 0, 1, 3, 2)),
        0x6FFFFFFC: (
            ".gnu.version_d",
            0x6FFFFFFD,
            struct.pack("<4H5I", 1, 0, 2, 1, 0, 20, 0, version_offset, 0),
        ),
        0x6FFFFFFE: (".gnu.version_r", 0x6FFFFFFE, version_needs),
    }
    tags, offset = (
        [1, libc_offset, 29, _STRINGS.index(b"$"), 10, len(_STRINGS), 8, 48],
        _CONTENT_START + 8,
    )
    for tag, (_, _, content) in tables.items():
        tags += [tag, offset]
        offset += len(content) + -len(content) % 8
    sections = {
        ".text": (1, 0, code),
        **{name: (kind, 2, content) for name, kind, content in tables.values()},
        ".dynamic": (6, 2, struct.pack(f"<{len(tags) + 2}Q", *tags, 0, 0)),
        ".nv_fatbin": (1, 0, fatbin),
        ".rodata": (1, 0, b"scale\0libcublas.so.12\0\0" + data),
    }
    return _build_elf(62, 0, 0, sections)


def _build_archive(*members: tuple[str, bytes]) -> bytes:
    return b"!<arch>\n" + b"".join(
        f"{name:<48}{len(content):<10}`\n".encode() + content + b"\n" * (len(content) % 2)
        for name, content in members
    )


def _build_dll(fatbin: bytes) -> bytes:
    """Build a DLL that exports `scale` and imports cuInit from a.dll and, delay-loaded, b.dll."""
    base_rva = 0x1000
    imports_rva, delay_imports_rva, exports_rva, thunks_rva, names_rva = (
        base_rva + offset for offset in (0, 40, 104, 144, 168)
    )
    data = struct.pack("<5I20x", thunks_rva, 0, 0, names_rva + 16, thunks_rva)
    data += struct.pack("<8I32x", 1, names_rva + 24, 0, thunks_rva, thunks_rva, 0, 0, 0)
    data += struct.pack("<16x6I", 1, 1, 1, thunks_rva + 16, thunks_rva + 20, names_rva)
    data += struct.pack("<QQII", names_rva, 0, base_rva, names_rva + 32)
    data += struct.pack("16s8s8s8s", b"\0\0cuInit", b"a.dll", b"b.dll", b"scale")
    directories = {0: (exports_rva, 40), 1: (imports_rva, 40), 13: (delay_imports_rva, 64)}
    headers = b"MZ".ljust(0x3C, b"\0") + struct.pack(
        "<I4sHH12xHH", 64, b"PE", 0x8664, 2, 240, 0x2022
    )
    headers += struct.pack("<H30xII16xII44xI", 0x20B, base_rva, 512, 3 * base_rva, 512, 16)
    headers += b"".join(struct.pack("<II", *directories.get(index, (0, 0))) for index in range(16))
    headers += struct.pack("<8s4I16x", b".rdata", len(data), base_rva, 512, 512)
    headers += struct.pack("<8s4I16x", b".nv_fatb", len(fatbin), 2 * base_rva, len(fatbin), 1024)
    return headers.ljust(512, b"\0") + data.ljust(512, b"\0") + fatbin


def build_seeds() -> dict[str, list[bytes]]:
    """Return the seed inputs by fuzz target name."""
    old_cubin, new_cubin = _build_cubin(7, 0x4B054B), _build_cubin(8, 0x6004B04)
    uncompressed_fatbin = _build_fatbin(_build_entry(2, old_cubin), _build_entry(1, _PTX))
    compressed_fatbin = _build_fatbin(
        _build_entry(2, new_cubin, 0x8000), _build_entry(1, _PTX, 0x2000), _build_entry(8, b"lto")
    )
    concat_fatbin = _build_fatbin(
        _make_concat_entry(0x8000, (2, new_cubin), (2, old_cubin)),
        _make_concat_entry(0x2000, (1, _PTX)),
    )
    hints = bytes([11, 1, 0, 10, 1, 0, 1, 0, 2])  # {arch: {name: 2}}
    tile_fatbin = _build_fatbin(
        _make_tile_entry(3, b"\0\0\6\0" + hints + b"\1\x5c"),
        _make_tile_entry(5, b"\0\0\2\0" + hints + b"\6\0\1\x5c"),
    )
    library = _build_library(uncompressed_fatbin, b"")
    return {
        "fatbin": [
            uncompressed_fatbin,
            compressed_fatbin,
            uncompressed_fatbin + bytes(8) + _build_fatbin(),
            concat_fatbin,
            tile_fatbin,
        ],
        "cubin": [old_cubin, new_cubin],
        "ptx": [_PTX],
        "elf": [
            library,
            _build_library(
                compressed_fatbin,
                uncompressed_fatbin + old_cubin + zstd.compress(new_cubin) + _PTX,
                _DT_HASH,
            ),
        ],
        "ar": [_build_archive(("/", bytes(4)), ("//", b"a_long_name.o/\n"), ("/0", library))],
        "pe": [_build_dll(compressed_fatbin)],
        "ptx-program": [_PROGRAM],
        "lock-file": [text.encode() for text in LOCK_FILES],
        "facts": [build_analysis_entry(library)],
        "fleet": [FLEET.encode()],
        "arch-list": [b"sm_35,sm_90a", b"3.5;7.5+PTX", b"70-real;75", b"sm_35..sm_75 Pascal"],
    }
