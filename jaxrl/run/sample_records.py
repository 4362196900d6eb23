"""The objects of `samples/*.jsonl`. Their keys are public."""

from typing import Any

from jaxrl.types import Draw, Trajectory


def sample_record(draw: Draw, trajectory: Trajectory) -> dict[str, Any]:
    score = trajectory.score
    logprobs = trajectory.fields.get("sampled_logprobs")
    record = {
        "sample_index": trajectory.sample_index,
        "draw_index": draw.index,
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
        "status": _status(trajectory),
    }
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


def _status(trajectory: Trajectory) -> str:
    if trajectory.advantage is not None:
        return "trained"
    return "filtered" if trajectory.score.failure is None else "unscored"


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
