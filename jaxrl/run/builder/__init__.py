"""Choose and size the parts of a run. Only this package asks which mode a run is in.

| Mode        | Chosen by            | Rows              | Rollout             | Evaluated by |
|-------------|----------------------|-------------------|---------------------|--------------|
| single-turn | default              | `PromptSet`       | `SingleTurnRollout` | its rewards  |
| multi-turn  | `rollout.agent`      | `TaskSet`         | `MultiTurnRollout`  | its rewards  |
| supervised  | `algorithm.name=sft` | `ConversationSet` | `OfflineRollout`    | its loss     |
| pairwise    | `algorithm.name=dpo` | `PreferenceSet`   | `OfflineRollout`    | its loss     |

Nothing here loads a parameter, so a run checks all its input first, and a plan uses the same code.
"""

from jaxrl.run.builder.engine import Engine, batch_demand, build_engine, loss_trainer
from jaxrl.run.builder.other_models import (
    critic_settings,
    errors_about,
    open_other_model,
    teacher_settings,
)
from jaxrl.run.builder.rewards import (
    Rewards,
    check_columns,
    open_rewards,
    reward_names,
    training_rewards,
)
from jaxrl.run.builder.rollouts import build_evaluator, build_rollout, chat_format, eval_reference
from jaxrl.run.builder.rows import (
    build_prompt_source,
    read_eval_sets,
    read_prompts,
    read_sources,
    token_limits,
)
from jaxrl.run.builder.samplers import (
    build_sampler,
    eval_sampler,
    needs_eval_sampler,
    sampler_demand,
    training_sampler,
)

__all__ = [
    "Engine",
    "Rewards",
    "batch_demand",
    "build_engine",
    "build_evaluator",
    "build_prompt_source",
    "build_rollout",
    "build_sampler",
    "chat_format",
    "check_columns",
    "critic_settings",
    "errors_about",
    "eval_reference",
    "eval_sampler",
    "loss_trainer",
    "needs_eval_sampler",
    "open_other_model",
    "open_rewards",
    "read_eval_sets",
    "read_prompts",
    "read_sources",
    "reward_names",
    "sampler_demand",
    "teacher_settings",
    "token_limits",
    "training_rewards",
    "training_sampler",
]
