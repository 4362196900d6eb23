"""What the trainer runs on the devices: a packed micro-batch, forward and backward."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl.distributed.mesh import platform, replicated, true_precision
from jaxrl.kernels.backends import Kernels
from jaxrl.kernels.costly import keep_only_costly
from jaxrl.kernels.logprobs import Distribution
from jaxrl.models.network import Network, Params
from jaxrl.models.transformer import AllRoutes, Remat
from jaxrl.trainer.batch import MicroBatch
from jaxrl.trainer.head import sharded_logprobs
from jaxrl.trainer.loss import LossInputs, Metrics, PerToken, TracedLoss
from jaxrl.trainer.operations import TrainerOperations
from jaxrl.trainer.routes import RouteCounts
from jaxrl.trainer.scanning import LayerScan
from jaxrl.trainer.sizes import BatchShape
from jaxrl.trainer.values import sharded_values

_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""By default XLA runs each operation on a CPU as early as it can, even one that remat puts off."""


class _Result(NamedTuple):
    """What a forward pass gives."""

    logprobs: PerToken
    """The log-probability of each prediction's target, or a value head's value. Padding has 0."""
    entropy: PerToken
    own_routes: AllRoutes | None
    handed_on: Params
    """See `scanning.py`."""


class Report(NamedTuple):
    """What a backward pass gives beside the gradient."""

    metrics: Metrics
    logprobs: PerToken
    route_counts: RouteCounts | None


class TrainerPrograms:
    """The jitted passes of one model. They hold no parameters.

    Every host gets all the log-probabilities, and so can hand each sequence its own.
    """

    def __init__(
        self,
        *,
        network: Network,
        mesh: Mesh,
        dtype: str,
        kernels: Kernels,
        distribution: Distribution,
        remat: bool,
        keeps_only_costly: bool,
    ) -> None:
        self._network = network
        self._mesh = mesh
        self._dtype = dtype
        self._kernels = kernels
        self._distribution = distribution
        self._remat = remat
        self._layer_remat: Remat | None = None
        if remat:
            self._layer_remat = jax.checkpoint
        elif keeps_only_costly:
            self._layer_remat = keep_only_costly

        def zero_gradients() -> Params:
            specs = network.only_trained(network.param_specs)
            return {name: jnp.zeros(spec.shape, jnp.float32) for name, spec in specs.items()}

        def forward_only(shape: BatchShape, params: Params, batch: MicroBatch) -> PerToken:
            with true_precision(mesh, dtype):
                return self._forward(shape, params, batch, with_entropy=False).logprobs

        by_param = network.only_trained(network.shardings(mesh))
        everywhere = replicated(mesh)
        self.zero_gradients = jax.jit(zero_gradients, out_shardings=by_param)
        self.logprobs = jax.jit(forward_only, out_shardings=everywhere, static_argnums=0)
        self.accumulate = jax.jit(
            self._accumulate,
            out_shardings=(by_param, everywhere),
            static_argnums=0,
            donate_argnums=2,
            compiler_options=_CPU_OPTIONS if platform(mesh) == "cpu" else None,
        )

    def _accumulate(
        self,
        shape: BatchShape,
        params: Params,
        gradients: Params,
        batch: MicroBatch,
        loss: TracedLoss,
    ) -> tuple[Params, Report]:
        """Add a micro-batch's gradient to `gradients`."""

        def total_loss(trained: Params) -> tuple[Any, Report]:
            result = self._forward(shape, params | trained, batch, loss.uses_entropy)
            inputs = LossInputs(
                logprobs=result.logprobs,
                entropy=result.entropy,
                segment=batch.predictions.segment,
                loss_mask=batch.predictions.segment > 0,
                fields=batch.predictions.fields,
            )
            metrics = loss(inputs)
            counts = None
            if batch.routes is not None:
                experts = self._network.spec.experts
                assert experts is not None
                assert result.own_routes is not None
                counts = batch.routes.tally(result.own_routes, experts.count)
            report = Report(metrics=metrics, logprobs=result.logprobs, route_counts=counts)
            return (metrics["loss"], result.handed_on), report

        with true_precision(self._mesh, self._dtype):
            trained = self._network.only_trained(params)
            outputs, pull_back, report = jax.vjp(total_loss, trained, has_aux=True)
            total, handed_on = outputs
            # The scan adds to these sums itself, a layer at a time.
            earlier_sums = {name: gradients[name] for name in handed_on}
            (found,) = pull_back((jnp.ones_like(total), earlier_sums))
        sums = {
            name: gradient if name in handed_on else gradients[name] + gradient
            for name, gradient in found.items()
        }
        return sums, report

    def _forward(
        self, shape: BatchShape, params: Params, batch: MicroBatch, with_entropy: bool
    ) -> _Result:
        transformer = self._network.bind(params)
        operations = TrainerOperations(
            spec=transformer.spec, mesh=self._mesh, kernels=self._kernels, shape=shape, batch=batch
        )
        scan = LayerScan(
            network=self._network,
            params=params,
            mesh=self._mesh,
            dtype=self._dtype,
            remat=self._remat,
            stacks=shape.stack_layers,
        )
        output = transformer(
            batch.tokens,
            batch.mask.positions,
            operations,
            dtype=self._dtype,
            routes=None if batch.routes is None else batch.routes.to_replay(),
            remat=self._layer_remat,
            scan=scan if shape.scan_layers else None,
        )
        if transformer.score is not None:
            values = sharded_values(self._mesh, output.hidden, transformer.score, batch.predictions)
            return _Result(
                logprobs=values,
                entropy=jnp.zeros_like(values),
                own_routes=output.routes,
                handed_on=scan.handed_on,
            )
        logprobs, entropy = sharded_logprobs(
            self._mesh,
            self._distribution,
            output.hidden,
            transformer.head,
            batch.predictions,
            chunk_tokens=shape.head_chunk_tokens,
            with_entropy=with_entropy,
        )
        return _Result(
            logprobs=logprobs,
            entropy=entropy,
            own_routes=output.routes,
            handed_on=scan.handed_on,
        )
