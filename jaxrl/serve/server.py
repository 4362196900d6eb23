"""Answer the endpoint's requests with a model that does not train."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from jaxrl.agents.episode import Address
from jaxrl.checkpoint.ref import CheckpointRef
from jaxrl.config.schema import Config
from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.mesh import platform
from jaxrl.distributed.randomness import Purpose
from jaxrl.errors import Interrupted
from jaxrl.models.model import Model
from jaxrl.run import builder
from jaxrl.run.inference import InferenceModel, showing_progress
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import sampling_key
from jaxrl.serve.request_queue import RequestQueue

_CPU_SLOTS = 4
_ACCELERATOR_SLOTS = 64


def serve(
    config: Config,
    checkpoint: CheckpointRef | None,
    hosts: HostGroup,
    *,
    port: int,
    key: str | None,
    announce: Callable[[Address], None],
) -> None:
    """Serve until a signal comes. Only the leader listens, and all hosts sample."""
    from jaxrl.agents.endpoint import Endpoint

    with showing_progress(hosts) as progress, contextlib.ExitStack() as stack:
        with hosts.sync_errors():
            policy = InferenceModel(config, checkpoint, hosts)
            policy.check(progress, {})
            sampler = _serving_sampler(config, policy.model)
            eval_key = sampling_key(config.run.seed, Purpose.EVAL)
            chat = builder.chat_format(config, policy.model, progress.warn)
            chat.check_tool_format()
            queue = RequestQueue(
                chat=chat,
                defaults=replace(rollout_params(config), key=eval_key, keeps_mask=False),
                at_once=sampler.sizes.slots * sampler.replicas,
            )
            if hosts.is_leader:
                endpoint = stack.enter_context(contextlib.closing(Endpoint("policy", port)))
                stack.callback(queue.close)
                address = endpoint.admit_at_root(queue.put, key)
        sampler.set_params(*policy.load(progress))
        sampler.submit([])  # This compiles, so that the first request does not wait for that.
        progress.doing("serving")
        with hosts.catch_signals(), contextlib.suppress(Interrupted):
            if hosts.is_leader:
                announce(address)
            while True:
                hosts.check_interrupt()
                ended, requests = hosts.broadcast(queue.changes)
                for sample_index in ended:
                    sampler.cancel(sample_index)
                sampler.submit(requests)
                outputs = sampler.step()
                if hosts.is_leader:
                    for output in outputs:
                        queue.take(output)


def _serving_sampler(config: Config, model: Model) -> Sampler:
    default_slots = _CPU_SLOTS if platform(model.mesh) == "cpu" else _ACCELERATOR_SLOTS
    slots = config.rollout.slots_per_replica or default_slots
    sequences = slots * model.mesh.size // model.mesh.shape["tensor"]
    demand = builder.sampler_demand(config, model, sequences, 1, longest_prompt=None)
    # Any request may ask for top-p, and should not wait for a compilation.
    demand = replace(demand, truncation=replace(demand.truncation, top_p=True, keeps_masks=False))
    return builder.build_sampler(config, model, demand)
