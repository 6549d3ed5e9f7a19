"""The report shows some of a run's last responses, in pieces by the version that sampled them."""

import itertools
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from asyncrl.commands.report.reading import ReportedRun, read_samples

COLUMNS = ["step", "prompt_tokens", "tokens", "versions", "loss_mask", "reward"]


@dataclass(frozen=True)
class VersionedText:
    """This is a piece of a response that one version sampled."""

    text: str
    version: int
    lag: int
    is_trained: bool


@dataclass(frozen=True)
class ExampleResponse:
    step: int
    reward: float
    prompt: str
    pieces: list[VersionedText]


def examples_of(run: ReportedRun) -> list[ExampleResponse]:
    """Return the last step's best response, its worst, and the one that spans most versions."""
    table = read_samples(run.folder.samples_of(len(run.metrics)), COLUMNS)
    if not table:
        return []
    rewards = table["reward"].to_pylist()
    spans = [len(cell.values.unique()) for cell in table["versions"]]
    places = [spans.index(max(spans)), rewards.index(max(rewards)), rewards.index(min(rewards))]
    tokenizer = Tokenizer.from_file(str(run.folder.model_files / "tokenizer.json"))
    return [_example(row, tokenizer) for row in table.take(list(dict.fromkeys(places))).to_pylist()]


def _example(row: dict[str, Any], tokenizer: Tokenizer) -> ExampleResponse:
    pieces, end, shown = [], 0, 0
    marks = zip(row["versions"], row["loss_mask"], strict=True)
    for (version, is_trained), tokens in itertools.groupby(marks):
        end += len(list(tokens))
        # Decoding starts over each time, because a character may take several tokens.
        text = tokenizer.decode(row["tokens"][:end], skip_special_tokens=False)
        text = text.rstrip("\N{REPLACEMENT CHARACTER}") if end < len(row["tokens"]) else text
        pieces.append(VersionedText(text[shown:], version, row["step"] - 1 - version, is_trained))
        shown = len(text)
    prompt = tokenizer.decode(row["prompt_tokens"], skip_special_tokens=False)
    return ExampleResponse(row["step"], row["reward"], prompt, pieces)
