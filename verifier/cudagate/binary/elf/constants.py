"""What the constant data of an ELF file shows: dlopen and dlsym names, and versions."""

import re
from collections.abc import Iterable

from cudagate.binary.elf.sections import Elf
from cudagate.binary.source import Source, SourceSlice, find_all, read_up_to
from cudagate.cuda.libraries import LIBRARY_BY_CONSTRUCTOR
from cudagate.cuda.version import Version

_MAX_NAME_LENGTH = 128
_MAX_NAMES = 4096  # a file with more names uses them for another purpose
# Linkers merge strings with a common suffix, so a name may start inside another string.
_STEM = re.compile(rb"lib[\w+%.{}-]+\Z")
_SUFFIX = re.compile(rb"\.so(?:\.(?:[0-9]+|%[a-z]{1,3}|\{\}))*\.?(?=\0)")
_CONSTRUCTOR_VERB = b"Create"  # every key of LIBRARY_BY_CONSTRUCTOR contains it
_CONSTRUCTOR = re.compile(rb"(?<!\w)(%b)\0" % "|".join(LIBRARY_BY_CONSTRUCTOR).encode())
_MAX_AFFIX_LENGTH = 16  # of the text before or after _CONSTRUCTOR_VERB
_PTXAS_BANNER = b"Cuda compilation tools, release "
_DRIVER_PROFILE_PREFIX = b"nvidia-application-profiles-"  # the driver's version follows
_DOTTED_VERSION = re.compile(rb"[0-9]{1,4}(?:\.[0-9]{1,4}){1,2}")
_COMPATIBILITY_NOTE = ".note.cuda.fwd_compatibility"
_BRANCH_LIST = re.compile(rb'(?i)"driver": ?\[([0-9, ]*)\]')
_MAX_NOTE_SIZE = 1024


def find_dlopen_names(constants: Iterable[Source]) -> tuple[str, ...]:
    """Return base names such as libcublas.so.12, libnvrtc.so.%d or libcudnn_ops.so."""
    names: set[str] = set()
    for data in constants:
        for offset, _ in find_all(data, b".so"):
            suffix = _SUFFIX.match(read_up_to(data, offset, _MAX_NAME_LENGTH))
            start = max(0, offset - _MAX_NAME_LENGTH)
            if suffix and (stem := _STEM.search(data.read(start, offset - start))):
                names.add((stem[0] + suffix[0]).decode())
                if len(names) == _MAX_NAMES:
                    return tuple(sorted(names))
    return tuple(sorted(names))


def find_constructor_names(constants: Iterable[Source]) -> set[str]:
    """Return the keys of `LIBRARY_BY_CONSTRUCTOR` that are whole strings in `constants`."""
    names = set()
    for data in constants:
        for offset, verb in find_all(data, _CONSTRUCTOR_VERB):
            start = max(0, offset - _MAX_AFFIX_LENGTH)
            text = read_up_to(data, start, offset - start + len(verb) + _MAX_AFFIX_LENGTH)
            names |= {
                match[1].decode()
                for match in _CONSTRUCTOR.finditer(text)
                if match.start() < offset - start < match.end()
            }
    return names


def find_ptxas_release(constants: Iterable[Source]) -> Version | None:
    return _find_version_after(constants, _PTXAS_BANNER)


def find_driver_version(constants: Iterable[Source]) -> Version | None:
    return _find_version_after(constants, _DRIVER_PROFILE_PREFIX)


def _find_version_after(constants: Iterable[Source], prefix: bytes) -> Version | None:
    for data in constants:
        for offset, _ in find_all(data, prefix):
            text = read_up_to(data, offset + len(prefix), _MAX_AFFIX_LENGTH)
            if match := _DOTTED_VERSION.match(text):
                return Version.parse(match[0].decode())
    return None


def read_compatible_branches(elf: Elf) -> tuple[int, ...]:
    """Return the driver branches in the JSON note of a forward-compatibility libcuda."""
    for section in elf.iter_sections():
        if elf.get_section_name(section) == _COMPATIBILITY_NOTE:
            note = SourceSlice(elf.source, section.offset, section.size)
            if match := _BRANCH_LIST.search(read_up_to(note, 0, _MAX_NOTE_SIZE)):
                return tuple(map(int, re.findall(rb"[0-9]+", match[1])))
    return ()
