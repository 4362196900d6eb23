import contextlib
import functools
import io
import threading

import pytest
from rich.live import Live

from jaxrl.metrics.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def frame(monkeypatch):
    """Reports a compilation to a display that never redraws by the clock; gives what is drawn."""
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("jaxrl.metrics.progress.Live", functools.partial(Live, auto_refresh=False))
    with contextlib.redirect_stderr(terminal):
        progress = Progress(enabled=True)

    def frame(program):
        before = len(terminal.getvalue())
        with contextlib.redirect_stderr(terminal):
            progress.compiling(program)
        return terminal.getvalue()[before:]

    yield frame
    progress.close()


def test_a_compilation_is_shown_however_soon_it_ends(frame):
    assert "compiling the gradient" in frame("jit(accumulate)")
    frame(None)
    after = frame("jit(decode)")
    assert "compiling the decoding loop" in after
    assert "gradient" not in after


def test_another_thread_does_not_end_a_compilation(frame):
    frame("jit(accumulate)")
    drawn = []
    other = threading.Thread(target=lambda: drawn.extend(map(frame, [None, "jit(extend)"])))
    other.start()
    other.join()
    assert "compiling the gradient, compiling the prefill" in drawn[-1]
