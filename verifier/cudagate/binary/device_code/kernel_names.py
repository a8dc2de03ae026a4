"""Kernel names: those that host code registers with the CUDA runtime, and demangling.

nvcc's host code registers each kernel by its name, which it keeps as a C string. A kernel that only
the device pass instantiated has no such string, and no launch can reach it. A fatbin that is
loaded through the driver API is different: the names may be in Python source, or built at run time.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
lazy import ctypes

from cudagate.binary.records import Fatbin
from cudagate.binary.source import WINDOW_SIZE, Source, decode_name, read_up_to

# These functions look up a kernel by a name that may be constructed at run time.
LOOKUP_FUNCTIONS = frozenset(
    {
        *("cuModuleGetFunction", "cuLibraryGetKernel", "cudaLibraryGetKernel"),
        *("cuModuleEnumerateFunctions", "cuLibraryEnumerateKernels", "cudaLibraryEnumerateKernels"),
    }
)
_SUFFIX_LENGTH = 8
_MAX_NAME_LENGTH = 1 << 17
_MASK = bytes(
    0 if not byte else ord("a" if (chr(byte).isalnum() and byte < 128) or byte in b"_$" else " ")
    for byte in range(256)
)


def mark_unregistered_kernels(
    fatbins: Sequence[Fatbin],
    data: Iterable[Source],
    imports: Collection[str] | None,
    *,
    has_wrappers: bool,
) -> list[Fatbin]:
    """Return `fatbins` with `unregistered` set, by searching the host's `data` for kernel names.

    `imports` is None for an unlinked object. `has_wrappers` is whether the binary has the structs
    that __cudaRegisterFatBinary takes.
    """
    kernel_names = set().union(*(fatbin.kernels or () for fatbin in fatbins))
    host_strings = _find_c_strings(kernel_names | LOOKUP_FUNCTIONS, data) if kernel_names else set()
    only_registers = (
        imports is not None
        and "__cudaRegisterFunction" in imports
        and LOOKUP_FUNCTIONS.isdisjoint((*host_strings, *imports))
    )
    return [
        replace(
            fatbin,
            unregistered=_find_unregistered(
                fatbin.kernels, host_strings, has_wrappers, only_registers
            ),
        )
        for fatbin in fatbins
    ]


def _find_unregistered(
    kernels: frozenset[str] | None, host_strings: set[str], has_wrappers: bool, only_registers: bool
) -> frozenset[str] | None:
    """Return the unregistered kernels, or None if any kernel may be looked up by name."""
    if kernels is None:
        return None
    unreferenced_kernels = kernels - host_strings
    if not unreferenced_kernels or only_registers:
        return unreferenced_kernels
    # A static cudart contains the name of every lookup function, so those names prove no lookup.
    # nvcc's registration omits only a few kernels, and a lookup usually uses extern "C" names.
    is_registered_by_nvcc = (
        has_wrappers
        and 2 * len(unreferenced_kernels) <= len(kernels)
        and all(name.startswith("_Z") for name in unreferenced_kernels)
    )
    return unreferenced_kernels if is_registered_by_nvcc else None


def _find_c_strings(names: set[str], data: Iterable[Source]) -> set[str]:
    """Return the `names` that occur in `data` as a C string or as a suffix of one.

    Linkers merge strings that share a suffix.
    """
    suffix_length = max(1, min(_SUFFIX_LENGTH, *map(len, names)))
    suffixes = {name[-suffix_length:].encode() for name in names}
    matches: set[str] = set()
    unmatched_tokens: set[str] = set()
    for source in data:
        for token in _iter_trailing_tokens(source, suffix_length):
            if token[-suffix_length:] in suffixes:
                name = decode_name(token)
                (matches if name in names else unmatched_tokens).add(sys.intern(name))
    remaining_names = names - matches
    remaining_suffixes = {name[-suffix_length:] for name in remaining_names}
    reversed_tokens = sorted(
        token[::-1]
        for token in matches | unmatched_tokens
        if token[-suffix_length:] in remaining_suffixes
    )
    for name in remaining_names:
        index = bisect_left(reversed_tokens, name[::-1])
        if index < len(reversed_tokens) and reversed_tokens[index].startswith(name[::-1]):
            matches.add(name)
    return matches


def _iter_trailing_tokens(data: Source, min_length: int) -> Iterator[bytes]:
    """Yield the identifier that ends each C string, if it has at least `min_length` characters."""
    needle = b"a" * min_length + b"\0"
    for offset in range(0, data.size, WINDOW_SIZE):
        lookbehind = min(offset, _MAX_NAME_LENGTH)
        text = read_up_to(data, offset - lookbehind, lookbehind + WINDOW_SIZE)
        mask = text.translate(_MASK)
        index = mask.find(needle, max(0, lookbehind - min_length))
        token_mask = mask.replace(b"\0", b" ") if index >= 0 else b""
        while index >= 0:
            end = index + min_length
            yield text[token_mask.rfind(b" ", 0, index) + 1 : end]
            index = mask.find(needle, end)


_MAX_SYMBOL_LENGTH = 1024  # libstdc++'s recursive demangler has a similar limit
_STATIC_PREFIX = re.compile(r"__nv_static_\d+_.*?_(?=_Z)")  # -rdc renames static kernels
_IDENTIFIER = re.compile(r"L?([1-9][0-9]{0,3})")


@lru_cache(maxsize=4096)
def demangle_symbol(symbol: str) -> str:
    """Return the C++ declaration of `symbol`, or its qualified name if demangling fails."""
    mangled_name = _STATIC_PREFIX.sub("", symbol, count=1)
    if not mangled_name.startswith("_Z"):
        return symbol
    declaration = (
        _load_system_demangler()(mangled_name) if len(mangled_name) <= _MAX_SYMBOL_LENGTH else None
    )
    return declaration or get_qualified_name(mangled_name)


def get_qualified_name(symbol: str) -> str:
    """Return the name without template arguments or parameters, such as `ops::sum`."""
    mangled_name = _STATIC_PREFIX.sub("", symbol, count=1)
    if not mangled_name.startswith("_Z"):
        return symbol
    is_nested = mangled_name.startswith("_ZN")
    position, names = 3 if is_nested else 2, []
    while match := _IDENTIFIER.match(mangled_name, position):
        position = match.end() + int(match[1])
        name = mangled_name[match.end() : position]
        names.append("(anonymous namespace)" if name.startswith("_GLOBAL__N") else name)
        if not is_nested:
            break
    return "::".join(names) or symbol


def format_short_name(symbol: str, width: int = 90) -> str:
    """Return the declaration, or the qualified name if the declaration is longer than `width`."""
    declaration = demangle_symbol(symbol).removeprefix("void ")
    if len(declaration) <= width:
        return declaration
    name = get_qualified_name(symbol)
    return name if name == symbol else f"{name}{'<…>' if '<' in declaration else '(…)'}"


@cache
def _load_system_demangler() -> Callable[[str], str | None]:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        free = ctypes.CDLL(None).free
    except OSError, AttributeError:
        return lambda _symbol: None
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
    free.argtypes = [ctypes.c_void_p]

    def call_demangler(symbol: str) -> str | None:
        address = function(symbol.encode(errors="replace"), None, None, None)
        if not address:
            return None
        try:
            return ctypes.string_at(address).decode(errors="replace")
        finally:
            free(address)

    return call_demangler
