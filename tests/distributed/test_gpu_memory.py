import os
import subprocess
import sys
from unittest import mock

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jaxrl.distributed.gpu_memory import gpu_memory_share, raise_gpu_memory_share
from jaxrl.errors import InputError

NAMES = ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"]

# Prints the share that JAX would give a GPU at the moment when it first starts a backend.
WATCH_THE_START = """
import os
from jax._src import xla_bridge
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

def report():
    print(generate_pjrt_gpu_plugin_options().get("memory_fraction"), flush=True)
    os._exit(0)

xla_bridge.backends = report
"""


@pytest.fixture(autouse=True)
def _no_share_is_set():
    with mock.patch.dict(os.environ):
        for name in NAMES:
            os.environ.pop(name, None)
        yield


@pytest.mark.parametrize(
    ("variables", "share"),
    [({}, 0.9), ({NAMES[0]: "0.5"}, 0.5), ({NAMES[1]: ".6"}, 0.6), ({NAMES[1]: ""}, 0.9)],
)
def test_jax_and_a_plan_take_the_users_share_or_else_90_percent(variables, share):
    os.environ.update(variables)
    assert gpu_memory_share() == share
    raise_gpu_memory_share()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == share


@pytest.mark.parametrize("text", ["most", "0", "90", "nan"])
def test_a_share_that_is_no_fraction_is_refused(text):
    os.environ[NAMES[1]] = text
    with pytest.raises(InputError, match=f"{NAMES[1]}={text} must be"):
        gpu_memory_share()


def test_both_names_together_are_refused_as_jax_refuses_them():
    os.environ.update(dict.fromkeys(NAMES, "0.5"))
    with pytest.raises(ValueError, match="specified together"):
        generate_pjrt_gpu_plugin_options()
    with pytest.raises(InputError, match="unset one"):
        gpu_memory_share()


@pytest.mark.parametrize(
    "entry",
    ["from jaxrl.cli.main import main; main()", "import jaxrl; jaxrl.train({}, 'run')"],
    ids=["command", "function"],
)
def test_the_share_is_raised_before_the_backend_starts(entry, tmp_path):
    command = [sys.executable, "-c", WATCH_THE_START + entry, "train", "--workdir=run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.stdout == "0.9\n", result.stderr
