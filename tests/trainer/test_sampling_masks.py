"""Training within sampling masks, against the truncated policy of an independent model."""

from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.errors import InputError
from jaxrl.sampling_masks import SamplingMasks
from jaxrl.trainer.sizes import BatchDemand, BatchSizer
from tests import helpers, truncated
from tests.models import tiny
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

PROMPT = [1, 3, 4]
STOP = 2
LENGTH = 3
TEMPERATURE = 0.8
DRAWS = 1024
MOST_RESPONSES = 64


def with_noisy_params(model):
    params = tiny.noisy_params(model)
    model.load_params = lambda names: {name: model.place(params)[name] for name in names}
    return params


def loss(outputs, fields):
    return -outputs.logprobs * fields["advantage"]


def reward(tokens):
    return sum(token % 3 for token in tokens) - 1.0


@pytest.fixture(scope="module")
def engine(shared_programs):
    model = support.load()
    params = with_noisy_params(model)
    sizes = {"usual_prompt_tokens": 3, "longest_prompt_tokens": 3, "response_tokens": LENGTH}
    demand = BatchDemand(groups=1, group_size=MOST_RESPONSES, **sizes)
    trainer = jaxrl.Trainer(model, temperature=TEMPERATURE, demand=demand)
    sampler = jaxrl.Sampler(model, max_context_tokens=16, slots_per_replica=256)
    sampler.set_params(params)
    return trainer, sampler, params


def every_response(model, params, truncation, tokens=(), masks=()):
    """Each response that the truncated policy can give, with the ids that each token could be."""
    if len(tokens) == LENGTH or STOP in tokens:
        return {tokens: masks}
    logprobs = truncated.distributions(model, params, PROMPT, [*tokens, 0], TEMPERATURE)[-1]
    ids = truncated.kept_ids(logprobs, **truncation).tolist()
    found = {}
    for token in ids:
        found |= every_response(model, params, truncation, (*tokens, token), (*masks, ids))
    return found


def expected_loss(params, spec, texts, is_kept, rewards):
    """Less the truncated policy's mean reward, and the probability of each of its responses."""

    def probability(text, is_kept):
        every = helpers.plain_logprobs(spec, params, text, TEMPERATURE)[len(PROMPT) - 1 : -1]
        kept = jnp.exp(every) * is_kept
        return (kept[jnp.arange(LENGTH), text[len(PROMPT) :]] / kept.sum(axis=-1)).prod()

    probabilities = jax.vmap(probability)(texts, is_kept)
    return -(probabilities * rewards).sum(), probabilities


gradient_of_expected_loss = jax.jit(jax.grad(expected_loss, has_aux=True), static_argnums=1)


def exact_gradient(model, params, responses):
    """After a response's end, and in the rows of padding, only token 0 can come."""
    texts = np.zeros((MOST_RESPONSES, len(PROMPT) + LENGTH), int)
    is_kept = np.tile(np.arange(model.spec.vocab_size) == 0, (MOST_RESPONSES, LENGTH, 1))
    rewards = np.zeros(MOST_RESPONSES)
    for row, (tokens, masks) in enumerate(responses.items()):
        texts[row, : len(PROMPT) + len(tokens)] = [*PROMPT, *tokens]
        rewards[row] = reward(tokens)
        for position, ids in enumerate(masks):
            is_kept[row, position] = np.isin(np.arange(model.spec.vocab_size), ids)
    gradient, probabilities = gradient_of_expected_loss(params, model.spec, texts, is_kept, rewards)
    return support.on_host(gradient), dict(zip(responses, probabilities.tolist(), strict=False))


def flat(gradient):
    return np.concatenate([gradient[name].ravel() for name in sorted(gradient)])


@pytest.mark.parametrize(
    "truncation",
    [
        {"top_p": 0.8, "top_k": 3},
        pytest.param({"top_p": 0.6}, marks=pytest.mark.slow),
        pytest.param({"top_k": 2}, marks=pytest.mark.slow),
    ],
    ids=["both", "top-p", "top-k"],
)
def test_the_expected_gradient_is_the_truncated_policys_with_masks_and_biased_without(
    engine, truncation
):
    trainer, sampler, params = engine
    exact, probabilities = exact_gradient(
        trainer.model, params, every_response(trainer.model, params, truncation)
    )
    options = {"max_new_tokens": LENGTH, "temperature": TEMPERATURE, **truncation}
    (samples,) = sampler.sample([PROMPT], n=DRAWS, keep_sampling_mask=True, **options)

    # The sampler gives every response, as often as the log-probabilities that it records say.
    counts = Counter(tuple(sample.tokens) for sample in samples)
    assert counts.keys() == probabilities.keys()
    sequences = []
    for tokens, sample in {tuple(sample.tokens): sample for sample in samples}.items():
        share = float(np.exp(sample.logprobs.sum()))
        assert share == pytest.approx(probabilities[tokens], rel=1e-4)
        assert abs(counts[tokens] / DRAWS - share) < 4 * np.sqrt(share / DRAWS)
        fields = {"advantage": share * reward(tokens)}
        sequences.append(
            jaxrl.TrainSequence(PROMPT, tokens, fields, sampling_masks=sample.sampling_masks)
        )

    def error(gradient):
        return np.linalg.norm(flat(gradient) - flat(exact)) / np.linalg.norm(flat(exact))

    trainer.forward_backward(sequences, loss)
    with_masks = support.take_gradient(trainer)
    trainer.forward_backward([replace(x, sampling_masks=None) for x in sequences], loss)
    without = support.take_gradient(trainer)
    print(f"{len(sequences)} responses; errors {error(with_masks):.1e} and {error(without):.2f}")
    support.assert_same_gradient(with_masks, exact)
    assert error(without) > 0.3


def wide_sequences(vocabulary):
    """Some share a prefix but not its masks, as samples of two versions do. One has no masks."""
    random = np.random.default_rng(0)
    sequences = []
    for number, length in enumerate((30, 29, 12, 1, 30, 30, 25, 9)):
        tokens = [7, 8, *random.integers(vocabulary, size=length).tolist()]
        counts = random.choice([0, 1, 3, vocabulary], len(tokens), p=[0.05, 0.05, 0.1, 0.8])
        masks = [
            [token, *random.integers(vocabulary, size=count - 1)] if count else []
            for token, count in zip(tokens, counts, strict=True)
        ]
        sequence = jaxrl.TrainSequence(
            prompt_tokens=PROMPT,
            tokens=tokens,
            fields={"advantage": random.normal(size=len(tokens))},
            loss_mask=random.random(len(tokens)) < 0.95,
            sampling_masks=None if number == 2 else masks,
        )
        sequences.append(sequence)
    return sequences


def plain_results(model, params, sequences):
    """The log-probabilities, and the gradient of `loss` less the entropy."""
    longest = 32
    size = model.tokenizer.size
    texts = np.zeros((len(sequences), len(PROMPT) + longest), int)
    is_kept = np.ones((len(sequences), longest, size), bool)
    has_loss = np.zeros((len(sequences), longest))
    advantages = np.zeros((len(sequences), longest))
    for row, x in enumerate(sequences):
        texts[row, : len(PROMPT) + len(x.tokens)] = [*PROMPT, *x.tokens]
        has_loss[row, : len(x.tokens)] = x.loss_mask
        advantages[row, : len(x.tokens)] = x.fields["advantage"]
        for position, ids in enumerate(x.sampling_masks or ()):
            is_kept[row, position] = np.isin(np.arange(size), ids) if ids else True

    def total(params):
        every = jax.vmap(lambda text: helpers.plain_logprobs(model.spec, params, text))(texts)
        every = every[:, len(PROMPT) - 1 : -1, :size]
        every -= jnp.log((jnp.exp(every) * is_kept).sum(axis=-1, keepdims=True))
        picked = jnp.take_along_axis(every, texts[:, len(PROMPT) :, None], -1)[..., 0]
        entropy = -(jnp.exp(every) * every * is_kept).sum(axis=-1)
        return (has_loss * (-advantages * picked - entropy)).sum(), has_loss * picked

    gradient, logprobs = jax.jit(jax.grad(total, has_aux=True))(params)
    by_sequence = zip(np.asarray(logprobs), sequences, strict=True)
    return [row[: len(x.tokens)] for row, x in by_sequence], support.on_host(gradient)


@pytest.mark.parametrize(
    ("devices", "mesh", "head_rows"),
    [
        pytest.param(8, {"fsdp": 2, "sequence": 2, "tensor": 2}, 608, id="split words"),
        pytest.param(2, {"tensor": 2}, 620, id="whole words", marks=pytest.mark.slow),
        pytest.param(1, {}, 600, id="one device", marks=pytest.mark.slow),
    ],
)
def test_large_masks_give_the_plain_gradient_in_any_layout(
    tmp_path, monkeypatch, devices, mesh, head_rows
):
    shape = BatchSizer._shape
    monkeypatch.setattr(BatchSizer, "_shape", lambda *a: replace(shape(*a), head_chunk_tokens=12))
    truncated.save_wide_model(tmp_path, 600, head_rows)
    with helpers.only_devices(devices):
        model = jaxrl.load_model(tmp_path, random_weights=True, **mesh)
    params = with_noisy_params(model)
    trainer = jaxrl.Trainer(model, micro_batch_tokens_per_shard=64)
    sequences = wide_sequences(600)
    with support.watching_updates(trainer) as updates:
        result = trainer.forward_backward(
            sequences, lambda x, fields: loss(x, fields) - x.entropy, return_logprobs=True
        )
    assert len(updates[0].batch_shapes) > 1
    logprobs, gradient = plain_results(model, params, sequences)
    for found, expected in zip(result["logprobs"], logprobs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    support.assert_same_gradient(updates[0].gradient, gradient)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([[5], [6], [7]], "has the length 3, but the sequence has 2 tokens"),
        ([[5], [5, 7]], r"sampling_masks\[1\] lacks the token 6"),
        ([[5], [6, 14]], r"sampling_masks\[1\] has the token 14, out of"),
        (SamplingMasks.of([np.array([5]), np.array([6, 16])]), "has a token out of"),
        ([5, 6], r"sampling_masks\[0\] must be a list of token ids"),
        (np.ones((2, 14), bool), r"sampling_masks\[0\] must be a list of token ids"),
        (True, "must be a list of ids for each token"),
    ],
)
def test_wrong_masks_are_refused(engine, masks, message):
    trainer, _, _ = engine
    with pytest.raises(InputError, match=message):
        trainer.forward([jaxrl.TrainSequence(PROMPT, [5, 6], sampling_masks=masks)])
