"""The updates of one step."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation, annotate_function

from jaxrl.config.schema import OptimizerConfig
from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.learning.gradients import Gradients
from jaxrl.learning.loss import Others, Totals
from jaxrl.learning.optimizer import Optimizer, learning_rate
from jaxrl.learning.packing import Batch, longest_packed, pack, row_counts, with_loss
from jaxrl.models.network import Params
from jaxrl.types import Group

Pause = Callable[[], None]


def _go_on() -> None:
    pass


@dataclass
class Policy:
    """What training changes."""

    weights: Params
    """All of them, frozen ones too."""
    optimizer_state: Any
    updates: int = 0
    """Those that moved the weights: the policy's version, and its place in the schedule."""
    skipped_updates: int = 0


class Frozen(NamedTuple):
    """A model that only gives log-probabilities."""

    programs: Gradients
    weights: Params


@dataclass
class MicroBatch:
    """A batch on the devices, with what later passes over it reuse."""

    batch: Batch
    others: Others
    has_old: bool


class Minibatch(NamedTuple):
    """What one update is made from."""

    micro_batches: list[MicroBatch]
    versions: np.ndarray
    """Of each token that counts in the loss."""
    flops: float
    """The useful ones of all passes."""


class Update(NamedTuple):
    totals: Totals
    norm: float
    lags: np.ndarray
    """For each token, the updates made since it was sampled."""


@dataclass(frozen=True)
class Learner:
    gradients: Gradients
    optimizer: Optimizer
    config: OptimizerConfig
    reference: Frozen | None = None
    """The starting model, if there is a KL term."""
    teacher: Frozen | None = None
    seed: int = 0

    def update(
        self, policy: Policy, groups: Sequence[Group], pause: Pause = _go_on
    ) -> tuple[dict[str, float], float]:
        """Train on groups that have advantages, and return the metrics and the FLOPs spent.

        `pause` is called between micro-batches while the policy is unchanged, and may raise.
        """
        first, *later = self._deal(groups)
        # The first update finds its own old log-probabilities. The others come too late for that.
        old = None if self.gradients.algorithm.supervised else policy.weights
        minibatches = [self.prepare(first, policy.updates, None, pause)]
        minibatches += [self.prepare(part, policy.updates, old, pause) for part in later]
        rate = learning_rate(self.config, policy.updates)
        updates = [
            self._one_update(policy, minibatch, _go_on if number else pause)
            for number, minibatch in enumerate(minibatches * self.config.passes_per_step)
        ]
        jax.block_until_ready(policy.weights)
        metrics = self._metrics(updates) | {
            "train/learning_rate": rate,
            "train/updates": policy.updates,
            "train/skipped_updates": policy.skipped_updates,
        }
        return metrics, sum(minibatch.flops for minibatch in minibatches)

    def compiler(self, weights: Params) -> Callable[[], None]:
        """A function that compiles an update in its smallest shape, and touches no array."""
        programs, optimizer = self.gradients, self.optimizer
        batch = next(programs.put([[]], 0, programs.sizes.shape_for(0)))
        like = batch.sampled_logprobs
        others = Others(like, *(like if m else None for m in (self.reference, self.teacher)))
        weights, batch, others = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
            (weights, batch, others),
        )

        def compile_programs() -> None:
            sums, trained = programs.zero_sums.eval_shape(), programs.model.only_trained(weights)
            programs.accumulate.lower(weights, sums, batch, others, False).compile()
            optimizer.norm.lower(trained).compile()
            optimizer.apply.lower(trained, optimizer.abstract_state, trained, 1.0, 1.0).compile()

        return compile_programs

    def _deal(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Whole groups, shuffled by the seed and by which groups they are."""
        key = *root_key(self.seed, Purpose.MINIBATCHES), min(g.draw.index for g in groups)
        order = np.random.default_rng(key).permutation(len(groups))
        parts = np.array_split(order, min(self.config.minibatches_per_step, len(groups)))
        return [[groups[index] for index in sorted(part)] for part in parts]

    def _metrics(self, updates: Sequence[Update]) -> dict[str, float]:
        totals = functools.reduce(Totals.merge, (update.totals for update in updates))
        lags = np.concatenate([update.lags for update in updates])
        tokens = max(1, len(lags))
        metrics = {
            "train/loss": statistics.fmean(update.totals.loss for update in updates),
            "train/grad_norm": statistics.fmean(update.norm for update in updates),
        }
        if self.reference:
            metrics["train/kl"] = float(totals.kl) / tokens
        if self.teacher:
            metrics["train/teacher_kl"] = float(totals.teacher_kl) / tokens
        if self.gradients.algorithm.supervised:
            return metrics
        return metrics | {
            "train/clip_fraction": float(totals.clipped) / tokens,
            "train/correction_clip_fraction": float(totals.correction_clipped) / tokens,
            "train/logprob_gap_max": float(totals.gap_max),
            "train/staleness_max": int(lags.max(initial=0)),
            "train/staleness_mean": int(lags.sum()) / tokens,
        }

    @functools.partial(annotate_function, name="packing")
    def prepare(
        self,
        groups: Sequence[Group],
        version: int = 0,
        old_weights: Params | None = None,
        pause: Pause = _go_on,
    ) -> Minibatch:
        programs, algorithm = self.gradients, self.gradients.algorithm
        # Every host has all the groups, so all choose the same shape.
        shape = programs.sizes.shape_for(longest_packed(groups, algorithm))
        rows = pack(groups, algorithm, shape.row_tokens)
        models = [old_weights and Frozen(programs, old_weights), self.reference, self.teacher]
        batches = []
        for batch in programs.put(rows, version, shape):
            old, *rest = (m.programs.logprobs(m.weights, batch) if m else None for m in models)
            others = Others(batch.sampled_logprobs if old is None else old, *rest)
            batches.append(MicroBatch(batch, jax.block_until_ready(others), old is not None))
            if any(models):
                pause()
        counts = row_counts(rows)
        passes = programs.model.passes_per_gradient * self.config.passes_per_step
        flops = passes * programs.model.forward_flops(*counts)
        flops += sum(m.programs.model.forward_flops(*counts) for m in models if m)
        versions = [r.policy_versions for g in groups for r in with_loss(g, algorithm)]
        return Minibatch(batches, np.concatenate([np.zeros(0, np.int32), *versions]), flops)

    @functools.partial(annotate_function, name="gradient")
    def gradient(
        self, weights: Params, minibatch: Minibatch, pause: Pause = _go_on
    ) -> tuple[Params, Totals]:
        sums, previous = self.gradients.zero_sums(), None
        for micro in minibatch.micro_batches:
            sums, old = self.gradients.accumulate(
                weights, sums, micro.batch, micro.others, micro.has_old
            )
            micro.others, micro.has_old = micro.others._replace(old=old), True
            jax.block_until_ready(previous)  # run one ahead of the devices, and no further
            previous = old
            pause()
        return sums[0], jax.device_get(sums[1])

    def _one_update(self, policy: Policy, minibatch: Minibatch, pause: Pause) -> Update:
        gradients, totals = self.gradient(policy.weights, minibatch, pause)
        norm, lags = float(self.optimizer.norm(gradients)), policy.updates - minibatch.versions
        if norm > 0 and math.isfinite(norm) and math.isfinite(totals.loss):
            rate = learning_rate(self.config, policy.updates)
            trained = self.gradients.model.only_trained(policy.weights)
            with TraceAnnotation("optimizer"):
                trained, policy.optimizer_state = self.optimizer.apply(
                    trained, policy.optimizer_state, gradients, norm, rate
                )
            policy.weights = policy.weights | trained
            policy.updates += 1
        else:
            policy.skipped_updates += 1
        return Update(totals, norm, lags)
