"""What the sampler is asked, what it answers, and its record of a sample in between."""

from array import array
from collections.abc import Mapping
from collections.abc import Sequence as Tokens
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.sampler.route_tree import Branch, Routes
from jaxrl.sampling_masks import MASKS_FIELD, SamplingMasks
from jaxrl.types import StopReason

_POSITIONS_PER_CALL = 1 << 20
"""Part of what a seed means. An episode's first turn has the random keys of a single answer."""


def sampling_key(seed: int, purpose: Purpose) -> tuple[int, int]:
    """The `key` of a `SamplingParams`."""
    first, second = root_key(seed, purpose).tolist()
    return first, second


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a reply's tokens are chosen."""

    key: tuple[int, int]
    """A raw Threefry key. A token depends on it, the sample's index, the turn and the position."""
    max_new_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 is no limit."""
    keeps_mask: bool = False
    """Whether to give each token's sampling mask, and its log-probability within that."""
    stop_strings: tuple[str, ...] = ()
    """Strings that end this reply, besides those of `rollout.stop_strings`."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One reply to sample: a single answer, or a turn of an episode."""

    sample_index: int
    prompt: Tokens[int]
    params: SamplingParams
    reply: Tokens[int] = ()
    """The tokens that a half-sampled reply has already."""
    routes: np.ndarray | None = None
    """The experts of the first positions of the prompt and the reply, which are then replayed."""
    budget: int | None = None
    """If set, the reply pauses after this many more tokens, and a later request goes on with it."""
    group: int | None = None
    """Requests of one group go to one replica, so that they share its pages."""
    turn: int = 0
    computed_before: int = 0
    """The tokens that it shares with an earlier turn. Only the counts of work read this."""
    keeps_pages: bool = False
    """Whether a later prompt may begin with this reply, so that its pages should stay cached."""
    streams: bool = False
    """Whether to get an output after each dispatch, and not only at the end."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """The tokens that a request has gained since its last output."""

    sample_index: int
    tokens: np.ndarray
    fields: dict[str, Any]
    """Named arrays with an entry for each token, as in a `Trajectory`."""
    stop_reason: StopReason | None
    """None if the reply is not finished."""
    routes: np.ndarray | None = None
    """In a request's last output, the experts of all its positions, as in a `Completion`."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished response of `Sampler.sample`."""

    tokens: list[int]
    """The response's ids. A sampled stop token is the last."""
    logprobs: np.ndarray
    """Each token's log-probability at the temperature: before top-p and top-k, or in its mask."""
    text: str
    """The response as text, without the stop token."""
    stop_reason: StopReason
    """`stop` for a stop token or a stop string, and `length` for the limit on tokens."""
    routes: np.ndarray | None = None
    """The experts of the prompt's and the response's tokens, but for the last, which is not read.

    The shape is [positions, expert layers, active experts]. It is None for a dense model, and
    without `model.replay_routing`.
    """
    sampling_masks: SamplingMasks | None = None
    """With `keep_sampling_mask`, the ids that top-p and top-k left for each token to be."""


class Sequence:
    """A request from its submission to its last output."""

    def __init__(self, request: Request, given_routes: Routes | None) -> None:
        self.request = request
        self.given_routes = given_routes
        """The request's routes as flat rows, perhaps none. None if the sampler keeps no routes."""
        self.branch: Branch | None = None
        """Its place in its replica's route tree, from its first admission on."""
        self.tokens = array("i", request.prompt)
        self.tokens.extend(request.reply)
        self.start = len(self.tokens)
        self.limit = len(request.prompt) + request.params.max_new_tokens
        self.goal = min(self.limit, self.start + (request.budget or self.limit))
        """The length at which the request ends, unless the reply stops first."""
        self.key_offset = request.turn * _POSITIONS_PER_CALL + 1 - len(request.prompt)
        """Added to the position of the token that is read, it selects the next token's key."""
        self.in_flight = 0
        """Tokens that have been scheduled, and have not yet come back from the device."""
        self.row = -1
        """Its row in the last decode batch that held it."""
        self.computed_before = self.start - 1 if len(request.reply) else request.computed_before
        """How many of its tokens were computed for earlier requests."""
        self.is_returning = False
        """Whether its group has been sampled with these parameters before."""
        self.was_cached = False
        """Whether it is returning, and most of it was in the cache when it was submitted."""
        self.was_preempted = False
        self.has_ended = False
        self._reported = self.start
        self._fields: dict[str, bytearray] = {}
        self._mask_sizes = bytearray()
        self._mask_entries = bytearray()

    @property
    def position(self) -> int:
        """That of the token to read next. All tokens before it are cached, or about to be."""
        return len(self.tokens) + self.in_flight - 1

    @property
    def unscheduled(self) -> int:
        """The most tokens that later dispatches can add."""
        return self.goal - len(self.tokens) - self.in_flight

    def content(self) -> array:
        """What its pages and states are found by: a number for each token."""
        return self.tokens if self.branch is None else self.branch.content(self.tokens)

    def append(self, tokens: list[int], fields: Mapping[str, np.ndarray]) -> None:
        self.tokens.extend(tokens)
        for name, values in fields.items():
            self._fields.setdefault(name, bytearray()).extend(values.tobytes())

    def append_masks(self, masks: SamplingMasks) -> None:
        self._mask_sizes.extend(masks.sizes.tobytes())
        self._mask_entries.extend(masks.entries.tobytes())

    def take_output(
        self,
        stop_reason: StopReason | None,
        like: Mapping[str, np.ndarray],
        routes: np.ndarray | None,
    ) -> Output:
        """Hand over the new tokens. `like` gives each field's type and its shape for a token."""
        fields: dict[str, Any] = {
            name: np.frombuffer(self._fields.pop(name), values.dtype).reshape(-1, *values.shape[1:])
            for name, values in like.items()
        }
        if self.request.params.keeps_mask:
            fields[MASKS_FIELD] = SamplingMasks(
                sizes=np.frombuffer(self._mask_sizes, np.uint16),
                entries=np.frombuffer(self._mask_entries, np.uint32),
            )
            self._mask_sizes = bytearray()
            self._mask_entries = bytearray()
        tokens = np.array(self.tokens[self._reported :], np.int32)
        self._reported = len(self.tokens)
        return Output(
            sample_index=self.request.sample_index,
            tokens=tokens,
            fields=fields,
            stop_reason=stop_reason,
            routes=routes,
        )
