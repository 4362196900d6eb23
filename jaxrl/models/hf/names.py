"""The names that tensors have in files, and the parameters that they stand for.

A parameter's *own name* is the one in transformers' text model. A file may have it under a
wrapper's prefix, and may have each expert's matrices apart.
"""

from jaxrl.models.families import WRAPPERS
from jaxrl.models.spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# A prefix in a file, and the own prefix that it stands for. The first that matches holds.
_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "language_model.": "model.",
}
# A parameter that stacks experts, and the matrices of one expert in the order of its rows.
_EXPERT_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_KEY_AND_VALUE_MODULES = ("k_proj", "v_proj", "k_norm")

Shape = tuple[int, ...]


def own_name(stored_name: str) -> str:
    for prefix, own_prefix in _PREFIXES.items():
        if stored_name.startswith(prefix):
            return own_prefix + stored_name.removeprefix(prefix)
    return stored_name


def module_name(name: str, spec: ModelSpec) -> str:
    """What transformers calls a part of the decoder once it has loaded the whole checkpoint."""
    return name.replace("model.", "model.language_model.", 1) if spec.wrapper_type else name


def untouched_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """How the own names begin of the tensors that the model's files may have and it never reads."""
    prefixes = [prefix.format(layers=spec.num_hidden_layers) for prefix in spec.family.untouched]
    for tower in WRAPPERS[spec.wrapper_type].towers if spec.wrapper_type else ():
        prefixes += [f"{tower}.", f"model.{tower}."]
    for layer in range(spec.num_hidden_layers - spec.num_kv_shared_layers, spec.num_hidden_layers):
        prefixes += [f"model.layers.{layer}.self_attn.{name}." for name in _KEY_AND_VALUE_MODULES]
    return tuple(prefixes)


def expert_matrices(name: str, shape: Shape) -> dict[str, Shape]:
    """The matrices whose rows, in this order, make up a stack of experts. Others have none."""
    module, _, stack = name.rpartition(".")
    if not module.endswith(".experts"):
        return {}
    count, rows, columns = shape
    matrices = _EXPERT_MATRICES[stack]
    return {
        f"{module}.{expert}.{matrix}.weight": (rows // len(matrices), columns)
        for expert in range(count)
        for matrix in matrices
    }
