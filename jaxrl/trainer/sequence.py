"""The trainer's input: a sequence of tokens, with the per-token data that a loss reads."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.errors import InputError
from jaxrl.models.model import Model
from jaxrl.sampling_masks import MOST_TOKENS, WORD_BITS, SamplingMasks, word_count
from jaxrl.trainer.routes import JoinedRoutes, check_routes

Tokens = Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False)
class TrainSequence:
    """A prompt, and the tokens after it that are trained on.

    Sequences of one call that begin alike share that prefix's forward and backward pass.
    """

    prompt_tokens: Tokens
    tokens: Tokens
    fields: dict[str, Any] = field(default_factory=dict)
    """Named numbers for the loss: an array with an entry for each token, or one value for all."""
    loss_mask: Sequence[bool] | np.ndarray | None = None
    """False for the tokens that are read but have no loss, such as a tool's result."""
    routes: np.ndarray | JoinedRoutes | None = None
    """In a mixture of experts, the experts to replay, as a sample's `routes` has them.

    The shape is [positions, expert layers, active experts], and every token of prompt and response
    but the last has a position. With None, the routers choose.
    """
    sampling_masks: SamplingMasks | Sequence[Tokens] | None = None
    """For each of `tokens`, the ids that it was chosen among, as a sample's `sampling_masks` has.

    Its log-probability and its entropy are taken over those. No ids stand for the whole vocabulary.
    """


@dataclass(frozen=True, kw_only=True)
class CheckedSequence:
    """A `TrainSequence` whose parts are arrays of the right lengths."""

    prompt_tokens: np.ndarray
    tokens: np.ndarray
    fields: dict[str, np.ndarray]
    loss_mask: np.ndarray
    routes: np.ndarray | JoinedRoutes | None
    sampling_masks: SamplingMasks | None = None
    """Those of the tokens that have a loss."""

    @functools.cached_property
    def predicting_positions(self) -> np.ndarray:
        """For each token that has a loss, the position before it."""
        return len(self.prompt_tokens) - 1 + np.flatnonzero(self.loss_mask)

    @functools.cached_property
    def prediction_count(self) -> int:
        return len(self.predicting_positions)

    @functools.cached_property
    def positions(self) -> int:
        """How many tokens the model reads: those before the last one that has a loss."""
        return int(self.predicting_positions[-1]) + 1 if self.prediction_count else 0

    @functools.cached_property
    def read_tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt_tokens, self.tokens])[: self.positions]

    def key_at(self, position: int) -> Hashable:
        """All that the model is given at a position."""
        routes = None if self.routes is None else self.routes[position : position + 1].tobytes()
        return self.read_tokens.item(position), routes

    def first_difference(self, other: "CheckedSequence", start: int, end: int) -> int:
        """Where this sequence ends or leaves the other, or `end`. Both have routes, or none."""
        span = slice(start, min(end, self.positions))
        differs = self.read_tokens[span] != other.read_tokens[span]
        if self.routes is not None and other.routes is not None:
            own = self.routes[span]
            others = other.routes[span]
            if own.__array_interface__ != others.__array_interface__:  # not the same memory
                differs |= (own != others).any(axis=(1, 2))
        offset = int(differs.argmax())
        return start + offset if differs[offset] else span.stop


@dataclass(frozen=True)
class FieldType:
    """The type of a field's numbers, and the shape of its entry for one token."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()


_DEVICE_TYPES = {"b": np.bool_, "i": np.int32, "u": np.int32, "f": np.float32}


def check_sequences(model: Model, sequences: Sequence[TrainSequence]) -> list[CheckedSequence]:
    if isinstance(sequences, TrainSequence):
        raise InputError("Give a list of sequences, even if it has only one.")
    return [
        _checked(model, sequence, f"sequences[{index}]") for index, sequence in enumerate(sequences)
    ]


def field_types(sequences: Sequence[CheckedSequence]) -> dict[str, FieldType]:
    """The fields' types on the devices. All sequences must have the same fields."""
    first = sequences[0].fields
    for index, sequence in enumerate(sequences):
        differing = sorted(sequence.fields.keys() ^ first.keys())
        differing = differing or [
            name for name in first if sequence.fields[name].shape[1:] != first[name].shape[1:]
        ]
        if differing:
            raise InputError(
                f"sequences[0] and sequences[{index}] differ in the field {differing[0]!r}. "
                "All must have the same fields, with the same shape for a token."
            )
    types = {}
    for name, values in first.items():
        common = np.result_type(*{sequence.fields[name].dtype for sequence in sequences})
        types[name] = FieldType(dtype=np.dtype(_DEVICE_TYPES[common.kind]), shape=values.shape[1:])
    return types


def _checked(model: Model, sequence: TrainSequence, where: str) -> CheckedSequence:
    if not isinstance(sequence, TrainSequence):
        raise InputError(f"{where} must be a jaxrl.TrainSequence, not {sequence!r:.60}.")
    prompt = model.check_tokens(sequence.prompt_tokens, f"{where}.prompt_tokens", is_prompt=True)
    tokens = model.check_tokens(sequence.tokens, f"{where}.tokens")
    context = model.spec.max_position_embeddings
    if len(prompt) + len(tokens) > context:
        raise InputError(
            f"{where} has {len(prompt) + len(tokens)} tokens, over the context of {context}."
            f"{model.spec.context_advice}"
        )
    if not isinstance(sequence.fields, Mapping):
        raise InputError(f"{where}.fields must be a dict, not {sequence.fields!r:.60}.")
    fields = {
        name: _per_token(values, len(tokens), f"{where}.fields[{name!r}]")
        for name, values in sequence.fields.items()
    }
    given_mask = True if sequence.loss_mask is None else sequence.loss_mask
    mask = _per_token(given_mask, len(tokens), f"{where}.loss_mask")
    if mask.ndim > 1 or (mask != mask.astype(bool)).any():
        raise InputError(f"{where}.loss_mask must hold True or False; put weights in a field.")
    routes = sequence.routes
    if routes is not None and not isinstance(routes, JoinedRoutes):
        routes = check_routes(model.spec, routes, len(prompt) + len(tokens) - 1, f"{where}.routes")
    has_loss = mask.astype(bool)
    masks = None
    if sequence.sampling_masks is not None:
        name = f"{where}.sampling_masks"
        masks = _checked_masks(model, sequence.sampling_masks, tokens, has_loss, name)
    return CheckedSequence(
        prompt_tokens=prompt,
        tokens=tokens,
        fields=fields,
        loss_mask=has_loss,
        routes=routes,
        sampling_masks=masks,
    )


def _checked_masks(
    model: Model, given: Any, tokens: np.ndarray, has_loss: np.ndarray, where: str
) -> SamplingMasks:
    """The masks of the tokens that have a loss."""
    size = model.vocabulary.size
    if model.spec.vocab_size > MOST_TOKENS:
        raise InputError(f"{where} needs a vocabulary of at most {MOST_TOKENS} tokens.")
    if isinstance(given, SamplingMasks):
        masks = given
    elif np.iterable(given):
        ids = (model.check_tokens(x, f"{where}[{index}]") for index, x in enumerate(given))
        masks = SamplingMasks.of(ids)
    else:
        raise InputError(f"{where} must be a list of ids for each token, not {given!r:.60}.")
    if len(masks) != len(tokens):
        raise InputError(
            f"{where} has the length {len(masks)}, but the sequence has {len(tokens)} tokens."
        )
    if masks.entries.max(initial=0) >> WORD_BITS >= word_count(size):
        raise InputError(f"{where} has a token out of the vocabulary's range 0 to {size - 1}.")
    impossible = np.flatnonzero(has_loss & ~masks.allows(tokens))
    if len(impossible):
        index = impossible[0]
        raise InputError(
            f"{where}[{index}] lacks the token {tokens[index]} that stands there, so that token "
            "has no probability. These masks are another sample's, or are shifted."
        )
    return masks.selected(has_loss)


def _per_token(values: Any, length: int, where: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{where} is not an array: its entries differ in shape.") from error
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in _DEVICE_TYPES:
        raise InputError(f"{where} must hold numbers, not {values!r:.60}.")
    if array.dtype.kind in "iu" and (array != array.astype(np.int32)).any():
        raise InputError(f"{where} has a whole number that does not fit into 32 bits.")
    if array.ndim == 0:
        return np.broadcast_to(array, (length,))
    if len(array) != length:
        raise InputError(
            f"{where} has the length {len(array)}, but the sequence has {length} tokens."
        )
    return array
