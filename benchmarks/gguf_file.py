"""Convert a Llama folder in Hugging Face's format to llama.cpp's GGUF, in float32.

The file has no tokenizer, because llama.cpp's benchmark program reads no text.
"""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (with it, safetensors reads bfloat16 into NumPy)
import numpy as np
from safetensors.numpy import load_file


def _pair_neighbours(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """A query or key projection, with its rows in the order that llama.cpp's RoPE expects.

    transformers rotates a head's feature i with feature i + head_dim / 2, and llama.cpp rotates
    neighbours.
    """
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama":
        raise ValueError(f"only llama models are converted, and {folder} is {config['model_type']}")
    layers = config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(target, arch="llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(layers)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 10_000.0))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(folder.glob("model*.safetensors")):
        for name, weight in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _pair_neighbours(weight, head_dim)
            renamed = names.get_name(name, try_suffixes=[".weight"])
            if renamed is None:
                raise ValueError(f"GGUF has no name for {name}")
            writer.add_tensor(renamed, weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
