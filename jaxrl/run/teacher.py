"""The model that distillation learns from."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxrl.config.parse import updated
from jaxrl.config.schema import Config, ModelConfig
from jaxrl.errors import InputError
from jaxrl.learning.gradients import Gradients
from jaxrl.learning.learner import Frozen
from jaxrl.run.layout import Layout
from jaxrl.run.setup import Setup
from jaxrl.tokenization.tokenizer import Tokenizer


def teacher_config(student: Config) -> Config:
    """The student's settings around the teacher's model, which never samples or learns."""
    path, model = student.algorithm.teacher_path, student.model
    config = dataclasses.replace(
        student, model=ModelConfig(path, dtype=model.dtype, kernels=model.kernels)
    )
    return updated(config, {"mesh.sampler_tensor": None, "data.max_prompt_tokens": None})


def frozen_weights(teacher: Layout) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of the teacher's weights, which are all held in the compute type."""
    return {n: w.update(dtype=teacher.dtype) for n, w in teacher.abstract_weights.items()}


def teacher_programs(teacher: Layout, student: Gradients, lengths: np.ndarray) -> Gradients:
    """For the student's micro-batches."""
    if student.sizes.longest_sample >= (context := teacher.model.spec.max_position_embeddings):
        raise InputError(
            f"algorithm.teacher_path: the teacher's context of {context} tokens cannot hold the "
            "longest prompt with rollout.max_new_tokens."
        )
    return teacher.gradients(lengths, like=student)


@contextlib.contextmanager
def about_the_teacher() -> Iterator[None]:
    """The checks of a model name the student's setting."""
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix("model.path: ")
        raise type(error)(f"algorithm.teacher_path: {cause}") from error


class Teacher:
    """Constructing it checks the teacher's files, and loads no weight."""

    def __init__(
        self, student: Setup, programs: Gradients, lengths: np.ndarray, warn: Callable[[str], None]
    ) -> None:
        with about_the_teacher():
            self._setup = setup = Setup(teacher_config(student.config), datetime.date.today())
            _check_same_tokens(setup.tokenizer, student.tokenizer)
            self.identity = setup.model_identity()
        setup.check_kernels(warn, samples=False)
        self.abstract_weights = frozen_weights(setup)
        self._programs = teacher_programs(setup, programs, lengths)

    def load(self) -> Frozen:
        return Frozen(self._programs, self._setup.load(self._setup.model.base, self._setup.dtype))


def _check_same_tokens(teacher: Tokenizer, student: Tokenizer) -> None:
    """Templates and stop tokens may differ: the teacher reads the student's ids."""
    if teacher.size != student.size:
        raise InputError(f"its tokenizer has {teacher.size} ids, and the student's {student.size}.")
    for token in range(student.size):
        if (theirs := teacher.decode([token])) != (ours := student.decode([token])):
            raise InputError(
                f"its tokenizer reads id {token} as {theirs!r}, and the student's as {ours!r}."
            )
