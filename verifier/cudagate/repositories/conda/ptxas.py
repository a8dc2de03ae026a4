"""Locates the ptxas and nvlink of a CUDA release, and caches the cubins that ptxas assembles."""

import hashlib
import io
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cudagate.binary.device_code.machine_code import MachineCode
from cudagate.cuda.version import Version
from cudagate.repositories.conda.package_cache import ensure_package_unpacked
from cudagate.repositories.conda.solve import search_packages
from cudagate.repositories.pypi.download import get_unpacked_wheel
from cudagate.util.cache import get_cache_directory, get_or_create_entry, link_or_copy
from cudagate.util.errors import CannotCheckError

FIRST_PUBLISHED_PTXAS = Version.from_parts(11, 7)
_FIRST_ON_CONDA_FORGE = Version.from_parts(12, 0)
_TIMEOUT_SECONDS = 1800

_failed_fetches: dict[Path, CannotCheckError] = {}  # so that later jobs do not retry


class AssemblyError(Exception):
    """ptxas or nvlink did not accept the input or the options."""


@dataclass(frozen=True)
class Assembler:
    program: Path
    version: Version

    def assemble_ptx(self, ptx: bytes, options: Sequence[str]) -> bytes:
        return self._run_program({"in.ptx": ptx}, options)

    def link_cubins(
        self,
        cubins: Sequence[bytes],
        options: Sequence[str],
        used_names: Mapping[str, Iterable[str]],
    ) -> bytes:
        """Run nvlink. `used_names` maps options such as --kernels-used to the symbols to keep."""
        lines = (f"{option}={name}\n" for option, names in used_names.items() for name in names)
        inputs = {f"{index}.cubin": cubin for index, cubin in enumerate(cubins)}
        return self._run_program(inputs, options, "".join(lines))

    def _run_program(
        self, inputs: Mapping[str, bytes], options: Sequence[str], options_file: str = ""
    ) -> bytes:
        """Return the cubin that the program makes of `inputs`, which are keyed by file name.

        The options may come from an untrusted artifact, so paths in them are rejected.
        """
        name = self.program.name
        if unsafe_option := next(
            (option for option in (*options, options_file) if "/" in option or "\0" in option), None
        ):
            raise AssemblyError(f"the {name} option {unsafe_option!r} names a file")
        with tempfile.TemporaryDirectory(prefix=f"cudagate-{name}-") as work_directory:
            for file_name, content in inputs.items():
                Path(work_directory, file_name).write_bytes(content)
            argv = [str(self.program), *options, *inputs, "-o", "out.cubin"]
            if options_file:
                Path(work_directory, "options").write_text(options_file)
                argv.append("--options-file=options")
            try:
                result = subprocess.run(
                    argv,
                    cwd=work_directory,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=_TIMEOUT_SECONDS,
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise CannotCheckError(f"{name} {self.version} did not run: {error}") from None
            if result.returncode < 0:
                raise CannotCheckError(
                    f"{name} {self.version} was terminated by signal {-result.returncode}"
                )
            if result.returncode or not (cubin_path := Path(work_directory, "out.cubin")).exists():
                raise AssemblyError(
                    result.stderr.strip().partition("\n")[0] or f"{name} wrote no cubin"
                )
            return cubin_path.read_bytes()


def cache_assembler(program: Path, version: Version, name: str = "ptxas") -> None:
    """Store a build's ptxas or nvlink in the cache, where the tests of that build look first."""
    get_or_create_entry(
        _get_cache_entry(version, name),
        f"{name} {version}",
        lambda directory: link_or_copy(program.resolve(), directory / name),
    )


def find_assembler(version: Version, name: str = "ptxas") -> Assembler | None:
    """Return the ptxas or nvlink of a version such as 12.4.131, or of a release such as 12.4.

    Return None if it is neither cached nor published by NVIDIA. Raise CannotCheckError if the
    download fails.
    """
    entry = _get_cache_entry(version, name)
    for directory in (entry, *sorted(entry.parent.glob(f"{version}.*"))):
        if directory.is_dir():
            return Assembler(directory / name, Version.parse(directory.name))
    if version < (FIRST_PUBLISHED_PTXAS if name == "ptxas" else _FIRST_ON_CONDA_FORGE):
        return None
    if entry in _failed_fetches:
        raise _failed_fetches[entry]
    try:
        cache_assembler(_download_tool(version, name), version, name)
    except CannotCheckError as error:
        _failed_fetches[entry] = error
        raise
    return Assembler(entry / name, version)


def _get_cache_entry(version: Version, name: str) -> Path:
    return get_cache_directory("assemblers" if name == "ptxas" else "device-linkers") / str(version)


def _download_tool(version: Version, name: str) -> Path:
    version_spec = f"{version}.*" if len(version.parts) < 3 else str(version)
    wheel = "nvidia-cuda-nvcc" + (f"-cu{version.major}" if version.major < 13 else "")
    try:
        if program := next(
            get_unpacked_wheel(f"{wheel}=={version_spec}").rglob(f"bin/{name}"), None
        ):
            return program
        failure_reason = f"{wheel} {version_spec} has no {name}"
    except CannotCheckError as error:
        failure_reason = " ".join(error.cause.split())
    if version >= _FIRST_ON_CONDA_FORGE:
        with suppress(CannotCheckError):
            for package in search_packages(f"cuda-nvcc-tools {version_spec}"):
                return ensure_package_unpacked(package) / "bin" / name
        failure_reason += "; conda-forge's cuda-nvcc-tools does not provide it either"
    raise CannotCheckError(f"{name} {version} could not be fetched: {failure_reason}")


def assemble_machine_code(assembler: Assembler, ptx: bytes, options: Sequence[str]) -> MachineCode:
    """Return the machine code for `ptx`.

    Raise AssemblyError if ptxas rejects it, or CannotCheckError if ptxas cannot run.
    """
    cubin = get_or_assemble_cubin(
        assembler.version, ptx, options, lambda: assembler.assemble_ptx(ptx, options)
    )
    return MachineCode.from_cubin(cubin)


def get_or_assemble_cubin(
    ptxas_version: Version, ptx: bytes, options: Sequence[str], assemble: Callable[[], bytes]
) -> bytes:
    """Return the cached cubin for `ptx`, calling `assemble` on a cache miss.

    Builds also store their results here, since ptxas can take minutes.
    """
    key = hashlib.sha256(ascii((str(ptxas_version), tuple(options))).encode())
    for line in io.BytesIO(ptx.rstrip(b"\0")):
        # Ignore comments and indentation, which a fatbin strips from its PTX.
        if b'"' in line or b"/*" in line or b"*/" in line:
            tokens = [line.strip()]
        else:
            tokens = line.partition(b"//")[0].split()
        key.update(b" ".join(tokens) + b"\n" if tokens else b"")
    directory = get_or_create_entry(
        get_cache_directory("cubins") / key.hexdigest()[:32],
        "a run of ptxas",
        lambda staging_directory: (staging_directory / "cubin").write_bytes(assemble()),
    )
    return (directory / "cubin").read_bytes()
