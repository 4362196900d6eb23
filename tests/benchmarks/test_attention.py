"""The real packer and the kernels' lists of tiles, on workloads of users' sizes."""

import pytest

from benchmarks.attention import DROPS_REPLIES, HOPPER_PASSES, WORKLOADS, computed_over_needed

pytestmark = pytest.mark.usefixtures("gpu_compiler")


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("0.6b", None),
        ("8b", 8),
        (DROPS_REPLIES, 2),
        *(pytest.param(name, 64, marks=pytest.mark.slow) for name in WORKLOADS if name != "0.6b"),
    ],
)
def test_hopper_computes_at_most_1_3_times_the_attention_that_is_needed(name, groups):
    ratios, _ = computed_over_needed(name, groups)
    for kernel in HOPPER_PASSES:
        assert 1 <= ratios[kernel] <= 1.3
    assert 1 <= ratios["TPU"] <= (3 if name == "0.6b" else 1.4)
