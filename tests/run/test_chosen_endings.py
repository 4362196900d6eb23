"""Whole runs of an agent that sends its own `stop` and `max_tokens` to the endpoint."""

import json
import re

import pytest

from tests import helpers
from tests.agents_for_tests import ENDINGS, checksum
from tests.helpers import Folder, agent, finish_all, flags
from tests.run.test_asynchronous import cut_back
from tests.run.test_episodes import CARRYING, PLAIN, options_for
from tests.run.test_families import episode_options

pytestmark = [
    pytest.mark.usefixtures("shared_programs", "inline_rewards"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

BRIEF = agent("brief") | CARRYING | {"rollout__endpoint": True, "algorithm__mask_truncated": True}
BRIEF |= {"checkpoint__every_steps": 1, "checkpoint__keep": None}
RUN_LIMIT = 8


@pytest.fixture(scope="module", params=["dense", pytest.param("hybrid", marks=pytest.mark.slow)])
def unbroken(request, tmp_path_factory):
    make_options = options_for if request.param == "dense" else episode_options
    options = make_options(tmp_path_factory.mktemp("model") / "model", PLAIN) | BRIEF
    return options, helpers.train(tmp_path_factory.mktemp("unbroken"), **options)


def test_turns_end_where_the_agent_asks_and_only_the_runs_limit_truncates(unbroken):
    _, run = unbroken
    causes = set()
    for sample in run.samples:
        _, ending = ENDINGS[sample["sample_index"] % len(ENDINGS)]
        stops = re.compile("|".join(ending.get("stop", ["never"])))
        limit = min(RUN_LIMIT, *(value for name, value in ending.items() if "max" in name))
        seen, own_causes = [], set()
        for turn in sample["turns"]:
            text, tokens = turn["completion"], turn["tokens"]
            assert len(tokens) <= limit
            assert not stops.search(text[:-1])
            if stops.search(text):
                cause = "string"
            elif tokens[-1] == 2:
                cause = "token"
            else:
                cause = "run's limit" if limit == RUN_LIMIT else "own limit"
                assert len(tokens) == limit
            assert turn["stop_reason"] == ("length" if "limit" in cause else "stop")
            own_causes.add(cause)
            seen.append([stops.split(text)[0], tokens])
        assert sample["reward"] == checksum(seen)
        assert (sample["stop_reason"] == "length") == ("run's limit" in own_causes)
        causes |= own_causes
    assert causes == {"string", "token", "own limit", "run's limit"}
    assert max(run.column("train/logprob_gap_max")) < 1e-4


def test_a_half_sampled_turn_keeps_its_ending_across_a_resume(unbroken, train, tmp_path):
    options, run = unbroken

    def stored_endings(step):
        state = json.loads((run.path / f"checkpoints/{step}/state/metadata").read_text())
        episodes = (r for group in state["collector"]["running"] for r in group["responses"])
        turns = (turn for episode in episodes for turn in episode["turns"])
        half_sampled = (turn for turn in turns if turn["tokens"] and not turn["stop_reason"])
        return {key for turn in half_sampled for key in turn} & {"stop_strings", "max_tokens"}

    step = next(step for step in (1, 2, 3) if len(stored_endings(step)) == 2)
    cut_back(run, tmp_path / "run", step)
    helpers.assert_identical(train(**options), run)


@pytest.mark.slow
@pytest.mark.pod
def test_two_hosts_end_the_turns_alike(unbroken, fork_hosts, tmp_path):
    options, run = unbroken
    finish_all(fork_hosts(2, "train", f"--workdir={tmp_path / 'run'}", *flags(**options)))
    helpers.assert_same_to_rounding(Folder(tmp_path / "run"), run)


@pytest.mark.slow
def test_eager_turns_end_alike(unbroken, train):
    options, run = unbroken
    helpers.assert_same_to_rounding(train(**options, rollout__eager_turns=True), run)
