"""`model.chat_template`, from the file to a run, its resume and its export."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.storage.paths import locate
from jaxrl.tokenization.exporting import changed_files
from jaxrl.tokenization.template_file import read_template
from jaxrl.tokenization.tokenizer import TOOL_TEMPLATE, Tokenizer
from tests import helpers
from tests.tokenization.chats import CHATML, byte_tokenizer, user

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

TEMPLATE = "{% for m in messages %}\n99{{ m.content }}{% endfor %}\n"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The model has templates of its own, of which one is broken."""
    folder = tmp_path_factory.mktemp("template")
    model = shutil.copytree(locate("example:reverse"), folder / "model")
    (model / "chat_template.jinja").write_text("{% broken")
    (model / TOOL_TEMPLATE).parent.mkdir()
    (model / TOOL_TEMPLATE).write_text("7")
    (folder / "own.jinja").write_text(TEMPLATE)
    return {"model__path": str(model), "model__chat_template": str(folder / "own.jinja")}


@pytest.fixture(scope="module")
def run(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("run"), **options)


def test_a_run_and_one_that_starts_from_it_use_the_template(run):
    model = jaxrl.load_model(run.path)
    assert model.decode(model.encode("1=")) == "991="
    sample = run.samples[0]
    assert model.decode(sample["prompt_tokens"]) == f"99{sample['prompt']}"


def test_a_run_whose_template_has_moved_is_still_a_starting_model(run, options, tmp_path):
    original = Path(options["model__chat_template"])
    moved = shutil.move(original, tmp_path / "moved.jinja")
    try:
        params = jaxrl.load_model(run.path, chat_template=str(moved)).starting_params()
    finally:
        shutil.move(moved, original)
    np.testing.assert_equal(jax.device_get(params), run.arrays())


def test_a_resume_goes_by_the_files_content(run, options, train, tmp_path):
    shutil.copytree(run.path, tmp_path / "run")
    moved = tmp_path / "moved.jinja"
    options = options | {"model__chat_template": str(moved), "run__max_steps": 3}
    moved.write_text(TEMPLATE.replace("99", "88"))
    with pytest.raises(InputError, match=r"(?s)another run.*model.chat_template"):
        train(**options)
    moved.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert train(**options).column("step") == [1, 2, 3]


def test_transformers_finds_the_template_in_an_export(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    (moved := tmp_path / "moved.jinja").write_text(TEMPLATE)
    flags = [f"--workdir={run.path}", f"--config.model.chat_template={moved}"]
    assert main.run(["export", *flags, f"--output={tmp_path}/out"]) == 0
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.apply_chat_template([user("1=")], tools=[], tokenize=False) == "991="


def test_the_token_that_ends_a_new_templates_turns_stops_sampling_in_an_export_too(tmp_path):
    base = byte_tokenizer(tmp_path, CHATML)
    tokenizer = Tokenizer(tmp_path, helpers.TODAY, CHATML.replace("</s>", "<end>"))
    assert (base.decode(base.stop_ids), base.decode(tokenizer.stop_ids)) == ("</s>", "</s><end>")
    assert changed_files(base, tmp_path) == {}
    files = changed_files(tokenizer, tmp_path)
    assert json.loads(files["generation_config.json"])["eos_token_id"] == list(tokenizer.stop_ids)
    assert "<end>" in json.loads(files["tokenizer_config.json"])["chat_template"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (TEMPLATE.encode("utf-16"), "is not UTF-8"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        (b"{{ messages | nonsense }}", "nonsense"),
        (b"{{ messages }}{% break %}", "break"),
        (json.dumps({"chat_template": TEMPLATE}).encode(), "is JSON"),
        (b"Question: {prompt}", "never reads `messages`"),
    ],
)
def test_a_file_that_is_no_template_is_refused_by_name(tmp_path, content, message):
    file = tmp_path / "own.jinja"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        read_template(str(file))
    assert "model.chat_template" in str(raised.value)
    assert str(file) in str(raised.value)


def test_a_template_in_the_place_of_its_path_is_refused():
    with pytest.raises(InputError, match="path of a file"):
        read_template(TEMPLATE)
