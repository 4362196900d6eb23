"""Save a mixture of experts and a hybrid, each of about 150M random parameters.

    python -m benchmarks.random_models FOLDER

They have SmolLM2's tokenizer. Give FOLDER/moe or FOLDER/hybrid to `benchmarks.compare` as --model.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jaxrl
from benchmarks.compare import find_model
from benchmarks.workloads import MODEL
from jaxrl.models.model import Model

_COMMON = {
    "vocab_size": 49_152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
MOE: dict[str, Any] = _COMMON | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 12,
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
    "norm_topk_prob": True,
}
HYBRID: dict[str, Any] = _COMMON | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 16,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"]
    * 4,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def random_model(config: dict[str, Any], folder: Path) -> Model:
    """A float32 model of this `config.json`, whose files are put into `folder`."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_model(MODEL) / name, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return jaxrl.load_model(folder, random_weights=True, dtype="float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, config in {"moe": MOE, "hybrid": HYBRID}.items():
        with tempfile.TemporaryDirectory() as source:
            model = random_model(config, Path(source))
            model.export(model.starting_params(), folder / name, dtype="float32")
        print(f"{folder / name}: {model.network.size:,} parameters")


if __name__ == "__main__":
    main()
