"""Threads for a user's code, which may never return."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

GRACE_SECONDS = 2.0


class Threads(ThreadPoolExecutor):
    """An executor that starts a daemon thread for each call, so that none can block an exit.

    It is a `ThreadPoolExecutor` only because asyncio takes no other as a loop's default executor.
    """

    def __init__(self) -> None:
        super().__init__(1)
        self._started: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                result = function(*args, **kwargs)
            except BaseException as error:  # raised again by whoever waits for the future
                future.set_exception(error)
            else:
                future.set_result(result)

        thread = threading.Thread(target=work, name="agent", daemon=True)
        self._started.append(thread)
        thread.start()
        return future

    def join(self, deadline: float) -> None:
        """Wait for the threads, until `time.monotonic()` reaches `deadline` at the latest."""
        for thread in self._others():
            thread.join(max(0, deadline - time.monotonic()))

    def interrupt_soon(self) -> None:
        """Raise SystemExit in the threads that outlast a grace period, lest they slow the run.

        A thread notices only when it next runs Python code.
        """
        if self._others():
            timer = threading.Timer(GRACE_SECONDS, self._interrupt)
            timer.daemon = True
            timer.start()

    def _interrupt(self) -> None:
        for thread in self._others():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))

    def _others(self) -> list[threading.Thread]:
        """The threads that are alive, except the caller's."""
        current = threading.current_thread()
        return [thread for thread in self._started if thread.is_alive() and thread is not current]
