"""Turn a trajectory into the sequences that the trainer reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.sampling_masks import MASKS_FIELD
from jaxrl.trainer.routes import JoinedRoutes
from jaxrl.trainer.sequence import Tokens, TrainSequence
from jaxrl.types import Trajectory, Turn, route_parts, shared_length


def train_sequences(
    prompt_tokens: Tokens, trajectory: Trajectory, added_fields: Mapping[str, Any]
) -> list[TrainSequence]:
    """One sequence for a single response, and usually one for a whole conversation.

    Only the policy's own tokens have a loss, and not the messages between its turns. The sequences
    have the trajectory's fields and `added_fields`, whose arrays also follow the policy's tokens.
    """
    fields = {**trajectory.fields, **added_fields}
    masks = fields.pop(MASKS_FIELD, None)
    if not trajectory.turns:
        sequence = TrainSequence(
            prompt_tokens=prompt_tokens,
            tokens=trajectory.tokens,
            fields=fields,
            routes=trajectory.routes,
            sampling_masks=masks,
        )
        return [sequence]

    sequences = []
    start = 0
    turns_so_far: list[Turn] = []
    runs = _unbroken_runs(trajectory.turns)
    for turns, prompt in zip(runs, _prompt_arrays(runs), strict=True):
        turns_so_far += turns
        tokens = np.array(turns[-1].sequence[len(prompt) :], np.int32)
        loss_mask = np.zeros(len(tokens), bool)
        for turn in turns:
            first = len(turn.prompt_tokens) - len(prompt)
            loss_mask[first : first + len(turn.tokens)] = True
        span = slice(start, start + int(loss_mask.sum()))
        start = span.stop
        spread = {name: _spread(values, span, loss_mask) for name, values in fields.items()}
        parts = route_parts(turns_so_far)
        sequence = TrainSequence(
            prompt_tokens=prompt,
            tokens=tokens,
            fields=spread,
            loss_mask=loss_mask,
            routes=JoinedRoutes(parts) if parts else None,
            sampling_masks=None if masks is None else masks[span].spread(loss_mask),
        )
        sequences.append(sequence)
    return sequences


def _unbroken_runs(turns: Sequence[Turn]) -> list[list[Turn]]:
    """A turn goes on in the run before it, unless the chat template rewrote something in that."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if not runs or not turn.continues(runs[-1][-1]):
            runs.append([])
        runs[-1].append(turn)
    return runs


def _prompt_arrays(runs: Sequence[Sequence[Turn]]) -> Iterator[np.ndarray]:
    """Each run's prompt. Converting a list is slow, so what the one before has is copied."""
    earlier: list[int] = []
    array = np.zeros(0, np.int32)
    for turns in runs:
        prompt = turns[0].prompt_tokens
        shared = shared_length(earlier, prompt)
        array = np.concatenate([array[:shared], np.array(prompt[shared:], np.int32)])
        earlier = prompt
        yield array


def _spread(values: Any, span: slice, loss_mask: np.ndarray) -> Any:
    """Put a span of the policy's values at the places of its tokens, with zeros between."""
    if np.ndim(values) == 0:
        return values
    spread = np.zeros((len(loss_mask), *values.shape[1:]), values.dtype)
    spread[loss_mask] = values[span]
    return spread
