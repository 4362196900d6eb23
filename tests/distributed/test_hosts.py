"""The host group, with threads for hosts, and once with real processes."""

import os
import random
import subprocess
import sys

import pytest

from jaxrl.distributed import hosts as hosts_module
from jaxrl.errors import InputError, Interrupted, SharedInputError, SharedRunError
from jaxrl.metrics.samples import sample_metrics
from tests import helpers
from tests.fakes import on_hosts
from tests.helpers import group, trajectory

SAMPLES = [trajectory(i, tokens=[3] * (100 + i), reward=i % 2) for i in range(8)]


def gathered(shards):
    return on_hosts(len(shards), lambda hosts: hosts.gather_by_index(shards[hosts.index], range(8)))


def layouts(count):
    yield [SAMPLES] + [[]] * (count - 1)
    yield [SAMPLES[shard::count] for shard in range(count)]  # shards without a correct sample
    for generator in map(random.Random, range(50)):
        shards = [[] for _ in range(count)]
        for sample in generator.sample(SAMPLES, 8):
            generator.choice(shards).append(sample)
        yield shards


@pytest.mark.parametrize("count", [1, 2, 4])
def test_rewards_stay_with_their_lengths_however_the_shards_hold_them(count):
    for shards in layouts(count):
        for by_index in gathered(shards):
            table = list(by_index.values())
            assert [len(r.tokens) for r in table if r.score.correct] == [101, 103, 105, 107]
            metrics = sample_metrics([group(table[:4]), group(table[4:])], lambda _: ["odd"])
            assert metrics["correct/length_mean"] == 104
            assert metrics["reward/pass@2"] == pytest.approx(5 / 6)


def test_a_lost_or_repeated_sample_is_an_error_on_every_host():
    for error in gathered([SAMPLES[:7], SAMPLES[:1]]):
        assert isinstance(error, RuntimeError)
        assert "missing [7], surplus [0]" in str(error)


def test_all_hosts_get_all_values_in_host_order_whatever_their_sizes():
    values = [None, b"\0" * 2**17, {"a": [1.5]}]
    assert on_hosts(3, lambda hosts: hosts.all_gather(values[hosts.index])) == [values] * 3


def test_each_sample_has_one_owner():
    owned = on_hosts(3, lambda hosts: [index for index in range(7) if hosts.owns(index)])
    assert owned == [[0, 3, 6], [1, 4], [2, 5]]


@pytest.mark.parametrize("size", [0, 2**15 - 100, 2**15, 2**16 + 1, 2**18, 2**20 + 3])
def test_only_the_leader_computes_a_broadcast_and_each_host_receives_it_once(monkeypatch, size):
    piece_bytes = 2**16
    monkeypatch.setattr(hosts_module, "_PIECE_BYTES", piece_bytes)
    data = random.Random(size).randbytes(size)
    callers = []

    def receive(hosts):
        def read():
            callers.append(hosts.index)
            return data

        return hosts.broadcast(read), hosts.received_bytes

    announcement_bytes = 4 * (4 + 2**16)
    for received, received_bytes in on_hosts(4, receive):
        assert received == data
        assert received_bytes <= announcement_bytes + size + piece_bytes
    assert callers == [0]


@pytest.mark.parametrize("value", [None, 7, True, b"bytes"])
def test_a_broadcast_value_is_not_taken_for_its_announcement(value):
    assert on_hosts(2, lambda hosts: hosts.broadcast(lambda: value)) == [value] * 2


def refuse():
    raise InputError("no such file")


def test_the_leaders_mistake_in_a_broadcast_is_raised_on_all_hosts():
    errors = on_hosts(3, lambda hosts: hosts.broadcast(refuse))
    assert [(type(e), str(e)) for e in errors] == [(SharedInputError, "no such file")] * 3


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("stage", range(4))
def test_one_hosts_mistake_ends_the_block_on_all_and_they_stay_in_step(failing, stage):
    def start(hosts):
        stages = [
            lambda: hosts.all_gather(1),
            lambda: hosts.broadcast(lambda: 2),
            lambda: hosts.broadcast(lambda: bytes(2**16)),
            lambda: None,
        ]
        if hosts.index == failing:
            stages[stage] = refuse
        try:
            with hosts.sync_errors():
                for communicate in stages:
                    communicate()
        except InputError as error:
            return hosts.all_gather(str(error))

    message = "On process 2: no such file" if failing else "no such file"
    assert on_hosts(3, start) == [[message] * 3] * 3


def test_a_failure_of_user_code_on_the_leader_is_raised_on_all_hosts():
    for error in on_hosts(2, lambda hosts: hosts.call_user_code("a.setting", lambda: 1 / 0)):
        assert isinstance(error, SharedRunError)
        assert str(error).startswith("a.setting failed.")
        assert "ZeroDivisionError" in str(error)


def test_a_signal_to_one_host_interrupts_all_once_it_may():
    def run(hosts):
        passed = []
        with hosts.catch_signals(may_interrupt=lambda: len(passed) != 1):
            try:
                for look in range(4):
                    hosts.check_interrupt()
                    passed.append(look)
                    if hosts.index == 1:
                        hosts.signal()
            except Interrupted:
                return passed

    assert on_hosts(3, run) == [[0, 1]] * 3


BROADCASTS = """
import random, sys
import jax
from jaxrl.distributed import hosts as module

jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
received = []

def counting(collective):
    def counted(array):
        result = collective(array)
        received.append(result.nbytes)
        return result
    return counted

for name in ("process_allgather", "broadcast_one_to_all"):
    setattr(module.multihost_utils, name, counting(getattr(module.multihost_utils, name)))

hosts = module.HostGroup()
for size in (module._SMALL_BYTES + 1, 3 * module._PIECE_BYTES - 1001):
    data = random.Random(size).randbytes(size)
    received.clear()
    is_whole = hosts.broadcast(lambda: data if hosts.is_leader else None) == data
    print("received", is_whole, size, sum(received), max(received))
"""


@pytest.mark.pod
def test_a_large_broadcast_reaches_each_real_process_once_and_whole():
    address = helpers.free_address()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", BROADCASTS, address, index],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in "01"
    ]
    try:
        results = helpers.finish_all(processes)
    finally:
        for process in processes:
            process.kill()
    for output, _ in results:
        lines = [line.split()[1:] for line in output.splitlines() if line.startswith("received")]
        assert [line[0] for line in lines] == ["True", "True"]
        for _, *numbers in lines:
            size, total_bytes, largest_bytes = map(int, numbers)
            assert size < total_bytes < size + 2**18
            assert largest_bytes <= hosts_module._PIECE_BYTES
