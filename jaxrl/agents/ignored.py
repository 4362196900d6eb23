"""Say once what requests ask for in vain."""

from collections.abc import Callable, Collection, Iterator

from jaxrl.agents.requests import ChatRequest, SamplingOverrides

_MOST_WARNINGS = 32
"""A client chooses the names of its fields, and must not fill the log with them."""


class IgnoredFields:
    """Warns of each field of a request that has no effect.

    `fixed` is how a run samples. It is None for `jaxrl serve`, where each request chooses.
    """

    def __init__(
        self,
        warn: Callable[[str], None],
        fixed: SamplingOverrides | None,
        stop_ids: Collection[int],
    ) -> None:
        self._warn = warn
        self._fixed = fixed
        self._stop_ids = list(stop_ids)
        self._said: set[str] = set()

    def check(self, request: ChatRequest) -> None:
        for warning in self._warnings(request):
            if warning not in self._said and len(self._said) < _MOST_WARNINGS:
                self._said.add(warning)
                self._warn(warning)

    def _warnings(self, request: ChatRequest) -> Iterator[str]:
        asked = request.overrides
        fixed = self._fixed
        if fixed:
            for name in ("temperature", "top_p"):
                if getattr(asked, name) not in (None, getattr(fixed, name)):
                    yield (
                        f"the endpoint ignores a request's {name}; training samples with "
                        f"rollout.{name}, and evaluation with the eval settings"
                    )
            if asked.max_tokens and fixed.max_tokens and asked.max_tokens > fixed.max_tokens:
                yield (
                    "the endpoint ignores a request's max_tokens where it is above "
                    f"rollout.max_new_tokens={fixed.max_tokens}"
                )
        for name, value in request.unread.items():
            if not (name == "stop_token_ids" and self._stop_anyway(value)):
                yield f"the endpoint ignores a request's {name:.60}"

    def _stop_anyway(self, tokens: object) -> bool:
        return isinstance(tokens, list) and all(token in self._stop_ids for token in tokens)
