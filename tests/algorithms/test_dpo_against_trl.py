"""DPO's loss, gradient and metrics are those of TRL's `DPOTrainer`, in each layout and packing."""

import functools
import json
from typing import NamedTuple
from unittest import mock

import pytest

from tests.algorithms import pairs
from tests.algorithms.pairs import transformers
from tests.tokenization.chats import CALL, assistant, user
from tests.trainer import support

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.usefixtures("shared_programs")

TRL_NAMES = {
    "train/chosen_reward": "rewards/chosen",
    "train/rejected_reward": "rewards/rejected",
    "train/margin": "rewards/margins",
    "train/accuracy": "rewards/accuracies",
    "train/chosen_logprob": "logps/chosen",
    "train/rejected_logprob": "logps/rejected",
}
TEXTS = [
    ("The sky is ", "blue.", "green, or so they say."),  # A token spans the prompt's end.
    ("Name a prime number below ten:", " It is seven.", " It is eight."),
    ("Stop here.", " Yes", " Yes, and no"),
    (
        "Count on from one, as far as you like, and do not leave out any number.",
        " 2 3 4 " * 5,
        " 9",
    ),
]
STANDARD = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TEXTS]
TRANSCRIPTS = [{"chosen": p + c, "rejected": p + r} for p, c, r in TEXTS]
EXPLICIT = [
    {"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]} for p, c, r in TEXTS
]
SYSTEM = {"role": "system", "content": "Be kind."}
CALLED = [CALL | {"content": ""}, {"role": "tool", "content": "2"}]
SEVERAL_TURNS = [
    {
        "prompt": [SYSTEM, user("Hello"), assistant("Hi"), user("A word?")],
        "chosen": [assistant("Which kind?"), user("Any"), assistant("Apple")],
        "rejected": [assistant("No")],
    },
    {
        "prompt": [user("One?")],
        "chosen": [assistant("1")],
        "rejected": [assistant("1"), user("Sure?"), assistant("No")],
    },
    {
        "prompt": [user("Go"), assistant("Going")],
        "chosen": [assistant("Gone")],
        "rejected": [assistant("Lost"), assistant("Found")],
    },
]
WITH_TOOLS = [
    {"prompt": [user("1 + 1?")], "chosen": [*CALLED, assistant("2")], "rejected": [assistant("3")]},
    {"prompt": [user("Add.")], "chosen": [assistant("What?")], "rejected": CALLED[:1]},
    {"prompt": [user("Sum?"), *CALLED], "chosen": [assistant("2")], "rejected": CALLED[:1]},
]
TOOLS = json.dumps([{"type": "function", "function": {"name": "add"}}])


def implicit(rows):
    return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]


class Layout(NamedTuple):
    model: str
    rows: list
    for_trl: list | None = None
    """The rows as TRL needs them, if it does not read them in the same way."""


ULTRAFEEDBACK = [
    row | {"prompt": text, "messages": row["chosen"], "score_chosen": 8.0}
    for row, (text, _, _) in zip(implicit(EXPLICIT), TEXTS, strict=True)
]
LAYOUTS = {
    "standard": Layout("plain", STANDARD),
    "standard, implicit": Layout("plain", TRANSCRIPTS),
    "standard, for a chat model": Layout("chat", STANDARD, for_trl=EXPLICIT),
    "standard, implicit, for a chat model": Layout("chat", TRANSCRIPTS),
    "conversational": Layout("chat", EXPLICIT),
    "conversational, implicit": Layout("chat", implicit(EXPLICIT)),
    "ultrafeedback": Layout("chat", ULTRAFEEDBACK, [*map(trl.maybe_extract_prompt, ULTRAFEEDBACK)]),
    "several turns": Layout("chat", SEVERAL_TURNS),
    "several turns, implicit": Layout("chat", implicit(SEVERAL_TURNS)),
    "tools": Layout("chat", [row | {"tools": TOOLS} for row in WITH_TOOLS]),
    "template arguments": Layout(
        "chat",
        [row | {"chat_template_kwargs": {"mood": "!" * i}} for i, row in enumerate(EXPLICIT)],
    ),
}
QUICK = ("standard, implicit", "ultrafeedback", "tools")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pairs.save_models(tmp_path_factory.mktemp("models"))


@functools.cache
def by_trl(folder, name):
    """The metrics and the gradient of all the layout's rows, as one batch."""
    layout = LAYOUTS[name]
    policy = pairs.pytorch_policy(folder)
    arguments = trl.DPOConfig(
        output_dir=str(folder / "trl"),
        beta=pairs.BETA,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        trainer = trl.DPOTrainer(
            policy,
            ref_model=pairs.pytorch_reference(folder),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(layout.for_trl or layout.rows),
            processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(
                folder / layout.model
            ),
        )
    batch = trainer.data_collator(list(trainer.train_dataset))
    loss = trainer.compute_loss(policy.train(), batch)
    loss.backward()
    metrics = {ours: trainer._metrics["train"][theirs][0] for ours, theirs in TRL_NAMES.items()}
    return metrics | {"train/loss": loss.item()}, pairs.gradient_of(policy)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in LAYOUTS]
)
@pytest.mark.parametrize(
    ("devices", "budget"),
    [
        (1, pairs.LONGEST),
        pytest.param(1, None, marks=pytest.mark.slow),
        pytest.param(8, pairs.LONGEST, marks=pytest.mark.slow),
        pytest.param(8, None, marks=pytest.mark.slow),
    ],
)
def test_an_update_is_trls(folder, name, devices, budget):
    mesh = {"mesh__tensor": 2} if devices == 8 and budget else {}
    trainer, algorithm = pairs.engine(
        folder, devices, optimizer__micro_batch_tokens_per_shard=budget, **mesh
    )
    groups = pairs.groups(folder, LAYOUTS[name].model, LAYOUTS[name].rows)
    with support.watching_updates(trainer) as updates:
        _, metrics = algorithm.update(trainer, groups)
    (update,) = updates
    expected, gradient = by_trl(folder, name)
    assert abs(expected["train/margin"]) > 0.01
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=2e-5)
    support.assert_same_gradient(update.gradient, gradient)


def test_so_it_is_if_a_pair_is_split_between_micro_batches(folder, monkeypatch):
    sides = {"chosen": [assistant("y" * 70)], "rejected": [assistant("n" * 75)]}
    rows = [{"prompt": [user("Q" * 30)], **sides}]
    monkeypatch.setitem(LAYOUTS, "long", Layout("chat", rows))
    trainer, algorithm = pairs.engine(
        folder, 1, optimizer__micro_batch_tokens_per_shard=pairs.LONGEST
    )
    with support.watching_updates(trainer) as updates:
        algorithm.update(trainer, pairs.groups(folder, "chat", rows))
    (update,) = updates
    assert len(update.batch_shapes) == 2
    support.assert_same_gradient(update.gradient, by_trl(folder, "long")[1])
