"""Rows to a table of token ids. This is the only place where a prompt is tokenised."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from asyncrl.config import Config
from asyncrl.data import arithmetic
from asyncrl.data.columns import Columns, find_columns, value_at
from asyncrl.data.files import Row, read_rows
from asyncrl.data.table import SCHEMA
from asyncrl.errors import ConfigError

BATCH_ROWS = 1024


@dataclass
class Prepared:
    table: pa.Table
    skipped: int  # for being too long
    longest: int  # tokens
    first: dict[str, Any]  # the first row's prompt and answer, as the file has them
    fingerprint: str  # changes with any prompt, answer or their order


def prepare(source: str, config: Config, tokenizer: Any, held_out: bool = False) -> Prepared:
    limit = config.data.max_prompt_tokens
    examples = _examples(source, config, tokenizer, held_out)
    batches, first, skipped, longest = [], None, 0, 0
    digest = xxhash.xxh3_64()
    while batch := list(itertools.islice(examples, BATCH_ROWS)):
        texts = [example.text for example in batch]
        encoded = tokenizer(texts, add_special_tokens=not tokenizer.chat_template, verbose=False)
        records = []
        for example, tokens in zip(batch, encoded["input_ids"], strict=True):
            if limit is not None and len(tokens) > limit:
                skipped += 1
                continue
            if not tokens:
                raise ConfigError(f"{example.where}: the prompt has no tokens.")
            first = first or {"prompt": example.prompt, "answer": example.answer}
            longest = max(longest, len(tokens))
            digest.update(json.dumps([example.row, tokens, example.answer], default=str).encode())
            records.append({"row": example.row, "tokens": tokens, "reference": example.reference})
        batches.append(pa.RecordBatch.from_pylist(records, SCHEMA))
    if first is None and skipped:
        raise ConfigError(f"data.max_prompt_tokens={limit} skips all {skipped} rows of {source}.")
    if first is None:
        raise ConfigError(f"{source} has no rows.")
    table = pa.Table.from_batches(batches, SCHEMA)
    return Prepared(table, skipped, longest, first, digest.hexdigest())


@dataclass(frozen=True)
class _Example:
    where: str
    row: int
    prompt: Any
    answer: Any
    text: str
    reference: str


def _examples(source: str, config: Config, tokenizer: Any, held_out: bool) -> Iterator[_Example]:
    columns = None
    if source == arithmetic.NAME:
        rows: Iterator[tuple[str, Row]] = ((source, row) for row in arithmetic.rows(held_out))
        columns = Columns("prompt", "answer")
    else:
        rows = read_rows(Path(source))
    needs_answer = config.reward.fn == "math"
    for number, (where, row) in enumerate(rows):
        columns = columns or find_columns(row, where, config.data, needs_answer)
        prompt = value_at(row, columns.prompt)
        answer = value_at(row, columns.answer) if columns.answer else None
        if answer in (None, "") and needs_answer:
            raise ConfigError(f"{where}: {columns.answer} is missing or empty.")
        reference = {
            "data_source": row.get("data_source") or Path(source).stem,
            "ground_truth": answer,
            "extra_info": row.get("extra_info") or {},
        }
        text = _render(prompt, tokenizer, f"{where}: {columns.prompt}")
        yield _Example(where, number, prompt, answer, text, json.dumps(reference, default=str))


def _render(prompt: Any, tokenizer: Any, where: str) -> str:
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        raise ConfigError(f"{where} is missing or empty.")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(chat, list) and chat and all(map(_is_message, chat))):
        raise ConfigError(f"{where} must be text, or a list of messages with role and content.")
    if not tokenizer.chat_template and not isinstance(prompt, str):
        raise ConfigError(f"{where} is a chat, but the model has no chat template.")
    try:
        text = prompt
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        text.encode()  # JSON can hold half of a surrogate pair, which tokenizers reject
    except Exception as error:
        raise ConfigError(f"{where} cannot be turned into a prompt: {error}") from None
    return text


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
