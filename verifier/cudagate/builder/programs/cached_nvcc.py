"""Run nvcc, or restore the output of an identical invocation from an earlier build.

ccache is not suitable: it preprocesses for one arch, so it misses an edit in another arch's
`__CUDA_ARCH__` branch.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

OBJECTS_DIRECTORY, USED_KEYS_FILE = "objects", "objects.used"  # in the toolchain directory

_PHASES = {"-c", "--compile", "-fatbin", "--fatbin", "-cubin", "--cubin", "-ptx", "--ptx"}
_PHASES |= {"-dc", "--device-c", "-dw", "--device-w"}
_RELOCATABLE_OPTIONS = ("-dc", "--device-c")
_DEPFILE_OPTIONS = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_PATH_OPTIONS = {
    **dict.fromkeys(("-o", "--output-file"), "output"),
    **dict.fromkeys(("-MF", "--dependency-output"), "dependency_file"),
    **dict.fromkeys(("-MT", "--dependency-target-name"), "target"),
}
_EXTRA_OUTPUT_OPTION = re.compile(
    r"--?(keep|save-temps|time|dryrun|odir|output-directory|gen-opt-lto).*"
)
_TRACKED_VARIABLES = re.compile(r"NVCC_\w+|CPATH|C(PLUS)?_INCLUDE_PATH")
_LISTED_PATH = re.compile(r"(?:\\ |[^\s\\])+")
_HEADER_PROBE = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^>"\n\0]+)')


@dataclass(frozen=True)
class Compilation:
    options: tuple[str, ...]  # excludes the paths below, which are often random
    output: str = ""
    dependency_file: str = ""
    target: str = ""


def main(argv: Sequence[str]) -> int:
    """Run the cached compilation. `argv` is the toolchain directory, then nvcc's command line."""
    toolchain, command = Path(argv[0]), argv[1:]
    compilation = parse_compilation(command[1:])
    inputs = compilation and _list_inputs(command[0], compilation)
    key = compilation and inputs and _compute_cache_key(command[0], compilation, inputs)
    if not compilation or not key:
        return subprocess.call(command)
    entry = toolchain / OBJECTS_DIRECTORY / key
    if entry.is_dir():
        print(f"nvcc: {compilation.output} was restored from the compiler cache", flush=True)
        shutil.copyfile(entry / "output", compilation.output)
        if compilation.dependency_file:
            target = (compilation.target or compilation.output).replace(" ", "\\ ")
            Path(compilation.dependency_file).write_bytes(os.fsencode(f"{target} :{inputs}"))
    elif status := _compile_into_cache(entry, command, compilation.output):
        return status
    with (toolchain / USED_KEYS_FILE).open("a") as used_keys_file:
        used_keys_file.write(f"{entry.name}\n")
    return 0


def parse_compilation(argv: Sequence[str]) -> Compilation | None:
    """Parse nvcc's arguments. Return None unless they compile to a single named output file."""
    options, paths, remaining = [], {}, iter(argv)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in _PATH_OPTIONS:
            paths[_PATH_OPTIONS[name]] = value if equals else next(remaining, "")
        elif argument not in _DEPFILE_OPTIONS:
            options.append(argument)
    is_cacheable = _PHASES & {*options} and not any(map(_EXTRA_OUTPUT_OPTION.fullmatch, options))
    are_all_files_known = "dependency_file" in paths or not {*argv} & {*_DEPFILE_OPTIONS}
    if not is_cacheable or not are_all_files_known or "output" not in paths:
        return None
    return Compilation(tuple(options), **paths)


def _list_inputs(nvcc: str, compilation: Compilation) -> str:
    """Return, in make syntax, the files that the host pass and every device pass read."""
    options = (
        "-rdc=true" if argument in _RELOCATABLE_OPTIONS else argument
        for argument in compilation.options
    )
    command = [
        nvcc,
        "-M",
        "-MT",
        "inputs",
        *(argument for argument in options if argument not in _PHASES),
    ]
    result = subprocess.run(command, capture_output=True)
    return "" if result.returncode else os.fsdecode(result.stdout).partition(":")[2]


def _compute_cache_key(nvcc: str, compilation: Compilation, inputs: str) -> str | None:
    """Return None if the compilation reads files that `inputs` does not list."""
    variables = sorted(item for item in os.environ.items() if _TRACKED_VARIABLES.fullmatch(item[0]))
    digest = hashlib.sha256(ascii((nvcc, compilation.options, variables)).encode())
    input_paths = [name.replace("\\ ", " ") for name in _LISTED_PATH.findall(inputs)]
    # An option may name a file too, as --options-file does, also in NVCC_APPEND_FLAGS.
    options = [*compilation.options]
    options += (token for _, value in variables for token in re.split(r"[\s:]", value))
    option_values = [part for option in options for part in re.split("[=,@]", option)]
    probed_headers: set[str] = set()
    for name in (*input_paths, *filter(os.path.isfile, option_values)):
        content = Path(name).read_bytes()
        if b".incbin" in content:  # the assembler reads that file, and `nvcc -M` does not list it
            return None
        digest.update(os.fsencode(name) + hashlib.sha256(content).digest())
        probed_headers.update(map(os.fsdecode, _HEADER_PROBE.findall(content)))
    # `nvcc -M` does not list a header that __has_include tests and nothing includes.
    directories = {
        *map(os.path.dirname, input_paths),
        *(part.removeprefix("-I") for part in option_values),
    }
    candidates = (os.path.join(path, header) for path in directories for header in probed_headers)
    digest.update(ascii(sorted(filter(os.path.isfile, candidates))).encode())
    return digest.hexdigest()


def _compile_into_cache(entry: Path, command: Sequence[str], output: str) -> int:
    with tempfile.TemporaryDirectory(dir=entry.parent) as directory:
        staging_directory = Path(directory, "entry")
        staging_directory.mkdir()
        if status := subprocess.call(command):
            return status
        shutil.copyfile(output, staging_directory / "output")
        try:
            staging_directory.rename(entry)
        except OSError:
            if not entry.is_dir():  # else a concurrent identical call created it
                raise
    return 0
