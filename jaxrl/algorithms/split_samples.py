"""Sums over a whole sample that is split into several sequences.

An episode is split where its history was rewritten. GSPO's ratio and a correction at the sequence
level are still those of the episode, whose sequences may lie in different micro-batches. So each
sequence gets the sums over the others as fields. That can take a forward pass, but no result
depends on the packing.
"""

from collections.abc import Sequence

import numpy as np

from jaxrl.config.resolve import ResolvedAlgorithm
from jaxrl.trainer.sequence import TrainSequence
from jaxrl.trainer.trainer import Trainer

SplitSample = Sequence[TrainSequence]

NO_OTHER_SEQUENCES = {"other_tokens": 0.0, "other_log_ratio": 0.0, "other_gap": 0.0}
"""The fields of a sample that is one sequence."""


def sum_other_sequences(
    samples: Sequence[SplitSample], trainer: Trainer, settings: ResolvedAlgorithm
) -> None:
    """Set those of the `other_` fields that the loss reads, for the policy as it is now."""
    sequences = [sequence for sample in samples for sequence in sample]
    if not sequences:
        return
    # In its first update the policy is the old policy, and every ratio is 1.
    has_moved = sequences[0].fields["has_old_logprobs"]
    old = [sequence.fields["old_logprobs"] for sequence in sequences]
    if settings.surrogate == "sequence_clipped" and has_moved:
        now = trainer.forward(sequences)
        _set_sums(samples, "other_log_ratio", list(map(np.subtract, now, old)))
        _set_sums(samples, "other_tokens", [np.ones(len(logprobs)) for logprobs in now])
    if settings.correction != "none" and settings.correction_level == "sequence":
        only_stale = settings.correction == "truncate_carried"
        if only_stale and not any(sequence.fields["is_stale"].any() for sequence in sequences):
            return
        gaps = []
        for sequence, logprobs in zip(
            sequences, old if has_moved else trainer.forward(sequences), strict=True
        ):
            gap = logprobs - sequence.fields["sampled_logprobs"]
            gaps.append(np.where(sequence.fields["is_stale"], gap, 0) if only_stale else gap)
        _set_sums(samples, "other_gap", gaps)


def _set_sums(samples: Sequence[SplitSample], name: str, values: Sequence[np.ndarray]) -> None:
    """`values` has an array for each sequence of each sample. Only tokens with a loss count."""
    remaining = iter(values)
    for sample in samples:
        sums = [next(remaining)[sequence.loss_mask].sum(dtype=float) for sequence in sample]
        total = sum(sums)
        for sequence, own in zip(sample, sums, strict=True):
            sequence.fields[name] = total - own
