"""The comparison of kernels with the reference when a run starts."""

import dataclasses
from types import SimpleNamespace

import jax
import pytest

from jaxrl.kernels.backends import Kernels, PagedKernel, choose_kernels
from jaxrl.kernels.checks import Heads, find_faults
from jaxrl.kernels.xla.paged import looped_attention
from tests import helpers

HEADS = Heads(query_group=2, dim=8, dtype="float32", has_window=True, soft_cap=None)
RIGHT = choose_kernels(SimpleNamespace(platform="cpu"), "float32", 8, False)


def ignores_the_window(q, cache, runs, cap):
    return looped_attention(q, cache, runs._replace(first=None), cap)


def gives_nan(q, cache, runs, cap):
    return looped_attention(q, cache * float("nan"), runs, cap)


def does_not_compile(*_):
    raise RuntimeError("too much shared memory\nand a long listing")


def with_paged(**changes):
    return Kernels(paged=dataclasses.replace(RIGHT.paged, **changes))


@pytest.mark.parametrize(
    ("kernels", "use", "fault"),
    [
        (with_paged(decode=ignores_the_window), "sampling", "differs from the reference"),
        (with_paged(extend=gives_nan), "sampling", "differs from the reference by nan"),
        (with_paged(extend=does_not_compile), "sampling", "RuntimeError: too much shared memory"),
        (
            Kernels(
                "no dk", lambda q, k, *x: RIGHT.packed_attention(q, jax.lax.stop_gradient(k), *x)
            ),
            "training",
            "differs from the reference",
        ),
    ],
)
def test_a_wrong_kernel_is_found(kernels, use, fault):
    faults = find_faults(kernels, HEADS)
    assert list(faults) == [use]
    assert fault in faults[use]


def test_right_kernels_pass():
    assert find_faults(RIGHT, HEADS) == {}


def test_a_run_warns_and_goes_on_with_the_reference(train, monkeypatch, capsys):
    expected = train("right")
    monkeypatch.setattr("jaxrl.models.model.platform", lambda _: "gpu")
    monkeypatch.setattr(
        "jaxrl.models.model.choose_kernels", lambda *_: with_paged(decode=gives_nan)
    )
    run = train("replaced")
    assert "warning: the blocks kernel for sampling differs" in capsys.readouterr().err
    assert "XLA for sampling" in (run.path / "config.json").read_text()
    helpers.assert_same_to_rounding(run, expected)


def test_a_fault_on_another_host_replaces_the_kernel_here(monkeypatch):
    model = helpers.model(helpers.config())
    monkeypatch.setattr("jaxrl.models.model.platform", lambda _: "tpu")
    monkeypatch.setattr("jaxrl.models.model.find_faults", lambda *_: {})
    monkeypatch.setattr(model.hosts, "all_gather", lambda own: [own, {"sampling": "fails"}])
    warnings = []
    model.check_kernels(warnings.append)
    assert (model.kernels.packed_name, model.kernels.paged) == ("tiles", PagedKernel())
    assert len(warnings) == 1
