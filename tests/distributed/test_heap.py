import os
import platform
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

PROGRAM = """
from benchmarks.memory import read_field
from jaxrl.distributed.heap import release_freed_memory

blocks = [b"x" * 2**16 for _ in range(1024)]
kept = blocks[::64] + blocks[-1:]
del blocks
before = read_field("self/status", "RssAnon")
release_freed_memory()
print(before - read_field("self/status", "RssAnon"))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_memory_freed_between_live_blocks_goes_back_to_the_system():
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    released = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=ROOT, env=env)
    assert int(released) > 2**25


def test_a_large_model_on_a_cpu_releases_it_before_each_phase(train, monkeypatch):
    calls = []
    monkeypatch.setattr("jaxrl.models.model.release_freed_memory", lambda: calls.append(1))
    train("small")
    assert not calls
    monkeypatch.setattr("jaxrl.models.model._LARGE_PARAMETERS", 1)
    train("large", run__max_steps=2)
    assert len(calls) == 4
