"""Imports and exports of DLLs linked by GNU ld."""

import struct

import pytest

from cudagate.binary.reader import read_stream
from cudagate.binary.records import BinaryFormat, Import
from cudagate.binary.source import Stream
from support.fixtures.device_code import build_windows_dll, make_cubin, make_fatbin
from support.fixtures.toolchain import create_once, run_windows_tool

KERNEL = "_Z5scalePf"
LONG_SYMBOL = "?launch@" + "Tensor" * 150
MANY_SYMBOLS = [f"op{number}" for number in range(9000)]  # exceeds pefile's default limit
TORCH_SYMBOLS = [LONG_SYMBOL, *MANY_SYMBOLS]
# (dlltool's option for a normal or a delay-load import library, DLL name, exports)
IMPORT_LIBRARIES = (
    ("-l", "CUDART64_12.dll", ["cudaMalloc", "unnamed @7 NONAME"]),
    ("-y", "cudnn64_9.dll", ["cudnnCreate"]),
)


def render_import_table(dll_name, symbols):
    """Return assembly that imports `symbols`. ld takes 10 seconds to generate as many entries."""
    entries = "".join(f".rva name{index}\n.long 0\n" for index in range(len(symbols))) + ".quad 0\n"
    names = "".join(
        f'.balign 2\nname{index}: .short 0\n.asciz "{name}"\n' for index, name in enumerate(symbols)
    )
    return (
        ".section .idata$2\n.rva lookup\n.long 0, 0\n.rva dll_name, addresses\n"
        f".section .idata$4\nlookup: {entries}.section .idata$5\naddresses: {entries}"
        f'.section .idata$6\n{names}.section .idata$7\ndll_name: .asciz "{dll_name}"\n'
    )


def write_module_definition(directory, dll_name, symbols):
    (directory / "in.def").write_text("\n".join([f"LIBRARY {dll_name}", "EXPORTS", *symbols, ""]))


def link_dlls(directory):
    stubs = "".join(f'.globl "{symbol}"\n"{symbol}": ret\n' for symbol in TORCH_SYMBOLS)
    (directory / "torch.s").write_text(stubs)
    write_module_definition(directory, "torch.dll", TORCH_SYMBOLS)
    run_windows_tool("as", "torch.s", "-o", "torch.o", cwd=directory)
    run_windows_tool("ld", "-shared", "-e0", "torch.o", "in.def", "-o", "torch.dll", cwd=directory)
    archives = []
    for option, name, symbols in IMPORT_LIBRARIES:
        write_module_definition(directory, name, symbols)
        run_windows_tool("dlltool", "-d", "in.def", option, f"{name}.a", cwd=directory)
        archives.append(f"{name}.a")
    imported_symbols = ["cudaMalloc", "unnamed", "cudnnCreate"]
    (directory / "code.bin").write_bytes(make_fatbin(make_cubin("sm_80", [KERNEL, "_Z6unusedPf"])))
    (directory / "ops.s").write_text(
        ".globl PyInit_ops, __delayLoadHelper2\nPyInit_ops: __delayLoadHelper2:\n"
        + "".join(f'call "{name}"\n' for name in imported_symbols)
        + f'.section .rdata,"dr"\n.asciz "{KERNEL}"\n'
        + '.section .nv_fatb,"dr"\nfatbin: .incbin "code.bin"\n'
        # nvcc's fatbin wrapper: magic number, version, fatbin address and an unused pointer.
        + '.section .nvFatBi,"dr"\n.long 0x466243b1, 1\n.quad fatbin, 0\n'
        + render_import_table("torch.dll", TORCH_SYMBOLS)
    )
    (directory / "ops.def").write_text("EXPORTS\nPyInit_ops @3\n")
    run_windows_tool("as", "ops.s", "-o", "ops.o", cwd=directory)
    run_windows_tool(
        "ld", "-shared", "-e0", "ops.o", "ops.def", *archives, "-o", "ops.pyd", cwd=directory
    )


@pytest.fixture(scope="module")
def dll_directory():
    return create_once("windows-dlls", link_dlls)


@pytest.mark.network
@pytest.mark.toolchain
def test_imports_are_grouped_by_dll_and_delay_loads_are_separate(parse_binary, dll_directory):
    binary = parse_binary((dll_directory / "ops.pyd").read_bytes(), "ops.pyd")
    host = binary.windows
    assert (binary.faults, binary.host) == ((), None)
    assert (host.machine, host.bits, host.type) == ("x86_64", 64, "shared")
    assert sorted(host.needed) == ["cudart64_12.dll", "torch.dll"]
    assert host.delay_loaded == ("cudnn64_9.dll",)
    assert set(host.imports) == {
        Import("cudaMalloc", library="cudart64_12.dll"),
        Import("#7", library="cudart64_12.dll"),
        Import("cudnnCreate", library="cudnn64_9.dll", lazy=True),
        *(Import(name, library="torch.dll") for name in TORCH_SYMBOLS),
    }
    assert (host.cuda_imports, host.python_inits) == ({"cudaMalloc", "cudnnCreate"}, {"PyInit_ops"})
    assert binary.fatbins[0].registered == {KERNEL}


@pytest.mark.network
@pytest.mark.toolchain
def test_exports_by_name_and_by_ordinal(parse_binary, dll_directory):
    module_exports = parse_binary(
        (dll_directory / "ops.pyd").read_bytes(), "ops.pyd"
    ).windows.exports
    assert list(map(module_exports.provides_symbol, ("PyInit_ops", "#3", "#4", "op1"))) == [
        True,
        True,
        False,
        False,
    ]
    exports = parse_binary((dll_directory / "torch.dll").read_bytes(), "torch.dll").windows.exports
    assert all(map(exports.provides_symbol, TORCH_SYMBOLS))
    assert not exports.provides_symbol(LONG_SYMBOL[:512])


@pytest.mark.network
@pytest.mark.toolchain
def test_a_stream_and_a_file_produce_the_same_host_info(parse_binary, dll_directory):
    data = (dll_directory / "ops.pyd").read_bytes()
    streamed_binary = read_stream("ops.pyd", BinaryFormat.PE, Stream([data]), len(data), None)
    assert streamed_binary.windows == parse_binary(data, "ops.pyd").windows


@pytest.mark.network
@pytest.mark.toolchain
@pytest.mark.parametrize("data_directory_index", [0, 1, 13])
def test_a_corrupt_table_is_an_error_and_device_code_is_still_read(
    parse_binary, dll_directory, data_directory_index
):
    data = bytearray((dll_directory / "ops.pyd").read_bytes())
    (pe_header_offset,) = struct.unpack_from("<I", data, 0x3C)
    struct.pack_into(
        "<I", data, pe_header_offset + 24 + 112 + 8 * data_directory_index, 0x7000_0000
    )
    binary = parse_binary(bytes(data), "ops.pyd")
    assert binary.windows is None
    assert ["corrupt" in parse_error.cause for parse_error in binary.faults] == [True]
    assert binary.has_device_code


def test_a_file_without_an_optional_header_has_no_host_info(parse_binary):
    binary = parse_binary(build_windows_dll(make_fatbin(make_cubin("sm_80"))), "ops.dll")
    assert (binary.windows, binary.faults) == (None, ())
