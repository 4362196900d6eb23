from dataclasses import dataclass

import pytest

from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.mesh import training_mesh
from jaxrl.errors import InputError
from tests import helpers
from tests.models import tiny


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
        ({"mesh__expert": 2}, "mesh.expert=2 needs a mixture of experts"),
        ({"mesh__sequence": 3}, "mesh.sequence x mesh.tensor is 1 x -1 x 3 x 1"),
        ({"mesh__sequence": 8}, "mesh.sequence=8 does not divide.*num_attention_heads=4"),
        ({"mesh__sequence": 4, "mesh__tensor": 2}, "mesh.sequence=4 times mesh.tensor=2 does not"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        helpers.model(helpers.config(**settings), devices=8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh__expert": 3}, "mesh.expert=3 does not divide the model's 8 experts"),
        ({"mesh__expert": 8, "mesh__tensor": 2}, "mesh.expert x mesh.tensor is 1 x -1 x 8 x 2"),
    ],
)
def test_an_expert_axis_that_does_not_fit_is_refused_by_name(tmp_path, settings, message):
    config = helpers.config(**tiny.save_config("qwen3_moe", tmp_path), **settings)
    with pytest.raises(InputError, match=message):
        helpers.model(config, devices=8)


def test_a_sequence_axis_must_divide_the_heads_of_linear_attention_too(tmp_path):
    config = helpers.config(**tiny.save_config("qwen3_5", tmp_path), mesh__sequence=4)
    with pytest.raises(InputError, match=r"mesh\.sequence=4 does not.*linear_num_key_heads=2"):
        helpers.model(config, devices=8)


def test_the_expert_and_sequence_axes_split_experts_by_number_and_other_matrices_as_fsdp_does(
    tmp_path,
):
    settings = tiny.save_config("qwen3_moe", tmp_path)

    def shard_shapes(**mesh):
        params = helpers.model(helpers.config(**settings, **mesh), devices=8).abstract_params
        return {name: x.sharding.shard_shape(x.shape) for name, x in params.items()}

    assert shard_shapes(mesh__expert=4) == shard_shapes()
    assert shard_shapes(mesh__expert=2, mesh__sequence=4) == shard_shapes()
    assert shard_shapes(mesh__expert=4, mesh__tensor=2) == shard_shapes(mesh__tensor=2)
    assert shard_shapes(mesh__expert=8)["model.layers.1.mlp.experts.down_proj"] == (1, 32, 12)


def test_the_expert_axis_stays_within_a_slice(monkeypatch):
    @dataclass(frozen=True)
    class Chip:
        id: int
        slice_index: int
        platform: str = "tpu"
        device_kind: str = "stand-in"
        core_on_chip: int = 0

        @property
        def coords(self):
            return (self.id // 2 % 2, self.id // 4, 0)

    monkeypatch.setattr("jaxrl.distributed.mesh.Mesh", lambda grid, names: (grid, names))
    chips = [Chip(id=number, slice_index=number % 2) for number in range(8)]
    grid, names = training_mesh(MeshConfig(expert=2), chips)
    assert dict(zip(names, grid.shape, strict=True)) == {
        "data": 2,
        "fsdp": 2,
        "expert": 2,
        "tensor": 1,
    }
    assert [{chip.slice_index for chip in copy.flat} for copy in grid] == [{0}, {1}]
    with pytest.raises(InputError, match=r"mesh\.expert x mesh\.tensor is 2 x -1 x 8 x 1"):
        training_mesh(MeshConfig(expert=8), chips)
