"""A stand-in for the devices, which carries out real dispatches with no model and checks them.

In place of a key and a value, the cache holds a hash of the version of the weights and of all the
tokens up to there. A token is a function of that hash. So a stale or overwritten page shows.
"""

import collections
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from jaxrl.sampler.runner import Sampled
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampler.sizes import SamplerSizes

STOP = 0


def sizes(**changes):
    defaults = {
        "slots": 8,
        "cache_tokens": 4096,
        "page_tokens": 4,
        "windows": (None,),
        "extend_widths": (8, 24),
        "dispatch_steps": 3,
        "lookahead": False,
        "shared_seats": 4,
        "extend_seats": 4,
        "skips_padding": True,
        "spare_runs": 0,
    }
    values = defaults | changes
    return SamplerSizes(**{"decode_widths": (values["slots"],)} | values)


def next_token(state, sample_index, key_position, stop_odds):
    """Few tokens, so that samples often begin alike."""
    number = hash((state, int(sample_index), int(key_position)))
    return STOP if stop_odds and number % stop_odds == 0 else 1 + number // 1000 % 2


def expected_reply(request, version, stop_odds):
    """The tokens that a request gains, sampled alone and with no cache."""
    state = version
    for token in [*request.prompt, *request.reply]:
        state = hash((state, token))
    gained = []
    most = min(request.params.max_new_tokens - len(request.reply), request.budget or 10**9)
    while len(gained) < most and STOP not in gained:
        position = (request.turn << 20) + len(request.reply) + len(gained)
        gained.append(next_token(state, request.sample_index, position, stop_odds))
        state = hash((state, gained[-1]))
    return gained


def sampler(runner, stop_strings=None):
    """The real sampler around a made-up runner. Its parameters are a number."""
    model = SimpleNamespace(place=lambda params: params, make_room=lambda: None)
    with mock.patch("jaxrl.sampler.sampler.build_runner", return_value=runner):
        made = Sampler(model, demand=mock.sentinel.demand)
    made._stop_strings = stop_strings
    return made


class Runner:
    """Like `ModelRunner`. The weights are a number, and the pool is never cleared."""

    truncation = Truncation()

    def __init__(self, sizes, replicas=1, stop_odds=0):
        self.sizes = sizes
        self.mesh = SimpleNamespace(shape={"replica": replicas})
        self.stop_odds = stop_odds
        self.pools = [{} for _ in range(replicas)]
        self.parents = {}
        self.pages_read = []

    def compile(self):
        pass

    def cast(self, weights):
        return weights

    def new_state(self):
        return [[] for _ in self.pools]

    def launch(self, weights, state, dispatch):
        results = []
        for replica, pool in enumerate(self.pools):
            own = jax.tree.map(lambda x, r=replica: np.split(x, len(self.pools))[r], dispatch)
            for batch in own.extends:
                self._forward(pool, weights, batch, batch.tokens, batch.positions)
            for batch in own.copies:
                for source, target in zip(*batch, strict=True):
                    for place in range(self.sizes.page_tokens * (target < self.sizes.pages)):
                        pool[target, place] = pool.get((source, place))
            results.append(self._decode(pool, weights, own.decode, state[replica]))
        last_tokens, sampled = zip(*results, strict=True)
        return last_tokens, jax.tree.map(lambda *parts: np.concatenate(parts), *sampled)

    def _decode(self, pool, version, batch, last_tokens):
        pairs = zip(batch.tokens, batch.previous_rows, strict=True)
        tokens = np.array([last_tokens[row] if row >= 0 else token for token, row in pairs])
        chosen = np.zeros((len(tokens), self.sizes.dispatch_steps), np.int32)
        counts = np.zeros(len(tokens), np.int32)
        stopped = np.zeros(len(tokens), bool)
        self.pages_read.append(
            sum(x.page_count.sum() for table in batch.access for x in table.reads)
        )
        for step in range(self.sizes.dispatch_steps):
            positions = np.where((step < batch.steps) & (tokens >= 0), batch.positions + step, -1)
            for row, state in self._forward(pool, version, batch, tokens, positions).items():
                key = batch.params.sample_index[row], batch.params.key_position[row] + step
                chosen[row, step] = next_token(state, *key, self.stop_odds)
                counts[row] += 1
                stopped[row] = chosen[row, step] == STOP
                tokens[row] = -1 if stopped[row] else chosen[row, step]
        return tokens, Sampled(
            chosen, counts, stopped, {"sampled_logprobs": -chosen.astype(np.float32)}
        )

    def _forward(self, pool, version, batch, tokens, positions):
        """Write each token's hash, and check that it then reads all those before it, once each."""
        size = self.sizes.page_tokens
        states = {}
        for row in np.flatnonzero(positions >= 0):
            position = positions[row]
            seen = [self._visible(batch, table, row, position) for table in self._tables]
            before = pool[seen[0][position - 1]][1] if position else version
            states[row] = hash((before, int(tokens[row])))
            self.parents[states[row]] = before
            for table in self._tables:
                turned = int(position // size > batch.positions[row] // size)
                place = batch.access[table].write_pages[row, turned], position % size
                assert place == seen[table][position]
                assert 0 <= place[0] < self.sizes.pages
                pool[place] = table, states[row]
        # As on a device, all writes come before all reads.
        for row, last_state in states.items():
            for table in self._tables:
                seen = self._visible(batch, table, row, positions[row])
                state = last_state
                for position in sorted(seen, reverse=True):
                    assert pool[seen[position]] == (table, state)
                    state = self.parents[state]
                assert 0 not in seen or state == version
        return states

    @property
    def _tables(self):
        return range(len(self.sizes.windows))

    def _visible(self, batch, table, row, position):
        """By position, the page and the place of each key that the row reads."""
        size = self.sizes.page_tokens
        first = max(0, position + 1 - (self.sizes.windows[table] or position + 1))
        found = collections.defaultdict(list)
        for layout in batch.access[table].reads:
            for part in layout.parts[row][layout.parts[row] >= 0]:
                run, seat = divmod(part, layout.tokens.shape[1])
                assert layout.tokens[run, seat] == row
                start = layout.position[run]
                for key in range(
                    max(first, start), min(position + 1, start + layout.page_count[run] * size)
                ):
                    page = layout.pages[layout.offset[run] + (key - start) // size]
                    found[key].append((page, key % size))
        assert sorted(found) == list(range(first, position + 1))
        return {key: place for key, (place,) in found.items()}
