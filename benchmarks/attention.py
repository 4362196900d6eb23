"""Count the training attention that the kernels compute, over what the sequences need.

    python -m benchmarks.attention [--groups=N] [WORKLOAD ...]

The workloads are those of `benchmarks.scheduling`. The real packer lays them out in the shapes that
H100s would have, so this needs the `cuda` extra, but no GPU. Needed are the pairs of a distinct
prefix and a token of it. Computed are all pairs of the tiles that a kernel's own lists name.
"""

import argparse
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from benchmarks import scheduling
from benchmarks.markdown import table
from benchmarks.scheduling import CONTEXT_TOKENS, Workload
from jaxrl import Episode
from jaxrl.config.parse import parse
from jaxrl.kernels.attention import TreeMask
from jaxrl.kernels.gpu.attention import Layout
from jaxrl.kernels.tiles import Comparisons, pad_tokens
from jaxrl.kernels.tpu.attention import choose_tiling
from jaxrl.models.spec import AttentionSpec
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.workload import Workload as PlannedWork
from jaxrl.trainer.batch import micro_batches
from jaxrl.trainer.forest import Forest
from jaxrl.trainer.passes import PackedSequences
from jaxrl.trainer.sequence import CheckedSequence
from jaxrl.trainer.trainer import Trainer

DROPS_REPLIES = "agent-that-drops-replies"
"""Its chat template leaves earlier replies out of the history, so that each turn is a branch."""
WORKLOADS = {name: scheduling.WORKLOADS[name] for name in ("0.6b", "8b", "agent")}
WORKLOADS[DROPS_REPLIES] = WORKLOADS["agent"]
HOPPER_PASSES = ("Hopper, forward", "Hopper, dq", "Hopper, dk and dv")


def draw_sequences(workload: Workload, drops_replies: bool) -> list[CheckedSequence]:
    """The sequences of one update, with random tokens."""
    random = np.random.default_rng(0)
    prompts = [_tokens(random, length) for length in workload.prompt_lengths(random)]
    by_turn = [workload.reply_lengths(random) for _ in range(workload.turns)]
    return [
        sequence
        for index, lengths in enumerate(np.transpose(by_turn))
        for sequence in _episode(
            random, prompts[index // workload.group_size], lengths, drops_replies
        )
    ]


def _tokens(random: np.random.Generator, count: int) -> np.ndarray:
    return random.integers(150_000, size=count, dtype=np.int32)


def _episode(
    random: np.random.Generator, prompt: np.ndarray, lengths: np.ndarray, drops_replies: bool
) -> list[CheckedSequence]:
    """One sequence, or one for each turn. The episode ends when its context is full."""
    history = prompt
    has_loss = np.zeros(len(prompt), bool)
    sequences = []
    for length in lengths:
        reply = _tokens(random, min(length, CONTEXT_TOKENS - len(history)))
        if drops_replies:
            sequences.append(_sequence(history, reply, np.ones(len(reply), bool)))
        else:
            history = np.concatenate([history, reply])
            has_loss = np.pad(has_loss, (0, len(reply)), constant_values=True)
            sequences = [_sequence(prompt, history[len(prompt) :], has_loss[len(prompt) :])]
        result = _tokens(random, scheduling.tool_result_length(random))
        history = np.concatenate([history, result])
        has_loss = np.pad(has_loss, (0, len(result)))
        if len(history) >= CONTEXT_TOKENS:
            break
    return sequences


def _sequence(prompt: np.ndarray, tokens: np.ndarray, has_loss: np.ndarray) -> CheckedSequence:
    return CheckedSequence(
        prompt_tokens=prompt, tokens=tokens, fields={}, loss_mask=has_loss, routes=None
    )


def unused_agent(episode: Episode) -> None:
    """A config with an agent gets an agent's shapes. No episode runs here."""


def planned_trainer(workload: Workload) -> Trainer:
    """A trainer for the workload's H100s, with no weights."""
    settings = {
        "model.path": f"example:shapes/Qwen/{workload.model}",
        "data.max_prompt_tokens": 250,
        "rollout.prompts_per_step": workload.groups,
        "rollout.samples_per_prompt": workload.group_size,
        "rollout.max_new_tokens": workload.cap,
    }
    if workload.turns > 1:
        del settings["data.max_prompt_tokens"]
        settings["rollout.agent"] = f"{__spec__.name}:unused_agent"
        settings["rollout.max_context_tokens"] = CONTEXT_TOKENS
    return PlannedWork(parse({}, settings)).engine(pod_devices(f"h100-{workload.gpus}", 1)).trainer


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tile_counts(mask: TreeMask, query_group: int, dim: int) -> dict[str, tuple[jax.Array, float]]:
    """For each kernel, the tiles that it visits for these rows, and a tile's pairs for one head."""
    tokens = mask.positions.shape[1]
    layout = Layout.of(tokens, dim)
    _, comparisons = layout.arrange(mask, None, query_group)
    tilings = layout.forward, layout.queries, layout.keys
    counts = {
        name: (tiling.tiles(comparisons).visible.sum(), tiling.rows * tiling.columns / query_group)
        for name, tiling in zip(HOPPER_PASSES, tilings, strict=True)
    }
    on_tpu = choose_tiling(tokens, query_group, dim)
    padded = jax.tree.map(lambda x: pad_tokens(x, on_tpu.tokens), mask)
    tiles = on_tpu.tiles(Comparisons.of(padded, None))
    return counts | {"TPU": (tiles.visible.sum(), on_tpu.tokens**2)}


def computed_over_needed(name: str, groups: int | None = None) -> tuple[dict[str, float], int]:
    """The ratio for each kernel, and the tokens of a row. `groups` takes only the first so many."""
    workload = WORKLOADS[name]
    trainer = planned_trainer(workload)
    drawn = replace(workload, groups=min(groups or workload.groups, workload.groups))
    sequences = draw_sequences(drawn, drops_replies=name == DROPS_REPLIES)
    packed = PackedSequences(trainer.model, sequences, trainer.sizer)
    forest = Forest(sequences)
    needed = sum(x.length * (x.start + x.end + 1) // 2 for x in forest.parents_first())

    attention = trainer.model.spec.layers[0].mixer
    assert isinstance(attention, AttentionSpec)
    computed: Counter[str] = Counter()
    for batch, _ in micro_batches(forest, packed.rows, packed.shape, shards=1, types={}):
        counts = _tile_counts(batch.mask, attention.heads // attention.kv_heads, attention.head_dim)
        computed.update(
            {kernel: int(tiles) * int(pairs) for kernel, (tiles, pairs) in counts.items()}
        )
    ratios = {kernel: computed[kernel] / needed for kernel in (*HOPPER_PASSES, "TPU")}
    return ratios, packed.shape.row_tokens


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--groups", type=int, help="draw no more groups than this")
    flags = parser.parse_args(arguments)
    if unknown := set(flags.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {', '.join(sorted(unknown))}")
    if flags.groups is not None and flags.groups < 1:
        parser.error("--groups must be at least 1")
    jax.config.update("jax_platforms", "cpu")
    rows = {}
    for name in flags.workloads or WORKLOADS:
        ratios, row_tokens = computed_over_needed(name, flags.groups)
        rows[name] = {"Row": f"{row_tokens:,}"} | {key: f"{x:.2f}" for key, x in ratios.items()}
    print(table(rows))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
