"""An update's shape follows the samples that it has, and not `rollout.max_new_tokens`."""

import dataclasses
import functools
import json
import logging
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl.algorithms.minibatch import split_minibatches
from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.backends import choose_kernels
from jaxrl.kernels.shapes import Heads, KernelShapes
from jaxrl.storage.paths import locate
from jaxrl.trainer.memory import fitting_tokens
from jaxrl.trainer.passes import PackedSequences
from jaxrl.trainer.sequence import TrainSequence, check_sequences
from jaxrl.trainer.sizes import BatchDemand, BatchSizer
from jaxrl.types import Turn, shared_length
from tests import helpers
from tests.models import tiny
from tests.trainer import support

PROMPT = [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.fixture
def make(tmp_path):
    """A trainer and an algorithm, for the tiny model with a long context."""
    model = shutil.copytree(locate("example:reverse"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 32768}

    def make(cap, architecture=None, prompt=None, **settings):
        (model / "config.json").write_text(json.dumps(config | (architecture or {})))
        prompt = prompt or len(PROMPT) * ("rollout__agent" not in settings)  # An agent has none.
        return support.engine(prompt, model__path=model, rollout__max_new_tokens=cap, **settings)

    return make


def answer(length, advantage=1.0):
    tokens = np.random.default_rng(length).integers(14, size=length)
    return helpers.trajectory(tokens=tokens, advantage=advantage)


def sequences_of(*samples):
    groups = [helpers.group(samples, PROMPT)]
    (minibatch,) = split_minibatches(groups, helpers.config(), version=0, keep_all=False)
    return minibatch.sequences


def shape_of(trainer, *samples):
    sequences = check_sequences(trainer.model, sequences_of(*samples))
    shape = PackedSequences(trainer.model, sequences, trainer.sizer).shape
    return shape.rows_per_shard, shape.row_tokens


@pytest.mark.parametrize(
    ("length", "limit"), [(3, 256), (256, 256), (257, 1024), (1025, 4096), (4097, 16384)]
)
def test_a_large_cap_gives_the_shape_of_the_smallest_limit_that_holds_the_answers(
    make, length, limit
):
    sizes = make(limit)[0].sizer.expected_shapes[-1]
    shape = shape_of(make(16384)[0], answer(2), answer(length))
    assert shape == (sizes.rows_per_shard, sizes.row_tokens)


def test_a_long_answer_that_is_not_trained_on_widens_nothing(make):
    trainer, _ = make(16384)
    assert shape_of(trainer, answer(2), answer(5000, advantage=0.0)) == (1, 1024)


@pytest.mark.parametrize(("observed", "row_tokens"), [(10, 1024), (2000, 4096)])
def test_an_episodes_shape_counts_what_the_model_read_too(make, observed, row_tokens):
    trainer, _ = make(8, rollout__max_context_tokens=16384, **helpers.agent("lonely"))
    turns = Turn(PROMPT, [3]), Turn([*PROMPT, 3, *[5] * observed], [4])
    episode = dataclasses.replace(helpers.trajectory(tokens=[3, 4], advantage=1.0), turns=turns)
    assert shape_of(trainer, episode) == (1, row_tokens)


def dropping_episode(random, turn_count):
    """Each turn reads the earlier results, but none of the earlier replies."""
    history = PROMPT
    turns = []
    for _ in range(turn_count):
        turns.append(Turn(history, random.integers(7, size=16).tolist()))
        history = history + random.integers(7, 14, size=24).tolist()
    tokens = [token for turn in turns for token in turn.tokens]
    return dataclasses.replace(helpers.trajectory(tokens=tokens, advantage=1.0), turns=tuple(turns))


@pytest.mark.parametrize("turn_count", [4, 10, 25, 40, 100])
def test_rows_widen_until_a_rewritten_history_is_hardly_repeated(make, turn_count):
    context = 24 * turn_count + 32
    trainer, _ = make(16, rollout__max_context_tokens=context, **helpers.agent("lonely"))
    random = np.random.default_rng(0)
    episodes = [dropping_episode(random, turn_count) for _ in range(4)]
    sequences = check_sequences(trainer.model, sequences_of(*episodes))
    packed = PackedSequences(trainer.model, sequences, trainer.sizer)
    read = [turn.sequence[:-1] for episode in episodes for turn in episode.turns]
    read.sort()
    distinct = sum(len(b) - shared_length(a, b) for a, b in zip([[], *read], read, strict=False))
    assert distinct <= packed.positions <= 1.2 * distinct
    assert packed.shape.tokens <= trainer.sizer.expected_shapes[-1].tokens


@pytest.mark.parametrize(("devices", "copies"), [(1, 1), (8, 4)])
def test_a_system_prompt_is_computed_once_unless_devices_would_be_idle(make, devices, copies):
    trainer, _ = make(8, prompt=300, devices=devices, rollout__prompts_per_step=8)
    system = [5] * 298
    sequences = [
        TrainSequence([*system, group, 1], [sample] * 8)
        for group in range(8)
        for sample in range(4)
    ]
    packed = PackedSequences(
        trainer.model, check_sequences(trainer.model, sequences), trainer.sizer
    )
    assert packed.positions == copies * 298 + 8 * 2 + 7 * len(sequences)


def test_no_shape_has_more_tokens_than_the_largest(make):
    trainer, _ = make(
        2000, optimizer__micro_batch_tokens_per_shard=4000, rollout__prompts_per_step=64
    )
    sizes = trainer.sizer.expected_shapes[-1]
    assert (sizes.rows_per_shard, sizes.row_tokens) == (1, 2048)
    assert shape_of(trainer, answer(3)) == (1, 2048)  # the budget alone would hold 3,072


def test_the_gradient_is_the_same_in_a_small_shape_and_in_the_largest(make):
    architecture = {"model_type": "mistral", "sliding_window": 100}  # it cuts the first answer
    trainer, algorithm = make(1200, architecture, algorithm__kl_weight=0.3)
    other_params = support.random_params(trainer.model, seed=1)
    sequences = sequences_of(answer(200), answer(30, advantage=-1.0))

    def gradient():
        reference = trainer.forward(sequences, params=other_params)
        for sequence, logprobs in zip(sequences, reference, strict=True):
            sequence.fields["ref_logprobs"] = logprobs
        trainer.forward_backward(sequences, algorithm.loss)
        return support.take_gradient(trainer)

    with support.watching_updates(trainer) as updates:
        small = gradient()
        del trainer.sizer.expected_shapes[:-1]
        large = gradient()
    assert [update.batch_shapes[0][1] for update in updates] == [1024, 1216]
    support.assert_same_gradient(small, large)


def test_the_shape_that_is_compiled_ahead_is_that_of_short_answers(make, caplog):
    trainer, algorithm = make(16384)
    with caplog.at_level(logging.DEBUG, logger="jax._src"):  # in any thread
        trainer.compile_in_background(algorithm.loss)
        trainer.wait_for_compilation()
        assert "compilation of jit(_accumulate)" in caplog.text
        caplog.clear()
        trainer.forward_backward(sequences_of(answer(3)), algorithm.loss)
    assert "compilation of jit(_accumulate)" not in caplog.text


@pytest.mark.parametrize(
    ("name", "larger"),
    [("qwen3_moe", {"num_experts_per_tok": 8}), ("qwen3_5", {"linear_num_value_heads": 64})],
)
def test_more_routes_or_more_states_leave_room_for_fewer_tokens(tmp_path, name, larger):
    def tokens(**changes):
        model = helpers.model(helpers.config(**tiny.save_config(name, tmp_path, **changes)))
        return fitting_tokens(model, row_tokens=128)

    assert tokens(**larger) < 0.7 * tokens()


def test_flops_count_the_active_experts_and_the_recurrence(tmp_path):
    def flops(name, **changes):
        model = helpers.model(helpers.config(**tiny.save_config(name, tmp_path, **changes)))
        return model.network.forward_flops(tokens=1, targets=0)

    embed = 32
    routers = 2 * 56 * embed
    assert flops("qwen3_moe", num_experts=64) - flops("qwen3_moe") == 2 * routers
    expert = 3 * 12 * embed
    assert flops("qwen3_moe", num_experts_per_tok=3) - flops("qwen3_moe") == 2 * 2 * expert
    # One more number in a key: a query and a key for two heads, and a row of four states.
    weights = 2 * 2 * (embed + 4)
    recurrence = 3 * 4 * 6
    assert flops("qwen3_5", linear_key_head_dim=9) - flops("qwen3_5") == 2 * (weights + recurrence)


@pytest.mark.parametrize("dim", [128, 512])
def test_rows_are_not_widened_beyond_what_a_tpus_kernel_takes(make, monkeypatch, dim):
    model = make(8)[0].model
    shapes = KernelShapes("bfloat16", (Heads(query_group=1, dim=dim),))
    model.kernels = choose_kernels(SimpleNamespace(platform="tpu"), shapes)
    monkeypatch.setattr("jaxrl.trainer.sizes.platform", lambda _: "tpu")
    monkeypatch.setattr("jaxrl.trainer.sizes.fitting_tokens", lambda *_: 2**30)
    demand = BatchDemand(
        groups=8,
        group_size=8,
        usual_prompt_tokens=1000,
        longest_prompt_tokens=1000,
        response_tokens=64_000,
        branches=True,
    )
    row = BatchSizer(model, demand, budget=None).expected_shapes[-1].row_tokens
    assert row > 2 * demand.longest_positions
    heads = jax.ShapeDtypeStruct((1, row, 1, dim), "bfloat16")
    numbers = jax.ShapeDtypeStruct((1, row), "int32")
    attend = functools.partial(model.kernels.packed_attention, options=AttentionOptions())
    output = jax.eval_shape(attend, heads, heads, heads, TreeMask(numbers, numbers))
    assert output.shape == heads.shape
