"""The stored format: its keys are those of the stored runs, and what it stores comes back."""

import copy
import dataclasses
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.carried_arrays import CarriedArrays
from jaxrl.checkpoint.manager import read_state
from jaxrl.checkpoint.state import model_differences
from jaxrl.models.layers import Lora
from jaxrl.models.rope import RopeScaling
from jaxrl.models.spec import DeltaNetSpec, ExpertsSpec, ModelSpec
from jaxrl.types import CollectorState, Draw, Group, Ledger, Prompt, Score, Trajectory, Turn
from tests import fakes, helpers

pytestmark = pytest.mark.usefixtures("shared_programs")

STORED = helpers.ROOT / "tests" / "stored"
KINDS = ["carried_groups", "unfinished_episode", "lora", "custom_optimizer", "sft"]
# The settings that are newer than the stored runs.
ADDED_SETTINGS = [
    "algorithm.dpo_beta",
    "checkpoint.keep_best",
    "data.allow_change",
    "data.skip_solved_above",
    "data.weights",
    "eval.by_set",
    "eval.max_new_tokens",
    "eval.top_k",
    "eval.top_p",
    "reward.by_source",
    "algorithm.gae_lambda",
    "algorithm.gamma",
    "critic.learning_rate",
    "critic.path",
    "critic.warmup_steps",
    "mesh.expert",
    "mesh.sequence",
    "model.chat_template",
    "model.long_rope",
    "model.replay_routing",
    "model.revision",
    "reward.arguments",
    "rollout.cache_tokens_per_replica",
    "rollout.eager_turns",
    "rollout.keep_sampling_mask",
    "rollout.limit_reward",
    "rollout.tool_format",
]
PARTS = {
    "delta_net": DeltaNetSpec(key_heads=1, value_heads=2, key_dim=3, value_dim=4, conv_width=5),
    "experts": ExpertsSpec(count=4, active=2, size=8, renormalizes=True),
}


def field_names(kind):
    return [field.name for field in dataclasses.fields(kind)]


@pytest.fixture(scope="module")
def model():
    return helpers.model(helpers.config(model__lora_rank=2))


def fingerprint(model):
    return format_v1.encode_model(model, tokenizer="", base=None, adapter=None)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in (ModelSpec, RopeScaling, Lora) for name in field_names(kind)],
)
def test_each_field_of_a_model_is_stored_and_a_change_to_it_is_noticed(model, kind, name):
    other = copy.copy(model)
    if kind is Lora:
        other.network = copy.copy(model.network)
        other.network.lora = replace(model.network.lora, **{name: 77})
    elif kind is RopeScaling or name == "rope_scaling":
        changed = {name if kind is RopeScaling else "factor": 77}
        other.spec = replace(model.spec, rope_scaling=replace(model.spec.rope_scaling, **changed))
    else:
        other.spec = replace(model.spec, **{name: PARTS.get(name, 77)})
    (difference,) = model_differences(fingerprint(model), fingerprint(other))
    assert name in difference
    assert len(model_differences(fingerprint(other), fingerprint(model))) == 1


def key_paths(stored, prefix=""):
    """The dotted path of every key, with `[]` for the entries of a list."""
    if isinstance(stored, list):
        return {path for entry in stored for path in key_paths(entry, f"{prefix}[]")}
    paths = set()
    if isinstance(stored, dict):
        for key, value in stored.items():
            paths |= {f"{prefix}.{key}", *key_paths(value, f"{prefix}.{key}")}
    return paths


def stored_state(kind, step=2):
    return read_state(STORED / "fe2d285/resumed" / kind / "run", step).content


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_writes_the_keys_of_the_stored_checkpoints(tmp_path, monkeypatch, kind):
    ignored = shutil.ignore_patterns("run", "presets")
    monkeypatch.chdir(shutil.copytree(STORED / "fe2d285", tmp_path / "copy", ignore=ignored))
    with fakes.fake_engine():
        jaxrl.train(jaxrl.load_config(f"resumed/{kind}/config.gin"), tmp_path / "run")
    states = [read_state(tmp_path / "run", step).content for step in (2, 4)]
    old_states = [stored_state(kind, step) for step in (2, 4)]

    def paths(states):
        """Which groups are ready and which are running depends on what was sampled."""
        return {path.replace(".ready[]", ".running[]") for path in key_paths(states)}

    stream = {"[].collector.stream", "[].collector.stream.drawn"}
    own = {"iterator": {"next_index": 0}, "skipped": 0, "credit": "0"}
    source = {"prompt_source": {"next_index": 0, "skipped": 0, "sources": {"": own}}}
    source = key_paths([{"collector": source}])
    added = {f"[].config.{name}" for name in [*ADDED_SETTINGS, "critic"]}
    if states[0]["config"]["rollout"]["agent"]:
        added.add("[].agent_rewards")
    if "[].collector.running[].draw_index" in paths(old_states):
        added |= {f"[].collector.running[].{key}" for key in ("source", "position", "step")}
    assert paths(states) == (paths(old_states) - stream) | source | added
    assert states[0]["origin"]["model"] == old_states[0]["origin"]["model"]
    assert states[0]["origin"]["data"] == old_states[0]["origin"]["data"]


def draw(index, **place):
    return Draw(index=index, epoch=0, row_index=index, prompt=Prompt("", None, {}, [1]), **place)


def get_draw(ref):
    return draw(ref.index, source=ref.source, position=ref.position, step=ref.step)


def through_json(stored):
    return json.loads(json.dumps(stored))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_state_is_written_again_as_it_was_read(kind):
    stored = stored_state(kind)
    state = format_v1.decode_run(stored)
    collector = format_v1.encode_collector(
        format_v1.decode_collector(state, get_draw), CarriedArrays()
    )
    written = through_json(format_v1.encode_run(replace(state, collector=collector)))
    drawn = stored["collector"].pop("stream")["drawn"]
    stored["collector"]["prompt_source"] = {"next_index": drawn}
    for group in stored["collector"]["ready"] + stored["collector"]["running"]:
        group |= {"source": None, "position": group["draw_index"], "step": stored["step"]}
    for name in ADDED_SETTINGS:
        section, _, setting = name.partition(".")
        del written["config"][section][setting]
    assert written["config"].pop("critic") == {}
    assert written == stored


def test_the_oldest_checkpoints_lack_keys_whose_absence_has_a_meaning():
    state = format_v1.decode_run(read_state(STORED / "format1/run", 2).content)
    assert (state.trainer.optimizer, state.scoring_digest, state.teacher) == ("", "", None)
    assert format_v1.decode_collector(state, get_draw) == CollectorState(
        source_state={"next_index": 4}, ledger=Ledger(drawn=4, trained=4)
    )


def sample(index, tokens, **others):
    generator = np.random.default_rng(index)
    fields = {
        "sampled_logprobs": -generator.random(len(tokens), np.float32),
        "entropies": generator.random(len(tokens), np.float32),
        "policy_versions": np.arange(len(tokens), dtype=np.int32),
    }
    tokens = np.array(tokens, np.int32)
    return Trajectory(sample_index=index, tokens=tokens, fields=fields, **others)


ROUTES = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
TURNS = (
    Turn([1, 3, 4], [5, 2], observation="a", completion="b", routes=ROUTES),
    Turn([1, 3, 4, 5, 2, 6], [7], "length", observation="it continues", completion="é"),
    Turn([1, 3, 9], [8, 2], observation="the template rewrote the past"),
    Turn([1, 3], [], None, observation="it is shorter, and still open"),
)
ANSWERS = (
    sample(0, [2**31 - 1, 2], stop_reason="stop", completion="é", score=Score(0.1, (1.0, -0.9))),
    sample(1, [3, 4], stop_reason="length", score=Score(None, failure="it raised")),
    sample(2, [5], stop_reason=None, routes=ROUTES[1:2]),
)
EPISODES = (
    sample(0, [5, 2, 7], stop_reason="length", turns=TURNS[:2], is_episode=True, score=Score(1.0)),
    sample(
        1,
        [],
        stop_reason="stop",
        is_episode=True,
        score=Score(None, failure="no turn", metrics={"agent/calls": 0.1}),
    ),
    sample(2, [5, 2, 7, 8, 2], stop_reason=None, turns=TURNS, is_episode=True),
)


@pytest.mark.parametrize("samples", [ANSWERS, EPISODES], ids=["answers", "episodes"])
def test_carried_groups_come_back_bit_for_bit_and_in_their_order(samples):
    state = CollectorState(
        source_state={"next_index": 14},
        ledger=Ledger(drawn=14, trained=5, filtered=3, failed=2, pending=4),
        ready=(Group(draw(9), samples[:2]), Group(draw(7), samples[:1])),
        running=(Group(draw(8), samples), Group(draw(13, source="a", position=5, step=2))),
    )
    routes = CarriedArrays()
    stored = through_json(format_v1.encode_collector(state, routes))
    run = replace(
        format_v1.decode_run(stored_state("sft")), collector=stored, carried_arrays=routes.joined()
    )
    restored = format_v1.decode_collector(run, get_draw)
    np.testing.assert_equal(dataclasses.asdict(restored), dataclasses.asdict(state))
    for before, after in zip(samples, restored.running[0].trajectories, strict=True):
        assert after.tokens.dtype == before.tokens.dtype
        for name, values in before.fields.items():
            assert after.fields[name].dtype == values.dtype


def test_a_turn_does_not_store_again_what_it_shares_with_the_turn_before():
    state = CollectorState(source_state={}, running=(Group(draw(0), EPISODES[2:]),))
    (episode,) = format_v1.encode_collector(state, CarriedArrays())["running"][0]["responses"]
    assert [turn["shared_tokens"] for turn in episode["turns"]] == [0, 5, 2, 2]
