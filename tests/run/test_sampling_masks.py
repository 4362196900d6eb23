"""Whole runs with `rollout.keep_sampling_mask`."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxrl.config.consistency import unused_settings
from jaxrl.config.parse import parse
from jaxrl.run.builder import batch_demand
from jaxrl.sampler.requests import rollout_params
from tests import helpers, truncated
from tests.helpers import Folder, assert_identical, assert_same_to_rounding
from tests.models import tiny
from tests.run.test_asynchronous import cut_back, half_sampled
from tests.run.test_episodes import CARRYING, PLAIN, REWRITING, options_for

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

KEEPING = {"rollout__keep_sampling_mask": True, "rollout__top_p": 0.8}
EVERY_STEP = {"checkpoint__every_steps": 1, "checkpoint__keep": None}
OPTIONS = {
    **KEEPING,
    **EVERY_STEP,
    "rollout__prompts_in_flight": 5,
    "rollout__max_new_tokens": 24,
    "rollout__round_tokens": 3,
    "rollout__stop_strings": ["1", "23"],
    "optimizer__minibatches_per_step": 2,
    "optimizer__passes_per_step": 2,
    "algorithm__kl_weight": 0.1,
    "run__max_steps": 3,
}
ROUNDING = 1e-5


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return helpers.train(tmp_path_factory.mktemp("unbroken"), **OPTIONS)


def test_sampler_and_trainer_agree_over_passes_minibatches_and_carried_samples(unbroken):
    assert any(len(set(sample["policy_versions"])) > 1 for sample in unbroken.samples)
    assert 0 < max(unbroken.column("train/logprob_gap_max")) < ROUNDING
    assert unbroken.column("train/updates") == [4, 8, 12]


def test_the_recorded_logprobs_are_among_the_tokens_that_could_be_chosen(unbroken):
    model = helpers.model(helpers.config())
    params = model.starting_params()
    for sample in (x for x in unbroken.samples if set(x["policy_versions"]) == {0}):
        every = truncated.distributions(model, params, sample["prompt_tokens"], sample["tokens"])
        masks = [truncated.kept_ids(logprobs, top_p=0.8) for logprobs in every]
        expected = list(map(truncated.logprob_among, every, masks, sample["tokens"]))
        np.testing.assert_allclose(sample["logprobs"], expected, atol=ROUNDING)
    assert set(unbroken.samples[0]["policy_versions"]) == {0}


def test_a_resume_with_half_sampled_masks_is_bit_for_bit(unbroken, train, tmp_path):
    assert half_sampled(unbroken, 1)
    assert unbroken.arrays("sampling_masks", step=1)["sampling_masks"].any()
    cut_back(unbroken, tmp_path / "run", 1)
    assert_identical(train(**OPTIONS), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"rollout__keep_sampling_mask": False}, {"rollout__max_new_tokens": 4}]
)
def test_carried_samples_go_on_under_other_settings_and_back(unbroken, train, tmp_path, change):
    run = cut_back(unbroken, tmp_path / "run", 1)
    train(**OPTIONS | change | {"run__max_steps": 2})
    assert half_sampled(run, 2)
    train(**OPTIONS | {"run__max_steps": 4})
    assert run.column("train/updates") == [4, 8, 12, 16]
    assert max(run.column("train/logprob_gap_max")) < ROUNDING


@pytest.mark.slow
def test_the_reference_and_a_teacher_that_equal_the_policy_have_no_kl(train, tmp_path):
    folder = tmp_path / "model"
    options_for(folder)
    save_file(tiny.noisy_params(helpers.model(helpers.config())), folder / "model.safetensors")
    run = train(
        **KEEPING,
        model__path=str(folder),
        model__random_weights=False,
        algorithm__teacher_path=str(folder),
        algorithm__kl_weight=0.1,
        algorithm__kl_estimator="k1",
    )
    for name in ("train/kl", "train/teacher_kl"):
        first, second = run.column(name)
        assert abs(first) < ROUNDING < abs(second)


@pytest.mark.slow
def test_the_setting_changes_neither_the_tokens_nor_their_entropy_nor_an_evaluation(
    train, tmp_path
):
    data = helpers.write_rows(tmp_path / "rows", 3)
    options = {"data__eval": data, "eval__temperature": 1.0, "run__max_steps": 1}
    without = train("without", **options, rollout__top_p=0.8)
    run = train(**options | KEEPING)
    assert run.evaluations[0] == without.evaluations[0]
    assert [x["tokens"] for x in run.samples] == [x["tokens"] for x in without.samples]
    assert run.column("train/entropy") == pytest.approx(without.column("train/entropy"))
    for kept, whole in zip(run.samples, without.samples, strict=True):
        assert np.greater(kept["logprobs"], whole["logprobs"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
def test_episodes_keep_their_masks_across_turns_steps_and_a_resume(train, tmp_path, template):
    options = options_for(tmp_path / "model", template) | CARRYING | EVERY_STEP | KEEPING
    unbroken = train("unbroken", **options)
    assert max(len(sample["turns"]) for sample in unbroken.samples) > 2
    assert 0 < max(unbroken.column("train/logprob_gap_max")) < ROUNDING
    step = next(step for step in (1, 2, 3) if half_sampled(unbroken, step))
    cut_back(unbroken, tmp_path / "run", step)
    assert_identical(train(**options), unbroken)


@pytest.mark.pod
@pytest.mark.slow
def test_two_hosts_with_a_tensor_axis_give_the_one_device_run_and_resume_it(
    hosts, unbroken, tmp_path
):
    def launch(workdir):
        settings = helpers.flags(**OPTIONS, mesh__tensor=2)
        helpers.finish_all(hosts(2, "train", f"--workdir={workdir}", *settings, devices=2))
        return Folder(workdir)

    on_two = launch(tmp_path / "two")
    assert_same_to_rounding(on_two, unbroken)
    assert_identical(launch(cut_back(on_two, tmp_path / "resumed", 2).path), on_two)


@pytest.mark.parametrize(
    ("settings", "has_effect"),
    [
        ({"rollout.top_p": 0.9}, True),
        ({"rollout.top_k": 5}, True),
        ({}, False),
        ({"rollout.top_p": 1.0, "rollout.top_k": 0}, False),
        ({"rollout.top_k": 5, "rollout.temperature": 0}, False),
    ],
)
def test_with_nothing_to_keep_the_setting_is_reported_and_does_nothing(settings, has_effect):
    config = parse({}, settings | {"rollout.keep_sampling_mask": True})
    assert rollout_params(config).keeps_mask == has_effect
    assert unused_settings(config) == ([] if has_effect else ["rollout.keep_sampling_mask"])


def test_supervised_training_reports_the_setting_and_plans_no_masks():
    config = helpers.config(**KEEPING, algorithm__name="sft")
    assert "rollout.keep_sampling_mask" in unused_settings(config)
    assert not batch_demand(config, helpers.model(config).spec, np.array([8])).has_sampling_masks
