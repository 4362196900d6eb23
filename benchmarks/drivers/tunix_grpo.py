"""Tunix's `GRPOLearner`, with its own sampler. The model must be of the Llama family.

Settings: `micro_batch` (groups), `sampling_batch` (groups), `logprob_chunk` (tokens), `remat` (a
`RematConfig`'s name) and `sampler` (a `rollout_engine`). Sequence packing stays off, since in
0.1.8 it gives wrong log-probabilities.
"""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import transformers
import tunix
from flax import nnx
from tunix.models.llama3 import model as llama3
from tunix.models.llama3.params import create_model_from_safe_tensors

from benchmarks.job import Job, Report, Stopwatch, serve, versions
from benchmarks.workloads import LEARNING_RATE, even_length


def load(job: Job, mesh: jax.sharding.Mesh) -> Any:
    given = json.loads(Path(job.model, "config.json").read_text())
    names = {
        "embed_dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "num_layers": "num_hidden_layers",
        "rope_theta": "rope_theta",
        "vocab_size": "vocab_size",
        "weight_tying": "tie_word_embeddings",
    }
    config = llama3.ModelConfig(
        **{theirs: given[name] for theirs, name in names.items()},
        head_dim=given["hidden_size"] // given["num_attention_heads"],
        remat_config=llama3.RematConfig[job.settings.get("remat", "NONE")],
    )
    # In 0.1.8 the layers never pass the config's RoPE base on.
    llama3.apply_rope = functools.partial(llama3.apply_rope, rope_theta=given["rope_theta"])
    return create_model_from_safe_tensors(job.model, config, mesh, jax.numpy.dtype(job.dtype))


def make_config(job: Job, mesh: jax.sharding.Mesh, prompt_width: int) -> Any:
    workload, settings = job.workload, job.settings
    training = tunix.RLTrainingConfig(
        max_steps=job.steps,
        eval_every_n_steps=job.steps + 1,
        actor_optimizer=optax.adamw(LEARNING_RATE, weight_decay=0.0),
        mini_batch_size=workload.prompts_per_step,
        rollout_micro_batch_size=settings.get("sampling_batch", workload.prompts_per_step),
        train_micro_batch_size=settings.get("micro_batch", 1),
        compute_logps_chunk_size=settings.get("logprob_chunk", 0),
    )
    rollout = tunix.RolloutConfig(
        max_prompt_length=prompt_width,
        max_tokens_to_generate=workload.max_new_tokens,
        kv_cache_size=prompt_width + workload.max_new_tokens,
        temperature=1.0,
        top_k=None,
        top_p=1.0,
        seed=job.seed,
    )
    return tunix.ClusterConfig(
        role_to_mesh={tunix.Role[name]: mesh for name in ("ACTOR", "REFERENCE", "ROLLOUT")},
        training_config=training,
        rollout_engine=settings.get("sampler", "vanilla"),
        rollout_config=rollout,
        gc_collect_after_weight_sync=False,
    )


class TimedEngine(tunix.RLEngine):
    """Tunix's engine, with its sampling and its updates timed."""

    stopwatch: Stopwatch

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        output = super().generate(*args, **kwargs)
        limit = self.cluster_config.rollout_config.max_tokens_to_generate
        # Tunix drops the stop token, and masks whatever equals the pad token.
        lengths = [min(len(tokens) + 1, limit) for tokens in output.tokens]
        seen = (output.left_padded_prompt_tokens != self.rollout.pad_id()).sum(axis=1)
        self.stopwatch.sampled(seen, lengths)
        return output

    def update_actor(self, *args: Any, **kwargs: Any) -> None:
        """Takes one micro-batch."""
        trainer, before = self.actor_trainer, self._weight()
        super().update_actor(*args, **kwargs)
        if trainer.train_steps > len(self.stopwatch.steps):
            jax.block_until_ready(nnx.state(trainer.model))
            self.stopwatch.end_step(trained=True, weights_moved=before != self._weight())

    def _weight(self) -> bytes:
        return np.array(self.actor_trainer.model.layers[0].mlp.down_proj.kernel[...]).tobytes()


def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [even_length(completion) for completion in completions]


def run(job: Job) -> Report:
    # SmolLM2's own pad token also ends every turn of a chat, which would be masked.
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        job.model, pad_token="<|endoftext|>"
    )
    render = functools.partial(
        tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False
    )
    batches = [[render([{"role": "user", "content": p}]) for p in batch] for batch in job.batches]
    # A second width would mean a second compilation.
    width = max(len(tokenizer.encode(text)) for batch in batches for text in batch)
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
    config, size = make_config(job, mesh, width), job.workload.samples_per_prompt
    engine = TimedEngine(actor=load(job, mesh), tokenizer=tokenizer, cluster_config=config)
    engine.stopwatch = stopwatch = Stopwatch()
    if job.workload.trains:
        algorithm = tunix.GRPOConfig(num_generations=size, num_iterations=1, beta=0.0)
        learner = tunix.GRPOLearner(rl_engine=engine, algo_config=algorithm, reward_fns=reward)
        stopwatch.start()
        learner.train([{"prompts": np.array(batch)} for batch in batches])
    else:
        at_once = size * config.training_config.rollout_micro_batch_size
        for batch in batches:
            engine.generate(np.repeat(batch, size).tolist(), micro_batch_size=at_once)
            stopwatch.end_step(trained=False)
    return Report(stopwatch.steps, versions("google-tunix", "jax", "flax"))


if __name__ == "__main__":
    serve(run)
