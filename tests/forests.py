"""Seeded random sequences that share prefixes, and the rows that the real packer makes of them."""

import numpy as np

from jaxrl.trainer.batch import micro_batches
from jaxrl.trainer.forest import Forest
from jaxrl.trainer.packing import pack
from jaxrl.trainer.row import Row
from jaxrl.trainer.sequence import CheckedSequence, TrainSequence
from jaxrl.trainer.sizes import BatchShape


def random_sequences(random, count, longest, ids=range(14)):
    """Most go on from some part of an earlier one. Some repeat one whole, or end inside one."""
    texts = []
    sequences = []
    for _ in range(count):
        start = []
        if texts and random.random() < 0.85:
            earlier = texts[random.integers(len(texts))]
            start = earlier[: random.choice([len(earlier), random.integers(1, len(earlier) + 1)])]
        added = random.choice([0, 1, 2, 3, longest // 8, longest // 3]) + 2 * (len(start) < 2)
        text = [*start, *random.choice(ids, size=added).tolist()][:longest]
        texts.append(text)
        prompt = random.integers(1, len(text))
        length = len(text) - prompt
        sequence = TrainSequence(
            prompt_tokens=text[:prompt],
            tokens=text[prompt:],
            fields={"advantage": random.normal(size=length)},
            loss_mask=random.random(length) < random.choice([0.5, 1]),
        )
        sequences.append(sequence)
    return sequences


def checked(sequences):
    """As `check_sequences` gives them, with no model to check them against."""
    return [
        CheckedSequence(
            prompt_tokens=np.array(x.prompt_tokens, np.int32),
            tokens=np.array(x.tokens, np.int32),
            fields={name: np.broadcast_to(v, len(x.tokens)) for name, v in x.fields.items()},
            loss_mask=np.ones(len(x.tokens), bool) if x.loss_mask is None else x.loss_mask,
            routes=x.routes,
        )
        for x in sequences
    ]


def packed(sequences, width, shards=1, rows_per_shard=None, types=None):
    """The micro-batches, each with its places. By default one micro-batch has all the rows."""
    forest = Forest(checked(sequences))
    rows = [Row(forest.sequences, bundle.members) for bundle in pack(forest, width)]
    shape = BatchShape(
        row_tokens=width,
        rows_per_shard=rows_per_shard or len(rows),
        longest_sample=width,
        head_chunk_tokens=128,
        scan_layers=False,
    )
    return list(micro_batches(forest, rows, shape, shards, types or {}))


def path_to(batch, row, index):
    """The indices of a token's ancestors and its own, found without the mask."""
    path = []
    while index >= 0:
        path.append(index)
        index = batch.ancestry.parent[row, index]
    return np.array(path[::-1])


def leaf_paths(batch):
    """The row and the path of each token that is no parent."""
    return [
        (row, path_to(batch, row, index))
        for row, index in np.argwhere(batch.mask.subtree_end > 0)
        if index not in batch.ancestry.parent[row]
    ]
