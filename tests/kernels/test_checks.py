"""The comparison of kernels with the reference when a run starts."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxrl.kernels.backends import Kernels, PackedKernel, PagedKernel, choose_kernels
from jaxrl.kernels.checks import find_faults, without_faulty
from jaxrl.kernels.shapes import ExpertShape, Heads, KernelShapes
from jaxrl.kernels.xla.experts import xla_experts
from jaxrl.kernels.xla.paged import looped_attention
from tests import helpers
from tests.models import tiny

SHAPES = KernelShapes(
    dtype="float32",
    heads=(Heads(query_group=2, dim=8, has_window=True),),
    experts=ExpertShape(embed=8, size=4),
)
RIGHT = choose_kernels(SimpleNamespace(platform="cpu"), SHAPES)


def ignores_the_window(q, cache, runs, cap):
    return looped_attention(q, cache, runs._replace(first=None), cap)


def gives_nan(q, cache, runs, cap):
    return looped_attention(q, cache * float("nan"), runs, cap)


def leaks_deep_branches(q, k, v, mask, options):
    """Deep branches stay visible to the rest of their tree."""
    deep = (mask.positions > q.shape[1] // 4) & (mask.subtree_end > 0)
    ends = jnp.where(deep, jax.lax.cummax(mask.subtree_end, axis=1), mask.subtree_end)
    return Kernels().packed_attention(q, k, v, mask._replace(subtree_end=ends), options)


def gives_nan_for_padding(q, k, v, mask, options):
    output = Kernels().packed_attention(q, k, v, mask, options)
    return jnp.where(mask.subtree_end[..., None, None] > 0, output, jnp.nan)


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
        (Kernels("leaky", leaks_deep_branches), "training", "differs from the reference"),
        (Kernels("nan", gives_nan_for_padding), "training", "differs from the reference by nan"),
    ],
)
def test_a_wrong_kernel_is_found(kernels, use, fault):
    faults = find_faults(kernels, SHAPES)
    assert list(faults) == [use]
    assert fault in faults[use]


def test_experts_with_a_wrong_gradient_are_replaced_and_attention_is_kept():
    def frozen_down(inputs):
        return RIGHT.experts(inputs._replace(down=jax.lax.stop_gradient(inputs.down)))

    kernels = dataclasses.replace(RIGHT, experts=frozen_down)
    faults = find_faults(kernels, SHAPES._replace(heads=()))
    warnings = []
    kernels = without_faulty(kernels, SHAPES, faults, warnings.append)
    assert [warning[:36] for warning in warnings] == ["the loops kernel for experts differs"]
    assert str(kernels) == "tiles for training, blocks for sampling; experts by XLA"
    assert kernels.experts is xla_experts


def test_each_head_size_of_a_model_is_checked_and_falls_back_by_itself(monkeypatch, tmp_path):
    dims = []

    def narrow_heads_only(q, *others):
        dims.append(q.shape[-1])
        return Kernels().packed_attention(q, *others) if q.shape[-1] == 8 else does_not_compile()

    model = helpers.model(helpers.config(**tiny.save_config("gemma4", tmp_path)))
    model.kernels = Kernels("narrow", narrow_heads_only)
    monkeypatch.setattr("jaxrl.models.model.platform", lambda _: "gpu")
    for expected in (["the narrow kernel for training with heads of 16 fails"], []):
        warnings = []
        dims.clear()
        model.check_kernels(warnings.append)
        assert [warning.partition(" with Runtime")[0] for warning in warnings] == expected
        assert model.kernels.packed_name == "narrow (XLA for heads of 16)"
    assert set(dims) == {8}


def test_each_next_best_kernel_is_checked_too_and_in_rows_of_each_length(monkeypatch):
    def short_rows_only(q, *others):
        return Kernels().packed_attention(q, *others) if q.shape[1] == 100 else does_not_compile()

    model = helpers.model(helpers.config())
    shapes = model._kernel_shapes
    attends = {"best": short_rows_only, "second": does_not_compile, "third": RIGHT.packed_attention}
    ranked = [PackedKernel(*named, frozenset(shapes.head_dims)) for named in attends.items()]
    model.kernels = Kernels(checked_row_tokens=(100, 200)).with_training(ranked, shapes)
    monkeypatch.setattr("jaxrl.models.model.platform", lambda _: "gpu")
    warnings = []
    model.check_kernels(warnings.append)
    failure = "kernel for training fails with RuntimeError: too much shared memory"
    assert warnings == [
        f"the best {failure}; using second, which is slower",
        f"the second {failure}; using third, which is slower",
    ]
    assert model.kernels.packed_name == "third"


def test_right_kernels_pass():
    assert find_faults(RIGHT, SHAPES) == {}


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
