"""Forwards this process's signals to the command that it runs in the foreground."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
STOP_SIGNALS = (*_TERMINAL_SIGNALS, signal.SIGTERM, signal.SIGHUP)
_FORWARDED_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def forward_signals(send_signal: Callable[[int], None]) -> Iterator[set[int]]:
    """Leave it to the command how to react to a signal. Yield the signals that were received."""
    received_signals: set[int] = set()

    def forward_signal(number: int, _frame: FrameType | None) -> None:
        received_signals.add(number)
        # A terminal signals the whole foreground process group, which includes the command.
        if number not in _TERMINAL_SIGNALS or not _is_in_foreground():
            send_signal(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, forward_signal)
        for number in (_FORWARDED_SIGNALS if is_main_thread else ())
    }
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
