import pytest

import jaxrl
from tests.trainer import support


@pytest.fixture(scope="module")
def model(shared_programs):
    return support.load()


@pytest.fixture
def trainer(model):
    return jaxrl.Trainer(model, learning_rate=1e-2)


@pytest.fixture
def sampler(model):
    return jaxrl.Sampler(model, max_context_tokens=16)
