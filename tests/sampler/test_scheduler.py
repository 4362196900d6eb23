"""The real sampler, scheduler, block manager and layout, on made-up devices."""

import collections
import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from jaxrl.errors import InputError
from jaxrl.sampler.block_manager import PageTable
from jaxrl.sampler.prefix_runs import Run, split_by_sharing
from jaxrl.sampler.sequence import Request, SamplingParams
from jaxrl.sampler.stop_strings import StopStrings
from jaxrl.types import shared_length
from tests.sampler import made_up

with_and_without_routes = pytest.mark.parametrize(
    "routes", [None, made_up.ROUTES], ids=["dense", "experts"]
)


def request(index, prompt, max_new_tokens=10, **options):
    params = SamplingParams(key=(0, 0), max_new_tokens=max_new_tokens)
    return Request(sample_index=index, prompt=list(prompt), params=params, **options)


def groups(prompts, size, **options):
    return [
        request(group * size + member, prompt, group=group, **options)
        for group, prompt in enumerate(prompts)
        for member in range(size)
    ]


def make(replicas=1, stop_odds=0, stop_strings=None, **sizes):
    sampler = made_up.sampler(
        made_up.Runner(made_up.sizes(**sizes), replicas, stop_odds), stop_strings
    )
    sampler.set_params(0, 0)
    return sampler


def assert_pages_are_accounted_for(sampler):
    """Each page is held as often as it is listed, or is free. None that is shared is written."""
    for replica in sampler._session.scheduler._replicas:
        blocks = replica.blocks
        listed = collections.Counter(
            page for held in replica.running.values() for t in held.tables for page in t.pages
        )
        assert listed == blocks._references
        assert sorted([*listed, *blocks._empty, *blocks._evictable]) == [*range(blocks._untouched)]
        assert blocks._untouched <= sampler.sizes.pages
        assert not set(blocks._empty) & set(blocks._page_by_key.values())
        for sequence, held in replica.running.items():
            for table in held.tables:
                written = (len(sequence.tokens) - 1) // sampler.sizes.page_tokens - table.first
                assert all(listed[page] == 1 for page in table.pages[written:])
        if replica.states:
            assert_states_are_accounted_for(replica, sampler.sizes.states.slots)


def assert_states_are_accounted_for(replica, slots):
    """Each slot is one running sequence's, or a snapshot that can be found, or empty."""
    states = replica.states
    assert states._moves.keys() == replica.running.keys()
    own = [move.target for move in states._moves.values()]
    assert sorted([*own, *states._keys, *states._empty]) == [*range(slots)]
    found = {
        slot: (digest, tail)
        for digest, tails in states._slots_by_digest.items()
        for tail, slot in tails.items()
    }
    assert found == states._keys
    assert {*states._final, *states._wanted, *states._owners} <= found.keys()


def generate(sampler, requests, cancel=lambda: None):
    """`cancel` may name a sample to cancel between two steps. It then has no output."""
    outputs = {}
    for new in sampler.generate(requests):
        assert_pages_are_accounted_for(sampler)
        for output in new:
            assert output.sample_index not in outputs
            assert output.fields["sampled_logprobs"].tolist() == (-output.tokens).tolist()
            outputs[output.sample_index] = output
        if (index := cancel()) is not None:
            sampler.cancel(index)
    assert not any(replica.blocks.held for replica in sampler._session.scheduler._replicas)
    return outputs


def assert_routes_are_those_taken(request, output, version):
    """The given ones stay, the others are the present routers', and the cache had just these."""
    tokens = [*request.prompt, *request.reply, *output.tokens.tolist()]
    given = [] if request.routes is None else request.routes.tolist()
    assert (output.routes.shape, output.routes.dtype) == ((len(tokens) - 1, 2, 1), np.uint8)
    assert output.routes[: len(given)].tolist() == given
    assert (output.routes[len(given) :, 0] == version).all()
    expected = made_up.hashes(version, tokens, output.routes)[-len(output.tokens) :]
    assert output.fields["hashes"].tolist() == expected


def as_text(tokens):
    return "".join(map(str, tokens))


def carried(before, output):
    return replace(before, reply=[*before.reply, *output.tokens.tolist()], routes=output.routes)


def next_request(generator, before, output, context):
    """A paused reply goes on. After a turn may come another, which may rewrite the history."""
    reply = [*before.reply, *output.tokens.tolist()]
    if output.stop_reason is None:
        return carried(before, output)
    history = [*before.prompt, *reply]
    kept = generator.choice([len(history), generator.randint(1, len(history))])
    # Episodes with equal histories often get equal results from their tools.
    result = generator.choices([1, 2], k=generator.randint(0, 9))
    prompt = history[:kept] + generator.choice([result, [1], []])
    if (
        before.keeps_pages
        and before.turn < 2
        and len(prompt) + before.params.max_new_tokens <= context
    ):
        routes = None if output.routes is None else generator.choice([output.routes[:kept], None])
        return replace(before, prompt=prompt, reply=(), routes=routes, turn=before.turn + 1)
    return None


@with_and_without_routes
@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_any_pool_and_any_work_give_each_sample_its_own_tokens(seed, has_states, routes):
    generator = random.Random(seed)
    pick, choice = generator.randint, generator.choice
    system = generator.choices([1, 2], k=choice([0, 9, 70]))
    prompts = [system + generator.choices([1, 2], k=pick(1, 14)) for _ in range(pick(1, 5))]
    max_new_tokens = pick(1, choice([3, 30]))
    context = max(map(len, prompts)) + max_new_tokens + choice([0, 30])
    stop_odds = choice([0, 12])
    stop = choice([None, "1211"])
    slots = pick(1, 9)
    states = made_up.states(choice([1, 2, slots + 1, 20, 99]), pick(1, 6)) if has_states else None
    sampler = make(
        replicas=pick(1, 3),
        stop_odds=stop_odds,
        stop_strings=stop and StopStrings([stop], as_text),
        slots=slots,
        decode_widths=tuple(sorted({1, pick(1, slots), slots})),
        cache_tokens=context + choice([0, 0, 20, 1000]),
        states=states,
        routes=routes,
        windows=(None,) if states else choice([(None,), (None,), (5,), (6, None), (None, 9, 9)]),
        dispatch_steps=pick(1, 4),
        lookahead=choice([False, True]),
        shared_seats=pick(1, 4),
        skips_padding=choice([False, True]),
        spare_runs=choice([0, 16]),
    )
    options = {"budget": choice([None, 7]), "keeps_pages": choice([False, True])}
    requests = groups(prompts, pick(1, 4), max_new_tokens=max_new_tokens, **options)
    version = 0
    while requests:
        if generator.random() < 0.3:
            version += 1
            sampler.set_params(version, version)
        doomed = choice(requests).sample_index if generator.random() < 0.3 else None
        outputs = generate(sampler, requests, lambda i=doomed: choice([i, None]))
        assert outputs.keys() - {doomed} == {r.sample_index for r in requests} - {doomed}
        cancelled = [r for r in requests if r.sample_index not in outputs]
        requests = [r for r in requests if r.sample_index in outputs]
        for r in requests:
            expected = made_up.expected_reply(r, version, stop_odds)
            text = as_text([*r.reply, *expected])
            if stop and stop in text:
                expected = expected[: text.index(stop) + len(stop) - len(r.reply)]
            output = outputs[r.sample_index]
            assert output.tokens.tolist() == expected
            assert set(output.fields["policy_versions"]) == {version}
            if routes:
                assert_routes_are_those_taken(r, output, version)
            else:
                assert output.routes is None
            has_stopped = expected[-1] == made_up.STOP or (stop and stop in text)
            is_full = len(r.reply) + len(expected) == max_new_tokens
            assert output.stop_reason == ("stop" if has_stopped else "length" if is_full else None)
        following = (next_request(generator, r, outputs[r.sample_index], context) for r in requests)
        requests = list(filter(None, following))
        for r in cancelled:  # It comes back with some of the tokens that it may have had.
            had = made_up.expected_reply(r, version, stop_odds)[:-1][: pick(0, 8)]
            reply = [*r.reply, *had]
            requests.append(r if stop and stop in as_text(reply) else replace(r, reply=reply))


def test_a_requests_own_stop_strings_end_only_its_reply():
    requests = groups([[1, 2, 1]], 6, max_new_tokens=30)
    for own in range(3):
        params = replace(requests[own].params, stop_strings=("12",))
        requests[own] = replace(requests[own], params=params)
    outputs = generate(make(stop_strings=StopStrings(["222"], as_text)), requests)
    for r in requests:
        text = as_text(made_up.expected_reply(r, 0, 0))
        stop = re.search("|".join(["222", *r.params.stop_strings]), text)
        assert as_text(outputs[r.sample_index].tokens) == text[: stop and stop.end()]


@with_and_without_routes
@pytest.mark.parametrize("lookahead", [False, True])
def test_a_pool_for_one_sequence_preempts_and_changes_no_token(lookahead, routes):
    requests = groups([[1, 2, 1], [2] * 6], 3, max_new_tokens=34)
    sampler = make(cache_tokens=40, lookahead=lookahead, routes=routes)
    outputs = generate(sampler, requests)
    assert sampler.counts.preemptions > 0
    assert 0 < sampler.counts.preempted_tokens == sampler.counts.recomputed_tokens
    for r in requests:
        assert outputs[r.sample_index].tokens.tolist() == made_up.expected_reply(r, 0, 0)
        if routes:
            assert_routes_are_those_taken(r, outputs[r.sample_index], 0)
    with pytest.raises(InputError, match=r"rollout\.cache_tokens_per_replica=40 cannot hold"):
        sampler.submit([request(0, [1] * 7, 34)])


@with_and_without_routes
def test_sixteen_prompts_compute_their_system_prompt_once_and_decoding_reads_it_once(routes):
    system = [1, 2] * 40
    prompts = [[*system, 10 + number, 3, 3, 3, 3, 3] for number in range(16)]
    sampler = make(slots=32, shared_seats=32, routes=routes)
    generate(sampler, groups(prompts, 2, max_new_tokens=3))
    assert sampler.counts.prefill_tokens == 80 + 16 * 5
    # There are few shared runs for so many seats, and the system prompt is the first to get one.
    assert sampler.runner.pages_read[0] < 80 // 4 + 32 * 2


def test_a_system_prompt_and_each_groups_prompt_are_both_read_once():
    prompts = [[1] * 40 + [10 + number] * 21 for number in range(2)]
    sampler = make(slots=16, shared_seats=16)
    generate(sampler, groups(prompts, 8, max_new_tokens=3))
    assert sampler.runner.pages_read == [40 // 4 + 2 * 20 // 4 + 16]


def test_groups_that_fill_their_runs_read_the_system_prompt_with_their_own():
    tables = [PageTable([0, 1, 2 + row // 4, 10 + row]) for row in range(8)]
    shared, _ = split_by_sharing(tables, seats=4, max_shared_runs=8)
    assert shared == [Run([0, 1, 2, 3], 0, [0, 1, 2]), Run([4, 5, 6, 7], 0, [0, 1, 3])]


@with_and_without_routes
@pytest.mark.parametrize("states", [None, made_up.states(4)])
def test_paused_replies_go_on_without_computing_anything_again(states, routes):
    sampler = make(replicas=2, slots=3, states=states, routes=routes)
    requests = groups([[1, 2, 2, 1, 1, 2], [2, 1]], 3, max_new_tokens=40, budget=7)
    for _ in range(5):
        outputs = generate(sampler, requests)
        requests = [carried(r, outputs[r.sample_index]) for r in reversed(requests)]
    assert (sampler.counts.prefill_tokens, sampler.counts.decode_steps) == (5 + 1, 35)


@with_and_without_routes
@pytest.mark.parametrize("slots", [3, 32])
@pytest.mark.parametrize("reply_tokens", [0, 5])
def test_with_states_a_system_prompt_and_each_groups_prompt_are_computed_once(
    slots, reply_tokens, routes
):
    """Also for members that wait for a slot, and for carried samples with replies of their own."""
    prompts = [[1, 2] * 20 + [10 + number] * 9 for number in range(4)]
    requests = [replace(r, reply=[20 + r.sample_index] * reply_tokens) for r in groups(prompts, 4)]
    sampler = make(slots=slots, states=made_up.states(slots + 5), routes=routes)
    generate(sampler, requests)
    assert sampler.counts.prefill_tokens == 40 + 4 * 8 + 16 * reply_tokens


@with_and_without_routes
def test_prompts_that_are_not_neighbours_share_a_system_prompt_from_the_third_on(routes):
    sampler = make(slots=12, states=made_up.states(20), routes=routes)
    generate(
        sampler, [request(index, [1 + index % 2] * 40 + [10 + index] * 3) for index in range(12)]
    )
    assert sampler.counts.prefill_tokens == 2 * 2 * 40 + 12 * 2


@with_and_without_routes
def test_requests_that_come_one_by_one_share_a_system_prompt_from_the_third_on(routes):
    sampler = make(states=made_up.states(4), routes=routes)
    for index in range(6):
        generate(sampler, [request(index, [1, 2] * 20 + [10 + index] * 3)])
    assert sampler.counts.prefill_tokens == 2 * 40 + 6 * 2


def test_equal_turns_that_are_not_neighbours_compute_the_page_that_they_cannot_copy():
    sampler = make(states=made_up.states(9))
    first = request(0, [1, 2], 1, keeps_pages=True, group=0)
    history = [1, 2, *generate(sampler, [first])[0].tokens.tolist()]
    requests = [request(0, [*history, 3]), request(1, [4, 4]), request(2, [*history, 3])]
    requests = [replace(r, group=0) for r in requests]
    outputs = generate(sampler, requests)
    for r in requests:
        assert outputs[r.sample_index].tokens.tolist() == made_up.expected_reply(r, 0, 0)


def prefill_of_turns(next_prompt, lookahead, **options):
    """The tokens computed in each of four turns of six episodes, which have two states each."""
    sampler = make(slots=6, lookahead=lookahead, states=made_up.states(13), **options)
    prompts = [[10 + index] * 30 + [7, 8] for index in range(6)]
    totals = [0]
    routes = [None] * 6
    for turn in range(4):
        requests = groups(prompts, 1, max_new_tokens=20, keeps_pages=True, turn=turn)
        requests = [replace(r, routes=given) for r, given in zip(requests, routes, strict=True)]
        outputs = generate(sampler, requests)
        prompts = [next_prompt(r.prompt, outputs[r.sample_index].tokens.tolist()) for r in requests]
        for index, r in enumerate(requests if sampler.sizes.routes else ()):
            history = r.prompt + outputs[index].tokens.tolist()
            routes[index] = outputs[index].routes[: shared_length(history, prompts[index])]
        totals.append(sampler.counts.prefill_tokens)
    return [after - before for before, after in itertools.pairwise(totals)]


@pytest.mark.parametrize("lookahead", [False, True])
@with_and_without_routes
def test_a_turn_that_continues_its_history_computes_only_the_new_tokens(lookahead, routes):
    def next_prompt(prompt, reply):
        return prompt + reply + [5] * 10 + [7, 8]

    prefill = prefill_of_turns(next_prompt, lookahead, stop_odds=9, routes=routes)
    assert prefill == [6 * 31] + [6 * 12] * 3


@pytest.mark.parametrize("lookahead", [False, True])
@with_and_without_routes
def test_a_turn_that_rewrites_the_last_starts_shortly_before_the_end_of_its_prompt(
    lookahead, routes
):
    def next_prompt(prompt, reply):
        return prompt[:-2] + [5] * 12 + [7, 8]

    # A prompt has 12 more tokens than the one before, whose snapshot is 11 before its last token.
    assert prefill_of_turns(next_prompt, lookahead, routes=routes) == [6 * 31] + [6 * (12 + 11)] * 3


@pytest.mark.parametrize("lookahead", [False, True])
@with_and_without_routes
def test_after_a_stop_string_only_the_last_turn_is_computed_again(lookahead, routes):
    def next_prompt(prompt, reply):
        assert len(reply) == 1
        return prompt + reply + [5] * 11

    at_once = StopStrings(["1", "2"], as_text)
    prefill = prefill_of_turns(next_prompt, lookahead, stop_strings=at_once, routes=routes)
    assert prefill == [6 * 31] + [6 * (12 + 11)] * 3


@pytest.mark.parametrize("states", [None, made_up.states(20)])
def test_carried_samples_share_a_prompt_with_each_other_and_not_with_new_ones(states):
    """A new sample must take the experts of the new weights."""
    sampler = make(routes=made_up.ROUTES, states=states)
    requests = groups([[1, 2] * 10 + [1]] * 2, 3, budget=4)
    outputs = generate(sampler, requests[:3])
    requests[:3] = [carried(r, outputs[r.sample_index]) for r in requests[:3]]
    requests[:3] = [replace(r, reply=[5 + r.sample_index] * 4) for r in requests[:3]]
    sampler.set_params(1, 1)
    outputs = generate(sampler, requests)
    assert sampler.counts.prefill_tokens == 20 + 3 * 4 + 20
    for r in requests:
        assert_routes_are_those_taken(r, outputs[r.sample_index], 1)


def test_cached_pages_serve_a_request_only_as_far_as_its_routes_agree():
    sampler = make(routes=made_up.ROUTES)
    first = request(0, [1, 2] * 10 + [1])
    routes = generate(sampler, [first])[0].routes[:20]
    routes[13, 1] = 7
    second = replace(first, routes=routes)
    assert_routes_are_those_taken(second, generate(sampler, [second])[0], 0)
    assert sampler.counts.prefill_tokens == 20 + (20 - 12)


def test_a_sampler_that_serves_for_long_keeps_no_more_routes_than_its_pool_has_tokens():
    sampler = make(routes=made_up.ROUTES, cache_tokens=64)
    for index in range(40):
        generate(sampler, [request(index, [1] * 8 + [10 + index] * 5, keeps_pages=True)])
    branches = [sampler._session.scheduler._replicas[0].routes._root]
    for branch in branches:
        branches += [x for at in branch.children.values() for same in at.values() for x in same]
    assert 0 < sum(len(branch._routes) for branch in branches) <= 64 + 4
    assert sampler.counts.prefill_tokens == 8 + 40 * 4


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (np.zeros((4, 2, 1), int), "at most 3 positions"),
        (np.zeros((2, 1, 2), int), r"have the shape \(2, 1, 2\)"),
        (np.full((2, 2, 1), 256), "integers from 0 to 255"),
        (np.full((2, 2, 1), -1), "integers from 0 to 255"),
    ],
)
def test_routes_that_do_not_suit_the_request_or_the_model_are_refused(routes, message):
    with pytest.raises(InputError, match=f"routes of sample 5 .*{message}"):
        make(routes=made_up.ROUTES).submit([request(5, [1, 2, 1], routes=routes)])


def test_a_window_frees_the_pages_behind_it():
    """The pool holds one sequence of 200 tokens, but four windows at once."""
    requests = [request(index, [index + 1], 199) for index in range(4)]
    windowed, full = (make(cache_tokens=200, windows=(window,)) for window in (16, None))
    generate(windowed, requests)
    generate(full, requests)
    assert (windowed.counts.preemptions, windowed.counts.decode_steps) == (0, 199)
    assert full.counts.decode_steps > 2 * 199


def test_short_samples_pass_through_the_slots_beside_a_long_one():
    sampler = make(slots=2)
    generate(sampler, [request(index, [1], 9 if index else 200) for index in range(20)])
    assert sampler.counts.decode_steps == 200


def test_groups_are_dealt_evenly_and_stay_on_their_replica():
    sampler = make(replicas=4, slots=4)
    generate(sampler, groups([[number + 1] * 9 for number in range(8)], 2))
    assert (sampler.counts.decode_steps, sampler.counts.prefill_tokens) == (10, 8 * 8)


def test_episodes_that_come_one_by_one_are_dealt_evenly_and_a_forgotten_group_leaves_room():
    sampler = make(replicas=2)
    scheduler = sampler._session.scheduler

    def replica_after_a_turn(group):
        generate(sampler, [request(group, [1, 2], 1, group=group, keeps_pages=True)])
        return [replica is scheduler._replica_of_group[group] for replica in scheduler._replicas]

    assert [replica_after_a_turn(group).index(True) for group in range(4)] == [0, 1, 0, 1]
    sampler.forget(1)
    assert replica_after_a_turn(4).index(True) == 1


def test_members_that_come_while_their_group_waits_share_its_replica():
    sampler = make(replicas=2)
    for member in groups([[1] * 9], 2, keeps_pages=True):
        sampler.submit([member])
    generate(sampler, [])
    assert sampler.counts.prefill_tokens == 8


def test_a_turn_whose_history_is_cached_overtakes_one_that_would_evict_it():
    sampler = make(slots=1, cache_tokens=64)

    def turn(index, length):
        return request(index, [index + 1] * length, 1, group=index, keeps_pages=True)

    generate(sampler, [turn(0, 60), turn(1, 60)])
    before = sampler.counts.prefill_tokens
    sampler.submit([turn(0, 61)])
    assert list(generate(sampler, [turn(1, 61)])) == [1, 0]
    assert sampler.counts.prefill_tokens - before <= 61


@pytest.mark.parametrize("rewrites", [False, True])
def test_an_episode_keeps_its_state_while_others_take_many_turns_and_end(rewrites):
    sampler = make(slots=2, states=made_up.states(2 * 2 + 3))
    prompts = {}

    def prefill_of_turn(index, turn):
        before = sampler.counts.prefill_tokens
        prompt = prompts.get(index, [10 + index] * 30 + [7, 8])
        asked = request(index, prompt, 4, group=index, turn=turn, keeps_pages=True)
        reply = generate(sampler, [asked])[index].tokens.tolist()
        assert reply == made_up.expected_reply(asked, 0, 0)
        prompts[index] = (prompt[:-2] if rewrites else prompt + reply) + [5] * 12 + [7, 8]
        return sampler.counts.prefill_tokens - before

    prefill_of_turn(0, 0)
    usual = prefill_of_turn(0, 1)
    for quick in range(1, 5):
        for turn in range(6):
            prefill_of_turn(quick, turn)
        sampler.forget(quick)
    assert prefill_of_turn(0, 2) == usual


@pytest.mark.parametrize("lookahead", [False, True])
def test_requests_can_stream_join_and_be_cancelled_between_steps(lookahead):
    sampler = make(slots=2, lookahead=lookahead)
    requests = [request(index, [1, 2, index + 1], 30, streams=True) for index in range(5)]
    sampler.submit(requests[:4])
    gained = collections.defaultdict(list)
    step = 0
    while sampler.has_work:
        for output in sampler.step():
            gained[output.sample_index].append(output.tokens.tolist())
        if (step := step + 1) == 3:
            for running_or_waiting in (0, 2, 3):
                sampler.cancel(running_or_waiting)
            sampler.submit(requests[4:])
        assert_pages_are_accounted_for(sampler)
    assert gained.keys() == {0, 1, 4}
    assert len(gained[0]) <= 3
    for index in (1, 4):
        assert len(gained[index]) == 10
        assert sum(gained[index], []) == made_up.expected_reply(requests[index], 0, 0)  # noqa: RUF017


def test_with_lookahead_a_dispatch_is_launched_before_the_last_is_read():
    sampler = make(lookahead=True)
    sampler.submit([request(0, [1], 30, streams=True)])
    assert sampler.step() == []
    assert len(sampler.step()) == 1
    assert len(sampler.runner.pages_read) == 2
    assert sampler._session.prepared is not None


def test_misuse_is_named():
    sampler = make()
    with pytest.raises(ValueError, match="no prompt, or no token"):
        sampler.submit([request(0, [1], 2, reply=[1, 1])])
    with pytest.raises(ValueError, match="Sample 0 is being sampled already"):
        sampler.submit([request(0, [1])] * 2)
    assert not sampler.has_work
    sampler.release()
    with pytest.raises(InputError, match="call set_params first"):
        sampler.step()
