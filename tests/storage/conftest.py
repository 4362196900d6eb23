from unittest import mock

import pytest


@pytest.fixture
def no_backoff(storage, monkeypatch):
    """gcsfs retries at once, where it would wait half a minute in all."""
    monkeypatch.setattr("gcsfs.retry.asyncio", mock.Mock(sleep=mock.AsyncMock()))
