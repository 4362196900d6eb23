import os
import socket

import pytest

pytest.register_assert_rewrite("tests.libraries.tiny_calls")

# Before any of the libraries loads, since some read these only once.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """Refuse a connection to another machine, and fail even if the library hides the error."""
    refused = []
    connect = socket.socket.connect
    getaddrinfo = socket.getaddrinfo

    def check(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            refused.append(host)
            raise OSError(f"The tests use only loopback, and not {host}.")

    def checked_connect(self, address):
        if self.family != socket.AF_UNIX:
            check(address[0])
        return connect(self, address)

    def checked_getaddrinfo(host, *arguments, **keywords):
        check(host)
        return getaddrinfo(host, *arguments, **keywords)

    monkeypatch.setattr(socket.socket, "connect", checked_connect)
    monkeypatch.setattr(socket, "getaddrinfo", checked_getaddrinfo)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield
    assert refused == []
