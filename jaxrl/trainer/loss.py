"""Loss functions, and how one becomes part of the trainer's compiled program.

A user often makes a loss anew for each call, as a lambda that closes over a number. Keyed by its
identity, it would compile the whole model every time. Keyed by its code, it would keep a stale
number. So it is traced on each call, its numbers become inputs, and the rest of it is the key.
"""

import abc
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Bool, Float, Int

from jaxrl.errors import InputError, suggest
from jaxrl.trainer.sequence import FieldType

PerToken = Float[Array, "rows tokens"]
Fields = Mapping[str, Array]
Metrics = dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class _Sequences:
    """The tokens of a micro-batch, in which many sequences lie side by side."""

    segment: Int[Array, "rows tokens"]
    loss_mask: Bool[Array, "rows tokens"]

    def sequence_sum(self, values: PerToken) -> PerToken:
        """For each token, the sum of `values` over the tokens of its sequence that have a loss."""

        def of_row(row_values: Array, segment: Array) -> Array:
            return jax.ops.segment_sum(row_values, segment, len(segment) + 1)[segment]

        sums = jax.vmap(of_row)(jnp.where(self.loss_mask, values, 0), self.segment)
        return jnp.where(self.loss_mask, sums, 0)

    def sequence_mean(self, values: PerToken) -> PerToken:
        """Like `sequence_sum`, divided by the number of those tokens."""
        lengths = self.sequence_sum(jnp.ones_like(self.segment, jnp.float32))
        return self.sequence_sum(values) / jnp.maximum(lengths, 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Outputs(_Sequences):
    """What a language model predicts in a micro-batch."""

    logprobs: PerToken
    """The log-probability of each token, given all the tokens before it and any sampling mask."""
    entropy: PerToken
    """The entropy of the distribution that the token was predicted by."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ValueOutputs(_Sequences):
    """What a model with a value head predicts in a micro-batch."""

    values: PerToken
    """For each token, the value of all the tokens before it."""


LossFunction = Callable[[Any, Fields], PerToken | tuple[PerToken, Metrics]]
"""Gives each token's loss from `Outputs` or `ValueOutputs`, and may also give a dict to report."""


class StaticLoss(abc.ABC):
    """A loss that is a frozen dataclass. Equal ones share a program, and are traced only once."""

    @property
    @abc.abstractmethod
    def field_types(self) -> dict[str, FieldType]:
        """The fields that it reads. With them it can be compiled before there is any sequence."""

    @abc.abstractmethod
    def __call__(self, outputs: Any, fields: Fields) -> tuple[PerToken, Metrics]: ...


class LossInputs(NamedTuple):
    """All the arrays that a loss may read."""

    logprobs: Any
    """Or the values, if the model has a value head."""
    entropy: Any
    segment: Any
    loss_mask: Any
    fields: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Computation:
    """A loss without its numbers. Two that have the same key compute the same."""

    key: Hashable
    function: Callable[[list[Any], LossInputs], Metrics] = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TracedLoss:
    """A loss as an argument of a jitted function, which compiles once for each computation."""

    constants: list[Any]
    computation: _Computation = field(metadata={"static": True})
    used_types: tuple[tuple[str, FieldType], ...] = field(metadata={"static": True})
    """The fields that it reads. No other is sent to the devices."""
    uses_entropy: bool = field(metadata={"static": True})

    def __call__(self, inputs: LossInputs) -> Metrics:
        """The `loss` and each metric, reduced over the tokens that have a loss."""
        return self.computation.function(self.constants, inputs)


def trace_loss(
    loss_fn: LossFunction,
    batch_shape: tuple[int, int],
    types: Mapping[str, FieldType],
    *,
    of_values: bool = False,
) -> TracedLoss:
    """`of_values` says that the loss gets `ValueOutputs`."""
    if not _takes_two_arguments(loss_fn):
        raise InputError(f"The loss must be a function of (outputs, fields), not {loss_fn!r:.60}.")
    trace = _trace_once if isinstance(loss_fn, StaticLoss) else _trace
    return trace(loss_fn, batch_shape, tuple(sorted(types.items())), of_values)


def merge_metrics(parts: list[dict[str, Any]]) -> dict[str, float]:
    """Combine the metrics of several micro-batches, as each combined those of its tokens."""
    return {
        name: float((np.max if _is_maximum(name) else np.sum)([float(x[name]) for x in parts]))
        for name in parts[0]
    }


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # Some compiled functions, such as jitted ones, show no signature.
        pass
    return True


def _is_maximum(name: str) -> bool:
    return name.endswith("_max")


def _trace(
    loss_fn: LossFunction,
    batch_shape: tuple[int, int],
    types: tuple[tuple[str, FieldType], ...],
    of_values: bool,
) -> TracedLoss:
    read: set[str] = set()
    evaluate = functools.partial(_evaluate, loss_fn, of_values)
    inputs = _abstract_inputs(batch_shape, dict(types))
    traced, result = jax.make_jaxpr(
        functools.partial(evaluate, note_read=read.add), return_shape=True
    )(inputs)
    used_types = tuple((name, kind) for name, kind in types if name in read)
    jaxpr = traced.jaxpr
    entropy = jax.tree.unflatten(jax.tree.structure(inputs), jaxpr.invars).entropy
    uses_entropy = any(operand is entropy for eqn in jaxpr.eqns for operand in eqn.invars)

    constants: list[Any] = []
    if isinstance(loss_fn, StaticLoss):
        computation = _Computation(key=loss_fn, function=lambda _, x: evaluate(x))
    else:
        jaxpr, constants = _hoist_constants(traced)

        def replay(constants: list[Any], given: LossInputs) -> Metrics:
            unread = {n: jnp.zeros_like(x) for n, x in inputs.fields.items() if n not in read}
            arguments = jax.tree.leaves(given._replace(fields=given.fields | unread))
            values = jax.core.eval_jaxpr(jaxpr, constants, *arguments)
            return jax.tree.unflatten(jax.tree.structure(result), values)

        used_inputs = _abstract_inputs(batch_shape, dict(used_types))
        key = (_digest(replay, constants, used_inputs), tuple(result))
        computation = _Computation(key=key, function=replay)
    return TracedLoss(
        constants=constants,
        computation=computation,
        used_types=used_types,
        uses_entropy=uses_entropy,
    )


_trace_once = functools.lru_cache(maxsize=64)(_trace)


def _abstract_inputs(batch_shape: tuple[int, int], types: Mapping[str, FieldType]) -> LossInputs:
    return LossInputs(
        logprobs=jax.ShapeDtypeStruct(batch_shape, jnp.float32),
        entropy=jax.ShapeDtypeStruct(batch_shape, jnp.float32),
        segment=jax.ShapeDtypeStruct(batch_shape, jnp.int32),
        loss_mask=jax.ShapeDtypeStruct(batch_shape, bool),
        fields={
            name: jax.ShapeDtypeStruct(batch_shape + kind.shape, kind.dtype)
            for name, kind in types.items()
        },
    )


@jax.tree_util.register_pytree_node_class
class _WatchedFields(Mapping[str, Array]):
    """The fields as a loss sees them. It notes which are read, and explains one that is missing."""

    def __init__(self, fields: dict[str, Array], note_read: Callable[[str], None]) -> None:
        self._fields = fields
        self._note_read = note_read

    def __getitem__(self, name: str) -> Array:
        if name not in self._fields:
            self._refuse(name)
        self._note_read(name)
        return self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._fields else default

    def __iter__(self) -> Any:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        """A jitted loss takes all the fields as arguments, and so reads them all."""
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[Array]) -> "_WatchedFields":
        return cls(dict(zip(names, arrays, strict=True)), note_read=lambda _: None)

    def _refuse(self, name: str) -> NoReturn:
        raise InputError(
            f"The loss reads the field {name!r}, but the sequences have only "
            f"{sorted(self._fields)}.{suggest(name, self._fields)}"
        )


def _evaluate(
    loss_fn: LossFunction,
    of_values: bool,
    inputs: LossInputs,
    note_read: Callable[[str], None] = lambda _: None,
) -> Metrics:
    mask = inputs.loss_mask
    outputs: _Sequences = Outputs(
        logprobs=inputs.logprobs, entropy=inputs.entropy, segment=inputs.segment, loss_mask=mask
    )
    if of_values:
        outputs = ValueOutputs(values=inputs.logprobs, segment=inputs.segment, loss_mask=mask)
    returned = loss_fn(outputs, _WatchedFields(inputs.fields, note_read))
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    losses, metrics = returned if is_pair else (returned, {})
    if not isinstance(metrics, Mapping) or {"loss", "logprobs"} & metrics.keys():
        raise InputError("A loss's metrics must be a dict, with no key 'loss' or 'logprobs'.")
    reduced = {}
    for name, values in {"loss": losses, **metrics}.items():
        if getattr(values, "shape", None) != mask.shape:
            found = f"the shape {values.shape}" if hasattr(values, "shape") else f"{values!r:.60}"
            model = "outputs.values" if of_values else "outputs.logprobs"
            raise InputError(
                f"The loss function must give a {name} for each token, shaped as {model} "
                f"is, and not {found}. The trainer takes the sum."
            )
        reduce, neutral = (jnp.max, -jnp.inf) if _is_maximum(name) else (jnp.sum, 0)
        reduced[name] = reduce(jnp.where(mask, values.astype(jnp.float32), neutral))
    return reduced


def _hoist_constants(traced: Any) -> tuple[Any, list[Any]]:
    """The traced function with a variable in the place of each number, and those numbers."""
    variables = list(traced.jaxpr.constvars)
    constants = list(traced.consts)

    def as_variable(operand: Any) -> Any:
        if not isinstance(operand, core.Literal):
            return operand
        value_type: Any = operand.aval
        constants.append(np.asarray(operand.val, value_type.dtype))
        variables.append(core.Var(value_type))
        return variables[-1]

    eqns = [eqn.replace(invars=list(map(as_variable, eqn.invars))) for eqn in traced.jaxpr.eqns]
    return traced.jaxpr.replace(constvars=variables, eqns=eqns), constants


def _digest(
    replay: Callable[[list[Any], LossInputs], Metrics], constants: list[Any], inputs: LossInputs
) -> str:
    """A digest of the program of a loss and its gradient, which shows custom gradients too.

    A number inside a jitted function, a loop or a custom gradient stays a part of that program.
    """

    def differentiate(constants: list[Any], inputs: LossInputs) -> Any:
        def loss(logprobs: Array, entropy: Array) -> tuple[Array, Metrics]:
            metrics = replay(constants, inputs._replace(logprobs=logprobs, entropy=entropy))
            return metrics["loss"], metrics

        return jax.grad(loss, argnums=(0, 1), has_aux=True)(inputs.logprobs, inputs.entropy)

    traced = jax.jit(differentiate, keep_unused=True).trace(constants, inputs)
    digest = hashlib.sha256(traced.lower().as_text().encode())
    for value in _inner_constants(traced.jaxpr.jaxpr):  # jax 0.12 leaves arrays out of the text
        is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return digest.hexdigest()


def _inner_constants(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """The values that are written into a traced function, or into one that it calls."""
    yield from getattr(jaxpr, "consts", ())
    operands = [operand for eqn in jaxpr.eqns for operand in eqn.invars]
    yield from (x.val for x in [*operands, *jaxpr.outvars] if isinstance(x, core.Literal))
    for called in core.subjaxprs(jaxpr):
        yield from _inner_constants(called)
