"""Threads for a user's code, which may never return."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

GRACE_SECONDS = 2.0


class Threads(ThreadPoolExecutor):
    """One for each call. Unlike a pool's, they do not keep the process from exiting.

    asyncio takes no other kind of class as a loop's default executor.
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

        self._started.append(thread := threading.Thread(target=work, name="agent", daemon=True))
        thread.start()
        return future

    def join(self, deadline: float) -> None:
        for thread in self._others():
            thread.join(max(0, deadline - time.monotonic()))

    def interrupt_soon(self) -> None:
        """End those that still run Python code after a while, or they would slow all else."""
        if self._others():
            timer = threading.Timer(GRACE_SECONDS, self._interrupt)
            timer.daemon = True
            timer.start()

    def _interrupt(self) -> None:
        for thread in self._others():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))

    def _others(self) -> list[threading.Thread]:
        return [t for t in self._started if t.is_alive() and t is not threading.current_thread()]
