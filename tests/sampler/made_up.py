"""A stand-in for the devices, which carries out real dispatches with no model and checks them.

In place of a key and a value, the cache holds a hash of the version of the weights and of all the
tokens up to there. A token is a function of that hash. So a stale or overwritten page shows.
A recurrent state is that hash too, with the hashes of the last tokens as the convolution's inputs.
The hash covers the tokens' routes too, and the routers choose otherwise from time to time.
"""

import collections
import random
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from jaxrl.sampler.runner import Results, Sampled
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampler.sizes import RouteSizes, SamplerSizes, StateSizes

STOP = 0
ROUTES = RouteSizes(layers=2, active=1, experts=256)
"""The first layer's router chooses the version of the weights, and the second one at random."""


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


def states(slots, block_tokens=4):
    return StateSizes(slots=slots, block_tokens=block_tokens, conv_width=3)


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


def hashes(version, tokens, routes):
    """The hash at each position that has routes."""
    states = [version]
    for token, row in zip(tokens, routes, strict=False):
        states.append(hash((states[-1], token, *row.ravel().tolist())))
    return states[1:]


def sampler(runner, stop_strings=None):
    """The real sampler around a made-up runner. Its parameters are a number."""
    model = SimpleNamespace(
        place=lambda params: params, make_room=lambda: None, vocabulary=SimpleNamespace(decode=str)
    )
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
        self.state_pools = [{} for _ in range(replicas)]
        self.parents = {}
        self.without_routes = {}
        self.rounding = random.Random(0)
        self.pages_read = []

    def compile(self):
        pass

    def cast(self, weights):
        return weights

    def new_state(self):
        return [[] for _ in self.pools]

    def launch(self, weights, state, dispatch):
        results = []
        extended = [[] for _ in dispatch.extends]
        for replica, pool in enumerate(self.pools):
            own = jax.tree.map(lambda x, r=replica: np.split(x, len(self.pools))[r], dispatch)
            for batch, parts in zip(own.extends, extended, strict=True):
                hashes, routes = self._forward(pool, weights, batch, batch.tokens, batch.positions)
                parts.append(routes)
                if batch.states:
                    self._extend_states(self.state_pools[replica], weights, batch.states, hashes)
            for batch in own.copies:
                for source, target in zip(*batch, strict=True):
                    for place in range(self.sizes.page_tokens * (target < self.sizes.pages)):
                        pool[target, place] = pool.get((source, place))
            slots = self.state_pools[replica]
            results.append(self._decode(pool, slots, weights, own.decode, state[replica]))
        last_tokens, sampled = zip(*results, strict=True)
        return last_tokens, Results(
            extended=[np.concatenate(parts) if self.sizes.routes else None for parts in extended],
            sampled=jax.tree.map(lambda *parts: np.concatenate(parts), *sampled),
        )

    def _stored(self, slots, version, source):
        """A slot's hash and its last inputs."""
        return (
            slots[source]
            if source >= 0
            else (version, (None,) * (self.sizes.states.conv_width - 1))
        )

    def _recur(self, stored, token_hash):
        """Check that a state and its last inputs are those before a token, and move them on."""
        state, recent = stored
        ancestor = self.parents[token_hash]
        assert state == ancestor
        for earlier in reversed(recent):
            assert earlier == (ancestor if ancestor in self.parents else None)
            ancestor = self.parents.get(ancestor)
        return token_hash, (*recent[1:], token_hash)

    def _extend_states(self, slots, version, blocks, hashes):
        inputs = [hashes.get(row) for row in range(len(blocks.places))]
        inputs += [x for source in blocks.sources for x in self._stored_inputs(slots, source)]
        assert sorted(blocks.tokens[blocks.tokens >= 0]) == sorted(hashes)
        assert all(blocks.tokens.flat[blocks.places[row]] == row for row in hashes)
        for source, target, rows, before in zip(
            blocks.sources, blocks.targets, blocks.tokens, blocks.before, strict=True
        ):
            if target < self.sizes.states.slots:
                stored = self._stored(slots, version, source)[0], [inputs[x] for x in before]
                for row in rows[rows >= 0]:
                    stored = self._recur(stored, hashes[row])
                slots[target] = stored[0], slots.get(target, (None, None))[1]
        is_written = blocks.written < self.sizes.states.slots
        assert len(set(blocks.written[is_written])) == is_written.sum()
        for slot, kept in zip(blocks.written[is_written], blocks.kept, strict=False):
            slots[slot] = slots[slot][0], tuple(inputs[x] for x in kept)

    def _stored_inputs(self, slots, source):
        """Those of a slot that was never written are nonsense."""
        if source >= 0 and source not in slots:
            return ["unwritten"] * (self.sizes.states.conv_width - 1)
        return self._stored(slots, None, source)[1]

    def _decode(self, pool, slots, version, batch, last_tokens):
        recurrent = {}
        if batch.states:
            sources, targets = (x[batch.steps > 0].tolist() for x in batch.states)
            assert (
                len(set(targets))
                == len(targets)
                == (batch.states.targets < self.sizes.states.slots).sum()
            )
            assert not {s for s, t in zip(sources, targets, strict=True) if s != t} & set(targets)
            recurrent = dict(enumerate(self._stored(slots, version, s) for s in sources))
        pairs = zip(batch.tokens, batch.previous_rows, strict=True)
        tokens = np.array([last_tokens[row] if row >= 0 else token for token, row in pairs])
        chosen = np.zeros((len(tokens), self.sizes.dispatch_steps), np.int32)
        hashes = np.zeros(chosen.shape, np.int64)
        routes = np.zeros((*chosen.shape, ROUTES.width), ROUTES.dtype)
        counts = np.zeros(len(tokens), np.int32)
        stopped = np.zeros(len(tokens), bool)
        self.pages_read.append(
            sum(x.page_count.sum() for table in batch.access for x in table.reads)
        )
        for step in range(self.sizes.dispatch_steps):
            positions = np.where((step < batch.steps) & (tokens >= 0), batch.positions + step, -1)
            states, routes[:, step] = self._forward(pool, version, batch, tokens, positions)
            for row, state in states.items():
                hashes[row, step] = state
                if recurrent:
                    recurrent[row] = self._recur(recurrent[row], state)
                key = batch.params.sample_index[row], batch.params.key_position[row] + step
                chosen[row, step] = next_token(self.without_routes[state], *key, self.stop_odds)
                counts[row] += 1
                stopped[row] = chosen[row, step] == STOP
                tokens[row] = -1 if stopped[row] else chosen[row, step]
        for row, stored in recurrent.items():  # Idle rows write too.
            slots[batch.states.targets[row]] = stored
        fields = {"sampled_logprobs": -chosen.astype(np.float32), "hashes": hashes}
        return tokens, Sampled(chosen, counts, stopped, fields, self.sizes.routes and routes)

    def _forward(self, pool, version, batch, tokens, positions):
        """Write each token's hash, and check that it then reads all those before it, once each."""
        size = self.sizes.page_tokens
        states = {}
        choices = ROUTES.zeros(len(tokens))
        for row in np.flatnonzero(positions >= 0):
            position = positions[row]
            seen = [self._visible(batch, table, row, position) for table in self._tables]
            before = pool[seen[0][position - 1]][1] if position else version
            taken = []
            if batch.replay:
                choices[row] = version, self.rounding.random() < 0.1
                is_given = batch.replay.is_given[row] and position == batch.positions[row]
                taken = (batch.replay.routes if is_given else choices)[row].tolist()
            token = int(tokens[row])
            states[row] = hash((before, token, *taken))
            self.without_routes[states[row]] = hash(
                (self.without_routes.get(before, before), token)
            )
            self.parents[states[row]] = before
            for table in self._tables:
                turned = int(position // size > batch.positions[row] // size)
                place = batch.access[table].write_pages[row, turned], position % size
                if self.sizes.states and place[0] == self.sizes.pages:
                    continue  # The reads below check that the page holds the token already.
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
        return states, choices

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
