"""Turn SIGTERM and SIGINT into a stop that all hosts make at the same point."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from jaxrl.distributed.processes import anywhere
from jaxrl.errors import Interrupted


class StopRequest:
    def __init__(self) -> None:
        self._signalled = False

    def check(self) -> None:
        """Raise `Interrupted` on all hosts if any was signalled. All must call this together."""
        if anywhere(self._signalled):
            raise Interrupted

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can handle signals; in another, the caller's handlers stay."""

        def note(*_: Any) -> None:
            self._signalled = True

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, old in previous.items():
                signal.signal(number, signal.SIG_DFL if old is None else old)
