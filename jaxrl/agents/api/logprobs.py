"""A response's log-probabilities, with the text of each token."""

import itertools

from jaxrl.agents.api.fields import Json
from jaxrl.agents.requests import ChatResponse

_MOST_BYTES_PER_CHARACTER = 4


def as_entries(response: ChatResponse, *, by_id: bool) -> list[Json]:
    """An object for each sampled token. `by_id` names it as vLLM does, and not by its text."""
    texts = _token_texts(response)
    names = _id_names(response) if by_id else texts
    return [
        {"token": name, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for name, text, logprob in zip(names, texts, response.logprobs, strict=True)
    ]


def as_columns(response: ChatResponse, *, by_id: bool) -> Json:
    """A list for each property of the tokens, as plain completions have them."""
    texts = _token_texts(response)
    return {
        "tokens": _id_names(response) if by_id else texts,
        "token_logprobs": list(response.logprobs),
        "text_offset": list(itertools.accumulate(map(len, texts[:-1]), initial=0)),
        "top_logprobs": None,
    }


def _id_names(response: ChatResponse) -> list[str]:
    return [f"token_id:{token}" for token in response.tokens]


def _token_texts(response: ChatResponse) -> list[str]:
    """What each token adds to the text. A character belongs to the token that completes it."""
    texts = []
    before = list(response.prompt_tokens[-1:])
    pending: list[int] = []
    for count, token in enumerate(response.tokens, 1):
        pending.append(token)
        text = response.decode(before + pending).removeprefix(response.decode(before))
        may_wait = len(pending) < _MOST_BYTES_PER_CHARACTER and count < len(response.tokens)
        if may_wait and text.endswith("\N{REPLACEMENT CHARACTER}"):
            texts.append("")
        else:
            texts.append(text)
            before = pending
            pending = []
    return texts
