"""How the files that a model began with name and arrange its tensors. An export follows them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.errors import InputError
from jaxrl.models.hf.hub import find_folder
from jaxrl.models.hf.names import EMBEDDING, HEAD, expert_matrices, own_name, untouched_prefixes
from jaxrl.models.hf.safetensors_file import Tensor, list_all_tensors, tensor_files

if TYPE_CHECKING:
    from jaxrl.models.model import Model

_PREFIX = "model."
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The tensors of a model's files. The defaults are those of a text model by itself."""

    splits_experts: bool
    is_wrapped: bool = False
    prefix: str = _PREFIX
    """What the decoder's tensors have in the place of `model.`."""
    head: str = HEAD
    untouched: Mapping[str, Tensor] = field(default_factory=dict)
    """The tensors that are no parameters, such as a vision tower's, by their names in the files."""

    def tensors(self, name: str, param: np.ndarray) -> dict[str, np.ndarray]:
        """The tensors that store a parameter, by name. They are views of it."""
        if name == HEAD:
            return {self.head: param}
        name = self.prefix + name.removeprefix(_PREFIX)
        matrices = expert_matrices(name, param.shape) if self.splits_experts else {}
        if not matrices:
            return {name: param}
        return dict(zip(matrices, param.reshape(len(matrices), -1, param.shape[-1]), strict=True))


def find_layout(model: Model) -> Layout:
    """The layout of the files that the model began with, or the family's usual one if it has none.

    From the hub, only the files are downloaded that hold untouched tensors.
    """
    spec = model.spec
    usual = Layout(splits_experts=spec.family.splits_experts)
    untouched = untouched_prefixes(spec)
    if model.settings.random_weights or not (untouched or spec.experts):
        return usual

    def is_untouched(name: str) -> bool:
        return own_name(name).startswith(untouched)

    folder = model.files.folder
    if commit := model.files.hub_commit:
        folder = find_folder(
            commit.name, with_weights=True, revision=commit.commit, is_wanted=is_untouched
        )
    files = tensor_files(folder)
    if not files:
        return usual
    stored_names = {own_name(name): name for name in files if not is_untouched(name)}
    if EMBEDDING not in stored_names:
        raise InputError(f"{folder} no longer holds the model: it lacks {EMBEDDING}.")
    others = list_all_tensors(file for name, file in files.items() if is_untouched(name))
    return Layout(
        splits_experts=any(map(_ONE_EXPERT.search, stored_names)),
        is_wrapped=bool(spec.wrapper_type),
        prefix=stored_names[EMBEDDING].removesuffix(EMBEDDING.removeprefix(_PREFIX)),
        head=stored_names.get(HEAD, HEAD),
        untouched={tensor.name: tensor for tensor in others if is_untouched(tensor.name)},
    )
