"""Time how long a large data file takes to be ready for training, and print one JSON object.

    python benchmarks/data.py --data gsm8k_train.jsonl --rows 1000000

docs/data.md describes the workload.
"""

import argparse
import csv
import datetime
import itertools
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.config.schema import DataConfig
from jaxrl.data.prompts import PromptSet
from jaxrl.models.hf.hub import find_folder
from jaxrl.tokenization.tokenizer import Tokenizer

_DRAWS = 1000


def make_rows(source: str, count: int) -> Iterator[dict[str, Any]]:
    """GSM8K's rows again and again, each question with a number of its own in front."""
    rows = [json.loads(line) for line in Path(source).read_text(encoding="utf-8").splitlines()]
    generator = random.Random(0)
    for row in itertools.islice(itertools.cycle(rows), count):
        yield row | {"question": f"Problem {generator.randrange(10_000)}. {row['question']}"}


def as_verl(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": row["question"]}],
        "reward_model": {"style": "rule", "ground_truth": row["answer"].split("#### ")[-1]},
        "extra_info": {"split": "train", "answer": row["answer"]},
    }


def write(source: str, count: int, path: Path) -> None:
    rows = make_rows(source, count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        batches = iter(lambda: list(map(as_verl, itertools.islice(rows, 10_000))), [])
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, batches)), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["jsonl", "csv", "parquet"], default="jsonl")
    parser.add_argument("--max_prompt_tokens", type=int, default=512)
    flags = parser.parse_args()
    folder = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=False)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / f"rows.{flags.format}"
        # In another process, so that writing the file does not count towards the peak memory.
        writer = multiprocessing.get_context("spawn").Process(
            target=write, args=(flags.data, flags.rows, path)
        )
        writer.start()
        writer.join()
        tokenizer = Tokenizer(Path(str(folder)), datetime.date.today())
        config = DataConfig(long_prompts="drop")

        memory = peak_mib()
        cpu = time.process_time()
        wall = time.perf_counter()
        prompts = PromptSet(
            [str(path)], config, tokenizer, flags.max_prompt_tokens, needs_answers=True
        )
        result = {
            "rows": flags.rows,
            "file_mib": round(path.stat().st_size / 2**20),
            "seconds": round(time.perf_counter() - wall, 1),
            "cpu_seconds": round(time.process_time() - cpu, 1),
            "extra_mib": round(peak_mib() - memory),
            "dropped": prompts.dropped,
            "longest": int(prompts.lengths.max()),
        }
        drawn = random.Random(0).choices(range(len(prompts)), k=_DRAWS)
        wall = time.perf_counter()
        errors = [abs(len(prompts[i].tokens) - int(prompts.lengths[i])) for i in drawn]
        result["draw_milliseconds"] = round((time.perf_counter() - wall) / _DRAWS * 1000, 2)
        result["mean_length_error"] = round(sum(errors) / _DRAWS, 2)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
