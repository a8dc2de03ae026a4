"""The compile server, which the driver library asks for whatever its cache lacks.

Threads of this process accept connections, and pass each to a process of compile_worker.py. Workers
start on demand and are reused. They exit with the server, or when this process is killed.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PEER_CREDENTIALS = struct.Struct("iII")  # process, user and group ID


class _Worker:
    def __init__(self) -> None:
        self._channel, worker_channel = socket.socketpair()
        import_paths = (
            str(Path(__file__).parents[2]),
            *map(os.path.abspath, filter(None, sys.path)),
        )
        with worker_channel:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cudagate.emulator.compile_worker"],
                stdin=worker_channel.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(import_paths))},
                start_new_session=True,  # Ctrl-C is for the program under test
            )

    def serve_connection(self, connection: socket.socket) -> bool:
        """Wait until the worker has served `connection`. Return False if it exited instead."""
        try:
            socket.send_fds(self._channel, [b"\0"], [connection.fileno()])
            return bool(self._channel.recv(1))
        except OSError:
            return False

    def stop(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with a linker that it may be running
        self._process.wait()
        self._channel.close()


class CompileServer:
    """Listens on an abstract Unix socket called `name`, for processes of the same user."""

    def __init__(self) -> None:
        self.name = f"cudagate-{os.urandom(12).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)
        self._lock = threading.Lock()
        self._free_slots = threading.Semaphore(os.process_cpu_count() or 1)
        self._workers: set[_Worker] = set()
        self._idle_workers: list[_Worker] = []
        self._is_closed = False
        self._acceptor = threading.Thread(target=self._accept_connections, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            workers, self._workers = self._workers, set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for worker in workers:
            worker.stop()

    def _accept_connections(self) -> None:
        with suppress(OSError):  # raised by `close`
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._dispatch, args=(connection,), daemon=True).start()

    def _dispatch(self, connection: socket.socket) -> None:
        with connection, self._free_slots, suppress(OSError):
            size = _PEER_CREDENTIALS.size
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, size)
            with self._lock:
                if self._is_closed or _PEER_CREDENTIALS.unpack(credentials)[1] != os.geteuid():
                    return
                worker = self._idle_workers.pop() if self._idle_workers else _Worker()
                self._workers.add(worker)
            is_running = worker.serve_connection(connection)
            with self._lock:
                if is_running:
                    self._idle_workers.append(worker)
                elif worker in self._workers:
                    self._workers.remove(worker)
                    worker.stop()
            # A process that forked meanwhile has a copy of the socket, so closing it is not enough.
            connection.shutdown(socket.SHUT_RDWR)


_shared_server: CompileServer | None = None
_user_count = 0
_sharing_lock = threading.Lock()


@contextmanager
def use_compile_server() -> Iterator[str]:
    """Yield the name of a server that all concurrent users in this process share."""
    global _shared_server, _user_count
    with _sharing_lock:
        server = _shared_server = _shared_server or CompileServer()
        _user_count += 1
    try:
        yield server.name
    finally:
        with _sharing_lock:
            _user_count -= 1
            if not _user_count:
                _shared_server = None
                server.close()
