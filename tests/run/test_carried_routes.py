"""The way of the experts' routes from the sampler to the trainer, with a fake engine."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from jaxrl.metrics.samples import eval_metrics
from jaxrl.types import all_trajectories
from tests import fakes
from tests.helpers import assert_identical
from tests.run.test_asynchronous import OPTIONS, cut_back
from tests.run.test_episodes import CARRYING, PLAIN, REWRITING, TAILED, options_for

EVERY_STEP = {"checkpoint__every_steps": 1, "checkpoint__keep": None}


class Engine:
    """A position's routes are its token, its place, and the version that first read it."""

    def __init__(self, monkeypatch):
        self.sampled = []
        """The tokens and the routes of each request, as it ended or paused."""
        self.trained = []
        self.replayed_positions = 0
        make_output = fakes.FakeSampler._output
        forward_backward = fakes.FakeTrainer.forward_backward

        def routed_output(sampler, request):
            output = make_output(sampler, request)
            read = [*request.prompt, *request.reply, *output.tokens][:-1]
            routes = [[[token, at, sampler._version]] for at, token in enumerate(read)]
            routes = np.array(routes, np.uint8)
            if request.routes is not None:
                given = len(request.routes)
                np.testing.assert_array_equal(request.routes[..., :2], routes[:given, :, :2])
                routes[:given] = request.routes
                self.replayed_positions += given
            self.sampled.append(routes.tolist())
            return replace(output, routes=routes)

        def routed_forward_backward(trainer, sequences, *arguments, **options):
            sequences = [
                x if x.routes is None else replace(x, routes=x.routes[:]) for x in sequences
            ]
            self.trained += sequences
            result = forward_backward(trainer, sequences, *arguments, **options)
            total = sum(int(x.routes.sum()) for x in sequences if x.routes is not None)
            return result | {"loss": result["loss"] + total}

        monkeypatch.setattr(fakes.FakeSampler, "_output", routed_output)
        monkeypatch.setattr(fakes.FakeTrainer, "forward_backward", routed_forward_backward)


@pytest.fixture(params=[None, PLAIN, REWRITING, TAILED], ids=["one", "plain", "rewriting", "tail"])
def options(request, tmp_path):
    if request.param is None:
        return OPTIONS
    return options_for(tmp_path / "model", request.param) | CARRYING | EVERY_STEP


def test_each_position_is_trained_with_the_routes_that_it_first_had(options, tmp_path, monkeypatch):
    engine = Engine(monkeypatch)
    fakes.train(tmp_path / "run", **options)
    assert engine.replayed_positions
    assert any(len(set(sequence.routes[:, 0, 2])) > 1 for sequence in engine.trained)
    for sequence in engine.trained:
        assert sequence.routes.tolist() in engine.sampled
        tokens, _, versions = sequence.routes[:, 0].T
        assert tokens.tolist() == [*sequence.prompt_tokens, *sequence.tokens][:-1]
        is_sampled = True if sequence.loss_mask is None else sequence.loss_mask
        agrees = versions[-len(sequence.tokens) :] == sequence.fields["policy_versions"]
        assert agrees.all(where=is_sampled)


def test_an_evaluation_holds_no_routes(options, tmp_path, monkeypatch):
    Engine(monkeypatch)
    evaluated = []

    def noting(groups, *arguments):
        evaluated.extend(all_trajectories(groups))
        return eval_metrics(groups, *arguments)

    monkeypatch.setattr("jaxrl.run.evaluators.eval_metrics", noting)
    (tmp_path / "eval.jsonl").write_text('{"prompt": "12=", "answer": "21"}\n')
    changes = {"data__eval": str(tmp_path / "eval.jsonl"), "run__max_steps": 1}
    fakes.train(tmp_path / "run", **options | changes)
    assert evaluated
    assert all(part.routes is None for sample in evaluated for part in (sample, *sample.turns))


def test_a_resume_has_the_routes_of_the_unbroken_run(options, tmp_path, monkeypatch):
    Engine(monkeypatch)
    unbroken = fakes.train(tmp_path / "unbroken", **options)
    assert unbroken.arrays("routes", step=2)["routes"].dtype == np.uint8
    cut_back(unbroken, tmp_path / "run", 2)
    assert_identical(fakes.train(tmp_path / "run", **options), unbroken)


def test_samples_that_were_carried_without_routes_go_on(options, tmp_path, monkeypatch):
    """As after a resume that turns `model.replay_routing` on."""
    cut_back(fakes.train(tmp_path / "before", **options), tmp_path / "run", 2)
    engine = Engine(monkeypatch)
    fakes.train(tmp_path / "run", **options)
    routed = [sequence for sequence in engine.trained if sequence.routes is not None]
    assert routed
    assert all(sequence.routes.tolist() in engine.sampled for sequence in routed)


def test_a_resume_with_a_lower_limit_cuts_the_routes_too(tmp_path, monkeypatch):
    engine = Engine(monkeypatch)
    cut_back(fakes.train(tmp_path / "before", **OPTIONS), tmp_path / "run", 2)
    engine.trained.clear()
    fakes.train(tmp_path / "run", **OPTIONS | {"rollout__max_new_tokens": 2})
    assert {len(x.routes) - len(x.prompt_tokens) - len(x.tokens) for x in engine.trained} == {-1}


def test_a_turn_stores_no_routes_that_the_turn_before_has(tmp_path, monkeypatch):
    Engine(monkeypatch)
    run = fakes.train(tmp_path / "run", **options_for(tmp_path / "model") | CARRYING | EVERY_STEP)
    state = json.loads((run.path / "checkpoints/3/state/metadata").read_text())
    groups = state["collector"]["ready"] + state["collector"]["running"]
    routes = run.arrays("routes", step=3)["routes"]
    places = [
        [routes[slice(*turn["routes"]), 0, 1] for turn in episode["turns"] if "routes" in turn]
        for group in groups
        for episode in group["responses"]
    ]
    assert max(map(len, places)) > 1
    for by_turn in places:
        joined = list(itertools.chain(*by_turn))
        assert joined == list(range(len(joined)))


def test_a_checkpoint_with_damaged_routes_is_set_aside(tmp_path, monkeypatch, capsys):
    Engine(monkeypatch)
    unbroken = fakes.train(tmp_path / "unbroken", **OPTIONS)
    run = cut_back(unbroken, tmp_path / "run", 3)
    for file in (run.path / "checkpoints/3/routes").rglob("d/*"):
        file.unlink()
    assert fakes.train(run.path, **OPTIONS).metrics == unbroken.metrics
    assert "checkpoint of step 2" in capsys.readouterr().err
