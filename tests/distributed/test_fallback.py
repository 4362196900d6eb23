from unittest import mock

import pytest
from jax._src import hardware_utils

import jaxrl
from jaxrl.distributed import fallback


@pytest.fixture
def machine(monkeypatch):
    def machine(gpu=False, tpu_chips=0, platforms=None, visible_gpus="0"):
        monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: gpu)
        monkeypatch.setattr(
            hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (tpu_chips, None)
        )
        monkeypatch.setattr(fallback, "jax", mock.Mock(**{"config.jax_platforms": platforms}))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)

    return machine


@pytest.mark.parametrize(
    ("hardware", "remedy"), [({"gpu": True}, "580.*`cuda12`"), ({"tpu_chips": 4}, "`tpu` extra")]
)
def test_an_accelerator_that_is_not_used_is_warned_of(machine, hardware, remedy):
    machine(**hardware)
    with pytest.warns(UserWarning, match=f"(?s)fallen back to the CPU.*{remedy}"):
        jaxrl.load_model("example:reverse", random_weights=True)


@pytest.mark.parametrize(
    "hardware", [{}, {"gpu": True, "platforms": "cpu"}, {"gpu": True, "visible_gpus": ""}]
)
def test_a_cpu_that_was_chosen_or_is_all_there_is_needs_no_warning(machine, hardware):
    machine(**hardware)
    assert fallback.cpu_fallback_warning() is None
