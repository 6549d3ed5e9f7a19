"""Tests and fault benchmarks use this tiny random model, with data and a reward that varies."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

WORDS = [f"w{number}" for number in range(59)]
SPECIAL = ["<pad>", "<eos>", "<unk>", "<user>", "<bot>"]
CHAT_TEMPLATE = "{% for m in messages %}<user> {{ m.content }} <pad> {% endfor %}<bot>"

REWARD = '''
def compute_score(data_source, solution_str, ground_truth, extra_info):
    """The share of even words. Even a random model's responses differ in that."""
    numbers = [int(word[1:]) for word in solution_str.split() if word[1:].isdigit()]
    return sum(number % 2 == 0 for number in numbers) / max(len(numbers), 1)
'''


def make_tokenizer(known: list[str] = WORDS, extra: Sequence[str] = ()) -> Any:
    """Make a tokenizer of whole words. The `extra` special tokens get the last ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate([*SPECIAL, *known, *extra])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        extra_special_tokens=["<user>", "<bot>", *extra],
        chat_template=CHAT_TEMPLATE,
    )


def make_model(
    folder: Path, family: str = "qwen3", seed: int = 0, known: list[str] = WORDS, **changes: object
) -> Path:
    """Write a random model and its tokenizer into the folder. `changes` go into its config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    make_tokenizer(known).save_pretrained(folder)
    shape = {
        "vocab_size": len(SPECIAL + known),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16 if family.startswith("qwen3") else 8,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    if family == "qwen3_moe":
        shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of ones and biases of zeros would hide a mix-up
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def make_task(folder: Path, rows: int = 10) -> list[str]:
    """Write a model, prompts and a reward, and return the overrides that train on them."""
    folder.mkdir(parents=True, exist_ok=True)
    make_model(folder / "model")
    prompts = [" ".join(WORDS[row % 50 :][: 1 + row % 7]) for row in range(rows)]
    lines = [json.dumps({"prompt": prompt, "answer": "none"}) for prompt in prompts]
    (folder / "data.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "reward.py").write_text(REWARD)
    return task_settings(folder)


def task_settings(folder: Path) -> list[str]:
    """Return the overrides that train on a folder's model, data.jsonl and reward.py."""
    return [
        f"model.path={folder / 'model'}",
        f"data.train={folder / 'data.jsonl'}",
        f"reward.fn={folder / 'reward.py'}:compute_score",
        "batch.prompts=2",
        "batch.samples_per_prompt=4",
        "rollout.max_new_tokens=12",
        "rollout.temperature=1.0",
        "learner.lr=1e-3",
        "staleness.max_lag=1",
        "run.device=cpu",
    ]
