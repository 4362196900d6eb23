"""TRL's `GRPOTrainer`, sampling with transformers.

Settings: `micro_batch` (samples), `cache` (a `cache_implementation`), and `continuous` (the
arguments of a `ContinuousBatchingConfig`, which turns continuous batching on).
"""

import tempfile
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.job import Job, Report, Step, Stopwatch, serve, versions
from benchmarks.workloads import LEARNING_RATE, even_length


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


class Observer(transformers.TrainerCallback):
    """Times TRL's steps, and notes whether each moved the weights."""

    def __init__(self, model: Any) -> None:
        self.stopwatch = Stopwatch()
        self._weight = model.get_input_embeddings().weight
        self._before = self._weight.detach().clone()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.stopwatch.start()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        before, self._before = self._before, self._weight.detach().clone()
        self.stopwatch.end_step(trained=True, weights_moved=not torch.equal(before, self._before))


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [even_length(messages[0]["content"]) for messages in completions]


def make_config(job: Job, folder: str) -> Any:
    workload, settings = job.workload, job.settings
    micro_batch = settings.get("micro_batch", workload.samples_per_step)
    return trl.GRPOConfig(
        output_dir=folder,
        seed=job.seed,
        use_cpu=True,
        bf16=False,
        max_steps=job.steps,
        shuffle_dataset=False,
        # Sampling
        num_generations=workload.samples_per_prompt,
        max_completion_length=workload.max_new_tokens,
        temperature=1.0,
        top_p=1.0,
        top_k=0,
        pad_to_multiple_of=None,
        cache_implementation=settings.get("cache"),
        use_transformers_continuous_batching="continuous" in settings,
        transformers_continuous_batching_config=settings.get("continuous"),
        # The update
        loss_type="grpo",
        beta=0.0,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.samples_per_step // micro_batch,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        # Output
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
    )


def steps_of(job: Job, folder: str) -> list[Step]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
    observer = Observer(model)
    stopwatch = observer.stopwatch
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=reward,
        args=make_config(job, folder),
        train_dataset=datasets.Dataset.from_list([{"prompt": as_chat(p)} for p in job.prompts]),
        processing_class=tokenizer,
        callbacks=[observer],
    )
    # No public hook sees the prompts' ids, and no public method samples without training.
    generate = trainer._generate_single_turn

    def timed_generate(prompts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        result = generate(prompts, *args, **kwargs)
        stopwatch.sampled([*map(len, prompts)], [*map(len, result[0])])
        return result

    if job.workload.trains:
        trainer._generate_single_turn = timed_generate
        trainer.train()
        return stopwatch.steps
    size = job.workload.samples_per_prompt
    stopwatch.start()
    for batch in job.batches:
        chats = [as_chat(prompt) for prompt in batch for _ in range(size)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        timed_generate(ids, None, {}, size)
        stopwatch.end_step(trained=False)
    return stopwatch.steps


def run(job: Job) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        return Report(steps_of(job, folder), versions("trl", "transformers", "torch"))


if __name__ == "__main__":
    serve(run)
