"""The sequences and the loss on which the trainer is compared with PyTorch.

As a script, it is one of two processes that make every call of the engine together.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import jaxrl
from tests.trainer import support

TEMPERATURE = 0.7
SMALL_BUDGET = 20
PROMPTS = [[1, 5, 9], [1], [1, 4]]
SPLITS = {
    "one call": [range(10)],
    "groups torn apart": [[9, 0, 4], [], [1, 5, 7, 8], [6, 3, 2]],
    "a call for each": [[index] for index in range(10)],
}


def make_sequences():
    random = np.random.default_rng(0)
    shared = [1, 5, 9, 0, 4, 13]
    layouts = [
        (shared, 9, None),
        (shared, 1, None),
        (shared, 6, [1, 0, 0, 1, 1, 0]),
        (shared, 12, None),
        ([1], 5, None),
        ([1], 1, None),
        ([7], 4, [0, 1, 1, 1]),
        (shared[:-1], 7, None),
        ([1, 3, 3, 8, 2, 6, 6, 10, 13], 8, None),
        ([1, 12], 3, [0, 0, 0]),
    ]
    return [
        jaxrl.TrainSequence(
            prompt_tokens=prompt,
            tokens=random.integers(14, size=length).tolist(),
            fields={"advantage": random.normal(size=length), "old": random.uniform(-3, -2)},
            loss_mask=mask,
        )
        for prompt, length, mask in layouts
    ]


def loss(outputs, fields):
    ratio = jnp.exp(outputs.logprobs - fields["old"])
    by_sequence = jax.nn.sigmoid(outputs.sequence_mean(outputs.logprobs) + 3)
    return -fields["advantage"] * jnp.tanh(ratio) + by_sequence * outputs.entropy**2 / 3


def whole(params):
    """On this host, though another may hold parts of them."""
    return multihost_utils.process_allgather(params, tiled=True)


def run(trainer, split):
    """The log-probabilities by both verbs, the loss, the gradient and its norm."""
    sequences = make_sequences()
    result = {"forward": {}, "forward_backward": {}, "loss": 0.0}
    for indices in SPLITS[split]:
        part = [sequences[index] for index in indices]
        result["forward"].update(zip(indices, trainer.forward(part), strict=True))
        metrics = trainer.forward_backward(part, loss, return_logprobs=True)
        result["forward_backward"].update(zip(indices, metrics["logprobs"], strict=True))
        result["loss"] += metrics["loss"]
    result["gradient"] = support.on_host(whole(support.waiting_gradient(trainer)))
    result["grad_norm"] = trainer.optim_step(learning_rate=0.0)["grad_norm"]
    return result


def be_one_of_two_hosts(address, index, model_folder, output):
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    model = jaxrl.load_model(model_folder, fsdp=2)
    settings = {"temperature": TEMPERATURE, "micro_batch_tokens_per_shard": SMALL_BUDGET}
    trainer = jaxrl.Trainer(model, **settings)
    results = {split: run(trainer, split) for split in SPLITS}

    def update():
        trainer.forward_backward(make_sequences(), loss)
        trainer.optim_step(learning_rate=1e-2)
        return whole(trainer.params)

    results["updated"] = update()
    trainer.save(output / "saved")
    model.export(trainer.params, output / "exported")
    sampler = jaxrl.Sampler(model, max_context_tokens=16)
    sampler.set_params(trainer.params)
    groups = sampler.sample(PROMPTS, n=3, max_new_tokens=6, seed=1)
    results["samples"] = [[vars(sample) for sample in group] for group in groups]
    results["unbroken"] = update()
    trainer.restore(output / "saved")
    results["resumed"] = update()
    try:
        model.export(trainer.params, output / "exported")
    except jaxrl.InputError as error:
        results["refusal"] = str(error)
    (output / f"{index}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    be_one_of_two_hosts(sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
