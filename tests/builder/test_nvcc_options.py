from pathlib import Path

import pytest

from cudagate.builder.programs.nvcc_options import CompileError, parse_command_line


def parse_options(line):
    return parse_command_line(line.split())


@pytest.mark.parametrize(
    ("flags", "cubins", "ptx"),
    [
        ("-gencode arch=compute_35,code=sm_37", {37: 35}, set()),
        ("-gencode=arch=compute_70,code=[sm_70,compute_70]", {70: 70}, {70}),
        ('--generate-code arch=compute_60,code="sm_60,sm_61"', {60: 60, 61: 60}, set()),
        ("-arch sm_52", {52: 52}, {52}),
        ("--gpu-architecture=compute_52", {}, {52}),
    ],
)
def test_arch_flags_follow_nvcc_semantics(flags, cubins, ptx):
    request = parse_options(f"--fatbin {flags} a.cu")
    assert (request.cubins, request.ptx) == (cubins, ptx)


def test_each_option_is_forwarded_to_its_tool():
    request = parse_options(
        "-fatbin -arch=sm_35 -Iinc -I inc2 -DA=1 -O3 -std=c++11 --fmad=false -Xptxas -v,-O2 "
        "-Xcompiler -fPIC -Xfatbin -compress-all -o out a.cu"
    )
    assert request.compiler_options == [
        "--include-path=inc",
        "--include-path=inc2",
        "--define-macro=A=1",
        "--std=c++11",
        "--fmad=false",
    ]
    assert (request.ptxas_options, request.fatbinary_options) == (
        ["--fmad=false", "-v", "-O2"],
        ["-compress-all"],
    )
    assert (request.source, request.output) == (Path("a.cu"), Path("out"))


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("-c -arch=sm_35 a.cu", "real nvcc"),
        ("-arch=sm_35 a.cu", "no host code"),
        ("--fatbin a.cu", "NVCC_GENCODE"),
        ("--fatbin -arch=native a.cu", "native"),
        ("--fatbin -arch=sm_35 a.cu b.cu", "expected one input file"),
        ("--fatbin -gencode sm_35 a.cu", "-gencode sm_35 .*arch=compute_70,code=sm_70"),
        ("--fatbin a.cu -o", "requires a value"),
    ],
)
def test_options_that_nvrtc_does_not_support_are_rejected(line, expected_message):
    with pytest.raises(CompileError, match=expected_message):
        parse_options(line)
