"""Stand-ins for the parts of a run that are slow: its devices, its processes and its hosts.

`train` runs the real loop, rollouts, algorithms, records and checkpoints around them.
"""

import asyncio
import contextlib
import pickle
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import numpy as np

from jaxrl.checkpoint.manager import restore_items
from jaxrl.config.parse import parse
from jaxrl.distributed.hosts import HostGroup
from jaxrl.rewards.pool import RewardPool
from jaxrl.rewards.table import RewardTable
from jaxrl.rewards.tasks import TrainerState
from jaxrl.rewards.transfer import pickle_functions
from jaxrl.rewards.worker import Worker
from jaxrl.run import lifecycle
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Output
from jaxrl.storage.paths import locate_workdir
from jaxrl.trainer.optimizer import scheduled_rate
from jaxrl.trainer.state import TrainState, find_state, item_names
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import TokenCounts
from tests import helpers

STOP_TOKEN = 2
TEXT_TOKENS = range(3, 14)
_WAIT_SECONDS = 60


class FakeSampler(Sampler):
    """A sampler that is sized like a real one, and makes its replies up.

    Its log-probabilities show the weight of the `FakeTrainer`, so a wrong restore shows in them.
    """

    def set_params(self, params, version=0):
        self._weight = float(params.get("weight", 0))
        self._version = version
        self._counts = TokenCounts()
        self._requests = []

    @property
    def counts(self):
        return self._counts

    def whole_reply(self, request):
        """The reply if there were no limit. It depends on the key, the index and the turn."""
        generator = random.Random(f"{request.params.key} {request.sample_index} {request.turn}")
        return [*generator.choices(TEXT_TOKENS, k=generator.randrange(12)), STOP_TOKEN]

    def submit(self, requests):
        self._requests += requests

    def forget(self, group):
        assert all(request.group != group for request in self._requests)

    @property
    def has_work(self):
        return bool(self._requests)

    def step(self):
        outputs = [self._output(request) for request in self._requests]
        self._requests = []
        return outputs

    def _output(self, request):
        limit = request.params.max_new_tokens
        reply = self.whole_reply(request)[:limit]
        start = len(request.reply)
        end = min(len(reply), start + (request.budget or limit))
        tokens = np.array(reply[start:end], np.int32)
        stop_reason = None
        if end == len(reply):
            stop_reason = "stop" if reply[-1] == STOP_TOKEN else "length"
        self._counts.decoded_tokens += len(tokens)
        return Output(
            sample_index=request.sample_index,
            tokens=tokens,
            fields={
                "sampled_logprobs": (self._weight - tokens).astype(np.float32),
                "entropies": np.ones(len(tokens), np.float32),
                "policy_versions": np.full_like(tokens, self._version),
            },
            stop_reason=stop_reason,
        )


class FakeTrainer(Trainer):
    """A trainer of one weight, by SGD with momentum. It does not call the loss function.

    A token's loss is its id times its `advantage` and `loss_weight`. Like the real trainer, it
    looks for a signal in each pass, and skips a gradient of zero.
    """

    def load(self):
        if self._state is None:
            self._state = TrainState(
                params={"weight": np.zeros(())}, optimizer_state={"momentum": np.zeros(())}
            )
        return self._state

    def forward(self, sequences, params=None):
        self.model.hosts.check_interrupt()
        weight = (params or self.params).get("weight", 0)
        return [weight - np.asarray(sequence.tokens) for sequence in sequences]

    def forward_backward(self, sequences, loss_fn, *, return_logprobs=False):
        logprobs = self.forward(sequences)
        loss = 0.0
        for sequence in sequences:
            fields = sequence.fields
            loss += float(np.sum(sequence.tokens * fields["advantage"] * fields["loss_weight"]))
        self._loss += loss
        return {"loss": loss} | ({"logprobs": logprobs} if return_logprobs else {})

    def optim_step(self, learning_rate=None):
        state = self.load()
        gradient = self._loss
        self._loss = 0.0
        rate = scheduled_rate(self.settings, state.updates)
        if gradient:
            momentum = state.optimizer_state["momentum"] / 2 + gradient
            state.optimizer_state = {"momentum": np.asarray(momentum)}
            state.params = {"weight": np.asarray(state.params["weight"] - rate * momentum)}
            state.updates += 1
        else:
            state.skipped_updates += 1
        return {"grad_norm": abs(gradient), "learning_rate": rate, "skipped": int(not gradient)}

    def restore(self, folder, *, with_optimizer=True):
        path = locate_workdir(folder)
        step, stored = find_state(path, self.model, self.optimizer if with_optimizer else None)
        start = self.load()
        items = restore_items(path, step, _checkpoint_items(start, self.model))
        params_item, optimizer_item = item_names(self.model)
        self._state = TrainState(
            params=items[params_item],
            optimizer_state=items[optimizer_item] if with_optimizer else start.optimizer_state,
            updates=stored.updates,
            skipped_updates=stored.skipped_updates,
        )


def _checkpoint_items(state, model):
    return dict(zip(item_names(model), (state.params, state.optimizer_state), strict=True))


class _InlineProcess:
    """Runs tasks as a reward process does, but in this process."""

    def __init__(self, config):
        self._replies = []
        self.worker = Worker(config, pickle_functions(config.functions), self._replies.append)

    def run(self, tasks, state):
        self._replies.clear()
        self.worker.run({task: pickle.dumps(list(tasks[task])) for task in tasks}, state)
        return {reply.task: reply.outcomes for reply in self._replies}


class InlineRewards(RewardPool):
    """Scores at once, and starts no process."""

    def __init__(self, config):
        self._config = config
        self._state = TrainerState()
        self._table = RewardTable(config)
        self._workers = [_InlineProcess(self._table.worker_config)]
        self._loaded = self._workers[0].worker.loaded

    def submit(self, submissions):
        future = Future()
        future.set_result(self._score(self._workers[0], submissions))
        return [future]

    def close(self):
        self._workers[0].worker.loop.close()
        asyncio.set_event_loop(None)


def inline_rewards():
    return mock.patch("jaxrl.run.builder.rewards.RewardPool", InlineRewards)


@contextlib.contextmanager
def fake_engine(devices=1):
    """Within this block, runs have a fake sampler and trainer, and start no reward process."""
    with (
        helpers.only_devices(devices),
        inline_rewards(),
        mock.patch("jaxrl.run.builder.samplers.Sampler", FakeSampler),
        mock.patch("jaxrl.run.builder.engine.Trainer", FakeTrainer),
        mock.patch("jaxrl.run.saving.checkpoint_items", _checkpoint_items),
    ):
        yield


def train(workdir, hosts=None, devices=1, **changes):
    """Like `helpers.train`, with the fake engine."""
    with fake_engine(devices):
        lifecycle.train(parse({}, helpers.settings(**changes)), workdir, hosts or HostGroup())
    return helpers.Folder(workdir)


class SignalledHost(HostGroup):
    """A lone host that counts its looks for a signal, and gets one before the look `signal_at`."""

    def __init__(self, signal_at=None):
        super().__init__()
        self.looks = 0
        self._signal_at = signal_at

    def check_interrupt(self):
        if self.looks == self._signal_at:
            self.signal()
        self.looks += 1
        super().check_interrupt()

    def signal(self):
        self._was_signalled = True


class FakeHostGroup(SignalledHost):
    """One of several hosts that are threads of this process; see `on_hosts`."""

    def __init__(self, index, count):
        super().__init__()
        self._index = index
        self._count = count
        self.received_bytes = 0

    @property
    def index(self):
        return self._index

    @property
    def count(self):
        return self._count


class _Network:
    """The two collectives of `multihost_utils` that a host group uses, among threads."""

    def __init__(self, count):
        self.local = threading.local()
        self.barrier = threading.Barrier(count, timeout=_WAIT_SECONDS)
        self._sent = [None] * count

    def process_allgather(self, array):
        return self._receive(self._exchange(array))

    def broadcast_one_to_all(self, array):
        return self._receive(self._exchange(array)[0])

    def _exchange(self, array):
        """Like a real collective, this fails unless all hosts send arrays of one shape."""
        self._sent[self.local.hosts.index] = array
        self.barrier.wait()
        stacked = np.stack(self._sent)
        self.barrier.wait()
        return stacked

    def _receive(self, array):
        self.local.hosts.received_bytes += array.nbytes
        return array


def on_hosts(count, function):
    """Call `function(hosts)` on `count` threads, and return what each returned or raised.

    A host that is left waiting for the others gets a `BrokenBarrierError`.
    """
    network = _Network(count)

    def run(index):
        network.local.hosts = FakeHostGroup(index, count)
        return function(network.local.hosts)

    with (
        mock.patch("jaxrl.distributed.hosts.multihost_utils", network),
        ThreadPoolExecutor(count) as pool,
    ):
        futures = [pool.submit(run, index) for index in range(count)]
        return [future.exception() or future.result() for future in futures]
