import pytest

from tests import hub_stand_in


@pytest.fixture
def hub():
    with hub_stand_in.running() as hub:
        yield hub
