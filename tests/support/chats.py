"""Tests of supervised training share this chat template, its chats, and a plain reference."""

import json
import random

import torch

from asyncrl.config.load import load_for
from asyncrl.config.schema import Mode
from asyncrl.launch.preflight.supervised import prepare_supervised
from asyncrl.models.source import open_source
from asyncrl.tasks.data.dialogue_table import DialogueTable
from asyncrl.tasks.data.table import save_table
from tests.support.tiny import SPECIAL, WORDS

# The assistant's turn ends with <eos>, after which the template writes one more token.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<bot> {{ m.content }} <eos> <pad> "
    "{% else %}<user> {{ m.content }} <pad> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<bot> {% endif %}"
)
IDS = {word: number for number, word in enumerate(SPECIAL + WORDS)}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(texts)]


def random_chats(count, seed=0):
    """Make chats of one to three turns. The assistant uses few words, so its loss can fall."""
    chance = random.Random(seed)

    def text(turn):
        return " ".join(chance.choices(WORDS[:5] if turn % 2 else WORDS, k=chance.randint(1, 6)))

    return [{"messages": chat(*map(text, range(2 + 2 * (row % 3))))} for row in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def table_of(model, file, *overrides):
    """Prepare a file as a run does, and return the table that the queue reads, and the warnings."""
    settings = {"model": {"path": str(model)}, "data": {"train": str(file)}}
    config = load_for(Mode.SUPERVISED, settings, [f"data.chat_template={TEMPLATE}", *overrides])
    task = prepare_supervised(config, open_source(config.model))
    (prepared,), stem = task.train, file.parent / "tables" / file.stem
    save_table(stem, prepared.info, prepared.spool, prepared.index)
    return DialogueTable(stem, task.model.prompt_limit), task.warnings


def cross_entropy(model, rows):
    """Compute transformers' own loss on these chats, with labels that are written out here."""
    total, count = 0.0, 0
    for row in rows:
        ids, labels = [], []
        for message in row["messages"]:
            words = [IDS[word] for word in message["content"].split()]
            if message["role"] == "assistant":
                ids += [IDS["<bot>"], *words, IDS["<eos>"], IDS["<pad>"]]
                labels += [-100, *words, IDS["<eos>"], -100]
            else:
                ids += [IDS["<user>"], *words, IDS["<pad>"]]
                labels += [-100] * (len(words) + 2)
        trained = sum(label != -100 for label in labels)
        total += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * trained
        count += trained
    return total / count
