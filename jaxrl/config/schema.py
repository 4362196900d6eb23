"""Every setting: its type, default, limits and meaning. docs/settings.md is made from this."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NewType

Paths = tuple[str, ...]
Function = NewType("Function", str)
"""`file.py:function`, `module:function`, or a function from Python as a `GivenFunction`."""
ToolFormatName = Literal[
    "hermes", "llama3", "mistral", "phi4", "qwen3_xml", "glm45", "gemma4", "olmo3"
]
PROMPT_FIELD = "{prompt}"
PATH_SETTINGS = (
    "model.path",
    "model.lora_path",
    "model.chat_template",
    "algorithm.teacher_path",
    "critic.path",
    "data.train",
    "data.eval",
)
FUNCTION_SETTINGS = (
    "reward.functions",
    "reward.by_source",
    "data.weights",
    "rollout.agent",
    "rollout.tool_format",
    "rollout.group_filter",
    "algorithm.advantage",
    "algorithm.surrogate",
    "optimizer.function",
)


def setting(default: Any, doc: str, **bounds: float) -> Any:
    """Declare a setting. Bounds are `at_least`, `above`, `at_most` and `below`."""
    return field(default=default, metadata={"doc": doc, "bounds": bounds})


@dataclass(frozen=True)
class RunConfig:
    """The seed, and when the run ends."""

    seed: int = setting(
        0, "The seed from which all of a run's randomness comes.", at_least=0, below=2**32
    )
    max_steps: int | None = setting(
        None, "The run ends at this step or at `max_epochs`, whichever comes first.", at_least=1
    )
    max_epochs: int | None = setting(
        None,
        "The most passes over the training rows. With neither limit set, the run makes one.",
        at_least=1,
    )

    @property
    def epoch_limit(self) -> int | None:
        """The most epochs that the run makes; None if only `max_steps` ends it."""
        return 1 if self.max_steps is None and self.max_epochs is None else self.max_epochs


@dataclass(frozen=True)
class ModelConfig:
    """The model to start from, how it computes, and its LoRA adapter."""

    path: str | None = setting(
        None,
        "A Hugging Face folder (local or gs://), a hub name, or a run's workdir or checkpoint.",
    )
    revision: str | None = setting(
        None,
        "The branch, tag or commit of a hub name; by default `main`. A run stores the commit that "
        "it first used, and a resume uses that.",
    )
    random_weights: bool = setting(
        False, "Start from random weights. `path` then needs only a config and a tokenizer."
    )
    dtype: Literal["bfloat16", "float32"] | None = setting(
        None, "The compute type. By default bfloat16 on accelerators and float32 on CPU."
    )
    kernels: Literal["auto", "xla"] = setting(
        "auto",
        "The kernels: `auto` takes the platform's own, and `xla` the plain reference.",
    )
    remat: bool = setting(
        False, "Gradient checkpointing: recompute each layer in the backward pass, to save memory."
    )
    lora_rank: int = setting(
        0, "The rank of a LoRA adapter to train. 0 trains all weights instead.", at_least=0
    )
    lora_alpha: float = setting(
        32.0, "The adapter's output is scaled by `lora_alpha / lora_rank`.", above=0
    )
    lora_targets: tuple[str, ...] = setting(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        "The projections of each layer that get an adapter.",
    )
    lora_path: str | None = setting(
        None, "A PEFT adapter's folder to start from. The other `lora_` settings must match it."
    )
    replay_routing: bool = setting(
        True, "In a mixture of experts, the trainer uses the experts that the sampler chose."
    )
    long_rope: bool = setting(
        False,
        "Give the model its long context. One with LongRoPE then uses its long factors at all "
        "positions. A Qwen2.5 or Qwen3 with a context of 32k tokens gets YaRN, and 131,072.",
    )
    chat_template: str | None = setting(
        None, "A Jinja file that takes the place of the model's chat template."
    )
    template_arguments: dict[str, Any] | None = setting(
        None, "Passed to the chat template, such as `{'enable_thinking': False}` or `tools`."
    )


@dataclass(frozen=True)
class DataConfig:
    """The rows to train and evaluate on, and how a row becomes a prompt."""

    train: Paths | dict[str, Paths] = setting(
        (),
        "The training rows: a path or glob, local or gs://, or a list of them. From Python, also "
        "the rows themselves. A map from names to several sources makes a mixture. See data.md.",
    )
    eval: Paths | dict[str, Paths] = setting(
        (),
        "The evaluation rows, given like `train`. A map from names to several sets adds "
        "`eval/<name>/...` metrics.",
    )
    prompt_key: str | None = setting(
        None, "A dotted path to a row's prompt. By default the usual names are recognised."
    )
    answer_key: str | None = setting(
        None, "A dotted path to a row's answer. By default the usual names are recognised."
    )
    system_prompt: str | None = setting(
        None, "The system message of every prompt that has none of its own."
    )
    prompt_template: str | None = setting(
        None,
        "Text to put around each prompt, with `{prompt}` in the prompt's place. Other braces stay "
        "as they are.",
    )
    shuffle: bool = setting(
        True, "Draw the rows in a new order each epoch. False keeps the files' order."
    )
    weights: dict[str, float] | Function | None = setting(
        None,
        "A map from each source's name to its share of the draws, or a function from the step to "
        "such a map. Each source then wraps on its own, and `run.max_steps` ends the run. By "
        "default an epoch has every row once.",
    )
    skip_solved_above: float | None = setting(
        None,
        "A curriculum: a row whose last group had at least this share of correct samples is "
        "skipped in later epochs.",
        above=0,
        at_most=1,
    )
    allow_change: bool = setting(
        False, "Let a run resume with other training rows, from the start of those."
    )
    max_prompt_tokens: int | None = setting(
        None,
        "The longest prompt, counted with its chat template, for `sft` with its responses, and for "
        "`dpo` with its longer side. By default the model's context, less the room for a response.",
        at_least=1,
    )
    long_prompts: Literal["refuse", "drop"] = setting(
        "refuse",
        "What to do with a prompt over `max_prompt_tokens`: `refuse` is an error, and `drop` "
        "leaves the row out and counts it. A prompt is never cut.",
    )

    @property
    def sources(self) -> dict[str, Paths]:
        """The training sources, sorted by name. A source without a name has the empty one."""
        return dict(sorted(_by_name(self.train).items()))

    @property
    def eval_sets(self) -> dict[str, Paths]:
        """The evaluation sets by name. A set without a name has the empty one."""
        return _by_name(self.eval)


def _by_name(paths: Paths | dict[str, Paths]) -> dict[str, Paths]:
    if isinstance(paths, dict):
        return paths
    return {"": paths} if paths else {}


@dataclass(frozen=True)
class RolloutConfig:
    """How each step's samples or episodes are generated and collected."""

    prompts_per_step: int = setting(
        8,
        "The prompts that a step trains on, each with its group of samples. For `sft`, "
        "conversations, and for `dpo`, pairs.",
        at_least=1,
    )
    samples_per_prompt: int = setting(
        8,
        "The samples in a prompt's group. An advantage that compares them needs two or more.",
        at_least=1,
    )
    max_new_tokens: int = setting(
        256, "The longest response, or turn of an episode, with its stop token.", at_least=1
    )
    temperature: float = setting(1.0, "The sampling temperature. 0 is greedy.", at_least=0)
    top_p: float | None = setting(
        None,
        "Sample only from the likeliest tokens that together have this probability.",
        above=0,
        at_most=1,
    )
    top_k: int | None = setting(
        None, "Sample only from this many likeliest tokens. 0 is no limit.", at_least=0
    )
    keep_sampling_mask: bool = setting(
        False,
        "With top-p or top-k, sampler and trainer both normalise over the tokens that could be "
        "chosen, which removes the gradient's bias. See algorithms.md.",
    )
    stop_strings: tuple[str, ...] = setting(
        (), "A response ends with the token that completes one of these; the text keeps it."
    )
    slots_per_replica: int | None = setting(
        None,
        "The most samples that a replica (one copy of the sampler's weights) decodes at once. "
        "Automatic by default.",
        at_least=1,
    )
    cache_tokens_per_replica: int | None = setting(
        None,
        "The size of each replica's KV cache. By default what an accelerator's memory allows; on a "
        "CPU up to 2 GiB, of which only the part in use is taken.",
        at_least=1,
    )
    prompts_in_flight: int | None = setting(
        None,
        "The groups that are sampled at a time; by default `prompts_per_step`. With more, "
        "collection is asynchronous: the groups that a step does not take carry over to the next "
        "(partial rollouts).",
        at_least=1,
    )
    round_tokens: int | None = setting(
        None,
        "The tokens that each sample in flight gains in a round, after which finished groups are "
        "collected. By default `max_new_tokens`, or a sixteenth of it if collection is "
        "asynchronous. An episode spends them across its turns; its default is a sixteenth of "
        "`max_turns * max_new_tokens`, up to `max_new_tokens`. Synchronous episodes have one "
        "unbounded round.",
        at_least=1,
    )
    max_staleness_updates: int | None = setting(
        None,
        "The most updates between sampling a token and training on it. By default a group may "
        "wait twice as many steps as it takes to train the groups in flight.",
        at_least=0,
    )
    drop_uniform_groups: bool | None = setting(
        None,
        "Dynamic sampling: drop each group whose rewards are all equal, and draw another prompt.",
    )
    group_filter: Function | None = setting(
        None,
        "A function `keep(rewards, samples)`. A group for which it returns False is dropped, and "
        "another prompt is drawn.",
    )
    max_refills: int = setting(
        8,
        "To replace dropped or failed groups, a step may draw up to `max_refills * "
        "prompts_in_flight` more prompts.",
        at_least=0,
    )
    agent: Function | None = setting(
        None,
        "A function `async def agent(episode)`. Each sample is then a multi-turn episode, and the "
        "function returns its reward. See agents.md.",
    )
    endpoint: bool = setting(
        False, "Give each episode an OpenAI-compatible URL and key (extra `agents`)."
    )
    tool_format: ToolFormatName | Function | None = setting(
        None,
        "How the policy writes tool calls: a built-in name or `file.py:function`. By default it "
        "is found from the chat template. See agents.md.",
    )
    eager_turns: bool = setting(
        False,
        "Start an episode's next turn as soon as its agent asks, and not when all agents have. "
        "Timing then decides which turns share a batch, so a run repeats only to rounding.",
    )
    max_turns: int = setting(
        16, "The most responses that the policy gives in an episode.", at_least=1, at_most=2000
    )
    max_context_tokens: int | None = setting(
        None,
        "The most tokens of one turn's prompt and response together, in an episode or in `serve`. "
        "By default the larger of 4,096 and twice `max_new_tokens`, within the model's context.",
        at_least=2,
    )
    agent_timeout_seconds: float = setting(
        600.0,
        "The time that an episode's agent may take, not counting its waits for the policy. After "
        "that the episode is unscored.",
        above=0,
    )
    limit_reward: float | None = setting(
        None,
        "The reward of an episode whose agent raises after `max_turns` or `max_context_tokens` has "
        "refused it a turn. By default that episode is unscored.",
    )

    @property
    def keeps_masks(self) -> bool:
        """Whether `keep_sampling_mask` has anything to keep: top-p or top-k shapes the draws."""
        truncates = (self.top_p or 1) < 1 or bool(self.top_k)
        return self.keep_sampling_mask and truncates and self.temperature > 0

    def groups_at_once(self, size: int) -> int:
        """How many groups of `size` samples fit in the samples that training has in flight."""
        groups = self.prompts_in_flight or self.prompts_per_step
        return max(1, groups * self.samples_per_prompt // size)


@dataclass(frozen=True)
class RewardConfig:
    """The reward functions, and the processes that run them."""

    functions: tuple[str, ...] = setting(
        ("exact",),
        "The reward functions: built-in names, `file.py:function` or `module:function`. From "
        "Python, also the functions themselves. See rewards.md.",
    )
    by_source: dict[str, tuple[str, ...]] | None = setting(
        None,
        "A map from the name of a training source or an evaluation set to its own list of "
        "functions, which takes the place of `functions`.",
    )
    weights: tuple[float, ...] | dict[str, float] | None = setting(
        None,
        "Each function's weight in the sum that is the reward; 1 by default. It is a list beside "
        "`functions`, or a map from functions' names, which also applies to `by_source`.",
    )
    arguments: dict[str, Any] | None = setting(
        None,
        "A map from a function's name to its keyword arguments, such as "
        "`{'brevity': {'scale': 1000}}`.",
    )
    answer_pattern: str | None = setting(
        None,
        "The regular expression of the `regex` reward. Its last match, or that match's first "
        "group, must be the answer.",
    )
    format_pattern: str = setting(
        r"\s*<think>.*?</think>\s*<answer>.*?</answer>\s*",
        "The regular expression of the `format` reward. The whole completion must match it.",
    )
    max_unscored_share: float = setting(
        0.5, "A step with a larger share of unscored samples stops the run.", at_least=0, at_most=1
    )
    timeout_seconds: float = setting(
        60.0,
        "The time that scoring one sample may take. After that the sample is unscored.",
        above=0,
        at_most=1e6,
    )
    workers_per_host: int | None = setting(
        None,
        "The processes that run reward functions. By default half the cores, at most 8.",
        at_least=1,
    )

    @property
    def all_functions(self) -> tuple[str, ...]:
        """The entries of `functions`, and then those that only `by_source` has."""
        lists = (specs for _, specs in sorted((self.by_source or {}).items()))
        others = dict.fromkeys(spec for specs in lists for spec in specs)
        return (*self.functions, *(spec for spec in others if spec not in self.functions))

    def functions_of(self, source: str | None) -> tuple[str, ...]:
        """The functions that score the samples of a training source or an evaluation set."""
        return (self.by_source or {}).get(source or "", self.functions)


Preset = Literal[
    "grpo",
    "dr_grpo",
    "dapo",
    "gspo",
    "rloo",
    "cispo",
    "reinforce_pp",
    "sft",
    "distill",
    "dpo",
    "ppo",
]
Advantage = Literal["group_std", "group_mean", "leave_one_out", "batch_std", "gae", "one", "zero"]
Surrogate = Literal["clipped", "sequence_clipped", "cispo", "reinforce"]


@dataclass(frozen=True)
class AlgorithmConfig:
    """The advantage and the loss. A preset fills the settings that are left at None."""

    name: Preset = setting(
        "grpo", "The algorithm. It is a [preset](#presets), which fills the settings left at None."
    )
    advantage: Advantage | Function | None = setting(
        None, "How rewards become advantages. algorithms.md has the formulas of this section."
    )
    gamma: float = setting(
        1.0, "For `gae`, the discount for each of the policy's tokens.", at_least=0, at_most=1
    )
    gae_lambda: float = setting(
        1.0,
        "For `gae`, how far an advantage looks ahead: 1 is to the reward, and 0 is to the critic's "
        "next value.",
        at_least=0,
        at_most=1,
    )
    surrogate: Surrogate | Function | None = setting(
        None, "The policy-gradient loss of a token, from its probability ratio and its advantage."
    )
    clip_low: float | None = setting(
        None, "The probability ratio is clipped at 1 minus this.", at_least=0, at_most=1
    )
    clip_high: float | None = setting(
        None, "The probability ratio is clipped at 1 plus this.", at_least=0
    )
    dual_clip: float | None = setting(
        None, "With a negative advantage, the ratio is also clipped at this.", above=1
    )
    aggregation: Literal["sequence_mean", "token_mean", "fixed_length"] | None = setting(
        None,
        "What the sum of a sample's token losses is divided by: its own length (`sequence_mean`), "
        "the samples' mean length (`token_mean`), or `normaliser_tokens` (`fixed_length`).",
    )
    normaliser_tokens: int | None = setting(
        None,
        "The divisor of the `fixed_length` aggregation. By default `rollout.max_new_tokens`.",
        at_least=1,
    )
    correction: Literal["truncate_carried", "truncate", "mask", "none"] = setting(
        "truncate_carried",
        "Importance sampling: weigh a token's loss by the trainer's probability over the "
        "sampler's. `truncate` caps that ratio, and `mask` drops the loss where it is out of "
        "bounds. `truncate_carried` is `truncate` for only the tokens that were sampled in an "
        "earlier step.",
    )
    correction_level: Literal["token", "sequence"] = setting(
        "token",
        "Whether the correction takes each token's own ratio, or the product over its sample.",
    )
    correction_high: float = setting(
        2.0, "The correction truncates or masks a ratio above this.", at_least=1
    )
    correction_low: float = setting(
        0.5, "The `mask` correction masks a ratio below this.", at_least=0, at_most=1
    )
    kl_weight: float = setting(
        0.0,
        "The weight of the KL penalty to the starting model, which is the reference.",
        at_least=0,
    )
    kl_estimator: Literal["k1", "k2", "k3"] | None = setting(
        None, "The per-token estimator of that KL."
    )
    entropy_weight: float = setting(0.0, "The weight of the entropy bonus.", at_least=0)
    mask_truncated: bool = setting(
        False, "A sample that hits the length limit counts in the baseline, but has no loss."
    )
    overlong_tokens: int | None = setting(
        None,
        "DAPO's overlong penalty grows over this many tokens before `rollout.max_new_tokens`. 0 "
        "turns it off.",
        at_least=0,
    )
    overlong_penalty: float = setting(
        1.0, "The overlong penalty of a response that reaches the length limit.", at_least=0
    )
    teacher_path: str | None = setting(
        None, "The teacher to distil from, named as in `model.path`. It needs the same tokenizer."
    )
    teacher_weight: float = setting(1.0, "The weight of the reverse KL to the teacher.", above=0)
    dpo_beta: float = setting(
        0.1,
        "For `dpo`, the scale of a response's reward. A higher one keeps the policy nearer to the "
        "reference. See preferences.md.",
        above=0,
    )

    @property
    def supervised(self) -> bool:
        """Whether the responses come from the data."""
        return self.name in ("sft", "dpo")

    @property
    def pairwise(self) -> bool:
        """Whether each row holds a chosen and a rejected response."""
        return self.name == "dpo"

    @property
    def has_critic(self) -> bool:
        """Whether a critic is trained beside the policy, once the preset is applied."""
        return self.advantage == "gae"

    @property
    def min_scored(self) -> int:
        """The scored samples that a group needs for its baseline. With fewer, it fails."""
        if self.advantage in ("one", "zero"):
            return 0
        return 2 if self.advantage in ("group_std", "group_mean", "leave_one_out") else 1


@dataclass(frozen=True)
class CriticConfig:
    """The model whose values the `gae` advantage reads. `optimizer` applies to it too."""

    path: str | None = setting(
        None,
        "The model that the critic starts from, named as in `model.path`; by default the policy's "
        "starting one. It needs the same tokenizer, and gets a new value head unless it has one.",
    )
    learning_rate: float | None = setting(
        None, "The critic's peak learning rate. By default twice the policy's.", at_least=0
    )
    warmup_steps: int = setting(
        0, "In the critic's first steps, only it trains and the policy stays as it is.", at_least=0
    )


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, its learning rate schedule, and how a step is split into updates."""

    function: Function | None = setting(
        None,
        "A function from a learning rate to an Optax optimizer, such as `optax:lion`. It replaces "
        "AdamW.",
    )
    learning_rate: float = setting(1e-6, "The peak learning rate.", at_least=0)
    warmup_updates: int = setting(0, "The rate rises linearly over this many updates.", at_least=0)
    decay: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the rate falls after the warm-up."
    )
    decay_updates: int | None = setting(
        None,
        "The length of the decay. By default the rest of the run as planned when it first starts.",
        at_least=1,
    )
    final_rate_fraction: float = setting(
        0.0, "Where the decay ends, as a share of the peak rate.", at_least=0, at_most=1
    )
    beta1: float = setting(0.9, "Adam's decay of the mean.", at_least=0, below=1)
    beta2: float = setting(0.999, "Adam's decay of the second moment.", at_least=0, below=1)
    epsilon: float = setting(1e-8, "Added to Adam's denominator.", above=0)
    weight_decay: float = setting(
        0.0, "AdamW's decoupled weight decay. It applies to matrices only.", at_least=0
    )
    max_grad_norm: float | None = setting(
        1.0, "The gradient is scaled down to this global norm. None turns that off.", above=0
    )
    minibatches_per_step: int = setting(
        1,
        "A step's groups are split into this many minibatches, with an update for each.",
        at_least=1,
    )
    passes_per_step: int = setting(
        1, "How many times each minibatch is trained on (PPO epochs).", at_least=1
    )
    micro_batch_tokens_per_shard: int | None = setting(
        None,
        "The tokens that one shard of the batch takes in a forward and backward pass. It bounds "
        "memory and never changes the update. Automatic by default.",
        at_least=1,
    )

    def updates(self, groups: int) -> int:
        """The number of optimizer updates in a step with this many groups."""
        return min(self.minibatches_per_step, groups) * self.passes_per_step


@dataclass(frozen=True)
class EvalConfig:
    """When and how the model is evaluated on `data.eval`."""

    every_steps: int | None = setting(
        None,
        "The steps between evaluations. With `data.eval`, step 0 and the last step are always "
        "evaluated.",
        at_least=1,
    )
    temperature: float = setting(0.0, "The sampling temperature. 0 is greedy.", at_least=0)
    top_p: float | None = setting(
        None, "As `rollout.top_p`, which does not apply here.", above=0, at_most=1
    )
    top_k: int | None = setting(None, "As `rollout.top_k`, which does not apply here.", at_least=0)
    max_new_tokens: int | None = setting(
        None,
        "The longest response, or turn of an episode. By default `rollout.max_new_tokens`.",
        at_least=1,
    )
    samples_per_prompt: int = setting(1, "Samples for each evaluation row.", at_least=1)
    by_set: dict[str, Any] | None = setting(
        None,
        "A map from an evaluation set's name to the settings of this section that differ for it, "
        "such as `{'aime': {'samples_per_prompt': 32, 'temperature': 0.6}}`.",
    )

    def of_set(self, name: str) -> "EvalConfig":
        """The settings that hold for one evaluation set."""
        return replace(self, **(self.by_set or {}).get(name, {}), by_set=None)


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, and how many are kept."""

    every_steps: int | None = setting(
        100, "The steps between checkpoints. The last step is always saved.", at_least=1
    )
    every_seconds: float | None = setting(
        None, "Also save after the first step that ends this long after the last save.", above=0
    )
    keep: int | None = setting(
        2, "How many of the newest checkpoints to keep. None keeps all.", at_least=1
    )
    keep_best: str | None = setting(
        None,
        "A metric of `eval.jsonl`, such as `eval/accuracy`. The step with its highest value is "
        "saved and kept too. With a minus sign, as in `-eval/loss`, the one with its lowest.",
    )


@dataclass(frozen=True)
class MeshConfig:
    """The sizes of the device mesh's axes."""

    data: int | None = setting(
        None,
        "Data parallelism: the copies of the weights; by default one per TPU slice. One of the "
        "three axes may be -1, which takes the remaining devices.",
        at_least=-1,
    )
    fsdp: int | None = setting(
        None,
        "FSDP: the shards of each copy. By default the remaining devices, or 1 if another axis is "
        "-1.",
        at_least=-1,
    )
    tensor: int = setting(
        1,
        "Tensor parallelism: the devices that split the heads, the MLP and the vocabulary.",
        at_least=-1,
    )
    expert: int = setting(
        1,
        "Expert parallelism: the devices that split a layer's experts in training. In all other "
        "layers they act as `fsdp` does.",
        at_least=1,
    )
    sequence: int = setting(
        1,
        "Sequence parallelism: the devices that split a training row's tokens. They share the "
        "weights as `fsdp` does. Times `tensor`, it must divide the attention heads.",
        at_least=1,
    )
    sampler_tensor: int | None = setting(
        None,
        "Devices that share one copy of the sampler's weights. Automatic by default.",
        at_least=1,
    )


@dataclass(frozen=True)
class LogConfig:
    """What a run records besides its metrics, and where else the metrics go."""

    samples: bool = setting(
        False, "True writes every sample to `samples/`. False writes four groups a step."
    )
    profile_steps: tuple[int, ...] = setting(
        (),
        "The steps to profile on the first host. The traces go to `profile/` in the workdir.",
        at_least=1,
    )
    wandb_project: str | None = setting(
        None, "Also send the metrics to this Weights & Biases project (extra `wandb`)."
    )


@dataclass(frozen=True)
class Config:
    """All the settings of a run, by section."""

    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()
    log: LogConfig = LogConfig()

    @property
    def scorers(self) -> tuple[str, ...]:
        """The functions that the samples' rewards come from."""
        return (self.rollout.agent,) if self.rollout.agent else self.reward.all_functions

    @property
    def updates_per_step(self) -> int:
        """The number of optimizer updates in a full step."""
        return self.optimizer.updates(self.rollout.prompts_per_step)

    def planned_updates(self, groups: int, warmup_steps: int = 0) -> int:
        """The number of optimizer updates that train this many groups, in steps.

        The last step takes the groups that are left, and may make fewer updates. The first
        `warmup_steps` are a critic's, and make none.
        """
        groups = max(0, groups - warmup_steps * self.rollout.prompts_per_step)
        steps, rest = divmod(groups, self.rollout.prompts_per_step)
        return steps * self.updates_per_step + self.optimizer.updates(rest)
