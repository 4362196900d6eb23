import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from tests import helpers


@pytest.mark.slow
def test_every_check_of_make_test_gpu_runs_at_toy_size():
    process = subprocess.run(
        ["make", "test-gpu", f"PYTHON={sys.executable}", "GPU_CHECK_FLAGS=--toy"],
        cwd=helpers.ROOT,
        env=os.environ | helpers.cache_variables() | {"JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count(" passed in ") == 5
    for figure in ("Decode, % of bandwidth", "Update MFU, %", "bit for bit", "agree with"):
        assert figure in process.stdout


def test_without_a_gpu_it_fails(capsys):
    assert gpu_check.main(["--only_kernels"]) == 1
    assert "finds no GPU" in capsys.readouterr().out


def test_a_run_that_fell_back_to_the_reference_fails_its_check(tmp_path):
    with pytest.raises(gpu_check.CheckFailed, match="using plain XLA"):
        gpu_check.run("-c", "print('using plain XLA')", env={}, log=tmp_path / "log")
