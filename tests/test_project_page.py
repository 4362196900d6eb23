"""The files and commands of docs/project.md, as a reader would save and run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import ROOT, Folder, read_lines

PAGE = (ROOT / "docs" / "project.md").read_text()


@pytest.mark.slow
def test_the_page_leads_from_rows_to_an_export_of_the_best_step(tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JAX_NUM_CPU_DEVICES": "1",
        "XLA_FLAGS": "",
    }
    printed = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
            continue
        done = subprocess.run(
            ["bash", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        printed += done.stdout.splitlines()

    run = Folder(tmp_path / "runs" / "rl")
    best = max(run.evaluations, key=lambda evaluation: evaluation["eval/accuracy"])
    for name in ("reverse_test", "largest_test"):
        before, after = (each[f"eval/{name}/accuracy"] for each in (run.evaluations[0], best))
        print(f"{name}: {before:.1%} after SFT, {after:.1%} at step {best['step']}")
        assert after > max(0.85, before)
    assert run.summary["source/reverse/drawn"] == 3 * run.summary["source/largest/drawn"]
    assert run.metrics[-1]["reward/places/has_three_digits"] > 0.5
    assert [json.loads(line)["step"] for line in printed if line[:1] == "{"] == [best["step"]]
    assert len(read_lines(tmp_path / "answers.jsonl")) == 100 + 4 * 100
    assert "largest_test" in (run.path / "report.html").read_text()
    (exported,) = (tmp_path / "model").glob("*.safetensors")
    np.testing.assert_equal(load_file(exported), run.arrays(step=best["step"]))
