"""Stop strings, which only the host can see, in the decoded text."""

from collections.abc import Callable, Sequence

from jaxrl.errors import InputError


class StopStrings:
    """Finds the token that completes any of some strings. There may be none."""

    def __init__(self, strings: Sequence[str], decode: Callable[[Sequence[int]], str]) -> None:
        if "" in strings:
            raise InputError("rollout.stop_strings holds an empty string.")
        self.strings = strings
        self._decode = decode
        # A token has at least a byte, and a few more keep the edge of the text from mattering.
        self.context_tokens = max((len(string.encode()) for string in strings), default=0) + 4
        """How many earlier tokens `find` needs."""

    def including(self, more: Sequence[str]) -> "StopStrings":
        """These strings together with a request's own."""
        return StopStrings([*self.strings, *more], self._decode) if more else self

    def find(self, earlier: list[int], new: list[int]) -> int | None:
        """The fewest of the `new` tokens that complete a stop string, or None if they do not."""

        def completes_one(count: int) -> bool:
            text = self._decode(earlier + new[:count])
            return any(string in text for string in self.strings)

        if not completes_one(len(new)):
            return None
        return next(filter(completes_one, range(1, len(new) + 1)))
