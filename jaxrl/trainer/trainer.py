"""The trainer: it holds the parameters, and knows no algorithm.

`forward` gives log-probabilities, `forward_backward` adds up the gradient of any loss over tokens,
and `optim_step` applies that gradient. The trainer packs the sequences into micro-batches itself,
and no result depends on how they are packed or sharded. A program is a compiled JAX function.
"""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl.config.keywords import parse_keywords, settings_of
from jaxrl.distributed.compilation import BackgroundCompile
from jaxrl.distributed.program import Program
from jaxrl.errors import InputError
from jaxrl.models.model import Model, refuse_path
from jaxrl.models.network import Params
from jaxrl.storage.paths import locate_workdir
from jaxrl.trainer.batch import MicroBatch
from jaxrl.trainer.forward import TrainerPrograms
from jaxrl.trainer.loss import LossFunction, StaticLoss, merge_metrics
from jaxrl.trainer.mask_writer import MaskWriter, with_bitmaps
from jaxrl.trainer.optimizer import Optimizer, scheduled_rate
from jaxrl.trainer.passes import PackedSequences, abstract_batch, trace_for_model
from jaxrl.trainer.routes import route_metrics
from jaxrl.trainer.sequence import TrainSequence, check_sequences, field_types
from jaxrl.trainer.sizes import BatchDemand, BatchShape, BatchSizer
from jaxrl.trainer.state import TrainState, find_state, restore_state, save_state, starting_state

_ALGORITHMS_SETTINGS = ("optimizer.minibatches_per_step", "optimizer.passes_per_step")
TRAINER_SETTINGS = (
    "rollout.temperature",
    *(name for name in settings_of("optimizer") if name not in _ALGORITHMS_SETTINGS),
)


class Trainer:
    """Trains a model, by AdamW unless the keyword `function` gives another optimizer.

    The keywords are the settings in `TRAINER_SETTINGS`. `temperature` divides the logits, and
    should be the one that was sampled with. A `frozen` trainer has no optimizer, and only gives
    log-probabilities. Every host must make the same calls, and gets the same results.
    """

    def __init__(
        self,
        model: Model,
        *,
        frozen: bool = False,
        demand: BatchDemand | None = None,
        **settings: Any,
    ) -> None:
        """`demand` is the counts and lengths of sequences to compile for, if they are known."""
        refuse_path("Trainer", model)
        config = parse_keywords("Trainer", settings, TRAINER_SETTINGS)
        if not (frozen or model.trainable):
            raise InputError("The model was loaded with trainable=False; pass frozen=True.")
        self.model = model
        self.settings = config.optimizer
        self.optimizer = None if frozen else Optimizer(self.settings, model.network, model.mesh)
        self.sizer = BatchSizer(model, demand, self.settings.micro_batch_tokens_per_shard)
        self.expects_masks = bool(demand and demand.has_sampling_masks)
        self.flops = 0.0
        """The useful floating-point operations of all passes so far."""
        self.trained_positions = 0
        """The positions that `forward_backward` has computed so far, without padding."""
        self._programs = TrainerPrograms(
            network=model.network,
            mesh=model.mesh,
            dtype=model.dtype,
            kernels=model.kernels,
            distribution=model.distribution(config.rollout.temperature),
            remat=model.settings.remat,
            keeps_only_costly=model.is_large_on_cpu,
        )
        self._state: TrainState | None = None
        self._starts_from_files = True
        self._gradients: Params | None = None
        self._loss = 0.0
        self._compiling: BackgroundCompile | None = None

    @property
    def params(self) -> Params:
        """The parameters by their Hugging Face names. An update makes new arrays."""
        return dict(self.load().params)

    @property
    def version(self) -> int:
        """How many updates have moved the parameters."""
        return self._state.updates if self._state else 0

    def forward(
        self, sequences: Sequence[TrainSequence], params: Params | None = None
    ) -> list[np.ndarray]:
        """The log-probability of each sequence's `tokens`, or 0 where its `loss_mask` is false.

        A model with a value head gives, for each token, the value of all that comes before it.
        Other `params` may stand in for the trainer's own.
        """
        checked = check_sequences(self.model, sequences)
        if not any(sequence.prediction_count for sequence in checked):
            return [np.zeros(len(sequence.tokens), np.float32) for sequence in checked]
        used = self.params if params is None else self.model.place(params)
        packed = PackedSequences(self.model, checked, self.sizer)
        self.flops += packed.forward_flops
        self.wait_for_compilation()
        return packed.run(lambda batch: self._programs.logprobs(packed.shape, used, batch), {})

    def forward_backward(
        self,
        sequences: Sequence[TrainSequence],
        loss_fn: LossFunction,
        *,
        return_logprobs: bool = False,
    ) -> dict[str, Any]:
        """Add the gradient of the summed loss of all tokens to the one that `optim_step` applies.

        `loss_fn(outputs, fields)` gives a loss for each token. The result has their sum as `loss`.
        If `loss_fn` also gives a dict of per-token metrics, the result has the sum of each, or its
        maximum if the name ends in `_max`. With `return_logprobs` it has what `forward` gives too.
        For a mixture of experts it has `moe/load_max` and `moe/route_mismatch`.
        """
        self._require_optimizer("forward_backward")
        if return_logprobs and self.model.spec.has_value_head:
            raise InputError("A model with a value head has no logprobs; forward gives its values.")
        checked = check_sequences(self.model, sequences)
        params = self.params
        self.wait_for_compilation()
        if not any(sequence.prediction_count for sequence in checked):
            self._gradients = self._gradients or self._programs.zero_gradients()
            zeros = [np.zeros(len(sequence.tokens), np.float32) for sequence in checked]
            return {"loss": 0.0} | ({"logprobs": zeros} if return_logprobs else {})
        packed = PackedSequences(self.model, checked, self.sizer)
        loss = trace_for_model(self.model, loss_fn, packed.shape, field_types(checked))
        if self._gradients is None:
            self.model.make_room()
            self._gradients = self._programs.zero_gradients()
        metrics_by_batch = []
        route_counts = []

        def accumulate(batch: MicroBatch) -> jax.Array:
            """Run the model, differentiate the loss, and add to the gradient; see forward.py."""
            self._gradients, report = self._programs.accumulate(
                packed.shape, params, self._gradients, batch, loss
            )
            metrics_by_batch.append(report.metrics)
            if report.route_counts is not None:
                route_counts.append(report.route_counts)
            return report.logprobs

        try:
            with TraceAnnotation("gradient"):
                logprobs = packed.run(accumulate, dict(loss.used_types))
        except BaseException:  # After Ctrl-C, a second try must not add to a part of the first.
            self._drop_gradient()
            raise
        self.flops += self.model.network.passes_per_gradient * packed.forward_flops
        self.trained_positions += packed.positions
        metrics: dict[str, Any] = merge_metrics(jax.device_get(metrics_by_batch))
        self._loss += metrics["loss"]
        if route_counts:
            metrics |= route_metrics(jax.device_get(route_counts))
        return metrics | ({"logprobs": logprobs} if return_logprobs else {})

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clip the norm of the gradient that has been added up, apply it, and start a new one.

        By default the rate follows the trainer's schedule. A gradient that is zero or not finite
        moves nothing, and the result then has `skipped` 1. Its `grad_norm` is that before clipping.
        """
        optimizer = self._require_optimizer("optim_step")
        if self._gradients is None:
            raise InputError("There is no gradient to apply; call forward_backward first.")
        state = self.load()
        rate = scheduled_rate(self.settings, state.updates)
        if learning_rate is not None:
            given = parse_keywords("optim_step", {"learning_rate": learning_rate}, TRAINER_SETTINGS)
            rate = given.optimizer.learning_rate
        norm = float(optimizer.norm(self._gradients))
        is_usable = norm > 0 and math.isfinite(norm) and math.isfinite(self._loss)
        if is_usable:
            trained = self.model.network.only_trained(state.params)
            with TraceAnnotation("optimizer"):
                trained, state.optimizer_state = optimizer.apply(
                    self._gradients, state.optimizer_state, trained, norm, rate
                )
            state.params = state.params | jax.block_until_ready(trained)
            state.updates += 1
        else:
            state.skipped_updates += 1
        self._drop_gradient()
        return {"grad_norm": norm, "learning_rate": rate, "skipped": int(not is_usable)}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the parameters and the optimizer's state, in place of the folder's last save."""
        optimizer = self._require_optimizer("save")
        if self._gradients is not None:
            raise InputError(
                "A gradient is waiting, and would not be saved; call optim_step first."
            )
        save_state(locate_workdir(folder), self.load(), self.model, optimizer)

    def restore(self, folder: str | os.PathLike[str], *, with_optimizer: bool = True) -> None:
        """Go on from what `save` wrote, or from the newest checkpoint in a run's workdir.

        Of a run, a model with a value head gets the critic, and any other the policy.
        """
        path = locate_workdir(folder)
        number, stored = find_state(path, self.model, self.optimizer if with_optimizer else None)
        # There may be no room for two states, so the present one goes before the next is read.
        self._drop_gradient()
        self._state = None
        self._starts_from_files = False
        self._state = restore_state(
            path, number, stored, self.model, self.optimizer, with_optimizer=with_optimizer
        )

    def load(self) -> TrainState:
        """The trainer's state. The first call reads the model's files, unless it was restored."""
        if self._state is None:
            if not self._starts_from_files:
                raise InputError("The trainer has no parameters, because its restore failed.")
            self._state = starting_state(self.model, self.optimizer)
        return self._state

    def frozen_copy(self) -> "Trainer":
        """A frozen trainer with the starting parameters, which shares this one's programs."""
        frozen = copy.copy(self)
        frozen.optimizer = None
        frozen.flops = 0.0
        frozen._state = None
        frozen._starts_from_files = True
        frozen._gradients = None
        return frozen

    def programs(self, shape: BatchShape, loss: StaticLoss | None = None) -> dict[str, Program]:
        """The program of `forward` for one shape, or given a loss those of an update, by name."""
        params = self.model.abstract_params
        masks = MaskWriter(self.model, shape) if self.expects_masks else None
        bitmaps = masks.abstract_bitmaps if masks else None
        programs = {"write_masks": masks.program()} if masks else {}
        if loss is None:
            batch = with_bitmaps(abstract_batch(self.model, shape, {}), bitmaps)
            return programs | {"forward": Program(self._programs.logprobs, (shape, params, batch))}
        optimizer = self._require_optimizer("an update")
        traced = trace_for_model(self.model, loss, shape, loss.field_types)
        batch = with_bitmaps(abstract_batch(self.model, shape, dict(traced.used_types)), bitmaps)
        trained = self.model.abstract_trained
        state = optimizer.abstract_state
        return programs | {
            "gradient": Program(self._programs.accumulate, (shape, params, trained, batch, traced)),
            "norm": Program(optimizer.norm, (trained,)),
            "optimizer": Program(optimizer.apply, (trained, state, trained, 1.0, 1.0)),
        }

    def compile_in_background(self, loss: StaticLoss) -> None:
        """Compile an update for the shortest expected sequences, while the caller samples."""
        programs = self.programs(self.sizer.expected_shapes[0], loss).values()

        def compile_all() -> None:
            for program in programs:
                program.lower().compile()

        self._compiling = BackgroundCompile(compile_all)

    def wait_for_compilation(self) -> None:
        if self._compiling:
            self._compiling.close()

    def _drop_gradient(self) -> None:
        self._gradients = None
        self._loss = 0.0

    def _require_optimizer(self, action: str) -> Optimizer:
        if self.optimizer is None:
            raise InputError(f"This trainer is frozen, and {action} needs an optimizer.")
        return self.optimizer
