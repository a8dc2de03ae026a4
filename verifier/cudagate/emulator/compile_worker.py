"""A process of the compile server. It receives connections on stdin, which is a socket.

A request is the cache directory, a NUL, a command, a NUL and a payload:

module ARCH DRIVER JIT   the payload is a fatbin, a cubin or PTX
symbol PTX CHECKS        the payload is the name of a kernel or variable
cubin_source             the payload is the inputs of a compiler, followed by its cubin
link ARCH                the payload is the inputs of the driver's linker
cpu_library              the payload is a name in cpu_libraries.py
captured_ptx RUN ARCH    the payload is a binary's path, a NUL and its fatbin
twin RUN                 the payload is a binary's path

The result goes to the cache, or to the directory RUN. The reply is empty, or else the reason why
there is no result.
"""

import gc
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.emulator.check_kinds import decode_checks
from cudagate.emulator.kernel_cache import KernelCache
from cudagate.emulator.machine import EmulatedMachine
from cudagate.emulator.records import compute_digest, decode_blobs
from cudagate.util.errors import CudagateError
from cudagate.util.files import write_atomically
lazy from cudagate.emulator.capture_requests import serve_ptx_request, serve_twin_request
lazy from cudagate.emulator.cpu_libraries import link_cpu_library
lazy from cudagate.emulator.link_inputs import build_link_record, save_cubin_inputs
lazy from cudagate.emulator.module_records import DeviceModule


def handle_request(request: bytes) -> None:
    directory, command, payload = request.split(b"\0", 2)
    cache = KernelCache(Path(os.fsdecode(directory)))
    match command.decode().split():
        case ["module", arch, driver, jit]:
            machine, force_jit = EmulatedMachine(Arch(int(arch)), Version.parse(driver)), jit == "1"
            record = DeviceModule(payload).build_record(machine, force_jit=force_jit)
            path = cache.get_module_path(compute_digest(payload), machine, force_jit=force_jit)
            cache.store_module_record(path, record)
        case ["symbol", ptx_digest, mask]:
            cache.ensure_symbol(ptx_digest, payload.decode(), decode_checks(int(mask)))
        case ["cubin_source"]:
            *inputs, cubin = decode_blobs(payload)
            save_cubin_inputs(cubin, inputs)
        case ["link", arch]:
            path = cache.directory / "links" / f"{compute_digest(payload)}-{arch}"
            write_atomically(path, build_link_record(decode_blobs(payload), Arch(int(arch))))
        case ["cpu_library"]:
            link_cpu_library(payload.decode(), cache.directory)
        case ["captured_ptx", run_directory, arch]:
            binary, _, content = payload.partition(b"\0")
            serve_ptx_request(
                Path(run_directory), Arch(int(arch)), Path(os.fsdecode(binary)), content
            )
        case ["twin", run_directory]:
            serve_twin_request(Path(run_directory), Path(os.fsdecode(payload)))
        case _:
            raise ValueError(f"unknown command {command!r}")


def serve_connection(connection: socket.socket) -> None:
    try:
        with connection.makefile("rb") as stream:
            handle_request(stream.read())
    except Exception as error:  # the program under test reports it as unsupported
        cause = error.cause if isinstance(error, CudagateError) else repr(error)
        with suppress(OSError):
            reply = f"cudagate failed to compile this code: {cause}"
            connection.sendall(reply.encode(errors="replace"))


def main() -> None:
    gc.set_threshold(100_000)  # the default rescans the IR of a large kernel too often
    with socket.socket(fileno=sys.stdin.fileno()) as channel, suppress(ConnectionError):
        while descriptors := socket.recv_fds(channel, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                serve_connection(connection)
                channel.sendall(b"\0")


if __name__ == "__main__":
    main()
