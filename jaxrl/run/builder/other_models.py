"""The teacher and the critic, which may have files of their own."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterator

from jaxrl.algorithms.distill import check_same_tokens
from jaxrl.checkpoint.state import HubCommit
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.config.schema import Config, ModelConfig
from jaxrl.errors import InputError
from jaxrl.models.loading import open_model
from jaxrl.models.model import Model


def teacher_settings(config: Config) -> ModelConfig | None:
    """The `model` section for the teacher, if the run has one."""
    path = config.algorithm.teacher_path
    student = config.model
    return ModelConfig(path=path, dtype=student.dtype, kernels=student.kernels) if path else None


def critic_settings(config: ResolvedConfig) -> ModelConfig | None:
    """The `model` section for the critic, if the run has one that is not made from the policy."""
    path = config.critic.path
    if not path or path == config.model.path:
        return None
    return dataclasses.replace(
        config.model, path=path, revision=None, random_weights=False, lora_path=None
    )


@contextlib.contextmanager
def errors_about(setting: str) -> Iterator[None]:
    """Make the errors of another model's checks name its setting, and not the policy's."""
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix("model.path: ")
        raise type(error)(f"{setting}: {cause}") from error


def open_other_model(
    config: ResolvedConfig,
    policy: Model,
    stored_commit: HubCommit | None,
    warn: Callable[[str], None],
    *,
    is_critic: bool,
) -> Model | None:
    """The teacher or the critic, if the run has one with files of its own."""
    settings = critic_settings(config) if is_critic else teacher_settings(config)
    if settings is None:
        return None
    mesh = dataclasses.replace(config.mesh, sampler_tensor=None)
    today = datetime.date.today()
    with errors_about("critic.path" if is_critic else "algorithm.teacher_path"):
        other = open_model(
            settings,
            mesh,
            policy.hosts,
            seed=policy.seed,
            date=today,
            trainable=is_critic,
            value_head=is_critic,
            stored_commit=stored_commit,
        )
        check_same_tokens(other.tokenizer, policy.tokenizer)
        other.check_files()
    other.check_kernels(warn, samples=False)
    return other
