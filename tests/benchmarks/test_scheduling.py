"""The real scheduler on workloads of users' sizes, with the pools that H100s would have."""

import pytest

from benchmarks.scheduling import WORKLOADS, Simulation, planned_sizes

pytestmark = pytest.mark.usefixtures("gpu_compiler")


def simulate(name):
    workload = WORKLOADS[name]
    return Simulation(workload, *planned_sizes(workload)).run()


@pytest.mark.parametrize(
    ("name", "least_batch"),
    [
        ("0.6b", 400),
        pytest.param("8b", 450, marks=pytest.mark.slow),
        pytest.param("agent", 80, marks=pytest.mark.slow),
    ],
)
def test_the_batch_is_large_and_little_is_held_read_or_computed_in_vain(name, least_batch):
    counts = simulate(name)
    assert counts.live_while_waiting > 0
    assert counts.decode_batch >= least_batch
    assert 1 <= counts.held_over_live <= 1.2
    assert 1 <= counts.read_over_live <= 1.15
    assert counts.computed_twice < 0.05


def test_histories_that_fit_the_pool_are_not_computed_again():
    assert 1 <= simulate("agent-that-fits").prefilled_over_new <= 1.2
