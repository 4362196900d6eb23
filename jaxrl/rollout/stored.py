"""The collector's state as a checkpoint holds it."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jaxrl.data.stream import PromptStream
from jaxrl.rollout.collector import CollectorState, Ledger
from jaxrl.types import NOT_YET_SCORED, Group, Score, Trajectory, Turn, shared_length

_ARRAYS = {"tokens": "<i4", "logprobs": "<f4", "entropies": "<f4", "policy_versions": "<i4"}


def to_json(state: CollectorState) -> dict[str, Any]:
    """A prompt is not stored: the stream gives it again."""
    stored: dict[str, Any] = {"stream": {"drawn": state.ledger.drawn}}
    for name, groups in (("ready", state.ready), ("running", state.running)):
        stored[name] = [
            {"draw_index": group.draw.index, "responses": list(map(_encode, group.trajectories))}
            for group in groups
        ]
    return stored | {"ledger": asdict(state.ledger)}


def from_json(stored: Mapping[str, Any], stream: PromptStream) -> CollectorState:
    ready, running = (
        tuple(
            Group(stream.at(group["draw_index"]), tuple(map(_decode, group["responses"])))
            for group in stored.get(name, ())
        )
        for name in ("ready", "running")
    )
    return CollectorState(Ledger(**stored["ledger"]), ready, running)


def reopened(state: CollectorState, max_new_tokens: int, has_agent: bool = False) -> CollectorState:
    """For other settings: each carried sample is cut to the limit, and scored and sifted anew.

    An episode is replayed. If the run has gained or lost its agent, groups are sampled anew.
    """

    def reopen(response: Trajectory) -> Trajectory:
        length, reason = len(response.tokens), response.stop_reason
        if response.is_episode:
            reason = None
        elif length > max_new_tokens or (length == max_new_tokens and reason is None):
            response = response.with_arrays(x[:max_new_tokens] for x in response.arrays)
            reason = "length"
        elif length < max_new_tokens and reason == "length":
            reason = None
        return replace(response, stop_reason=reason, score=NOT_YET_SCORED)

    groups = sorted(state.ready + state.running, key=lambda group: group.draw.index)
    running = tuple(
        Group(g.draw, tuple(reopen(r) for r in g.trajectories if r.is_episode == has_agent))
        for g in groups
    )
    return CollectorState(state.ledger, (), running)


def _packed(values: Any, kind: str = "<i4") -> str:
    return base64.b64encode(np.asarray(values).astype(kind).tobytes()).decode()


def _unpacked(text: str, kind: str = "<i4") -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), kind)


def _encode(response: Trajectory) -> dict[str, Any]:
    arrays = {name: _packed(getattr(response, name), kind) for name, kind in _ARRAYS.items()}
    plain = {n: getattr(response, n) for n in ("sample_index", "stop_reason", "completion")}
    turns = {"turns": list(_encode_turns(response.turns))} if response.is_episode else {}
    return plain | arrays | turns | {"score": asdict(response.score)}


def _decode(stored: Mapping[str, Any]) -> Trajectory:
    values = {**stored, **{name: _unpacked(stored[name], kind) for name, kind in _ARRAYS.items()}}
    values["score"] = Score(**stored["score"] | {"parts": tuple(stored["score"]["parts"])})
    if "turns" in stored:
        values |= {"turns": tuple(_decode_turns(stored["turns"])), "is_episode": True}
    return Trajectory(**values)


def _encode_turns(turns: Iterable[Turn]) -> Iterator[dict[str, Any]]:
    """A prompt is stored from where it leaves the turn before."""
    before: list[int] = []
    for turn in turns:
        shared = shared_length(before, turn.prompt_tokens)
        ids = {
            "prompt_tokens": _packed(turn.prompt_tokens[shared:]),
            "tokens": _packed(turn.tokens),
        }
        yield vars(turn) | ids | {"shared_tokens": shared}
        before = turn.sequence


def _decode_turns(stored: Iterable[Mapping[str, Any]]) -> Iterator[Turn]:
    before: list[int] = []
    for values in map(dict, stored):
        prompt, tokens = (_unpacked(values.pop(n)).tolist() for n in ("prompt_tokens", "tokens"))
        prompt = before[: values.pop("shared_tokens")] + prompt
        yield Turn(prompt, tokens, **values)
        before = prompt + tokens
