import pytest

from jaxrl.errors import InputError
from tests import helpers


@pytest.mark.parametrize(
    ("settings", "shape"),
    [({}, (1, 8, 1)), ({"mesh__tensor": 2}, (1, 4, 2)), ({"mesh__data": -1}, (8, 1, 1))],
)
def test_one_axis_takes_the_rest(settings, shape):
    assert helpers.model(helpers.config(**settings), devices=8).mesh.devices.shape == shape


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh__data": 3}, "does not fit the 8 device"),
        ({"mesh__fsdp": 2}, "does not fit the 8 device"),
        ({"mesh__tensor": 8}, "mesh.tensor=8 does not divide.*num_attention_heads=4"),
        ({"mesh__sampler_tensor": 8}, "mesh.sampler_tensor=8 does not divide"),
        ({"mesh__sampler_tensor": 3}, "mesh.sampler_tensor=3 must divide"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        helpers.model(helpers.config(**settings), devices=8)
