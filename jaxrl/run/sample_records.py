"""The objects of `samples/` and `eval_samples/`. Their keys are public."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxrl.types import Draw, Group, Trajectory


def sample_records(groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for trajectory in group.trajectories:
            yield sample_record(group.draw, trajectory)


def sample_record(draw: Draw, trajectory: Trajectory) -> dict[str, Any]:
    score = trajectory.score
    logprobs = trajectory.fields.get("sampled_logprobs")
    record = {
        "sample_index": trajectory.sample_index,
        "draw_index": draw.index,
        "source": draw.source,
        "epoch": draw.epoch,
        "row_index": draw.row_index,
        "prompt": draw.prompt.content,
        "answer": draw.prompt.answer,
        "completion": trajectory.completion,
        "prompt_tokens": draw.prompt.tokens,
        "tokens": trajectory.tokens.tolist(),
        "logprobs": None if logprobs is None else logprobs.tolist(),
        "policy_versions": trajectory.fields["policy_versions"].tolist(),
        "stop_reason": trajectory.stop_reason,
        "reward": score.reward,
        "advantage": trajectory.advantage,
        "status": _status(draw, trajectory),
    }
    if draw.is_eval:
        record["correct"] = score.correct
    for name in ("values", "advantages"):  # A critic gives each token its own.
        if name in trajectory.fields:
            record[name] = trajectory.fields[name].tolist()
    turns = trajectory.turns
    if trajectory.is_episode:
        record["prompt_tokens"] = turns[0].prompt_tokens if turns else []
        record["turns"] = _episode_turns(trajectory)
    elif turns:
        record["turns"] = [{"prompt_tokens": x.prompt_tokens, "tokens": x.tokens} for x in turns]
    if score.metrics:
        record["metrics"] = dict(sorted(score.metrics.items()))
    if score.failure:
        record["failure"] = score.failure
    return record


def _status(draw: Draw, trajectory: Trajectory) -> str:
    if trajectory.advantage is not None:
        return "trained"
    if trajectory.score.failure is not None:
        return "unscored"
    return "evaluated" if draw.is_eval else "filtered"


def _episode_turns(episode: Trajectory) -> list[dict[str, Any]]:
    records = []
    start = 0
    for number, turn in enumerate(episode.turns):
        end = start + len(turn.tokens)
        record = {
            "prompt_tokens": turn.prompt_tokens,
            "tokens": turn.tokens,
            "logprobs": episode.fields["sampled_logprobs"][start:end].tolist(),
            "observation": turn.observation,
            "completion": turn.completion,
            "stop_reason": turn.stop_reason,
            "continues": number > 0 and turn.continues(episode.turns[number - 1]),
        }
        records.append(record)
        start = end
    return records
