"""The sampling masks that the real sampler keeps, against those of an independent model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.errors import RunError
from jaxrl.sampler import mask_reader
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from tests import helpers, truncated
from tests.models import tiny
from tests.sampler.test_sampler import change_sizes

pytestmark = pytest.mark.usefixtures("shared_programs")

PROMPTS = [[1, 3, 4], [1], [1, *[5, 6, 7] * 6]]
GROUP_SIZE = 3
TOP_P = {"top_p": 0.8}
TOP_K = {"top_k": 40}
BOTH = {"top_p": 0.5, "top_k": 40}
STOP_STRING = "7>"


def make(folder, devices=1, head_rows=608, **changes):
    """Its programs can apply both top-p and top-k, and each request says which it wants."""
    settings = {
        "rollout__keep_sampling_mask": True,
        "rollout__temperature": 0.7,
        "rollout__top_p": 0.5,
        "rollout__top_k": 40,
        "rollout__max_new_tokens": 30,
    }
    settings |= truncated.save_wide_model(folder, 600, head_rows)
    config = helpers.config(**settings | changes)
    model = helpers.model(config, devices)
    params = tiny.noisy_params(model)
    sampler = helpers.sampler(config, model, PROMPTS, GROUP_SIZE)
    return SimpleNamespace(config=config, model=model, params=params, sampler=sampler)


def requests(case, top_p=1.0, top_k=0, **changes):
    params = replace(rollout_params(case.config), top_p=top_p, top_k=top_k, **changes)
    return [
        Request(sample_index=index, prompt=PROMPTS[index // GROUP_SIZE], params=params)
        for index in range(len(PROMPTS) * GROUP_SIZE)
    ]


def sample(case, wanted):
    case.sampler.set_params(case.params)
    outputs = [output for new in case.sampler.generate(wanted) for output in new]
    return sorted(outputs, key=lambda output: output.sample_index)


def assert_plain_masks(case, outputs, truncation):
    for output in outputs:
        prompt = PROMPTS[output.sample_index // GROUP_SIZE]
        every = truncated.distributions(case.model, case.params, prompt, output.tokens, 0.7)
        expected = [truncated.kept_ids(logprobs, **truncation) for logprobs in every]
        assert list(map(list, output.fields["sampling_masks"])) == list(map(list, expected))
        logprobs = list(map(truncated.logprob_among, every, expected, output.tokens))
        np.testing.assert_allclose(output.fields["sampled_logprobs"], logprobs, atol=1e-4)
        entropies = -(np.exp(every) * every).sum(axis=-1)
        np.testing.assert_allclose(output.fields["entropies"], entropies, atol=1e-4)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return make(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("truncation", [TOP_P, TOP_K, BOTH])
def test_masks_hold_the_tokens_that_could_be_chosen_and_logprobs_are_among_those(case, truncation):
    assert_plain_masks(case, sample(case, requests(case, **truncation)), truncation)


def test_rows_that_keep_no_mask_get_the_same_tokens_and_whole_logprobs(case):
    keeping = requests(case, **TOP_P)
    mixed = keeping[:4] + requests(case, **TOP_P, keeps_mask=False)[4:]
    outputs = sample(case, mixed)
    assert_plain_masks(case, outputs[:4], TOP_P)
    for output, kept in zip(outputs[4:], sample(case, keeping)[4:], strict=True):
        assert output.tokens.tolist() == kept.tokens.tolist()
        assert "sampling_masks" not in output.fields
        prompt = PROMPTS[output.sample_index // GROUP_SIZE]
        every = truncated.distributions(case.model, case.params, prompt, output.tokens, 0.7)
        whole = every[range(len(every)), output.tokens]
        np.testing.assert_allclose(output.fields["sampled_logprobs"], whole, atol=1e-4)


def test_masks_end_with_a_stop_string(case):
    outputs = sample(case, requests(case, **TOP_P, stop_strings=(STOP_STRING,)))
    assert any(len(x.tokens) % 8 and x.tokens[-1] % 10 == 7 for x in outputs)
    assert_plain_masks(case, outputs, TOP_P)


def test_streamed_masks_join_to_those_of_the_whole_reply(case):
    wanted = replace(requests(case, **TOP_P)[0], streams=True)
    parts = sample(case, [wanted])
    assert len(parts) > 1
    fields = {name: np.concatenate([x.fields[name] for x in parts]) for name in parts[0].fields}
    whole = replace(parts[0], tokens=np.concatenate([x.tokens for x in parts]), fields=fields)
    assert_plain_masks(case, [whole], TOP_P)


def test_masks_that_would_exhaust_a_host_end_the_run_with_advice(case, monkeypatch):
    monkeypatch.setattr(mask_reader, "_host_bytes", lambda: 10_000)
    with pytest.raises(RunError, match=r"sampling masks take .* rollout\.top_k"):
        sample(case, requests(case, **TOP_P))


@pytest.mark.slow
@pytest.mark.usefixtures("own_programs")
@pytest.mark.parametrize(
    ("devices", "tensor", "head_rows"),
    [
        pytest.param(4, 2, 608, id="split vocabulary"),
        pytest.param(2, 2, 603, id="whole vocabulary"),
        pytest.param(1, 1, 600, id="one device"),
    ],
)
def test_masks_survive_a_mesh_many_pieces_lookahead_and_preemption(
    tmp_path, monkeypatch, devices, tensor, head_rows
):
    monkeypatch.setattr(mask_reader, "_ENTRIES_PER_TOKEN", 1)
    monkeypatch.setattr(mask_reader, "_SMALLEST_PIECE", 100)
    change_sizes(monkeypatch, lookahead=True, cache_tokens=64, slots=3, decode_widths=(3,))
    case = make(tmp_path, devices, head_rows, mesh__sampler_tensor=tensor)
    outputs = sample(case, requests(case, **TOP_P))
    assert case.sampler.counts.preemptions
    assert outputs[0].fields["sampling_masks"].sizes[:8].sum() > 200
    assert_plain_masks(case, outputs, TOP_P)
