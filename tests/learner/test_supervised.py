"""In any layout, supervised training is transformers' cross-entropy with AdamW."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncrl.config.supervised import FIXED
from asyncrl.tasks.data.dialogue_table import DialogueTable
from asyncrl.trajectory import Group
from tests.learner.common import ADAM, DP2, PP2, TP2
from tests.learner.on_ranks import new_trainer
from tests.support import reference
from tests.support.chats import chat, cross_entropy, random_chats, table_of, write_rows
from tests.support.tiny import make_model

# None of this depends on Megatron's version.
pytestmark = [
    pytest.mark.parametrize("train", ["installed"], indirect=True, scope="package"),
    pytest.mark.slow,
]

SUPERVISED = [f"{key}={value}" for key, value in FIXED.items()]
ALONE = ["learner.micro_batch_tokens=1", "learner.share_prefixes=false"]


def groups_in(model, file):
    table, _ = table_of(model, file)
    rows = (table[place] for place in range(len(table)))
    return [Group(at, 0, 0, prompt, [response]) for at, (prompt, response) in enumerate(rows)]


def held_out_loss(config, model, stem):
    from asyncrl.learner.held_out import held_out_losses

    return held_out_losses(new_trainer(config, model), [DialogueTable(stem, 2048)])


def test_a_model_that_knows_nothing_has_the_loss_of_a_uniform_guess(train, tmp_path):
    """Its logits are all 0, so each of the 3 + 2 tokens with a loss costs the log of 64 words."""
    model = make_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"].zero_()
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    file = write_rows(tmp_path / "d.jsonl", [{"messages": chat("w1", "w2 w2", "w3 w3", "w4")}])
    (step,) = train(model, SUPERVISED, [[groups_in(model, file)]])
    metrics = step["result"][1]
    assert (metrics["tokens/trained"], metrics["loss"]) == (5, pytest.approx(math.log(64)))
    # A word that is never a target has the gradient of any other, such as that of the word w50.
    head = step["gradients"]["lm_head.weight"]
    assert ((head - head[55]).abs().amax(1) > 1e-6).nonzero().flatten().tolist() == [1, 7, 9]


@pytest.mark.parametrize(
    "layout", [ALONE, ["learner.micro_batch_tokens=4096"], [TP2], [PP2], [DP2]], ids=str
)
def test_it_equals_the_cross_entropy_of_transformers(train, models, tmp_path, layout):
    folder, rows = models["qwen3"], random_chats(14)
    groups = groups_in(folder, write_rows(tmp_path / "d.jsonl", rows))
    model = reference.load(folder)
    optimizer = reference.adamw(model, **ADAM)

    first_loss = pytest.approx(cross_entropy(model, rows).item(), rel=1e-5)
    by_rank = train.each(held_out_loss, folder, SUPERVISED + layout, tmp_path / "tables" / "d")
    assert [each["loss"] for (each,) in by_rank] == [first_loss] * len(by_rank)

    steps = [[groups[:1], groups[1:7]], [groups[7:]]]
    results = train(folder, SUPERVISED + layout, steps)
    for batch, ours in zip([rows[:7], rows[7:]], results, strict=True):
        optimizer.zero_grad()
        (loss := cross_entropy(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        assert ours["result"][1]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert reference.largest_difference(ours["gradients"], gradients) < 1e-6
        optimizer.step()
        assert reference.largest_difference(ours["weights"], reference.weights_of(model)) < 3e-6
