import pytest

from cudagate.binary.reader import read_source, read_stream
from cudagate.binary.records import BinaryFormat
from cudagate.binary.source import MemorySource, Stream
from support.fuzzing.seeds import _build_entry, _build_fatbin, _build_library, build_seeds


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_container_that_overlaps_the_section_names_is_an_error(is_streamed):
    """Without section names, the library's fatbins would be misread as embedded data."""
    truncated_fatbin = _build_fatbin(_build_entry(8, bytes(80)))[:-72]
    data = _build_library(build_seeds()["fatbin"][0], truncated_fatbin)

    if is_streamed:
        binary = read_stream("lib.so", BinaryFormat.ELF, Stream([data]), len(data), None)
    else:
        binary = read_source("lib.so", BinaryFormat.ELF, MemorySource(data), None)

    assert [parse_error.cause for parse_error in binary.faults] == [
        "a container crosses the start of a section"
    ]
