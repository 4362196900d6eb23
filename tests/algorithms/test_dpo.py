"""DPO's updates against the paper's formula. test_dpo_against_trl.py has the layouts."""

import math

import numpy as np
import pytest

from jaxrl.algorithms.dpo import Comparison, pair_metrics
from tests.algorithms import pairs
from tests.algorithms.pairs import torch
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

ROWS = [
    {"prompt": "2 + 2?", "chosen": "4", "rejected": "It is five."},
    {"prompt": "The sky?", "chosen": "It is grey today.", "rejected": "It is green."},
    {"prompt": "Stop.", "chosen": "Yes", "rejected": "Yes, and no"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pairs.save_models(tmp_path_factory.mktemp("models"))


def papers_loss(policy, reference, tokenizer, rows):
    def logprob(model, row, side):
        texts = [f"<s>u:{row['prompt']}</s>\n<s>a:", f"{row[side]}</s>\n"]
        prompt, tokens = tokenizer.encode(texts)
        return support.pytorch_logprobs(model, prompt, tokens)[range(len(tokens)), tokens].sum()

    def log_ratio(row, side):
        return logprob(policy, row, side) - logprob(reference, row, side).detach()

    gaps = torch.stack([log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in rows])
    return -torch.nn.functional.logsigmoid(pairs.BETA * gaps).mean()


def test_each_update_of_each_pass_has_the_papers_gradient_at_its_own_weights(folder):
    trainer, algorithm = pairs.engine(
        folder,
        optimizer__minibatches_per_step=2,
        optimizer__passes_per_step=2,
        optimizer__learning_rate=0.003,
        optimizer__micro_batch_tokens_per_shard=pairs.LONGEST,
    )
    with support.watching_updates(trainer) as updates:
        groups, metrics = algorithm.update(trainer, pairs.groups(folder, "chat", ROWS))
    assert [[x.advantage for x in group.trajectories] for group in groups] == [[1, -1]] * 3
    assert [len(update.sequences) for update in updates] == [4, 2, 4, 2]

    tokenizer = trainer.model.tokenizer
    reference = pairs.pytorch_reference(folder)
    policy = pairs.pytorch_reference(folder)
    losses = []
    for update in updates:
        asked = "".join(tokenizer.decode(x.prompt_tokens.tolist()) for x in update.sequences)
        rows = [row for row in ROWS if row["prompt"] in asked]
        weights = support.on_host(update.params)
        policy.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        policy.zero_grad()
        loss = papers_loss(policy, reference, tokenizer, rows)
        loss.backward()
        support.assert_same_gradient(update.gradient, pairs.gradient_of(policy))
        losses += [loss.item()] * len(rows)
    assert losses[-1] < 0.9 * losses[2]  # so stale coefficients would show
    assert metrics["train/loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert metrics["train/updates"] == 4


def test_the_metrics_are_means_over_pairs_and_no_margin_overflows():
    def compared(*rewards):
        return Comparison.of(np.array(rewards) - 7.0, np.full((len(rewards), 2), -7.0), beta=2)

    with np.errstate(over="raise"):
        metrics = pair_metrics([compared([500, 0]), compared([0, 1000], [1, 1], [2, 2])], "x")
    assert metrics == pytest.approx(
        {
            "x/loss": (2000 + 2 * math.log(2)) / 4,
            "x/accuracy": 1 / 4,
            "x/margin": -250,
            "x/chosen_reward": 251.5,
            "x/rejected_reward": 501.5,
            "x/chosen_logprob": 118.75,
            "x/rejected_logprob": 243.75,
        }
    )
