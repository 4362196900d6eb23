"""Top-p and top-k by their plain definitions, and a tiny model with a wider vocabulary."""

import jax
import numpy as np
import tokenizers

from tests import helpers
from tests.models import tiny

plain_logprobs = jax.jit(helpers.plain_logprobs, static_argnums=0)


def kept_ids(logprobs, top_p=None, top_k=None):
    """The ids that a token can be, in rising order. Top-p acts on what top-k leaves."""
    order = np.argsort(-logprobs)[:top_k]
    shares = np.exp(np.float64(logprobs[order]))
    shares /= shares.sum()
    return np.sort(order[shares.cumsum() - shares < (top_p or 2)])


def logprob_among(logprobs, ids, token):
    return logprobs[token] - np.log(np.exp(np.float64(logprobs[ids])).sum())


def distributions(model, params, prompt, tokens, temperature=1.0):
    """The log-probabilities over the tokenizer's ids by which each of `tokens` is predicted."""
    padded = np.zeros(64, int)
    padded[: len(prompt) + len(tokens)] = [*prompt, *tokens]
    every = np.asarray(plain_logprobs(model.spec, params, padded, temperature))
    own = every[len(prompt) - 1 :][: len(tokens), : model.tokenizer.size]
    return own - np.log(np.exp(own).sum(axis=-1, keepdims=True))


def save_wide_model(folder, tokens, head_rows):
    """The settings of a Llama whose tokenizer has so many ids. Token n reads as `<n>`."""
    settings = tiny.save_config("llama2", folder, **_PLAIN_LLAMA, vocab_size=head_rows)
    (folder / "tokenizer.model").unlink()
    words = {f"<{token}>": token for token in range(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<0>"))
    tokenizer.save(str(folder / "tokenizer.json"))
    return {name: str(value) for name, value in settings.items()}


_PLAIN_LLAMA = {"attention_bias": False, "mlp_bias": False, "num_hidden_layers": 1}
