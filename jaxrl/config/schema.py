"""Every setting: its type, default, limits and meaning. docs/settings.md is made from this."""

from dataclasses import dataclass, field
from typing import Any, Literal, NewType

Paths = tuple[str, ...]
Function = NewType("Function", str)
"""`file.py:function` or `module:function`."""
PROMPT_FIELD = "{prompt}"
PATH_SETTINGS = (
    "model.path",
    "model.lora_path",
    "algorithm.teacher_path",
    "data.train",
    "data.eval",
)
FUNCTION_SETTINGS = (
    "reward.functions",
    "rollout.agent",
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
    seed: int = setting(0, "The one source of randomness.", at_least=0, below=2**32)
    max_steps: int | None = setting(
        None, "The run ends at this step or at `max_epochs`, whichever comes first.", at_least=1
    )
    max_epochs: int | None = setting(
        None, "Passes over the training rows. With neither limit, one.", at_least=1
    )

    @property
    def epoch_limit(self) -> int | None:
        return 1 if self.max_steps is None and self.max_epochs is None else self.max_epochs


@dataclass(frozen=True)
class ModelConfig:
    path: str | None = setting(
        None,
        "A Hugging Face folder (local or gs://), a hub name, or a run's workdir or checkpoint.",
    )
    random_weights: bool = setting(
        False, "Start from random weights. `path` then needs only a config and a tokenizer."
    )
    dtype: Literal["bfloat16", "float32"] | None = setting(
        None, "The compute type. By default bfloat16 on accelerators and float32 on CPU."
    )
    kernels: Literal["auto", "xla"] = setting(
        "auto", "Attention by the platform's own kernels, or by plain XLA, the reference."
    )
    remat: bool = setting(
        False, "Recompute each layer in the backward pass: less memory, more arithmetic."
    )
    lora_rank: int = setting(0, "0 trains all weights; more trains a LoRA adapter.", at_least=0)
    lora_alpha: float = setting(32.0, "The adapter is scaled by this over its rank.", above=0)
    lora_targets: tuple[str, ...] = setting(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        "The projections of each layer that get an adapter.",
    )
    lora_path: str | None = setting(
        None, "A PEFT adapter's folder to start from. The other `lora_` settings must match it."
    )
    template_arguments: dict[str, Any] | None = setting(
        None, "Passed to the chat template, such as `{'enable_thinking': False}` or `tools`."
    )


@dataclass(frozen=True)
class DataConfig:
    train: Paths = setting(
        (), "A path or glob, local or gs://, or a list of them; from Python also rows. See data.md."
    )
    eval: Paths | dict[str, Paths] = setting(
        (), "Like `train`, or a map from names to such, which adds `eval/<name>/...` metrics."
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
        None, "Text around each prompt, which `{prompt}` stands for. Other braces stay as they are."
    )
    shuffle: bool = setting(True, "A new order each epoch. False keeps the files' order.")
    max_prompt_tokens: int | None = setting(
        None,
        "With the chat template; for `sft`, with the replies. By default what the context leaves.",
        at_least=1,
    )
    long_prompts: Literal["refuse", "drop"] = setting(
        "refuse", "A longer prompt is an error, or is left out and counted. It is never cut."
    )

    @property
    def eval_sets(self) -> dict[str, Paths]:
        """The evaluation sets by name. A set without a name has the empty one."""
        if isinstance(self.eval, dict):
            return self.eval
        return {"": self.eval} if self.eval else {}


@dataclass(frozen=True)
class RolloutConfig:
    prompts_per_step: int = setting(8, "Groups in a step; for `sft`, conversations.", at_least=1)
    samples_per_prompt: int = setting(
        8, "Samples in a group. A group's baseline needs two or more.", at_least=1
    )
    max_new_tokens: int = setting(
        256, "The longest response, or turn of an episode, with its stop token.", at_least=1
    )
    temperature: float = setting(1.0, "Divides the logits. 0 is greedy.", at_least=0)
    top_p: float | None = setting(
        None,
        "Choose among the likeliest tokens that hold this much probability.",
        above=0,
        at_most=1,
    )
    top_k: int | None = setting(
        None, "Choose among this many likeliest tokens. 0 is no limit.", at_least=0
    )
    stop_strings: tuple[str, ...] = setting(
        (), "A response ends with the token that completes one of these; the text keeps it."
    )
    slots_per_replica: int | None = setting(
        None,
        "The most samples that one copy of the sampler decodes at once. Automatic by default.",
        at_least=1,
    )
    cache_tokens_per_replica: int | None = setting(
        None,
        "The size of that copy's KV cache. By default what an accelerator's memory allows; on a "
        "CPU up to 2 GiB, of which only the part in use is taken.",
        at_least=1,
    )
    prompts_in_flight: int | None = setting(
        None,
        "Groups admitted at a time. Above `prompts_per_step`, the default, it is asynchronous.",
        at_least=1,
    )
    round_tokens: int | None = setting(
        None,
        "How far every admitted sample advances before finished groups are taken. By default "
        "`max_new_tokens`; if asynchronous, a sixteenth of it.",
        at_least=1,
    )
    max_staleness_updates: int | None = setting(
        None,
        "The most updates between sampling a token and training on it. By default a group may "
        "wait twice as many steps as it takes to train the groups in flight.",
        at_least=0,
    )
    drop_uniform_groups: bool | None = setting(
        None, "Dynamic sampling: drop groups whose rewards are all equal, and refill."
    )
    group_filter: Function | None = setting(
        None, "`keep(rewards, samples)`: a group is dropped and replaced unless this is true."
    )
    max_refills: int = setting(
        8,
        "One step may replace this many times `prompts_in_flight` dropped or failed groups.",
        at_least=0,
    )
    agent: Function | None = setting(
        None, "`async def agent(episode)`: each sample is its episode. See agents.md."
    )
    endpoint: bool = setting(
        False, "Give each episode an OpenAI-compatible URL and key (extra `agents`)."
    )
    max_turns: int = setting(16, "The most replies in an episode.", at_least=1, at_most=2000)
    max_context_tokens: int | None = setting(
        None,
        "The most that one turn reads and writes, in an episode or in `serve`. By default 4,096 or "
        "twice `max_new_tokens`, if the model's context allows.",
        at_least=2,
    )
    agent_timeout_seconds: float = setting(
        600.0,
        "An episode's own time, without its waits for the policy. After that it is unscored.",
        above=0,
    )

    def groups_at_once(self, size: int) -> int:
        """How many groups of this size hold no more samples than training has in flight."""
        groups = self.prompts_in_flight or self.prompts_per_step
        return max(1, groups * self.samples_per_prompt // size)


@dataclass(frozen=True)
class RewardConfig:
    functions: tuple[str, ...] = setting(
        ("exact",), "Built-in names, `file.py:function` or `module:function`; see rewards.md."
    )
    weights: tuple[float, ...] | None = setting(None, "One per function; 1 each by default.")
    answer_pattern: str | None = setting(
        None, "For `regex`: its last match, or that match's first group, must be the answer."
    )
    format_pattern: str = setting(
        r"\s*<think>.*?</think>\s*<answer>.*?</answer>\s*",
        "For `format`: the whole completion must match this.",
    )
    max_unscored_share: float = setting(
        0.5, "A step with a larger share of unscored samples stops the run.", at_least=0, at_most=1
    )
    timeout_seconds: float = setting(
        60.0, "The time for one sample, after which it is unscored.", above=0, at_most=1e6
    )
    workers_per_host: int | None = setting(
        None, "Scoring processes. By default half the cores, at most 8.", at_least=1
    )


Preset = Literal[
    "grpo", "dr_grpo", "dapo", "gspo", "rloo", "cispo", "reinforce_pp", "sft", "distill"
]
Advantage = Literal["group_std", "group_mean", "leave_one_out", "batch_std", "one", "zero"]
Surrogate = Literal["clipped", "sequence_clipped", "cispo", "reinforce"]


@dataclass(frozen=True)
class AlgorithmConfig:
    name: Preset = setting("grpo", "A preset, which fills the settings left at None.")
    advantage: Advantage | Function | None = setting(
        None, "How rewards become advantages. algorithms.md has the formulas of this section."
    )
    surrogate: Surrogate | Function | None = setting(None, "A token's policy-gradient loss.")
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
        None, "A sample's loss is divided by its length, the mean length, or `normaliser_tokens`."
    )
    normaliser_tokens: int | None = setting(
        None, "For `fixed_length`. By default `rollout.max_new_tokens`.", at_least=1
    )
    correction: Literal["truncate_carried", "truncate", "mask", "none"] = setting(
        "truncate_carried",
        "Weighs the loss by the trainer's probability over the sampler's: for carried-over tokens "
        "only, or for all.",
    )
    correction_level: Literal["token", "sequence"] = setting(
        "token", "Each token's own ratio, or the product over its sample."
    )
    correction_high: float = setting(2.0, "A larger ratio is truncated or masked.", at_least=1)
    correction_low: float = setting(0.5, "A smaller ratio is masked.", at_least=0, at_most=1)
    kl_weight: float = setting(0.0, "The weight of the KL to the starting model.", at_least=0)
    kl_estimator: Literal["k1", "k2", "k3"] | None = setting(None, "How a token estimates the KL.")
    entropy_weight: float = setting(0.0, "The weight of the entropy bonus.", at_least=0)
    mask_truncated: bool = setting(
        False, "A sample that hits the length limit counts in the baseline, but has no loss."
    )
    overlong_tokens: int | None = setting(
        None, "A penalty grows over this many tokens before the length limit. 0 is off.", at_least=0
    )
    overlong_penalty: float = setting(1.0, "What that penalty reaches at the limit.", at_least=0)
    teacher_path: str | None = setting(
        None, "A model to distil, named as in `model.path`, with the same tokenizer."
    )
    teacher_weight: float = setting(1.0, "The weight of the reverse KL to the teacher.", above=0)

    @property
    def supervised(self) -> bool:
        """Whether the responses come from the data."""
        return self.name == "sft"

    @property
    def min_scored(self) -> int:
        """A group with fewer scored samples has no baseline, and fails."""
        if self.advantage in ("one", "zero"):
            return 0
        return 2 if self.advantage in ("group_std", "group_mean", "leave_one_out") else 1


@dataclass(frozen=True)
class OptimizerConfig:
    function: Function | None = setting(
        None, "In AdamW's place: from a rate to an Optax optimizer, such as `optax:lion`."
    )
    learning_rate: float = setting(1e-6, "The peak rate.", at_least=0)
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
    weight_decay: float = setting(0.0, "Decoupled; on matrices only.", at_least=0)
    max_grad_norm: float | None = setting(
        1.0, "The gradient is scaled down to this global norm. None turns that off.", above=0
    )
    minibatches_per_step: int = setting(
        1, "A step's groups are dealt into this many parts, with an update for each.", at_least=1
    )
    passes_per_step: int = setting(1, "How often each minibatch is trained on.", at_least=1)
    micro_batch_tokens_per_shard: int | None = setting(
        None, "Bounds memory and never changes the update. Automatic by default.", at_least=1
    )

    def updates(self, groups: int) -> int:
        """Those of a step with this many groups."""
        return min(self.minibatches_per_step, groups) * self.passes_per_step


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = setting(
        None, "With `data.eval`, step 0 and the last step are always evaluated.", at_least=1
    )
    temperature: float = setting(0.0, "0 is greedy. Top-p and top-k do not apply.", at_least=0)
    samples_per_prompt: int = setting(1, "Samples for each evaluation row.", at_least=1)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = setting(100, "The last step is always saved.", at_least=1)
    every_seconds: float | None = setting(
        None, "Also save after the first step that ends this long after the last save.", above=0
    )
    keep: int | None = setting(2, "How many of the newest to keep. None keeps all.", at_least=1)


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = setting(
        None,
        "Copies of the weights; by default one per TPU slice. One axis may be -1, for the rest.",
        at_least=-1,
    )
    fsdp: int | None = setting(
        None, "Shards of the weights. By default the rest, or 1 if another axis is -1.", at_least=-1
    )
    tensor: int = setting(1, "Devices that split the heads, MLP and vocabulary.", at_least=-1)
    sampler_tensor: int | None = setting(
        None,
        "Devices that share one copy of the sampler's weights. Automatic by default.",
        at_least=1,
    )


@dataclass(frozen=True)
class LogConfig:
    samples: bool = setting(False, "True writes every sample; false, four groups a step.")
    profile_steps: tuple[int, ...] = setting(
        (),
        "Trace these steps on the first host, to `profile/` in the workdir.",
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
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()
    log: LogConfig = LogConfig()

    @property
    def scorers(self) -> tuple[str, ...]:
        """The functions that a sample's reward comes from."""
        return (self.rollout.agent,) if self.rollout.agent else self.reward.functions

    @property
    def updates_per_step(self) -> int:
        return self.optimizer.updates(self.rollout.prompts_per_step)

    def planned_updates(self, groups: int) -> int:
        """Those that train this many groups, of which the last step may have fewer."""
        steps, rest = divmod(groups, self.rollout.prompts_per_step)
        return steps * self.updates_per_step + self.optimizer.updates(rest)
