"""Ask the sampler for the open turns of a group's episodes.

What all the group's prompts begin with is its shared prompt. The rest of a turn's prompt counts as
tokens that its sample has already, and is read into the sample's own cache unless it is there.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxrl.records import Turn, shared_length
from jaxrl.sampling.scheduler import Call, Request
from jaxrl.sampling.sizes import SamplerSizes


def turn_request(
    episodes: Mapping[int, Sequence[Turn]], sizes: SamplerSizes, allowed: Callable[[Turn], int]
) -> Request | None:
    """`episodes` holds all turns of one group by sample index, those of finished episodes too,
    so that the shared prompt only ever shrinks. `allowed` gives a turn's most new tokens.
    """
    asking = {i: turns for i, turns in episodes.items() if turns and not turns[-1].stop_reason}
    if not asking:
        return None
    # A slot begins by reading a token, so no prompt's last one is shared.
    heads = [turn.prompt_tokens[:-1] for turns in episodes.values() for turn in turns]
    shared = min(shared_length(min(heads), max(heads)), sizes.prompt_capacity, sizes.prefill_tokens)
    so_far, calls = {}, {}
    for index, (*earlier, turn) in asking.items():
        sequence, start = turn.sequence, len(turn.prompt_tokens) - shared - 1
        before = sequence if turn.tokens else earlier[-1].sequence if earlier else []
        unchanged = max(0, shared_length(before, sequence) - shared)
        so_far[index] = np.array(sequence[shared + 1 :], np.int32)
        calls[index] = Call(len(earlier), sequence[shared], start, start + allowed(turn), unchanged)
    return Request(sequence[: shared + 1], list(asking), so_far, calls)
